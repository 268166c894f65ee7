// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The atomics and the cell through which threads share the data path's memory.
//!
//! With `--cfg loom`, the unit tests get the model checker's versions, and so run the real code under it.

#[cfg(all(test, loom))]
mod modelled;
#[cfg(all(test, loom))]
pub use modelled::*;
#[cfg(not(all(test, loom)))]
pub use real::*;

#[cfg(not(all(test, loom)))]
mod real {
    pub use core::cell::UnsafeCell;
    pub use core::hint::spin_loop;
    pub use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize, fence};
}
