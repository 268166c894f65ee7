//! The send ring, which lives in the device and is written through write combining, and its doorbell.

use core::marker::PhantomData;
use core::num::NonZeroU16;
use core::ptr::NonNull;

use super::mapping::unmap;
use super::{DeviceFile, Doorbell, arch};
use crate::error::Result;

/// 64 bytes: a narrow WQE, or half of a wide one.
type Block = [u64; 8];

pub struct SendRing {
    start: NonNull<Block>,
    doorbell: Doorbell,
    /// A power of two.
    depth: u32,
    /// WQEs written, ever. It gives the next slot, its phase, and the doorbell's value.
    written: u32,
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
        let depth = depth.get().into();
        let start = file.map(key, offset, ring_bytes(depth, wide) as u64, libc::PROT_WRITE)?;
        Ok(Self { start, doorbell, depth, written: 0, wide })
    }

    #[inline(always)]
    pub fn depth(&self) -> u32 {
        self.depth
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

    /// The next slots, up to `at_most` and no further than the end of the lap, so that they need no other check.
    #[inline(always)]
    pub fn run(&self, at_most: u32) -> AnyRun<'_> {
        let index = self.written & (self.depth - 1);
        let (len, phase) = (at_most.min(self.depth - index) as usize, self.written & self.depth != 0);
        let first = |blocks| self.start.as_ptr().wrapping_add(index as usize * blocks);
        if self.wide {
            AnyRun::Wide(Run { first: first(2), len, phase, ring: PhantomData })
        } else {
            AnyRun::Narrow(Run { first: first(1), len, phase, ring: PhantomData })
        }
    }

    /// Moves past the slots of a run that were stored to.
    #[inline(always)]
    pub fn advance(&mut self, wqes: u32) {
        self.written = self.written.wrapping_add(wqes);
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
        self.written = 0;
    }

    pub fn addresses(&self) -> (*mut u8, *mut u32) {
        (self.start.as_ptr().cast(), self.doorbell.address())
    }
}

fn ring_bytes(depth: u32, wide: bool) -> usize {
    (depth as usize * size_of::<Block>()) << usize::from(wide)
}

impl Drop for SendRing {
    fn drop(&mut self) {
        // SAFETY: mapped in `map`.
        unsafe { unmap(self.start, ring_bytes(self.depth, self.wide)) }
    }
}

/// Makes the WQE size a constant.
pub enum AnyRun<'a> {
    Narrow(Run<'a, 1>),
    Wide(Run<'a, 2>),
}

/// Consecutive slots of one lap, each of `BLOCKS` blocks.
pub struct Run<'a, const BLOCKS: usize> {
    first: *mut Block,
    len: usize,
    pub phase: bool,
    ring: PhantomData<&'a SendRing>,
}

impl<'a, const BLOCKS: usize> Run<'a, BLOCKS> {
    #[inline(always)]
    pub fn slots(&self) -> impl ExactSizeIterator<Item = Slot<'a, BLOCKS>> + use<'a, BLOCKS> {
        let first = self.first;
        (0..self.len).map(move |index| Slot(first.wrapping_add(index * BLOCKS), PhantomData))
    }
}

pub struct Slot<'a, const BLOCKS: usize>(*mut Block, PhantomData<&'a SendRing>);

impl<const BLOCKS: usize> Slot<'_, BLOCKS> {
    /// Stores a whole WQE, given as a function from index to 8-byte word.
    #[inline(always)]
    pub fn store(self, word: impl Fn(usize) -> u64) {
        for block in 0..BLOCKS {
            // SAFETY: the slot is inside the ring, which is mapped and 8-aligned.
            unsafe { arch::store_block(self.0.add(block).cast(), |index| word(block * 8 + index)) }
        }
    }
}
