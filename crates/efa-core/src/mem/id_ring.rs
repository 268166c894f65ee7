// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The pool of 16-bit request ids of a work queue.

use core::marker::PhantomData;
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
/// The view's arrays are [`UNUSED`], or one allocation of `words(len)` words, which this owns.
pub struct IdRing(IdRingView<'static>);

// SAFETY: the arrays hold only atomics.
unsafe impl Send for IdRing {}
// SAFETY: the arrays hold only atomics, and the pointer never changes.
unsafe impl Sync for IdRing {}

/// The place and the size of an [`IdRing`], which is three arrays of `len` items each, a power of two:
///
/// ```text
/// start ──> | wr_ids: u64 ... | free: u16 ... | in_flight: bool ... |
/// ```
///
/// # Invariants
/// The arrays are live during `'a`. Every number in `free` is below `len`. A `wr_id` is initialised only once its slot
/// has been in flight, so the pages of slots that are never used are never touched.
#[derive(Clone, Copy)]
pub struct IdRingView<'a> {
    start: NonNull<AtomicU64>,
    len: u64,
    ring: PhantomData<&'a IdRing>,
}

/// The arrays of every ring that was asked for no slots, as a send queue with 64-bit ids does. They hold one slot.
static UNUSED: [core::sync::atomic::AtomicU64; 2] = [const { core::sync::atomic::AtomicU64::new(0) }; 2];

fn unused() -> NonNull<AtomicU64> {
    NonNull::from(&UNUSED).cast()
}

fn words(len: usize) -> usize {
    (len * (size_of::<AtomicU64>() + size_of::<AtomicU16>() + size_of::<AtomicBool>())).div_ceil(size_of::<AtomicU64>())
}

impl IdRing {
    /// Makes at least `slots` slots. None is in flight, and none is on the ring yet.
    pub fn try_new(slots: u16) -> Result<Self> {
        // The model checker's atomics cannot be in a static.
        if slots == 0 && !cfg!(all(test, loom)) {
            return Ok(Self(IdRingView { start: unused(), len: 1, ring: PhantomData }));
        }
        let len = usize::from(slots).next_power_of_two();
        let start = allocate::<AtomicU64>(words(len), Contents::Uninitialised)?;
        let view = IdRingView { start, len: len as u64, ring: PhantomData };
        for index in 0..len {
            // SAFETY: the allocation has room for the three arrays.
            unsafe {
                view.free().add(index).write(AtomicU16::new(0));
                view.in_flight().add(index).write(AtomicBool::new(false));
                // The model checker's atomics are not plain integers, and cannot be stored to before they are made.
                #[cfg(all(test, loom))]
                start.add(index).write(AtomicU64::new(0));
            }
        }
        Ok(Self(view))
    }

    /// Gives the ring's operations.
    #[inline(always)]
    pub fn view(&self) -> IdRingView<'_> {
        self.0
    }
}

impl Drop for IdRing {
    fn drop(&mut self) {
        if self.0.start != unused() {
            // SAFETY: by the invariant this is the allocation, and every copy of the view borrowed `self`.
            unsafe { release(self.0.start, words(self.0.len as usize)) }
        }
    }
}

impl IdRingView<'_> {
    /// Takes the view apart, for [`Self::from_parts`].
    pub fn into_parts(self) -> (*mut AtomicU64, u64) {
        (self.start.as_ptr(), self.len)
    }

    /// # Safety
    /// The parts are those of a ring that outlives the result.
    #[inline(always)]
    pub unsafe fn from_parts(start: *mut AtomicU64, len: u64) -> Self {
        // SAFETY: a ring's start is not null.
        Self { start: unsafe { NonNull::new_unchecked(start) }, len, ring: PhantomData }
    }

    /// Frees `slot` whatever it holds, and names it at `position` of the ring.
    pub fn offer(self, slot: u64, position: u64) {
        // SAFETY: by the invariant, a masked number is in bounds.
        unsafe { self.in_flight().add((slot & (self.len - 1)) as usize).as_ref() }.store(false, Relaxed);
        self.free_at(position).store((slot & (self.len - 1)) as u16, Relaxed);
    }

    /// Runs `post` with the number of the slot that the ring names at `position`, and then puts `wr_id` in that slot.
    ///
    /// The slot's stores come last because their addresses are known late. Where speculative store bypass is disabled,
    /// as in many virtual machines, every later load waits for those.
    #[inline(always)]
    pub fn take(self, position: u64, wr_id: u64, post: impl FnOnce(u64)) {
        let slot = usize::from(self.free_at(position).load(Relaxed));
        post(slot as u64);
        // SAFETY: by the invariant, a number from the ring is in the bounds of both arrays. A store reads nothing.
        unsafe {
            self.start.add(slot).as_ref().store(wr_id, Relaxed);
            self.in_flight().add(slot).as_ref().store(true, Release);
        }
    }

    /// Frees `slot`, names it at `position` of the ring, and returns its `wr_id`. The number comes from the device, so
    /// one that is out of range or not in flight gives `None`.
    #[inline(always)]
    pub fn give_back(self, slot: u64, position: impl FnOnce() -> u64) -> Option<u64> {
        if slot >= self.len {
            rarely();
            return None;
        }
        // SAFETY: the slot is in bounds.
        let in_flight = unsafe { self.in_flight().add(slot as usize).as_ref() };
        if !in_flight.load(Acquire) {
            rarely();
            return None;
        }
        in_flight.store(false, Relaxed);
        self.free_at(position()).store(slot as u16, Relaxed);
        // SAFETY: the slot is in bounds, and was in flight, so by the invariant its `wr_id` is initialised.
        Some(unsafe { self.start.add(slot as usize).as_ref() }.load(Relaxed))
    }

    #[inline(always)]
    fn free_at(&self, position: u64) -> &AtomicU16 {
        // SAFETY: by the invariant, a masked position is in bounds.
        unsafe { self.free().add((position & (self.len - 1)) as usize).as_ref() }
    }

    #[inline(always)]
    fn free(self) -> NonNull<AtomicU16> {
        // SAFETY: by the invariant, this array follows `wr_ids`.
        unsafe { self.start.add(self.len as usize).cast() }
    }

    #[inline(always)]
    fn in_flight(self) -> NonNull<AtomicBool> {
        // SAFETY: by the invariant, this array follows `free`.
        unsafe { self.free().add(self.len as usize).cast() }
    }
}
