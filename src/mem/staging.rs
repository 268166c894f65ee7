//! Room for the records of one session. Memory that no session has reached is never touched.

use core::ptr::NonNull;
use core::slice;

use super::{Contents, allocate_array, release};
use crate::error::Result;
use crate::rarely;

type Block = [u8; 64];

/// A stack of records, each of one block or each of two.
///
/// `next` and `room` are at records' boundaries, in that order between `start` and `end`. The blocks before `next` are
/// initialised, and so is the whole record at `current`.
pub struct Staging {
    start: NonNull<Block>,
    end: NonNull<Block>,
    next: NonNull<Block>,
    /// How far `next` may go.
    room: NonNull<Block>,
    current: NonNull<Block>,
    wide: bool,
}

// SAFETY: the blocks are owned.
unsafe impl Send for Staging {}

impl Staging {
    /// Memory for `records`, and for at least one. None is allowed yet.
    pub fn try_new(records: u16, wide: bool) -> Result<Self> {
        let blocks = usize::from(records.max(1)) << usize::from(wide);
        let start = allocate_array::<Block>(blocks, Contents::Undefined)?;
        // SAFETY: one past the allocation.
        let end = unsafe { start.add(blocks) };
        let mut staging = Self { start, end, next: start, room: end, current: start, wide };
        staging.push();
        staging.clear();
        staging.revoke();
        Ok(staging)
    }

    /// Starts a zeroed record and returns its first block, unless there is no room.
    #[inline(always)]
    pub fn push(&mut self) -> Option<&mut Block> {
        let mut record = self.next;
        if record == self.room {
            return None;
        }
        self.current = record;
        // SAFETY: the allocation is a whole number of records, and this one is not past the last.
        unsafe {
            self.next = record.add(1);
            if self.wide {
                rarely();
                record.add(1).write([0; 64]);
                self.next = record.add(2);
            }
            record.write([0; 64]);
            Some(record.as_mut())
        }
    }

    /// The first block of the newest record. With no record, a block that will be discarded.
    #[inline(always)]
    pub fn current_head(&mut self) -> &mut Block {
        // SAFETY: `current` is initialised.
        unsafe { self.current.as_mut() }
    }

    /// As [`Self::current_head`], but the whole record.
    #[inline(always)]
    pub fn current(&mut self) -> &mut [u8] {
        let len = size_of::<Block>() << usize::from(self.wide);
        // SAFETY: the record at `current` is initialised.
        unsafe { slice::from_raw_parts_mut(self.current.as_ptr().cast(), len) }
    }

    /// The records, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.records::<1>().as_flattened().chunks_exact(1 << usize::from(self.wide)).map(<[Block]>::as_flattened)
    }

    /// The records, oldest first, given their size.
    #[inline(always)]
    pub fn records<const BLOCKS: usize>(&self) -> &[[Block; BLOCKS]] {
        let bytes = self.next.addr().get() - self.start.addr().get();
        // SAFETY: these bytes are initialised.
        unsafe { slice::from_raw_parts(self.start.as_ptr().cast(), bytes / size_of::<[Block; BLOCKS]>()) }
    }

    /// The record, given its size, if there is exactly one.
    #[inline(always)]
    pub fn only<const BLOCKS: usize>(&self) -> Option<&[Block; BLOCKS]> {
        // SAFETY: the blocks before `next` are initialised.
        (self.start.as_ptr().wrapping_add(BLOCKS) == self.next.as_ptr()).then(|| unsafe { self.start.cast().as_ref() })
    }

    /// Allows `records` in all, as far as there is memory. Returns whether that leaves room for another.
    pub fn allow(&mut self, records: usize) -> bool {
        let blocks = (self.end.addr().get() - self.start.addr().get()) / size_of::<Block>();
        // SAFETY: no further than `end`.
        let room = unsafe { self.start.add(blocks.min(records.min(blocks) << usize::from(self.wide))) };
        self.room = room.max(self.next);
        self.room != self.next
    }

    /// Allows no more records.
    #[inline(always)]
    pub fn revoke(&mut self) {
        self.room = self.next;
    }

    /// Drops the records, and keeps their allowance.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.next = self.start;
    }

    /// Drops the records, and their allowance with them.
    #[inline(always)]
    pub fn spend(&mut self) {
        // SAFETY: `room` is at or after `next`, so this is at or after `start`.
        self.room = unsafe { self.room.byte_sub(self.next.addr().get() - self.start.addr().get()) };
        self.clear();
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: `start` is the allocation.
        unsafe { release(self.start) }
    }
}
