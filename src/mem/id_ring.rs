// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The pool of 16-bit request ids of a work queue.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Table;
use super::allocation::try_zeroed_slice;
use super::sync::{AtomicBool, AtomicU16, AtomicU64};
use crate::error::Result;

/// Numbered slots, each of which holds the `wr_id` of one request in flight, and a ring of the free slots' numbers.
///
/// One thread takes slots and another gives them back, in any order. The queue's request number `n` takes the slot
/// that the ring names at position `n`. The caller counts both ends of the ring, and orders a position's write before
/// its read. If it counts wrongly, ids go astray, but memory stays safe.
///
/// # Invariants
/// `wr_ids` and `in_flight` have the same length, and every number in `free` is below it.
pub struct IdRing {
    wr_ids: Box<[AtomicU64]>,
    in_flight: Box<[AtomicBool]>,
    free: Table<AtomicU16>,
}

impl IdRing {
    /// Makes `slots` free slots, or one if that is 0. They are at the ring's first positions.
    pub fn try_new(slots: u16) -> Result<Self> {
        let slots = slots.max(1);
        let free = Table::<AtomicU16>::try_new(slots.into())?;
        for slot in 0..slots {
            free.at(slot.into()).store(slot, Relaxed);
        }
        Ok(Self { wr_ids: try_zeroed_slice(slots.into())?, in_flight: try_zeroed_slice(slots.into())?, free })
    }

    /// Puts `wr_id` in the slot that the ring names at `position`, and returns the slot's number.
    #[inline(always)]
    pub fn take(&self, position: u64, wr_id: u64) -> u16 {
        let slot = self.free.at(position as u32).load(Relaxed);
        // SAFETY: by the invariant, a number from the ring is in bounds for both arrays.
        unsafe {
            self.wr_ids.get_unchecked(usize::from(slot)).store(wr_id, Relaxed);
            self.in_flight.get_unchecked(usize::from(slot)).store(true, Release);
        }
        slot
    }

    /// Frees `slot`, names it at `position` of the ring, and returns its `wr_id`. The number comes from the device, so
    /// one that is out of range or not in flight gives `None`.
    #[inline(always)]
    pub fn give_back(&self, slot: u64, position: impl FnOnce() -> u64) -> Option<u64> {
        let in_flight = self.in_flight.get(slot as usize)?;
        if !in_flight.load(Acquire) {
            return None;
        }
        in_flight.store(false, Relaxed);
        self.free.at(position() as u32).store(slot as u16, Relaxed);
        // SAFETY: the slot is in bounds for `in_flight`, and by the invariant `wr_ids` is as long.
        Some(unsafe { self.wr_ids.get_unchecked(slot as usize) }.load(Relaxed))
    }
}
