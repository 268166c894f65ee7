// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What this library keeps for each context, CQ and QP whose operations it wraps.
//!
//! The table is fixed and has no lock, since the operations run in signal handlers and after `fork`.
//! An object that finds no room is left unwrapped.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use crate::verbs::Operation;

const SLOTS: usize = 1 << 15;
/// An object lies within this many slots of the one that its address leads to.
const REACH: usize = 32;

/// The state of one object.
#[repr(C)]
pub struct Slot {
    /// A CQ's tally, which the device reads.
    pub tally: [AtomicU64; 2],
    /// The provider's own operations.
    originals: [Operation; 3],
    /// The object's address, or 0.
    address: AtomicUsize,
    /// The process whose `tally` the device reads, as counted by forks from 1, or 0 if it reads none.
    pub counted_in: AtomicU32,
    /// How many threads are polling.
    pub pollers: AtomicU32,
    /// Whether a wrapped `start_poll` has begun the poll that is under way.
    pub in_session: AtomicBool,
}

// SAFETY: all zeros are valid atomics.
static TABLE: [Slot; SLOTS] = unsafe { std::mem::zeroed() };

fn neighbourhood(address: usize) -> impl Iterator<Item = &'static Slot> {
    let home = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SLOTS.ilog2());
    (home..home + REACH).map(|index| &TABLE[index % SLOTS])
}

/// The slot of the object at this address, if it has one.
pub fn find<T>(object: *const T) -> Option<&'static Slot> {
    neighbourhood(object.addr()).find(|slot| slot.address.load(Acquire) == object.addr() && !object.is_null())
}

/// Gives a new object an empty slot, if there is room.
pub fn insert<T>(object: *const T) -> Option<&'static Slot> {
    remove(object);
    let claim = |slot: &&Slot| slot.address.compare_exchange(0, object.addr(), AcqRel, Relaxed).is_ok();
    neighbourhood(object.addr()).find(claim)
}

/// Frees the slot of an object that no longer exists.
pub fn remove<T>(object: *const T) {
    if let Some(slot) = find(object) {
        slot.tally.iter().for_each(|word| word.store(0, Relaxed));
        slot.originals.iter().for_each(|original| original.store(std::ptr::null_mut(), Relaxed));
        slot.counted_in.store(0, Relaxed);
        slot.pollers.store(0, Relaxed);
        slot.in_session.store(false, Relaxed);
        slot.address.store(0, Release);
    }
}

impl Slot {
    /// Replaces an operation with `wrapper`, and keeps it as original number `index`. One that is
    /// absent, or was wrapped before, is left alone.
    pub fn wrap(&self, index: usize, operation: &Operation, wrapper: *mut c_void) {
        let original = operation.load(Acquire);
        let keep = || self.originals[index].compare_exchange(std::ptr::null_mut(), original, AcqRel, Relaxed).is_ok();
        if !original.is_null() && original != wrapper && keep() {
            operation.store(wrapper, Release);
        }
    }

    /// Original number `index`.
    ///
    /// # Safety
    /// `F` must be the type of the function pointer that `wrap` kept there.
    pub unsafe fn original<F: Copy>(&self, index: usize) -> F {
        // SAFETY: passed on from the caller.
        unsafe { std::mem::transmute_copy(&self.originals[index].load(Acquire)) }
    }
}
