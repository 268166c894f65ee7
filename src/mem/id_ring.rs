// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The pool of 16-bit request ids of a work queue.

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::allocation::{try_slice, try_zeroed_slice};
use super::sync::{AtomicBool, AtomicU16, AtomicU64};
use crate::error::Result;
use crate::rarely;

/// Numbered slots, each of which holds the `wr_id` of one request in flight, and a ring of the free slots' numbers. An
/// id is a slot's number, with the queue's generation in the bits above.
///
/// One thread takes slots and another gives them back, in any order. The queue's request number `n` takes the slot
/// that the ring names at position `n`. The caller counts both ends of the ring, and orders a position's write before
/// its read. If it counts wrongly, ids go astray, but memory stays safe.
///
/// # Invariants
/// The view's three arrays are leaked boxes, which this owns.
pub struct IdRing(IdRingView<'static>);

// SAFETY: the arrays are owned, and hold only atomics.
unsafe impl Send for IdRing {}
// SAFETY: the arrays hold only atomics, and the pointers never change.
unsafe impl Sync for IdRing {}

/// The pointers of an [`IdRing`]. A loop can copy them into registers.
///
/// # Invariants
/// The arrays are live during `'a`. `wr_ids` and `in_flight` have the same length, and every number in `free` is below
/// it. The length of `free` is `position_mask + 1`.
#[derive(Clone, Copy)]
pub struct IdRingView<'a> {
    wr_ids: NonNull<[AtomicU64]>,
    in_flight: NonNull<[AtomicBool]>,
    free: NonNull<[AtomicU16]>,
    position_mask: u32,
    first_id: u16,
    ring: PhantomData<&'a IdRing>,
}

impl IdRing {
    /// Makes `slots` free slots, or one if that is 0. They are at the ring's first positions.
    pub fn try_new(slots: u16, generation: u16) -> Result<Self> {
        let slots = slots.max(1);
        let positions = usize::from(slots).next_power_of_two();
        let (wr_ids, in_flight) = (try_zeroed_slice(slots.into())?, try_zeroed_slice(slots.into())?);
        let free = try_slice(positions, |position| AtomicU16::new((position as u16).min(slots - 1)))?;
        Ok(Self(IdRingView {
            wr_ids: Box::leak(wr_ids).into(),
            in_flight: Box::leak(in_flight).into(),
            free: Box::leak(free).into(),
            position_mask: positions as u32 - 1,
            first_id: generation.wrapping_mul(positions as u16),
            ring: PhantomData,
        }))
    }

    /// Gives the ring's operations.
    #[inline(always)]
    pub fn view(&self) -> &IdRingView<'_> {
        &self.0
    }
}

impl Drop for IdRing {
    fn drop(&mut self) {
        let IdRingView { wr_ids, in_flight, free, .. } = self.0;
        // SAFETY: by the invariant these are leaked boxes, and every copy of the view borrowed `self`.
        drop(unsafe {
            (Box::from_raw(wr_ids.as_ptr()), Box::from_raw(in_flight.as_ptr()), Box::from_raw(free.as_ptr()))
        });
    }
}

impl IdRingView<'_> {
    /// Gives the id of slot 0.
    #[inline(always)]
    pub fn first_id(&self) -> u16 {
        self.first_id
    }

    /// Puts `wr_id` in the slot that the ring names at `position`, and returns the slot's id.
    #[inline(always)]
    pub fn take(&self, position: u64, wr_id: u64) -> u16 {
        let slot = self.free_at(position).load(Relaxed);
        // SAFETY: by the invariant both arrays are live, and a number from the ring is in their bounds.
        unsafe {
            self.wr_ids.as_ref().get_unchecked(usize::from(slot)).store(wr_id, Relaxed);
            self.in_flight.as_ref().get_unchecked(usize::from(slot)).store(true, Release);
        }
        slot | self.first_id
    }

    /// Frees `slot`, names it at `position` of the ring, and returns its `wr_id`. The number comes from the device, so
    /// one that is out of range or not in flight gives `None`.
    #[inline(always)]
    pub fn give_back(&self, slot: u64, position: impl FnOnce() -> u64) -> Option<u64> {
        // SAFETY: by the invariant, the array is live.
        let in_flight = unsafe { self.in_flight.as_ref() }.get(slot as usize)?;
        if !in_flight.load(Acquire) {
            rarely();
            return None;
        }
        in_flight.store(false, Relaxed);
        self.free_at(position()).store(slot as u16, Relaxed);
        // SAFETY: the slot is in bounds for `in_flight`, and by the invariant `wr_ids` is live and as long.
        Some(unsafe { self.wr_ids.as_ref().get_unchecked(slot as usize) }.load(Relaxed))
    }

    #[inline(always)]
    fn free_at(&self, position: u64) -> &AtomicU16 {
        // SAFETY: by the invariant the array is live, and a masked position is in its bounds.
        unsafe { self.free.as_ref().get_unchecked((position as u32 & self.position_mask) as usize) }
    }
}
