// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Room for the WQEs that a send session builds before it posts them.

use core::ptr::NonNull;
use core::slice;

use super::allocation::{Contents, allocate, release};
use crate::Result;

type Block = [u8; 64];

/// A stack of records, each of `BLOCKS` blocks of 64 bytes. Memory that no record has reached is never touched.
///
/// # Invariants
/// Unless `capacity` is 0, `start` is an allocation of so many blocks. `start`, `next` and `room` lie in that order within
/// it, or at its end. Every block before `next` is initialised.
#[repr(C)]
pub struct Staging {
    start: NonNull<Block>,
    next: NonNull<Block>,
    /// How far `next` may go.
    room: NonNull<Block>,
    capacity: u32,
}

// SAFETY: the allocation is owned, and holds only bytes.
unsafe impl Send for Staging {}

impl Staging {
    /// Allocates `capacity` blocks. No record is allowed yet.
    pub fn try_new(capacity: u32) -> Result<Self> {
        let start = match capacity {
            0 => NonNull::dangling(),
            _ => allocate(capacity as usize, Contents::Uninitialised)?,
        };
        Ok(Self { start, next: start, room: start, capacity })
    }

    /// Allows `blocks` in all, counting those in use, as far as the capacity goes.
    pub fn allow(&mut self, blocks: u32) {
        // SAFETY: the allocation has `capacity` blocks from `start`.
        self.room = unsafe { self.start.add(blocks.min(self.capacity) as usize) }.max(self.next);
    }

    /// Starts a zeroed record, if one more is allowed.
    #[inline(always)]
    pub fn push<const BLOCKS: usize>(&mut self) -> Option<&mut [Block; BLOCKS]> {
        if self.next.as_ptr().wrapping_add(BLOCKS) > self.room.as_ptr() {
            return None;
        }
        let mut record = self.next.cast::<[Block; BLOCKS]>();
        // SAFETY: the record ends at or before `room`, and is initialised before it is borrowed.
        unsafe {
            self.next = self.next.add(BLOCKS);
            record.write([[0; 64]; BLOCKS]);
            Some(record.as_mut())
        }
    }

    /// Gives the newest record, if there is any.
    #[inline(always)]
    pub fn newest<const BLOCKS: usize>(&mut self) -> Option<&mut [Block; BLOCKS]> {
        let has_record = if BLOCKS == 1 { self.next != self.start } else { self.blocks() >= BLOCKS };
        // SAFETY: the record lies between `start` and `next`, where by the invariant every block is initialised.
        has_record.then(|| unsafe { self.next.sub(BLOCKS).cast().as_mut() })
    }

    /// Counts the blocks that the records take up.
    #[inline(always)]
    pub fn blocks(&self) -> usize {
        // SAFETY: by the invariant, both point into the allocation, and `next` is not before `start`.
        unsafe { self.next.offset_from(self.start) as usize }
    }

    /// Gives the address of `start`, which `next` follows. From the two a reader in another process works out
    /// [`Self::blocks`].
    pub fn bounds_address(&self) -> usize {
        (&raw const self.start).addr()
    }

    /// Removes the records and gives them, oldest first. They use up their share of the allowance.
    #[inline(always)]
    pub fn drain<const BLOCKS: usize>(&mut self) -> &[[Block; BLOCKS]] {
        let blocks = self.blocks();
        self.next = self.start;
        // SAFETY: `room` was at least `blocks` after `start`. Those blocks are initialised, and nothing can overwrite
        // them while the result borrows `self`.
        unsafe {
            self.room = self.room.sub(blocks);
            slice::from_raw_parts(self.start.as_ptr().cast(), blocks / BLOCKS)
        }
    }

    /// Allows no further record.
    #[inline(always)]
    pub fn revoke(&mut self) {
        self.room = self.next;
    }

    /// Removes the records, and allows no further one.
    pub fn clear(&mut self) {
        (self.next, self.room) = (self.start, self.start);
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.capacity != 0 {
            // SAFETY: by the invariant, this is the allocation's address and length.
            unsafe { release(self.start, self.capacity as usize) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_fit_the_allowance_and_the_capacity() {
        let mut staging = Staging::try_new(4).unwrap();
        assert!(staging.newest::<1>().is_none());
        for mark in 1..=4 {
            assert!(staging.push::<1>().is_none());
            staging.allow(mark);
            staging.push::<1>().unwrap()[0][0] = mark as u8;
            assert_eq!(u32::from(staging.newest::<1>().unwrap()[0][0]), mark);
            assert_eq!(staging.newest::<2>().is_some(), mark >= 2);
        }
        staging.allow(5);
        assert!(staging.push::<1>().is_none());
        assert_eq!(staging.drain::<1>().iter().map(|[block]| block[0]).collect::<Vec<_>>(), [1, 2, 3, 4]);
        assert!(staging.blocks() == 0 && staging.push::<1>().is_none());
    }
}
