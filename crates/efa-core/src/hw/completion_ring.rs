// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The rings in which the device writes completions.
//!
//! The device writes an entry's phase bit last. The entry is new when that bit matches the lap: 1 on the first, then
//! alternating. Nothing else of it may be read until a barrier has followed the read of that bit.

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::ptr;
use core::slice;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{DeviceMemory, InDmabuf, Readable, arch};
use crate::mem::sync::AtomicU64;
use crate::mem::{Shared, try_slice};
use crate::wire::cqe::{CQE_BYTES, Cqe, Head, PHASE_BYTE};
use crate::{Error, Result, rarely};

const ENTRY: u64 = CQE_BYTES as u64;

/// The rings of one CQ: one for each sub-CQ. Only a [`Poller`](crate::queue::Poller) can consume their entries:
///
/// ```compile_fail,E0624
/// # use efa_core::hw::CompletionRings;
/// CompletionRings::unmapped(1, core::ptr::null_mut()).unwrap().front::<true>(0);
/// ```
///
/// # Invariants
/// The memory in `backing` holds every ring that is not a stand-in. If it is `in_dmabuf`, it is readable only once the
/// application polls.
#[repr(C)]
pub struct CompletionRings {
    /// Most CQs have one ring, in the kernel's memory. That is kept here, where it takes no indirection to reach. For any
    /// other CQ this is a stand-in, and `backing` has the rings.
    only: CompletionRing,
    backing: Backing,
}

enum Backing {
    One(DeviceMemory<Readable>),
    Several(Shared<Several>),
}

struct Several {
    rings: Box<[CompletionRing]>,
    /// This is `None` if the CPU cannot see the rings.
    memory: Option<DeviceMemory<Readable>>,
    in_dmabuf: bool,
    /// The address of the first ring. If there is no `memory`, it is only the application's word.
    address: usize,
}

impl CompletionRings {
    /// Cuts memory that the kernel has allocated into `count` rings of `depth` entries.
    pub fn new(memory: DeviceMemory<Readable>, count: u16, depth: u32) -> Result<Self> {
        Self::cut(memory, false, count, depth)
    }

    /// As [`Self::new`], for rings in a dmabuf.
    pub fn in_dmabuf(memory: DeviceMemory<InDmabuf>, count: u16, depth: u32) -> Result<Self> {
        Self::cut(memory.into_readable(), true, count, depth)
    }

    /// Stands in for `count` rings that the CPU cannot see. `address` is only given back by [`Self::address`].
    pub fn unmapped(count: u16, address: *mut u8) -> Result<Self> {
        let rings = try_slice(count.max(1).into(), |_| CompletionRing::stand_in())?;
        Self::of_several(Several { rings, memory: None, in_dmabuf: true, address: address.expose_provenance() })
    }

    fn of_several(several: Several) -> Result<Self> {
        Ok(Self { only: CompletionRing::stand_in(), backing: Backing::Several(Shared::try_new(several)?) })
    }

    fn cut(memory: DeviceMemory<Readable>, in_dmabuf: bool, count: u16, depth: u32) -> Result<Self> {
        if count == 0 || !depth.is_power_of_two() || depth > u32::MAX / CQE_BYTES {
            return Err(Error::BadMemory("a CQ needs at least one ring, whose depth is a power of two below 2^27"));
        }
        let bytes = u64::from(depth) * ENTRY;
        memory.require::<Cqe>(bytes * u64::from(count), "the CQ's memory is misaligned, or too small for its depth")?;
        let ring = |index| CompletionRing::new(memory.address().wrapping_add(index * bytes as usize), bytes);
        if count == 1 && !in_dmabuf {
            return Ok(Self { only: ring(0), backing: Backing::One(memory) });
        }
        let (rings, address) = (try_slice(count.into(), ring)?, memory.address().expose_provenance());
        Self::of_several(Several { rings, memory: Some(memory), in_dmabuf, address })
    }

    #[inline(always)]
    fn several(&self) -> Option<&Several> {
        match &self.backing {
            Backing::One(_) => None,
            Backing::Several(several) => Some(several),
        }
    }

    /// Tells whether the `ONE_RING` instances of the polling functions suit this CQ. The others suit any.
    #[inline(always)]
    pub fn is_one_ring(&self) -> bool {
        self.several().is_none()
    }

    /// Gives the address of the first ring.
    pub fn address(&self) -> *mut u8 {
        match &self.backing {
            Backing::One(memory) => memory.address(),
            Backing::Several(several) => ptr::with_exposed_provenance_mut(several.address),
        }
    }

    /// For a reader in another process, gives the address of an array with four `u64`s for each ring, or 0 if the rings are
    /// unmapped. The first is the ring's address, and the third is 32 times the entries consumed, or one more.
    pub fn states_address(&self) -> usize {
        if self.is_mapped() { self.all::<false>().as_ptr().addr() } else { 0 }
    }

    fn is_in_dmabuf(&self) -> bool {
        self.several().is_some_and(|several| several.in_dmabuf)
    }

    pub(crate) fn is_mapped(&self) -> bool {
        self.several().is_none_or(|several| several.memory.is_some())
    }

    #[inline(always)]
    pub(crate) fn all<const ONE_RING: bool>(&self) -> &[CompletionRing] {
        self.several().filter(|_| !ONE_RING).map_or(slice::from_ref(&self.only), |several| &several.rings)
    }

    /// Tells whether no ring has an entry. It needs no lock.
    ///
    /// # Safety
    /// The application is polling.
    #[inline(always)]
    pub(crate) unsafe fn is_empty<const ONE_RING: bool>(&self) -> bool {
        self.all::<ONE_RING>().iter().all(|ring| !ring.is_new(ring.position()))
    }

    /// Tells whether a CQ of one ring has more than one entry. It needs no lock.
    #[inline(always)]
    pub fn has_several(&self) -> bool {
        self.only.is_new(self.only.after(self.only.position()))
    }

    /// Starts fetching the `COUNT` entries after the next one, in a CQ of one ring. The device leaves its entries in no
    /// cache, and a poll would otherwise wait for each line in turn. It doubles the speed of a cold poll of 16.
    #[inline(always)]
    pub fn prefetch<const COUNT: usize>(&self) {
        let next = self.only.entry(self.only.position());
        (1..=COUNT).step_by(2).for_each(|entries| arch::prefetch(next.wrapping_add(entries * ENTRY as usize)));
    }

    /// For each ring, finds the position after the last entry that the device has written. It needs no lock.
    pub(crate) fn ends(&self) -> impl Iterator<Item = u64> {
        let is_readable = |ring: &CompletionRing| !self.is_in_dmabuf() || ring.position() != 0;
        self.all::<false>().iter().map(move |ring| if is_readable(ring) { ring.end() } else { 0 })
    }

    /// Tells whether the poller has certainly consumed all that the device has written. It needs no lock.
    pub(crate) fn is_drained(&self) -> bool {
        let is_drained = |ring: &CompletionRing| {
            let position = ring.consumed.load(Acquire);
            ring.end_from(position, position) == position
        };
        !self.is_in_dmabuf() && self.all::<false>().iter().all(is_drained)
    }

    /// Finds the next entry. The rings take turns, so that none starves, and `turn` says which to look at first.
    ///
    /// # Safety
    /// The application is polling.
    #[inline(always)]
    pub(crate) unsafe fn front<const ONE_RING: bool>(&self, turn: u16) -> Option<Front<'_>> {
        let Some(several) = self.several().filter(|_| !ONE_RING) else { return self.only.front(0, false) };
        let mut sub_cq = usize::from(turn);
        loop {
            if let Some(front) = several.rings.get(sub_cq)?.front(sub_cq, several.in_dmabuf) {
                return Some(front);
            }
            sub_cq = self.after(sub_cq);
            if sub_cq == turn.into() {
                return None;
            }
        }
    }

    /// Gives the sub-CQ whose turn follows that of `sub_cq`.
    #[inline(always)]
    pub(crate) fn after(&self, sub_cq: usize) -> usize {
        if sub_cq + 1 < self.all::<false>().len() { sub_cq + 1 } else { 0 }
    }
}

/// The ring of one sub-CQ. A position in it counts bytes since the CQ was created, and never wraps. Its lowest bit is
/// spare, and holds the phase that an *old* entry has there, so one `xor` tells whether the entry is new.
///
/// # Invariants
/// `start` is 8-aligned, and has `offset_mask + ENTRY` bytes that its [`CompletionRings`] keeps alive, or that are static.
/// That is a power of two. [`CompletionRings::states_address`] promises the order of the fields.
#[repr(C)]
pub(crate) struct CompletionRing {
    start: *const u8,
    offset_mask: u32,
    /// How many work queues complete to this ring.
    pub users: AtomicU32,
    /// The position of the next entry. Only the poller moves it, but others read it without the CQ's lock.
    consumed: AtomicU64,
    /// The furthest that [`Self::end`] has looked, so that resetting many QPs reads a backlog only once.
    scanned: core::sync::atomic::AtomicU64,
}

// SAFETY: the memory at `start` belongs to no thread.
unsafe impl Send for CompletionRing {}
// SAFETY: the memory at `start` is only read.
unsafe impl Sync for CompletionRing {}

impl CompletionRing {
    fn new(start: *const u8, bytes: u64) -> Self {
        Self {
            users: AtomicU32::new(0),
            start,
            offset_mask: (bytes - ENTRY) as u32,
            consumed: AtomicU64::new(0),
            scanned: 0.into(),
        }
    }

    /// Makes a ring that always shows one entry, which belongs to no queue. A poll's fast form gives up at such an entry,
    /// and so needs no test of its own for a CQ that it does not suit.
    fn stand_in() -> Self {
        static NOBODYS: [u64; 4] = [1 << (PHASE_BYTE * 8), 0, 0, 0];
        Self::new(NOBODYS.as_ptr().cast(), ENTRY)
    }

    /// Gives the position of the next entry to poll.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.consumed.load(Relaxed)
    }

    /// Counts the entries that have been polled since the CQ was created.
    #[inline(always)]
    pub fn entries_consumed(&self) -> u64 {
        self.position() / ENTRY
    }

    fn end(&self) -> u64 {
        let position = self.position();
        let end = self.end_from(position.max(self.scanned.load(Relaxed)), position + u64::from(self.offset_mask));
        self.scanned.fetch_max(end, Relaxed);
        end
    }

    /// Looks for the end of the entries at `first`, and goes no further than the one at `last`.
    fn end_from(&self, first: u64, last: u64) -> u64 {
        let mut end = first;
        while end / ENTRY <= last / ENTRY {
            if self.is_new(end) {
                end = self.after(end);
                continue;
            }
            // The entry also looks old if a poller has overtaken this scan, and the device has used it again.
            arch::after_phase(true);
            let consumed = self.position();
            if consumed <= end {
                break;
            }
            end = consumed;
        }
        end
    }

    #[inline(always)]
    fn front(&self, sub_cq: usize, in_dmabuf: bool) -> Option<Front<'_>> {
        let position = self.position();
        let entry = Entry(self.entry(position), PhantomData);
        self.is_new(position).then(|| {
            arch::after_phase(in_dmabuf);
            Front { ring: self, sub_cq, position, entry }
        })
    }

    #[inline(always)]
    fn entry(&self, position: u64) -> *const u8 {
        self.start.wrapping_add((position as u32 & self.offset_mask) as usize)
    }

    #[inline(always)]
    fn is_new(&self, position: u64) -> bool {
        // SAFETY: by the invariant, a masked position is an entry of this ring.
        (unsafe { self.entry(position).add(PHASE_BYTE).read_volatile() } ^ position as u8) & 1 != 0
    }

    #[inline(always)]
    fn after(&self, position: u64) -> u64 {
        let next = position + ENTRY;
        if next as u32 & self.offset_mask == 0 {
            rarely();
            return next ^ 1;
        }
        next
    }
}

/// The next entry of a ring, not yet consumed.
pub(crate) struct Front<'a> {
    pub ring: &'a CompletionRing,
    pub sub_cq: usize,
    pub position: u64,
    pub entry: Entry<'a>,
}

impl Front<'_> {
    /// Moves the ring on to the entry after this one.
    #[inline(always)]
    pub fn consume(self) {
        self.ring.consumed.store(self.ring.after(self.position), Release);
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
    pub(crate) fn head(self) -> Head {
        // SAFETY: by the invariant, the entry's first word is aligned and readable.
        Head(unsafe { self.0.cast::<u64>().read_volatile() })
    }

    /// As [`CompletionRings::prefetch`], for a caller that takes one entry at a time. A few calls, on entries in a row,
    /// cover the next 16.
    #[inline(always)]
    pub fn prefetch_later(self) {
        for entries in [3, 9, 15] {
            arch::prefetch(self.0.wrapping_add(entries * ENTRY as usize));
        }
    }

    /// Copies the entry, for the fields that are only passed on. The optimiser loads just those that are used.
    #[inline(always)]
    pub fn copy(self) -> Cqe {
        // SAFETY: by the invariant the entry is aligned and readable, and any bytes are a `Cqe`.
        unsafe { self.0.cast::<Cqe>().read() }
    }
}
