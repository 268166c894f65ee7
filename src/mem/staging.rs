//! Room for the records of one session. Memory that no session has reached is never touched.

use core::ptr::NonNull;
use core::slice;

use super::{Contents, allocate_array, release};
use crate::error::Result;

type Block = [u8; 64];

/// A stack of records, each of one block or each of two.
///
/// The blocks from `start` to `next` are initialised, and so is the whole record at `current`.
pub struct Staging {
    start: NonNull<Block>,
    end: NonNull<Block>,
    next: NonNull<Block>,
    current: NonNull<Block>,
    wide: bool,
}

// SAFETY: the blocks are owned.
unsafe impl Send for Staging {}

impl Staging {
    /// Room for `records`, and for at least one.
    pub fn try_new(records: u16, wide: bool) -> Result<Self> {
        let blocks = usize::from(records.max(1)) << usize::from(wide);
        let start = allocate_array::<Block>(blocks, Contents::Undefined)?;
        // SAFETY: one past the allocation.
        let end = unsafe { start.add(blocks) };
        let mut staging = Self { start, end, next: start, current: start, wide };
        staging.push();
        staging.clear();
        Ok(staging)
    }

    /// Starts a zeroed record and returns its first block, unless there is no room.
    #[inline(always)]
    pub fn push(&mut self) -> Option<&mut Block> {
        let mut record = self.next;
        if record == self.end {
            return None;
        }
        self.current = record;
        // SAFETY: the allocation is a whole number of records, and this one is not past the last.
        unsafe {
            self.next = record.add(1);
            if self.wide {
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

    pub fn len(&self) -> usize {
        self.records::<1>().len() >> usize::from(self.wide)
    }

    /// The records, oldest first, given their size.
    #[inline(always)]
    pub fn records<const BLOCKS: usize>(&self) -> &[[Block; BLOCKS]] {
        let bytes = self.next.addr().get() - self.start.addr().get();
        // SAFETY: these bytes are initialised.
        unsafe { slice::from_raw_parts(self.start.as_ptr().cast(), bytes / size_of::<[Block; BLOCKS]>()) }
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.next = self.start;
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: `start` is the allocation.
        unsafe { release(self.start) }
    }
}
