//! The storage of an id pool: numbered slots, and a ring of slot numbers.

use core::alloc::Layout;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use super::{Contents, allocate, release};
use crate::error::{Error, Result};

/// Three arrays in one block. Every cell of the ring holds a number below `len`, so a number read from it needs no
/// check.
pub struct Slots {
    values: NonNull<AtomicU64>,
    flags: NonNull<AtomicBool>,
    ring: NonNull<AtomicU16>,
    len: u32,
    ring_mask: u32,
}

// SAFETY: the block is owned, and holds only atomics.
unsafe impl Send for Slots {}
// SAFETY: as above.
unsafe impl Sync for Slots {}

impl Slots {
    /// At least one slot, all clear. Position `n` of the ring names slot `n`.
    pub fn try_new(len: u16) -> Result<Self> {
        let len = usize::from(len.max(1));
        let cells = len.next_power_of_two();
        let ring_at = len * size_of::<AtomicU64>();
        let flags_at = ring_at + cells * size_of::<AtomicU16>();
        let layout = Layout::from_size_align(flags_at + len, align_of::<AtomicU64>());
        let block = allocate::<u8>(layout.map_err(|_| Error::OUT_OF_MEMORY)?, Contents::Zeroed)?;
        // SAFETY: the offsets are inside the block and aligned, and zero is a valid value, flag and slot number.
        unsafe {
            let ring = block.add(ring_at).cast::<u16>();
            for number in 0..len {
                ring.add(number).write(number as u16);
            }
            let (values, flags) = (block.cast(), block.add(flags_at).cast());
            Ok(Self { values, flags, ring: ring.cast(), len: len as u32, ring_mask: cells as u32 - 1 })
        }
    }

    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<Slot<'_>> {
        (number < self.len).then_some(Slot { slots: self, number })
    }

    /// The slot that the ring names at `position`, which wraps.
    #[inline(always)]
    pub fn listed_at(&self, position: u32) -> Slot<'_> {
        Slot { slots: self, number: self.cell(position).load(Relaxed).into() }
    }

    #[inline(always)]
    fn cell(&self, position: u32) -> &AtomicU16 {
        // SAFETY: the ring has `ring_mask + 1` cells.
        unsafe { self.ring.add((position & self.ring_mask) as usize).as_ref() }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: `values` is the start of the block.
        unsafe { release(self.values) }
    }
}

pub struct Slot<'a> {
    slots: &'a Slots,
    /// Below `slots.len`.
    number: u32,
}

impl Slot<'_> {
    #[inline(always)]
    pub fn number(&self) -> u32 {
        self.number
    }

    #[inline(always)]
    pub fn value(&self) -> &AtomicU64 {
        // SAFETY: the number is in range.
        unsafe { self.slots.values.add(self.number as usize).as_ref() }
    }

    #[inline(always)]
    pub fn flag(&self) -> &AtomicBool {
        // SAFETY: the number is in range.
        unsafe { self.slots.flags.add(self.number as usize).as_ref() }
    }

    /// Names this slot at `position` of the ring.
    #[inline(always)]
    pub fn list_at(&self, position: u32) {
        self.slots.cell(position).store(self.number as u16, Relaxed);
    }
}
