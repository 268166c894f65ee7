// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! All that runs when the library is loaded: it finds each libibverbs, measures it and registers with it, or stands
//! aside for the stock provider.
//!
//! This runs in every process that links libefa, with or without an EFA, and on any thread's stack. So it reads no
//! unrelated library, asks the allocator for nothing but memory, and keeps paths and tables on the heap.

mod aside;
mod attach;
mod driver;
mod dynamic;
pub mod forward;
pub mod imports;
mod library;
mod probe;
pub mod release;
mod stock;

pub use attach::attach;
pub use driver::Driver;
pub use library::Library;
