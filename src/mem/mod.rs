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
mod session_lock;
mod shared;
mod staging;
pub mod sync;
mod table;

pub use allocation::try_slice;
pub use id_ring::{IdRing, IdRingView};
pub use lock::{Guard, Lock};
pub use mailbox::Mailbox;
pub use queue_lock::QueueLock;
pub use session_lock::{SessionGuard, SessionLock, SessionWord};
pub use shared::{Reserved, Shared};
pub use staging::Staging;
pub use table::Table;

/// Reads a little-endian integer of 1, 2, 4 or 8 bytes, with a load that the optimiser will not merge with another.
#[inline(always)]
pub fn load_apart(bytes: &[u8]) -> u64 {
    #[repr(C, packed)]
    struct Unaligned<T>(T);
    let at = bytes.as_ptr();
    // SAFETY: each load is of exactly the slice's bytes and needs no alignment, and any bytes are an integer.
    unsafe {
        match bytes.len() {
            1 => at.read_volatile().into(),
            2 => at.cast::<Unaligned<u16>>().read_volatile().0.into(),
            4 => at.cast::<Unaligned<u32>>().read_volatile().0.into(),
            8 => at.cast::<Unaligned<u64>>().read_volatile().0,
            _ => 0,
        }
    }
}
