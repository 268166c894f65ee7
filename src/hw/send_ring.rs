//! The send ring, which lives in the device and is written through write combining, and its doorbell.

use core::marker::PhantomData;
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
    /// That of the WQE at `next`.
    phase: bool,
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
    ) -> Result<Self> {
        let blocks = usize::from(depth.get()) << usize::from(wide);
        let start = file.map::<Block>(key, offset, (blocks * size_of::<Block>()) as u64, libc::PROT_WRITE)?;
        // SAFETY: the end of what was mapped.
        Ok(Self { start, end: unsafe { start.add(blocks) }, next: start, doorbell, written: 0, phase: false, wide })
    }

    #[inline(always)]
    pub fn written(&self) -> u32 {
        self.written
    }

    /// Comes before a call's first store to the ring, and between a doorbell and the next store. `after_atomic` says
    /// that a lock's atomic instruction has run since the last doorbell.
    #[inline(always)]
    pub fn open(&self, after_atomic: bool) {
        arch::before_write_combining(after_atomic);
    }

    /// Makes the WQE size a constant, if it is `BLOCKS` blocks.
    #[inline(always)]
    pub fn writer<const BLOCKS: usize>(&mut self) -> Option<Writer<'_, BLOCKS>> {
        (BLOCKS == if self.wide { 2 } else { 1 }).then_some(Writer(self))
    }

    /// Hands the WQEs to the device.
    #[inline(always)]
    pub fn publish(&self) {
        let count = self.written as u16;
        arch::flush_write_combining();
        self.doorbell.ring(count.into());
    }

    /// Goes back to where a new queue starts.
    pub fn rewind(&mut self) {
        (self.next, self.written, self.phase) = (self.start, 0, false);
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

/// A ring whose WQEs are `BLOCKS` blocks each. The slots that it gives count as written.
pub struct Writer<'a, const BLOCKS: usize>(&'a mut SendRing);

impl<'a, const BLOCKS: usize> Writer<'a, BLOCKS> {
    #[inline(always)]
    pub fn one(self) -> Slot<'a, BLOCKS> {
        let ring = self.0;
        let slot = Slot { at: ring.next, number: ring.written, phase: ring.phase, ring: PhantomData };
        ring.written = ring.written.wrapping_add(1);
        // SAFETY: a whole WQE lies between `next` and `end`.
        ring.next = unsafe { ring.next.add(BLOCKS) };
        if ring.next == ring.end {
            rarely();
            (ring.next, ring.phase) = (ring.start, !ring.phase);
        }
        slot
    }

    /// A slot for each of `drafts`, unless that would finish the lap.
    #[inline(always)]
    pub fn run<D>(self, drafts: &[[D; BLOCKS]], mut fill: impl FnMut(&[D; BLOCKS], Slot<'a, BLOCKS>)) -> bool {
        let ring = self.0;
        let (mut at, mut number, phase) = (ring.next, ring.written, ring.phase);
        if drafts.len().saturating_mul(size_of::<[Block; BLOCKS]>()) >= ring.end.addr().get() - at.addr().get() {
            return false;
        }
        // SAFETY: that many slots lie between `next` and `end`.
        unsafe {
            (ring.next, ring.written) = (at.add(drafts.len() * BLOCKS), number.wrapping_add(drafts.len() as u32));
            for draft in drafts {
                fill(draft, Slot { at, number, phase, ring: PhantomData });
                (at, number) = (at.add(BLOCKS), number.wrapping_add(1));
            }
        }
        true
    }
}

pub struct Slot<'a, const BLOCKS: usize> {
    at: NonNull<Block>,
    /// How many WQEs came before.
    pub number: u32,
    pub phase: bool,
    ring: PhantomData<&'a SendRing>,
}

impl<const BLOCKS: usize> Slot<'_, BLOCKS> {
    /// Stores a whole WQE, given as a function from index to 8-byte word.
    #[inline(always)]
    pub fn store(self, word: impl Fn(usize) -> u64) {
        for block in 0..BLOCKS {
            // SAFETY: the slot is inside the ring, which is mapped and 8-aligned.
            unsafe { arch::store_block(self.at.add(block).as_ptr().cast(), |index| word(block * 8 + index)) }
        }
    }
}
