//! The send ring, which lives in the device and is written through write combining, and its doorbell.

use core::marker::PhantomData;
use core::num::NonZeroU16;
use core::ptr::NonNull;

use super::mapping::unmap;
use super::{DeviceFile, Doorbell, arch};
use crate::error::Result;
use crate::rarely;
use crate::wire::wqe::Control;

/// 64 bytes: a narrow WQE, or half of a wide one.
type Block = [u64; 8];

/// `next` lies between `start` and `end`.
pub struct SendRing {
    start: NonNull<Block>,
    end: NonNull<Block>,
    next: NonNull<Block>,
    doorbell: Doorbell,
    /// WQEs written, ever.
    written: u64,
    /// That of this lap.
    control: Control,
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
        let end = unsafe { start.add(blocks) };
        Ok(Self { start, end, next: start, doorbell, written: 0, control: Control::FIRST_LAP })
    }

    #[inline(always)]
    pub fn written(&self) -> u64 {
        self.written
    }

    /// Comes before a call's first store to the ring, and between a doorbell and the next store. `after_atomic` says
    /// that a lock's atomic instruction has run since the last doorbell.
    #[inline(always)]
    pub fn open(after_atomic: bool) {
        arch::before_write_combining(after_atomic);
    }

    /// For WQEs of `BLOCKS` blocks. `None` only if the whole ring is smaller than that.
    #[inline(always)]
    pub fn writer<const BLOCKS: usize>(&mut self) -> Option<Writer<'_, BLOCKS>> {
        if self.writer_in_lap::<BLOCKS>().is_none() {
            rarely();
            (self.next, self.control) = (self.start, self.control.next_lap());
        }
        self.writer_in_lap()
    }

    /// `None` at the end of a lap.
    #[inline(always)]
    pub fn writer_in_lap<const BLOCKS: usize>(&mut self) -> Option<Writer<'_, BLOCKS>> {
        (self.next.as_ptr().wrapping_add(BLOCKS) <= self.end.as_ptr()).then_some(Writer(self))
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
        (self.next, self.written, self.control) = (self.start, 0, Control::FIRST_LAP);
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

/// A ring with room for at least one more WQE of `BLOCKS` blocks in this lap.
pub struct Writer<'a, const BLOCKS: usize>(&'a mut SendRing);

impl<'a, const BLOCKS: usize> Writer<'a, BLOCKS> {
    /// The slot counts as written.
    #[inline(always)]
    pub fn one(self) -> Slot<'a, BLOCKS> {
        let ring = self.0;
        let slot = Slot { at: ring.next, number: ring.written, control: ring.control, ring: PhantomData };
        // SAFETY: a whole WQE lies between `next` and `end`.
        (ring.next, ring.written) = (unsafe { ring.next.add(BLOCKS) }, ring.written + 1);
        slot
    }

    /// How many slots are left in this lap.
    #[inline(always)]
    pub fn room(&self) -> usize {
        (self.0.end.addr().get() - self.0.next.addr().get()) / size_of::<[Block; BLOCKS]>()
    }

    /// Offers `fill` up to `most` slots of this lap, each with its index, until it declines one. The others count as
    /// written.
    #[inline(always)]
    pub fn run(self, most: usize, mut fill: impl FnMut(usize, Slot<'a, BLOCKS>) -> bool) {
        let (count, ring) = (most.min(self.room()), self.0);
        let (mut at, mut number, control) = (ring.next, ring.written, ring.control);
        for index in 0..count {
            if !fill(index, Slot { at, number, control, ring: PhantomData }) {
                break;
            }
            // SAFETY: `count` slots lie between `next` and `end`.
            (at, number) = (unsafe { at.add(BLOCKS) }, number + 1);
        }
        (ring.next, ring.written) = (at, number);
    }
}

pub struct Slot<'a, const BLOCKS: usize> {
    at: NonNull<Block>,
    /// How many WQEs came before.
    pub number: u64,
    pub control: Control,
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
