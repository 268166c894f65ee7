// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The lock, and the containers that `alloc` lacks.
//!
//! Allocation here is fallible. Each container checks its bounds once, when it is built, so that the data path does
//! not have to.

mod allocation;
mod id_ring;
mod lock;
mod pile;
mod shared;
mod staging;
pub(crate) mod sync;

pub use allocation::try_slice;
pub(crate) use allocation::try_zeroed_slice;
pub(crate) use id_ring::{IdRing, IdRingView};
pub use lock::{Always, Elidable, Guard, Lock};
pub(crate) use pile::{Link, Linked, Pile};
pub use shared::{Reserved, Shared};
pub(crate) use staging::Staging;
