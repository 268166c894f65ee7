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
use crate::rarely;
use crate::wire::cqe::{CQE_BYTES, Cqe, Head, PHASE_BYTE, QP_NUMBER_BYTE};

const ENTRY: u64 = CQE_BYTES as u64;

/// How many phase bits share one barrier, at most.
const LOOKAHEAD: u64 = 64;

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
            start: memory.address().wrapping_add(index * ring_bytes as usize),
            offset_mask: ring_bytes - 1,
            bytes: ring_bytes,
            memory: Some(memory.clone()),
            ..CompletionRing::absent()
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
/// One thread at a time calls [`Self::front`]; the other methods are for anyone.
pub struct CompletionRing {
    start: *const u8,
    offset_mask: u64,
    /// A power of two, and so the bit of a position that tells odd laps from even ones.
    bytes: u64,
    consumed: AtomicU64,
    /// The entries before this position are known to be new, and a barrier has followed.
    fenced: AtomicU64,
    memory: Option<Shared<CompletionMemory>>,
}

// SAFETY: `memory` keeps `start` valid, and it is only read.
unsafe impl Send for CompletionRing {}
// SAFETY: as above.
unsafe impl Sync for CompletionRing {}

impl CompletionRing {
    /// Stands in for a ring that the CPU cannot see. It always shows one entry that is nobody's, so polling needs no
    /// test for it until it has found something amiss.
    pub fn absent() -> Self {
        static NOBODYS: [u64; 4] = [1 << (PHASE_BYTE * 8), 0, 0, 0];
        let (consumed, fenced) = Default::default();
        Self { start: NOBODYS.as_ptr().cast(), offset_mask: ENTRY - 1, bytes: ENTRY, consumed, fenced, memory: None }
    }

    pub fn is_absent(&self) -> bool {
        self.memory.is_none()
    }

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
        let mut end = self.fenced.load(Relaxed);
        // The application's pointer may be one that only a GPU can follow, until a poll has shown otherwise.
        if end == 0 && !self.memory.as_ref().is_some_and(|memory| memory.ours) {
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
            let fenced = self.fenced.load(Relaxed);
            if fenced <= end {
                break;
            }
            end = fenced;
        }
        end
    }

    /// The next entries, if the device has written any.
    #[inline(always)]
    pub fn front(&self) -> Option<Run<'_>> {
        let position = self.position();
        let (at, mut fenced) = (self.entry(position), self.fenced.load(Relaxed));
        if position == fenced {
            rarely();
            // One barrier serves all the new entries that follow in this lap.
            let most = || (self.bytes - (position & self.offset_mask)).min(LOOKAHEAD * ENTRY);
            // SAFETY: that is no further than the end of the ring.
            let new = unsafe {
                // Each phase gets a loop of its own.
                if self.phase(position) { new_bytes(at, most, true) } else { new_bytes(at, most, false) }
            }?;
            arch::after_phase();
            fenced = position + new;
            self.fenced.store(fenced, Relaxed);
        }
        Some(Run { ring: self, position, fenced, at })
    }

    #[inline(always)]
    fn entry(&self, position: u64) -> *const u8 {
        self.start.wrapping_add((position & self.offset_mask) as usize)
    }

    #[inline(always)]
    fn phase(&self, position: u64) -> bool {
        position & self.bytes == 0
    }

    #[inline(always)]
    fn is_new(&self, position: u64) -> bool {
        // SAFETY: positions are multiples of the entry size, so the masked one is an entry of this ring.
        let bit = || unsafe { phase_bit(self.entry(position)) };
        // Two tests and a branch that changes once a lap are fewer instructions than a comparison.
        if self.phase(position) { bit() } else { !bit() }
    }
}

/// # Safety
/// `entry` is readable.
#[inline(always)]
unsafe fn phase_bit(entry: *const u8) -> bool {
    // SAFETY: as required of the caller.
    unsafe { entry.add(PHASE_BYTE).read_volatile() & 1 != 0 }
}

/// The length of the run of entries with this phase, up to `most` bytes, if there is one.
///
/// # Safety
/// `most` is a whole number of entries, at least one, that are readable at `first`.
#[inline(always)]
unsafe fn new_bytes(first: *const u8, most: impl FnOnce() -> u64, phase: bool) -> Option<u64> {
    // SAFETY: the offsets are below `most`.
    let is_new = |offset: u64| unsafe { phase_bit(first.add(offset as usize)) } == phase;
    if !is_new(0) {
        return None;
    }
    // Under light load there is just the one.
    let most = most();
    if most == ENTRY || !is_new(ENTRY) {
        return Some(ENTRY);
    }
    rarely();
    let mut bytes = 2 * ENTRY;
    // Nothing overlaps with this loop, because of the barrier, so it is worth unrolling.
    while bytes + 4 * ENTRY <= most
        && is_new(bytes)
        && is_new(bytes + ENTRY)
        && is_new(bytes + 2 * ENTRY)
        && is_new(bytes + 3 * ENTRY)
    {
        bytes += 4 * ENTRY;
    }
    while bytes != most && is_new(bytes) {
        bytes += ENTRY;
    }
    Some(bytes)
}

/// At least one entry that may be read, all in one lap.
pub struct Run<'a> {
    ring: &'a CompletionRing,
    position: u64,
    fenced: u64,
    at: *const u8,
}

impl<'a> Run<'a> {
    #[inline(always)]
    pub fn first(&self) -> Entry<'a> {
        Entry(self.at, PhantomData)
    }

    /// Consumes the first entry, and returns the others, if there are any.
    #[inline(always)]
    pub fn consume_first(self) -> Option<Self> {
        let position = self.position + ENTRY;
        self.ring.consumed.store(position, Relaxed);
        // `>` rather than `!=`, so that a run stays inside the ring even if two threads misuse it.
        (self.fenced > position).then(|| Self { position, at: self.at.wrapping_add(ENTRY as usize), ..self })
    }
}

/// An entry of a live ring, which a barrier has ordered after its phase bit.
#[derive(Clone, Copy)]
pub struct Entry<'a>(*const u8, PhantomData<&'a CompletionRing>);

impl Entry<'_> {
    /// The fields that decide what happens, each read exactly once, whatever the device does meanwhile.
    #[inline(always)]
    pub fn head(self) -> Head {
        // SAFETY: inside the entry, and aligned.
        Head(unsafe { self.0.cast::<u64>().read_volatile() })
    }

    /// For finding a queue, which must then check [`Self::head`]. This load is cheaper than taking the head apart.
    #[inline(always)]
    pub fn qp_hint(self) -> u16 {
        // SAFETY: inside the entry, and aligned.
        unsafe { self.0.add(QP_NUMBER_BYTE).cast::<u16>().read_volatile() }
    }

    /// For the fields that are only passed on. The optimiser loads just those that are used.
    #[inline(always)]
    pub fn copy(self) -> Cqe {
        // SAFETY: the entry is aligned, and any bytes will do.
        unsafe { self.0.cast::<Cqe>().read() }
    }
}
