// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The pool of 16-bit request ids of a work queue.

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::allocation::{Contents, allocate, release};
use super::sync::{AtomicBool, AtomicU16, AtomicU64};
use crate::{Result, rarely};

/// Numbered slots, each of which holds the `wr_id` of one request in flight, and a ring of the free slots' numbers.
///
/// One thread takes slots and another gives them back, in any order. The caller counts both ends of the ring, and
/// orders a position's write before its read. If it counts wrongly, ids go astray, but memory stays safe.
///
/// # Invariants
/// The view's three arrays are one allocation of `words(len)` words that starts at `wr_ids`, which this owns.
pub struct IdRing(IdRingView<'static>);

// SAFETY: the arrays are owned, and hold only atomics.
unsafe impl Send for IdRing {}
// SAFETY: the arrays hold only atomics, and the pointers never change.
unsafe impl Sync for IdRing {}

/// The pointers of an [`IdRing`]. A loop can copy them into registers.
///
/// # Invariants
/// The arrays are live during `'a`, and each has `mask + 1` items. Every number in `free` is at most `mask`. A `wr_id` is
/// initialised if its slot has ever been in flight, so the pages of slots that are never used are never touched.
#[derive(Clone, Copy)]
pub struct IdRingView<'a> {
    wr_ids: NonNull<MaybeUninit<AtomicU64>>,
    free: NonNull<AtomicU16>,
    in_flight: NonNull<AtomicBool>,
    mask: u64,
    ring: PhantomData<&'a IdRing>,
}

fn words(len: usize) -> usize {
    (len * size_of::<AtomicU64>() + len * size_of::<AtomicU16>() + len * size_of::<AtomicBool>())
        .div_ceil(size_of::<AtomicU64>())
}

impl IdRing {
    /// Makes at least `slots` slots. None is in flight, and none is on the ring yet.
    pub fn try_new(slots: u16) -> Result<Self> {
        let len = usize::from(slots).next_power_of_two();
        let wr_ids = allocate::<MaybeUninit<AtomicU64>>(words(len), Contents::Uninitialised)?;
        // SAFETY: the allocation has room for the three arrays, and none needs more alignment than the one before it.
        unsafe {
            let free = wr_ids.add(len).cast::<AtomicU16>();
            let in_flight = free.add(len).cast::<AtomicBool>();
            for index in 0..len {
                free.add(index).write(AtomicU16::new(0));
                in_flight.add(index).write(AtomicBool::new(false));
                // The model checker's atomics are not plain integers, and cannot be stored to before they are made.
                #[cfg(all(test, loom))]
                wr_ids.add(index).write(MaybeUninit::new(AtomicU64::new(0)));
            }
            Ok(Self(IdRingView { wr_ids, free, in_flight, mask: len as u64 - 1, ring: PhantomData }))
        }
    }

    /// Gives the ring's operations.
    #[inline(always)]
    pub fn view(&self) -> &IdRingView<'_> {
        &self.0
    }
}

impl Drop for IdRing {
    fn drop(&mut self) {
        // SAFETY: by the invariant this is the allocation, and every copy of the view borrowed `self`.
        unsafe { release(self.0.wr_ids, words(self.0.mask as usize + 1)) }
    }
}

impl IdRingView<'_> {
    /// Counts the slots, which is a power of two.
    pub fn slots(&self) -> u64 {
        self.mask + 1
    }

    /// Frees `slot` whatever it holds, and names it at `position` of the ring.
    pub fn offer(&self, slot: u64, position: u64) {
        self.in_flight(slot & self.mask).inspect(|in_flight| in_flight.store(false, Relaxed));
        self.free_at(position).store((slot & self.mask) as u16, Relaxed);
    }

    /// Puts `wr_id` in the slot that the ring names at `position`, and returns the slot's number.
    #[inline(always)]
    pub fn take(&self, position: u64, wr_id: u64) -> u16 {
        let slot = self.free_at(position).load(Relaxed);
        // SAFETY: by the invariant, a number from the ring is in the bounds of both arrays. A store reads nothing.
        unsafe {
            self.wr_ids.add(slot.into()).cast::<AtomicU64>().as_ref().store(wr_id, Relaxed);
            self.in_flight.add(slot.into()).as_ref().store(true, Release);
        }
        slot
    }

    /// Frees `slot`, names it at `position` of the ring, and returns its `wr_id`. The number comes from the device, so
    /// one that is out of range or not in flight gives `None`.
    #[inline(always)]
    pub fn give_back(&self, slot: u64, position: impl FnOnce() -> u64) -> Option<u64> {
        let Some(in_flight) = self.in_flight(slot).filter(|in_flight| in_flight.load(Acquire)) else {
            rarely();
            return None;
        };
        in_flight.store(false, Relaxed);
        self.free_at(position()).store(slot as u16, Relaxed);
        // SAFETY: the slot is in bounds, and was in flight, so by the invariant its `wr_id` is initialised.
        Some(unsafe { self.wr_ids.add(slot as usize).as_ref().assume_init_ref() }.load(Relaxed))
    }

    #[inline(always)]
    fn in_flight(&self, slot: u64) -> Option<&AtomicBool> {
        // SAFETY: by the invariant, the array has `mask + 1` items.
        (slot <= self.mask).then(|| unsafe { self.in_flight.add(slot as usize).as_ref() })
    }

    #[inline(always)]
    fn free_at(&self, position: u64) -> &AtomicU16 {
        // SAFETY: by the invariant, the array has `mask + 1` items.
        unsafe { self.free.add((position & self.mask) as usize).as_ref() }
    }
}
