//! The send ring, which lives in the device and is written through write combining, and its doorbell.

use core::num::NonZeroU16;
use core::ptr::NonNull;

use super::mapping::unmap;
use super::{DeviceFile, Doorbell, arch};
use crate::error::Result;
use crate::rarely;

/// 64 bytes: a narrow WQE, or half of a wide one.
type Block = [u64; 8];

/// `next` is at a WQE's boundary, at or after `start` and before `end`.
pub struct SendRing {
    start: NonNull<Block>,
    end: NonNull<Block>,
    next: NonNull<Block>,
    doorbell: Doorbell,
    /// WQEs written, ever.
    written: u32,
    max_batch: u32,
    odd_lap: bool,
    wide: bool,
}

// SAFETY: the mapping is owned.
unsafe impl Send for SendRing {}

impl SendRing {
    pub fn map(
        file: DeviceFile,
        (key, offset): (u64, u32),
        doorbell: Doorbell,
        depth: NonZeroU16,
        wide: bool,
        max_batch: NonZeroU16,
    ) -> Result<Self> {
        let blocks = usize::from(depth.get()) << usize::from(wide);
        let start = file.map::<Block>(key, offset, (blocks * size_of::<Block>()) as u64, libc::PROT_WRITE)?;
        // SAFETY: the end of what was mapped.
        let end = unsafe { start.add(blocks) };
        Ok(Self {
            start,
            end,
            next: start,
            doorbell,
            written: 0,
            max_batch: max_batch.get().into(),
            odd_lap: false,
            wide,
        })
    }

    /// Makes the WQE size a constant.
    #[inline(always)]
    pub fn writer(&mut self) -> Writer<'_> {
        let due = self.written.wrapping_add(self.max_batch);
        if self.wide { Writer::Wide(Batch { ring: self, due }) } else { Writer::Narrow(Batch { ring: self, due }) }
    }

    #[inline(always)]
    pub fn written(&self) -> u32 {
        self.written
    }

    /// Goes back to where a new queue starts.
    pub fn rewind(&mut self) {
        (self.next, self.written, self.odd_lap) = (self.start, 0, false);
    }

    pub fn addresses(&self) -> (*mut u8, *mut u32) {
        (self.start.as_ptr().cast(), self.doorbell.address())
    }
}

impl Drop for SendRing {
    fn drop(&mut self) {
        // SAFETY: mapped in `map`.
        unsafe { unmap(self.start, self.end.addr().get() - self.start.addr().get()) }
    }
}

pub enum Writer<'a> {
    Narrow(Batch<'a, 1>),
    Wide(Batch<'a, 2>),
}

/// Writes WQEs of `BLOCKS` blocks: [`Self::open`], one or more of [`Self::push`], then [`Self::close`].
pub struct Batch<'a, const BLOCKS: usize> {
    ring: &'a mut SendRing,
    /// The value of `written` past which the device takes no more without a doorbell.
    due: u32,
}

impl<const BLOCKS: usize> Batch<'_, BLOCKS> {
    /// `after_atomic`: whether a lock's atomic instruction has run since the last doorbell.
    #[inline(always)]
    pub fn open(&mut self, after_atomic: bool) {
        arch::before_write_combining(after_atomic);
    }

    #[inline(always)]
    pub fn written(&self) -> u32 {
        self.ring.written
    }

    /// The phase of the next WQE.
    #[inline(always)]
    pub fn odd_lap(&self) -> bool {
        self.ring.odd_lap
    }

    /// Whether the device must see a doorbell before another WQE.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.ring.written == self.due
    }

    /// Stores a WQE, given as a function from index to 8-byte word.
    #[inline(always)]
    pub fn push(&mut self, word: impl Fn(usize) -> u64) {
        let ring = &mut *self.ring;
        let slot = ring.next;
        ring.written = ring.written.wrapping_add(1);
        // SAFETY: `BLOCKS` is this ring's WQE size, so a whole WQE lies between `next` and `end`.
        unsafe {
            ring.next = slot.add(BLOCKS);
            if ring.next == ring.end {
                rarely();
                ring.next = ring.start;
                ring.odd_lap = !ring.odd_lap;
            }
            for block in 0..BLOCKS {
                arch::store_block(slot.add(block).as_ptr().cast(), |index| word(block * 8 + index));
            }
        }
    }

    /// Hands the WQEs to the device.
    #[inline(always)]
    pub fn close(&mut self) {
        let count = self.ring.written as u16;
        arch::flush_write_combining();
        self.ring.doorbell.ring(count.into());
    }

    /// After [`Self::close`], starts the next batch.
    #[inline(always)]
    pub fn reopen(&mut self) {
        arch::flush_write_combining();
        self.due = self.ring.written.wrapping_add(self.ring.max_batch);
    }
}
