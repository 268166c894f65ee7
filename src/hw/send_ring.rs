// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The send ring, which lives in the device and is written through write combining, and its doorbell.

use core::num::NonZeroU16;
use core::ptr::NonNull;

use super::mapping::unmap;
use super::{DeviceFile, Doorbell, arch};
use crate::error::Result;
use crate::rarely;
use crate::wire::wqe::{BLOCK_BYTES, Phase, seal};

type Block = [u64; 8];

/// A send queue's ring and doorbell.
///
/// # Invariants
/// From `start` to `end` is an aligned, writable mapping, which this owns. `next` lies between them, or at `end`.
pub struct SendRing {
    start: NonNull<Block>,
    end: NonNull<Block>,
    next: NonNull<Block>,
    phase: Phase,
    doorbell: Doorbell,
}

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl Send for SendRing {}

impl SendRing {
    /// Maps a ring of `depth` WQEs, which is a power of two, that starts `offset` bytes into the page at `key`.
    pub fn map(
        file: DeviceFile,
        (key, offset): (u64, u32),
        doorbell: Doorbell,
        depth: NonZeroU16,
        wqe128: bool,
    ) -> Result<Self> {
        let blocks = usize::from(depth.get()) << usize::from(wqe128);
        let start = file.map::<Block>(key, offset, (blocks * BLOCK_BYTES) as u64, libc::PROT_WRITE)?;
        // SAFETY: that many blocks have just been mapped.
        let end = unsafe { start.add(blocks) };
        Ok(Self { start, end, next: start, phase: Phase::FIRST_LAP, doorbell })
    }

    /// Issues the barrier that comes before a batch's first store to a send ring. `after_atomic` says that a lock's
    /// atomic instruction has run since the last doorbell.
    #[inline(always)]
    pub fn open_batch(after_atomic: bool) {
        arch::before_write_combining(after_atomic);
    }

    /// Stores the next WQE, which is `draft` with this request id and the lap's phase.
    ///
    /// `draft` gives each 8-byte word by its index, just before it is stored. A whole WQE would not fit the registers.
    #[inline(always)]
    pub fn push<const BLOCKS: usize>(&mut self, id: u64, draft: impl Fn(usize) -> u64) {
        const { assert!(BLOCKS == 1 || BLOCKS == 2) };
        let mut after = self.next.as_ptr().wrapping_add(BLOCKS);
        if after > self.end.as_ptr() {
            rarely();
            (after, self.phase) = (self.start.as_ptr().wrapping_add(BLOCKS), self.phase.next_lap());
            // The whole ring is smaller than one WQE only if `BLOCKS` is wrong, but safety must not rest on that.
            if after > self.end.as_ptr() {
                return;
            }
        }
        let phase = self.phase;
        // SAFETY: the `BLOCKS` blocks before `after` lie between `start` and `end`, so by the invariant they are aligned
        // and writable.
        unsafe {
            self.next = NonNull::new_unchecked(after);
            let place = self.next.sub(BLOCKS);
            arch::store_block(
                place.as_ptr().cast(),
                #[inline(always)]
                |index| seal(draft(index), index, id, phase),
            );
            if BLOCKS == 2 {
                arch::store_block(
                    place.add(1).as_ptr().cast(),
                    #[inline(always)]
                    |index| seal(draft(8 + index), 8 + index, id, phase),
                );
            }
        }
    }

    /// Goes back to where a new queue starts.
    pub fn rewind(&mut self) {
        (self.next, self.phase) = (self.start, Phase::FIRST_LAP);
    }

    /// Tells the device that the queue has had `count` WQEs in all.
    #[inline(always)]
    pub fn ring_doorbell(&self, count: u64) {
        arch::flush_write_combining();
        self.doorbell.ring((count as u16).into());
    }

    /// Gives the addresses of the ring and of the doorbell, for an application that posts by itself.
    pub fn addresses(&self) -> (*mut u8, *mut u32) {
        (self.start.as_ptr().cast(), self.doorbell.address())
    }
}

impl Drop for SendRing {
    fn drop(&mut self) {
        // SAFETY: by the invariant, this is the mapping that `map` made.
        unsafe { unmap(self.start.cast(), self.end.addr().get() - self.start.addr().get()) }
    }
}
