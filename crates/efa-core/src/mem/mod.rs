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

/// Reads a little-endian integer of 1, 2 or 4 bytes, with a load that the optimiser will not merge with another.
#[inline(always)]
pub(crate) fn load_apart(bytes: &[u8]) -> u64 {
    #[repr(C, packed)]
    struct Unaligned<T>(T);
    let at = bytes.as_ptr();
    // SAFETY: each load is of exactly the slice's bytes and needs no alignment, and any bytes are an integer.
    unsafe {
        match bytes.len() {
            1 => at.read_volatile().into(),
            2 => at.cast::<Unaligned<u16>>().read_volatile().0.into(),
            4 => at.cast::<Unaligned<u32>>().read_volatile().0.into(),
            _ => 0,
        }
    }
}
