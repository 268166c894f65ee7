//! Room for the records of one session. Memory that no session has reached is never touched, and a session that
//! outgrows it borrows more until it ends.

use core::ptr::NonNull;
use core::slice;

use super::{Contents, allocate_array, release};
use crate::error::Result;

type Block = [u8; 64];

/// A stack of records, each of one or two blocks.
///
/// `next` and `room` lie in that order in the allocation, or at its end. The blocks before `next` are initialised, and
/// so are the first block and the one at `current`.
pub struct Staging {
    start: NonNull<Block>,
    next: NonNull<Block>,
    /// How far `next` may go.
    room: NonNull<Block>,
    current: NonNull<Block>,
    /// The size of the allocation at `start`.
    blocks: u32,
    /// The allocation that is kept between sessions. Its first block is initialised.
    own: NonNull<Block>,
    own_blocks: u32,
}

// SAFETY: the blocks are owned.
unsafe impl Send for Staging {}

impl Staging {
    /// Memory for `blocks`, and for at least one. None is allowed yet.
    pub fn try_new(blocks: u32) -> Result<Self> {
        let blocks = blocks.max(1);
        let start = allocate_array::<Block>(blocks as usize, Contents::Undefined)?;
        // SAFETY: there is one block.
        unsafe { start.write([0; 64]) };
        Ok(Self { start, next: start, room: start, current: start, blocks, own: start, own_blocks: blocks })
    }

    /// Starts a zeroed record and returns its first block, unless there is no room.
    #[inline(always)]
    pub fn push<const BLOCKS: usize>(&mut self) -> Option<&mut Block> {
        const { assert!(BLOCKS > 0) };
        if self.next.as_ptr().wrapping_add(BLOCKS) > self.room.as_ptr() {
            return None;
        }
        // SAFETY: the record ends at or before `room`.
        unsafe {
            (self.current, self.next) = (self.next, self.next.add(BLOCKS));
            let mut record = self.current;
            record.cast().write([[0_u8; 64]; BLOCKS]);
            Some(record.as_mut())
        }
    }

    /// The first block of the newest record. With no record, a block that will be discarded.
    #[inline(always)]
    pub fn current_head(&mut self) -> &mut Block {
        // SAFETY: `current` is initialised.
        unsafe { self.current.as_mut() }
    }

    /// The newest record, if it has `BLOCKS` blocks.
    #[inline(always)]
    pub fn current<const BLOCKS: usize>(&mut self) -> Option<&mut [Block; BLOCKS]> {
        let has_that_size = self.current.as_ptr().wrapping_add(BLOCKS) == self.next.as_ptr();
        // SAFETY: the blocks before `next` are initialised.
        has_that_size.then(|| unsafe { self.current.cast().as_mut() })
    }

    /// The records, oldest first, given their size.
    #[inline(always)]
    pub fn records<const BLOCKS: usize>(&self) -> &[[Block; BLOCKS]] {
        // SAFETY: these bytes are initialised.
        unsafe { slice::from_raw_parts(self.start.as_ptr().cast(), self.used_bytes() / size_of::<[Block; BLOCKS]>()) }
    }

    /// Spends the record and returns it, if there is exactly one and it has `BLOCKS` blocks.
    #[inline(always)]
    pub fn spend_only<const BLOCKS: usize>(&mut self) -> Option<&[Block; BLOCKS]> {
        if self.start.as_ptr().wrapping_add(BLOCKS) != self.next.as_ptr() {
            return None;
        }
        // SAFETY: `room` is at or after `next`, and the blocks before that are initialised.
        unsafe {
            (self.room, self.next) = (self.room.sub(BLOCKS), self.start);
            Some(self.start.cast().as_ref())
        }
    }

    /// Drops the records, and their allowance with them.
    #[inline(always)]
    pub fn spend(&mut self) {
        // SAFETY: `room` is at or after `next`, so this is at or after `start`.
        (self.room, self.next) = (unsafe { self.room.byte_sub(self.used_bytes()) }, self.start);
    }

    /// Allows `blocks` in all, as far as there is memory, which is doubled if it is full. Returns whether that leaves
    /// any room.
    pub fn allow(&mut self, blocks: u32) -> Result<bool> {
        if blocks > self.blocks && self.records::<1>().len() == self.blocks as usize {
            self.grow()?;
        }
        // SAFETY: no further than the end of the allocation.
        self.room = unsafe { self.start.add(blocks.min(self.blocks) as usize) }.max(self.next);
        Ok(self.room != self.next)
    }

    /// Allows no more records.
    #[inline(always)]
    pub fn revoke(&mut self) {
        self.room = self.next;
    }

    /// Whether the session must end with [`Self::clear`].
    #[inline(always)]
    pub fn has_grown(&self) -> bool {
        self.start != self.own
    }

    /// Drops the records and all allowance, and gives back the memory that they needed.
    pub fn clear(&mut self) {
        self.move_to(self.own, self.own_blocks);
    }

    /// The memory is full.
    fn grow(&mut self) -> Result<()> {
        let (used, doubled) = (self.blocks as usize, self.blocks.saturating_mul(2));
        let larger = allocate_array::<Block>(doubled as usize, Contents::Undefined)?;
        // SAFETY: the new allocation has room for the old one, which is all initialised, and `current` is inside that.
        unsafe {
            let current = self.current.offset_from(self.start);
            larger.copy_from_nonoverlapping(self.start, used);
            self.move_to(larger, doubled);
            (self.next, self.room, self.current) = (larger.add(used), larger.add(used), larger.offset(current));
        }
        Ok(())
    }

    /// `start` is an allocation of `blocks`, whose first is initialised.
    fn move_to(&mut self, start: NonNull<Block>, blocks: u32) {
        if self.has_grown() {
            // SAFETY: it came from `grow`, and every pointer into it is replaced.
            unsafe { release(self.start) }
        }
        (self.start, self.next, self.room, self.current, self.blocks) = (start, start, start, start, blocks);
    }

    #[inline(always)]
    fn used_bytes(&self) -> usize {
        self.next.addr().get() - self.start.addr().get()
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.clear();
        // SAFETY: nothing points into it any more.
        unsafe { release(self.own) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_borrowed_only_when_it_is_full_and_more_is_allowed() {
        let mut staging = Staging::try_new(2).unwrap();
        for (mark, grown) in [(1, false), (2, false), (3, true), (4, true)] {
            assert_eq!((staging.allow(mark - 1), staging.push::<1>().is_none()), (Ok(false), true));
            assert_eq!((staging.allow(4), staging.has_grown()), (Ok(true), grown));
            assert_eq!(u32::from(staging.current_head()[0]), mark - 1);
            staging.push::<1>().unwrap()[0] = mark as u8;
        }
        assert_eq!(staging.records::<1>().iter().map(|[block]| block[0]).collect::<Vec<_>>(), [1, 2, 3, 4]);
        staging.clear();
        assert!(!staging.has_grown() && staging.records::<1>().is_empty());
    }
}
