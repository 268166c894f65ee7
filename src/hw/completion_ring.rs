// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The rings in which the device writes completions.
//!
//! The device writes an entry's phase bit last. The entry is new when that bit matches the lap: 1 on the first, then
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

/// The most entries that share one read barrier.
const LOOKAHEAD: u64 = 64;

/// The memory of all of a CQ's rings.
///
/// # Invariants
/// `start` is 8-aligned. If `mapped_here`, it is a readable mapping of `len` bytes, which this owns. Otherwise it is
/// the application's, and readable for `len` bytes once the application polls. Until an entry has been consumed, it is
/// read only with a [`Polling`].
pub struct CompletionMemory {
    start: NonNull<u64>,
    len: u64,
    mapped_here: bool,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for CompletionMemory {}
// SAFETY: the memory is only read.
unsafe impl Sync for CompletionMemory {}

impl CompletionMemory {
    /// Maps the `len` bytes that the kernel has allocated at `key`.
    pub fn map(file: DeviceFile, key: u64, len: u64) -> Result<Self> {
        Ok(Self { start: file.map(key, 0, len, libc::PROT_READ)?, len, mapped_here: true })
    }

    /// Uses the application's memory. A null or misaligned address gives `None`.
    ///
    /// # Safety
    /// Any other address is readable for `len` bytes, from the application's first poll until it destroys the CQ.
    pub unsafe fn borrow(address: *mut u8, len: u64) -> Option<Self> {
        let start = NonNull::new(address.cast::<u64>()).filter(|start| start.is_aligned())?;
        Some(Self { start, len, mapped_here: false })
    }

    /// Gives the address of the first ring.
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
            consumed: AtomicU64::new(0),
            memory: Some(memory.clone()),
        })
    }
}

impl Drop for CompletionMemory {
    fn drop(&mut self) {
        if self.mapped_here {
            // SAFETY: by the invariant this is the mapping that `map` made, and each ring held a reference to it.
            unsafe { unmap(self.start.cast(), self.len as usize) }
        }
    }
}

/// Shows that the application is polling a CQ, which is its word that the CPU can read a ring that it has lent.
#[derive(Clone, Copy)]
pub struct Polling<'a>(PhantomData<&'a ()>);

impl Polling<'_> {
    /// For the tests of the layers that forbid `unsafe`, whose rings are all mapped.
    #[cfg(test)]
    pub const FOR_A_TEST: Self = Self(PhantomData);

    /// Records the call.
    ///
    /// # Safety
    /// The caller is serving a poll for as long as the result lives, and passes it on with that CQ alone.
    #[inline(always)]
    pub unsafe fn now() -> Self {
        Self(PhantomData)
    }
}

/// The ring of one sub-CQ. A position in it counts bytes since the CQ was created, and never wraps.
///
/// # Invariants
/// `start` is 8-aligned and readable for `bytes` bytes, which `memory` keeps alive unless they are static. `bytes` is
/// a power of two and at least one entry, and `offset_mask` is one less. Every position is a whole number of entries.
pub struct CompletionRing {
    start: *const u8,
    offset_mask: u64,
    /// This is also the bit of a position that tells odd laps from even ones.
    bytes: u64,
    /// The position of the next entry. Only the poller moves it, but others read it without the CQ's lock.
    consumed: AtomicU64,
    memory: Option<Shared<CompletionMemory>>,
}

// SAFETY: the memory at `start` belongs to no thread.
unsafe impl Send for CompletionRing {}
// SAFETY: the memory at `start` is only read.
unsafe impl Sync for CompletionRing {}

/// The poller's own knowledge of a ring, which it keeps behind the CQ's lock.
pub struct Cursor {
    /// The entries before this position have been seen to be new, and a barrier has followed.
    fenced: u64,
}

impl CompletionRing {
    /// Stands in for a ring that the CPU cannot see. It always shows one entry that belongs to no queue, so a poll need
    /// not test for it until it has found something amiss.
    pub fn absent() -> Self {
        static NOBODYS: [u64; 4] = [1 << (PHASE_BYTE * 8), 0, 0, 0];
        let consumed = AtomicU64::new(0);
        Self { start: NOBODYS.as_ptr().cast(), offset_mask: ENTRY - 1, bytes: ENTRY, consumed, memory: None }
    }

    /// Makes the ring's cursor. That is possible only until the ring is shared, so none exists outside the CQ's lock.
    pub fn cursor(&mut self) -> Cursor {
        Cursor { fenced: self.position() }
    }

    /// Tells whether this ring came from [`Self::absent`].
    pub fn is_absent(&self) -> bool {
        self.memory.is_none()
    }

    /// Gives the position of the next entry to poll.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.consumed.load(Relaxed)
    }

    /// Gives the address of [`Self::position`], for a reader in another process.
    pub fn position_address(&self) -> usize {
        self.consumed.as_ptr().addr()
    }

    /// Counts the entries that have been polled since the CQ was created.
    #[inline(always)]
    pub fn entries_consumed(&self) -> u64 {
        self.position() / ENTRY
    }

    /// Tells whether a poll would find nothing. It needs no lock.
    #[inline(always)]
    pub fn is_empty(&self, _: Polling) -> bool {
        !self.is_new(self.position())
    }

    /// Tells whether a poll would find more than one entry. It needs no lock.
    #[inline(always)]
    pub fn has_several(&self, _: Polling) -> bool {
        self.is_new(self.position() + ENTRY)
    }

    /// Finds the position after the last entry that the device has written. It needs no lock.
    pub fn end_of_backlog(&self) -> u64 {
        let mut end = self.position();
        // The application's pointer may be one that only a GPU can follow, until a poll has shown otherwise.
        if end == 0 && !self.memory.as_ref().is_some_and(|memory| memory.mapped_here) {
            return end;
        }
        let limit = end + self.offset_mask;
        while end <= limit {
            if self.is_new(end) {
                end += ENTRY;
                continue;
            }
            // The entry also looks old if a poller has overtaken this scan, and the device has used it again.
            arch::after_phase();
            let consumed = self.position();
            if consumed <= end {
                break;
            }
            end = consumed;
        }
        end
    }

    /// Tells the poller whether [`Self::front`] would give an entry.
    #[inline(always)]
    pub fn has_entry(&self, cursor: &Cursor, polling: Polling) -> bool {
        self.position() < cursor.fenced || !self.is_empty(polling)
    }

    /// Gives the next entry, if the device has written it.
    #[inline(always)]
    pub fn front<'a>(&'a self, cursor: &'a mut Cursor, _: Polling<'a>) -> Option<Front<'a>> {
        let position = self.position();
        let entry = self.entry(position);
        if position >= cursor.fenced {
            rarely();
            // One barrier serves all the new entries that follow in this lap.
            let left = || self.bytes - (position & self.offset_mask);
            // SAFETY: `left` is what remains of the ring. Each phase gets a loop of its own.
            let new = unsafe {
                if self.phase(position) { new_bytes(entry, left, true) } else { new_bytes(entry, left, false) }
            }?;
            arch::after_phase();
            cursor.fenced = position + new;
        }
        Some(Front { ring: self, position, entry: Entry(entry, PhantomData) })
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
        // SAFETY: by the invariant, a masked position is an entry of this ring.
        let bit = || unsafe { phase_bit(self.entry(position)) };
        // Two tests, with a branch that changes once a lap, take fewer instructions than a comparison.
        if self.phase(position) { bit() } else { !bit() }
    }
}

/// # Safety
/// An entry is readable at `entry`.
#[inline(always)]
unsafe fn phase_bit(entry: *const u8) -> bool {
    // SAFETY: the byte is inside the entry.
    unsafe { entry.add(PHASE_BYTE).read_volatile() & 1 != 0 }
}

/// Measures the run of entries at `first` that have this phase, within the next `left` bytes. An empty run gives `None`.
///
/// # Safety
/// `left` gives a whole number of entries, at least one, that are readable at `first`.
#[inline(always)]
unsafe fn new_bytes(first: *const u8, left: impl FnOnce() -> u64, phase: bool) -> Option<u64> {
    // SAFETY: every offset below is less than `left`.
    let is_new = |offset: u64| unsafe { phase_bit(first.add(offset as usize)) } == phase;
    if !is_new(0) {
        return None;
    }
    // Under light load there are one or two: a receive, and the send that answered the last one.
    let left = left();
    if left == ENTRY || !is_new(ENTRY) {
        return Some(ENTRY);
    }
    if left == 2 * ENTRY || !is_new(2 * ENTRY) {
        return Some(2 * ENTRY);
    }
    rarely();
    let (mut bytes, most) = (3 * ENTRY, left.min(LOOKAHEAD * ENTRY));
    // The barrier keeps other work from overlapping with this loop, so it is worth unrolling.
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

/// The next entry of a ring, not yet consumed. It borrows the [`Cursor`], so it cannot be kept past the next poll.
pub struct Front<'a> {
    ring: &'a CompletionRing,
    position: u64,
    entry: Entry<'a>,
}

impl<'a> Front<'a> {
    /// Gives the entry, for reading.
    #[inline(always)]
    pub fn entry(&self) -> Entry<'a> {
        self.entry
    }

    /// Moves the ring on to the entry after this one.
    #[inline(always)]
    pub fn consume(self) {
        self.ring.consumed.store(self.position + ENTRY, Relaxed);
    }
}

/// An entry in a ring, which may be read because a barrier has followed its phase bit. Its bytes are untrusted.
///
/// # Invariants
/// The pointer is 8-aligned, and an entry is readable there during `'a`.
#[derive(Clone, Copy)]
pub struct Entry<'a>(*const u8, PhantomData<&'a CompletionRing>);

impl Entry<'_> {
    /// Reads the fields that decide what happens. It reads them exactly once, whatever the device does meanwhile.
    #[inline(always)]
    pub fn head(self) -> Head {
        // SAFETY: by the invariant, the entry's first word is aligned and readable.
        Head(unsafe { self.0.cast::<u64>().read_volatile() })
    }

    /// Reads the QP number again, which is cheaper than taking the head apart. The queue that is found by it must still
    /// check the [`Self::head`].
    #[inline(always)]
    pub fn qp_hint(self) -> u16 {
        // SAFETY: by the invariant the entry is readable, and the field is inside it and aligned.
        unsafe { self.0.add(QP_NUMBER_BYTE).cast::<u16>().read_volatile() }
    }

    /// Copies the entry, for the fields that are only passed on. The optimiser loads just those that are used.
    #[inline(always)]
    pub fn copy(self) -> Cqe {
        // SAFETY: by the invariant the entry is aligned and readable, and any bytes are a `Cqe`.
        unsafe { self.0.cast::<Cqe>().read() }
    }
}
