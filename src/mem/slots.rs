//! The storage of an id pool: numbered slots, and a ring of slot numbers.

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use super::{Contents, allocate, release};
use crate::error::{Error, Result};

/// Three arrays in one block. Every cell of the ring holds a number below `len`, so a number read from it needs no
/// check.
pub struct Slots(SlotsRef<'static>);

/// A copy of the pointers, which a loop can keep in registers.
#[derive(Clone, Copy)]
pub struct SlotsRef<'a> {
    values: NonNull<AtomicU64>,
    /// Whether each slot is full.
    flags: NonNull<AtomicBool>,
    ring: NonNull<AtomicU16>,
    len: u64,
    ring_mask: u32,
    /// The bits of an id above the slot number.
    prefix: u16,
    slots: PhantomData<&'a Slots>,
}

// SAFETY: the block is owned, and holds only atomics.
unsafe impl Send for Slots {}
// SAFETY: as above.
unsafe impl Sync for Slots {}

impl Slots {
    /// At least one slot, all empty. Position `n` of the ring names slot `n`.
    pub fn try_new(len: u16, prefix: u16) -> Result<Self> {
        let len = usize::from(len.max(1));
        let cells = len.next_power_of_two();
        let ring_at = len * size_of::<AtomicU64>();
        let flags_at = ring_at + cells * size_of::<AtomicU16>();
        let layout = Layout::from_size_align(flags_at + len, align_of::<AtomicU64>());
        let block = allocate::<u8>(layout.map_err(|_| Error::OUT_OF_MEMORY)?, Contents::Undefined)?;
        // SAFETY: the offsets are inside the block and aligned. A value is read only after it has been put in.
        unsafe {
            block.add(ring_at).write_bytes(0, flags_at + len - ring_at);
            let ring = block.add(ring_at).cast::<u16>();
            for number in 0..len {
                ring.add(number).write(number as u16);
            }
            let (values, flags) = (block.cast(), block.add(flags_at).cast());
            let (len, ring_mask) = (len as u64, cells as u32 - 1);
            Ok(Self(SlotsRef { values, flags, ring: ring.cast(), len, ring_mask, prefix, slots: PhantomData }))
        }
    }

    #[inline(always)]
    pub fn view(&self) -> &SlotsRef<'_> {
        &self.0
    }

    /// Empties slot `number`, if there is one and it is full, and names it at `position` of the ring.
    #[inline(always)]
    pub fn empty(&self, number: u64, position: impl FnOnce() -> u64) -> Option<u64> {
        if number >= self.0.len {
            return None;
        }
        // SAFETY: the number is in range, and a full slot has a value.
        unsafe {
            let full = self.0.flags.add(number as usize).as_ref();
            if !full.load(Acquire) {
                return None;
            }
            full.store(false, Relaxed);
            self.0.cell(position()).store(number as u16, Relaxed);
            Some(self.0.values.add(number as usize).as_ref().load(Relaxed))
        }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: `values` is the start of the block.
        unsafe { release(self.0.values) }
    }
}

impl SlotsRef<'_> {
    /// Puts `value` in the slot that the ring names at `position`. Returns the slot's id.
    #[inline(always)]
    pub fn fill(&self, position: u64, value: u64) -> u64 {
        let number = usize::from(self.cell(position).load(Relaxed));
        // SAFETY: a number from the ring is in range.
        unsafe {
            self.values.add(number).as_ref().store(value, Relaxed);
            self.flags.add(number).as_ref().store(true, Release);
        }
        number as u64 | u64::from(self.prefix)
    }

    #[inline(always)]
    pub fn prefix(&self) -> u16 {
        self.prefix
    }

    #[inline(always)]
    fn cell(&self, position: u64) -> &AtomicU16 {
        // SAFETY: the ring has `ring_mask + 1` cells.
        unsafe { self.ring.add((position as u32 & self.ring_mask) as usize).as_ref() }
    }
}
