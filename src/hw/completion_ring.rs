//! The rings in which the device writes completions.
//!
//! An entry is new when its phase bit, which the device writes last, matches the lap: 1 on the first, then
//! alternating. Nothing else of it may be read until a barrier has followed the read of that bit.

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use super::mapping::unmap;
use super::{DeviceFile, arch};
use crate::error::{Error, Result};
use crate::mem::{Shared, try_slice};
use crate::wire::cqe::{CQE_BYTES, PHASE_BYTE};

const ENTRY: u64 = CQE_BYTES as u64;

/// How many phase bits share one barrier, at most.
const LOOKAHEAD: u64 = 16;

/// The memory of all of a CQ's rings.
pub struct CompletionMemory {
    start: NonNull<u64>,
    len: u64,
    /// Otherwise the application's.
    ours: bool,
}

// SAFETY: the memory is only read.
unsafe impl Send for CompletionMemory {}
// SAFETY: as above.
unsafe impl Sync for CompletionMemory {}

impl CompletionMemory {
    pub fn map(file: DeviceFile, key: u64, len: u64) -> Result<Self> {
        Ok(Self { start: file.map(key, 0, len, libc::PROT_READ)?, len, ours: true })
    }

    /// `None` if the address is null or misaligned.
    ///
    /// # Safety
    /// Otherwise, from the first poll until the CQ is destroyed, it is readable for `len` bytes.
    pub unsafe fn borrow(address: *mut u8, len: u64) -> Option<Self> {
        let start = NonNull::new(address.cast::<u64>()).filter(|start| start.is_aligned())?;
        Some(Self { start, len, ours: false })
    }

    pub fn address(&self) -> *mut u8 {
        self.start.as_ptr().cast()
    }

    /// Cuts the memory into `count` rings of `depth` entries.
    pub fn into_rings(self, count: u16, depth: u32) -> Result<Box<[CompletionRing]>> {
        let ring_bytes = u64::from(depth) * ENTRY;
        if !depth.is_power_of_two() || ring_bytes * u64::from(count) > self.len {
            return Err(Error::bad_reply("the kernel gave a CQ depth that does not fit its memory", depth.into()));
        }
        let memory = Shared::try_new(self)?;
        try_slice(count.into(), |index| CompletionRing {
            start: memory.start.as_ptr().cast::<u8>().wrapping_add(index * ring_bytes as usize),
            offset_mask: ring_bytes - 1,
            lap_shift: ring_bytes.trailing_zeros(),
            consumed: AtomicU64::new(0),
            fenced: AtomicU64::new(0),
            memory: memory.clone(),
        })
    }
}

impl Drop for CompletionMemory {
    fn drop(&mut self) {
        if self.ours {
            // SAFETY: mapped in `map`, and the last ring is gone.
            unsafe { unmap(self.start, self.len as usize) }
        }
    }
}

/// One sub-CQ. A position counts bytes since the CQ was created, and never wraps.
///
/// One thread at a time calls [`Self::pop`]; the other methods are for anyone.
pub struct CompletionRing {
    start: *const u8,
    offset_mask: u64,
    lap_shift: u32,
    consumed: AtomicU64,
    /// The entries before this position are known to be new, and a barrier has followed.
    fenced: AtomicU64,
    memory: Shared<CompletionMemory>,
}

// SAFETY: `memory` keeps `start` valid, and it is only read.
unsafe impl Send for CompletionRing {}
// SAFETY: as above.
unsafe impl Sync for CompletionRing {}

impl CompletionRing {
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.consumed.load(Relaxed)
    }

    #[inline(always)]
    pub fn entries_consumed(&self) -> u64 {
        self.position() / ENTRY
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.is_new(self.position())
    }

    /// The position after the last entry that the device has written, if the ring may be read unasked.
    pub fn end_of_backlog(&self) -> u64 {
        let mut end = self.position();
        // The application's pointer may be one that only a GPU can follow, until a poll has shown otherwise.
        if !self.memory.ours && end == 0 {
            return end;
        }
        let limit = end + self.offset_mask;
        while end <= limit {
            if self.is_new(end) {
                end += ENTRY;
                continue;
            }
            // A poller may have overtaken the scan, and the device reused the entry.
            arch::after_phase();
            let consumed = self.position();
            if consumed <= end {
                break;
            }
            end = consumed;
        }
        end
    }

    /// Consumes the next entry.
    #[inline(always)]
    pub fn pop(&self) -> Option<Entry<'_>> {
        let position = self.position();
        if position == self.fenced.load(Relaxed) {
            if !self.is_new(position) {
                return None;
            }
            self.fence_run_from(position);
        }
        self.consumed.store(position + ENTRY, Relaxed);
        Some(Entry { at: self.entry(position), ring: PhantomData })
    }

    /// Finds how many new entries follow the new one at `position`, so that one barrier serves them all.
    #[inline(always)]
    fn fence_run_from(&self, position: u64) {
        let limit = position + LOOKAHEAD * ENTRY;
        let mut end = position + ENTRY;
        while self.is_new(end) {
            end += ENTRY;
            if end == limit {
                break;
            }
        }
        arch::after_phase();
        self.fenced.store(end, Relaxed);
    }

    #[inline(always)]
    fn entry(&self, position: u64) -> *const u8 {
        self.start.wrapping_add((position & self.offset_mask) as usize)
    }

    #[inline(always)]
    fn is_new(&self, position: u64) -> bool {
        // SAFETY: positions are multiples of the entry size, so the masked one is an entry of this ring.
        let flags = unsafe { self.entry(position).add(PHASE_BYTE).read_volatile() };
        (flags ^ position.wrapping_shr(self.lap_shift) as u8) & 1 != 0
    }
}

/// An entry that may be read. The device could still change it, so read each word once.
pub struct Entry<'a> {
    at: *const u8,
    ring: PhantomData<&'a CompletionRing>,
}

impl Entry<'_> {
    /// Half `HALF` of the entry.
    #[inline(always)]
    pub fn half<const HALF: usize>(&self) -> [u64; 2] {
        const { assert!(HALF < 2) };
        // SAFETY: inside an aligned entry of a live ring.
        [0, 1].map(|word| unsafe { self.at.cast::<u64>().add(HALF * 2 + word).read_volatile() })
    }
}
