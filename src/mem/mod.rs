// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Locks and containers that `alloc` lacks.
//!
//! Allocation here is fallible. Each container checks its bounds once, when it is built, so that the data path does
//! not have to.

mod allocation;
mod id_ring;
mod lock;
mod mailbox;
mod queue_lock;
mod shared;
mod staging;
pub mod sync;
mod table;

pub use allocation::try_slice;
pub use id_ring::IdRing;
pub use lock::{Guard, Lock};
pub use mailbox::Mailbox;
pub use queue_lock::{OneThread, QueueLock};
pub use shared::{Reserved, Shared};
pub use staging::Staging;
pub use table::Table;
