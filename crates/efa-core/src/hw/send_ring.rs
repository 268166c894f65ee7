// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The send ring, which lives in the device and is written through write combining, and its doorbell.

use super::{DeviceMemory, Doorbell, Writable, arch};
use crate::wire::wqe::{BLOCK_BYTES, Laps, seal};
use crate::{Error, Result};

/// A send queue's ring and doorbell. It has no cursor: a WQE's number says where it goes.
///
/// # Invariants
/// `offset_mask + BLOCK_BYTES` is a power of two, and the memory has that many bytes, aligned for 8-byte stores.
#[repr(C)]
pub struct SendRing {
    offset_mask: u32,
    laps: Laps,
    doorbell: Doorbell,
    memory: DeviceMemory<Writable>,
}

impl SendRing {
    /// Uses `memory` as a ring of `depth` WQEs, which is a power of two, of 64 or 128 bytes each.
    pub fn new(memory: DeviceMemory<Writable>, doorbell: Doorbell, depth: u16, wqe128: bool) -> Result<Self> {
        if !depth.is_power_of_two() {
            return Err(Error::BadMemory("the depth of a send ring must be a power of two"));
        }
        let bytes = (u32::from(depth) * BLOCK_BYTES as u32) << u32::from(wqe128);
        memory.require::<u64>(bytes.into(), "the send ring is misaligned, or too small for its depth")?;
        Ok(Self { offset_mask: bytes - BLOCK_BYTES as u32, laps: Laps::of(depth), doorbell, memory })
    }

    /// Gives the number of WQEs that the ring holds.
    pub(crate) fn depth(&self) -> u16 {
        self.laps.depth()
    }

    /// Gives the number of 64-byte blocks that the ring holds.
    pub(crate) fn blocks(&self) -> u32 {
        self.offset_mask / BLOCK_BYTES as u32 + 1
    }

    /// Issues the barrier that comes before a batch's first store to a send ring. `after_atomic` says that a lock's
    /// atomic instruction has run since the last doorbell.
    #[inline(always)]
    pub(crate) fn open_batch(after_atomic: bool) {
        arch::before_write_combining(after_atomic);
    }

    /// Stores the queue's WQE with this `number`, which is `draft` with this request id and the lap's phase.
    ///
    /// `draft` gives each 8-byte word by its index, just before it is stored. A whole WQE would not fit the registers.
    #[inline(always)]
    pub(crate) fn store<const ID64: bool, const BLOCKS: usize>(
        &mut self,
        number: u64,
        id: u64,
        draft: impl Fn(usize) -> u64,
    ) {
        const { assert!(BLOCKS == 1 || BLOCKS == 2) };
        // The ring is smaller than one WQE only if `BLOCKS` is wrong, but safety must not rest on that.
        if BLOCKS == 2 && self.offset_mask == 0 {
            return;
        }
        let offset = (number as u32).wrapping_mul((BLOCKS * BLOCK_BYTES) as u32) & self.offset_mask;
        let phase = self.laps.phase(number);
        // SAFETY: the offset is a multiple of the WQE's size below the ring's, which by the invariant is a multiple too.
        unsafe {
            let place = self.memory.address().add(offset as usize).cast::<u64>();
            arch::store_block(
                place,
                #[inline(always)]
                |index| seal::<ID64>(draft(index), index, id, phase),
            );
            if BLOCKS == 2 {
                arch::store_block(
                    place.add(8),
                    #[inline(always)]
                    |index| draft(8 + index),
                );
            }
        }
    }

    /// Tells the device that the queue has had `count` WQEs in all.
    #[inline(always)]
    pub(crate) fn ring_doorbell(&self, count: u64) {
        arch::flush_write_combining();
        self.doorbell.ring((count as u16).into());
    }

    /// Gives the addresses of the ring and of the doorbell, for an application that posts by itself.
    pub fn addresses(&self) -> (*mut u8, *mut u32) {
        (self.memory.address(), self.doorbell.address())
    }
}
