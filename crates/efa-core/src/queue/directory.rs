// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How a CQ's poller finds the ledger that an entry belongs to.
//!
//! ```text
//! Directory, one for a device      Route, one for a QP
//! [QP number] ───────────────────> send lane:    which CQ, signature ──> Ledger
//!                                  receive lane: which CQ, signature ──> Ledger
//! ```
//!
//! The poller takes no lock on the way, and an entry may name any QP at all. So a route is never freed, only reused, and
//! the poller follows a lane to its ledger only if the lane names its own CQ. A lane goes through four states:
//!
//! | State | Set by | Means |
//! |---|---|---|
//! | listed | the QP | The poller has never used the ledger |
//! | met | the poller | It may be using the ledger. Entries from before the ledger's horizon may still be waiting |
//! | trusted | the poller | It is past the horizon, so its fast form may use the lane |
//! | closed | the QP | The queue's entries are stale |

use alloc::boxed::Box;
use core::mem;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::ledger::{Ledger, Side};
use crate::Result;
use crate::mem::sync::{AtomicPtr, AtomicU16, AtomicU64, AtomicUsize};
use crate::mem::{Link, Linked, Lock, Pile, Shared, try_zeroed_slice};
use crate::wire::cqe::Signature;

// The state of a lane that is not closed is its `Reader::id` plus one of these.
const TRUSTED: usize = 0;
const MET: usize = 1;
const LISTED: usize = 2;
const CLOSED: usize = 0;

/// The QPs of one device, by number. Its CQs and QPs share it.
///
/// # Invariants
/// The length of both tables is a power of two. A pointer in `routes` is null or leads to a route of this directory's, and
/// each of those is held by a [`Listing`] or is in `spare` until the directory is dropped.
pub struct Directory {
    routes: Box<[AtomicPtr<Route>]>,
    /// How many incarnations each number has had.
    generations: Box<[AtomicU16]>,
    spare: Lock<Pile<Route>>,
}

impl Directory {
    /// Makes an empty directory for QP numbers that are unique in the bits of `qp_mask`.
    pub fn try_new(qp_mask: u16) -> Result<Shared<Self>> {
        let len = (usize::from(qp_mask) + 1).next_power_of_two();
        Shared::try_new(Self {
            routes: try_zeroed_slice(len)?,
            generations: try_zeroed_slice(len)?,
            spare: Lock::new(Pile::EMPTY),
        })
    }
}

#[repr(C)]
struct Route {
    lanes: [Lane; 2],
    link: Link<Self>,
}

impl Linked for Route {
    fn link(&self) -> &Link<Self> {
        &self.link
    }
}

/// The way to the ledger of one work queue.
#[derive(Default)]
pub(super) struct Lane {
    state: AtomicUsize,
    ledger: AtomicPtr<Ledger>,
    /// The signature of a success in slot 0.
    signature: AtomicU64,
}

impl Lane {
    /// Leads `reader` to `ledger`.
    ///
    /// # Safety
    /// The lane is closed. The ledger stays live until [`Self::close`], and after that until the poller has let go of it.
    pub unsafe fn list(&self, reader: &Reader, ledger: &Ledger, signature: Signature) {
        self.ledger.store(ptr::from_ref(ledger).cast_mut(), Release);
        self.signature.store(signature.0, Release);
        self.state.store(reader.id + LISTED, Release);
    }

    /// Returns whether the poller has met the ledger. If it has, it lets go of it when it next releases its lock or meets
    /// any other ledger.
    pub fn close(&self) -> bool {
        let state = self.state.swap(CLOSED, AcqRel);
        state != CLOSED && state & LISTED == 0
    }

    /// Gives the ledger and the signature if the lane is in `state`, which is one that only the caller sets. The state is
    /// read last. If it still holds then, the lane has not been closed since the caller set it.
    #[inline(always)]
    fn read_if(&self, state: usize) -> Option<(*const Ledger, Signature)> {
        let ledger = self.ledger.load(Acquire);
        let signature = Signature(self.signature.load(Acquire));
        (self.state.load(Relaxed) == state).then_some((ledger, signature))
    }
}

/// A QP's place in its directory.
pub(super) struct Listing {
    directory: Shared<Directory>,
    route: Shared<Route>,
    number: u16,
}

impl Listing {
    /// Takes the place of this number, with both lanes closed. Another thread may still be destroying the QP that had it.
    pub fn try_new(directory: &Shared<Directory>, number: u16) -> Result<Self> {
        let spare = directory.spare.lock().pop();
        let route =
            spare.map_or_else(|| Shared::try_new(Route { lanes: Default::default(), link: Link::new(None) }), Ok)?;
        let this = Self { directory: directory.clone(), route, number };
        this.place_in(&directory.routes).inspect(|place| place.store(Shared::as_ptr(&this.route), Release));
        Ok(this)
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn lane(&self, side: Side) -> &Lane {
        self.route.lane(side)
    }

    /// Counts an incarnation. The result is 1 for the first of this number, and never again.
    pub fn next_generation(&self) -> u16 {
        self.place_in(&self.directory.generations).map_or(0, |generation| {
            let next = generation.load(Relaxed).checked_add(1).unwrap_or(2);
            generation.store(next, Relaxed);
            next
        })
    }

    fn place_in<'a, T>(&self, table: &'a [T]) -> Option<&'a T> {
        table.get(usize::from(self.number) & (table.len() - 1))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if let Some(place) = self.place_in(&self.directory.routes) {
            let _fails_if_taken_over =
                place.compare_exchange(Shared::as_ptr(&self.route), ptr::null_mut(), Relaxed, Relaxed);
        }
        self.directory.spare.lock().push(self.route.clone());
    }
}

impl Route {
    #[inline(always)]
    fn lane(&self, side: Side) -> &Lane {
        let [send, receive] = &self.lanes;
        if side == Side::Send { send } else { receive }
    }
}

/// One CQ's use of a directory.
///
/// # Invariants
/// `routes` is the table of `_directory`, and `mask` is one less than its length. No other reader has the same `id`, which
/// is a multiple of 4 and not 0.
#[repr(C)]
pub(super) struct Reader {
    routes: NonNull<AtomicPtr<Route>>,
    mask: u32,
    id: usize,
    /// How many ledgers the poller has met.
    meetings: AtomicU64,
    retired: Lock<Retired>,
    _directory: Shared<Directory>,
}

// SAFETY: `routes` only borrows from `_directory`, which is `Send` and `Sync`.
unsafe impl Send for Reader {}
// SAFETY: as for `Send`.
unsafe impl Sync for Reader {}

/// The ledgers of destroyed queues that the poller may still be using. Each was met before the count of meetings went
/// above `meetings`, so there are never more than there were queues at one time.
struct Retired {
    ledgers: Pile<Ledger>,
    meetings: u64,
}

impl Reader {
    pub fn new(directory: &Shared<Directory>) -> Self {
        static NEXT_ID: core::sync::atomic::AtomicUsize = core::sync::atomic::AtomicUsize::new(4);
        Self {
            routes: NonNull::from(&*directory.routes).cast(),
            mask: directory.routes.len() as u32 - 1,
            id: NEXT_ID.fetch_add(4, Relaxed),
            meetings: AtomicU64::new(0),
            retired: Lock::new(Retired { ledgers: Pile::EMPTY, meetings: 0 }),
            _directory: directory.clone(),
        }
    }

    /// Gives the ledger and the signature of a trusted lane.
    ///
    /// # Safety
    /// The caller holds the CQ's lock, and uses the ledger only until it releases that or calls [`Self::meet`].
    #[inline(always)]
    pub unsafe fn find(&self, qp_number: u16, side: Side) -> Option<(&Ledger, Signature)> {
        let (ledger, signature) = self.lane(qp_number, side)?.read_if(self.id + TRUSTED)?;
        // SAFETY: the poller has met this ledger and has not let go of it, so the caller of `list` keeps it live.
        Some((unsafe { &*ledger }, signature))
    }

    /// As [`Self::find`], for any lane of this CQ. The lane becomes trusted if its ledger `is_passed`.
    ///
    /// # Safety
    /// As for [`Self::find`].
    pub unsafe fn meet(
        &self,
        qp_number: u16,
        side: Side,
        is_passed: impl FnOnce(&Ledger) -> bool,
    ) -> Option<(&Ledger, Signature)> {
        let lane = self.lane(qp_number, side)?;
        let (listed, met) = (self.id + LISTED, self.id + MET);
        if lane.state.load(Relaxed) == listed && lane.state.compare_exchange(listed, met, AcqRel, Relaxed).is_ok() {
            self.meetings.fetch_add(1, AcqRel);
        }
        let Some((ledger, signature)) = lane.read_if(met) else {
            // SAFETY: the caller makes the same promise.
            return unsafe { self.find(qp_number, side) };
        };
        // SAFETY: as in `find`.
        let ledger = unsafe { &*ledger };
        if is_passed(ledger) {
            let _fails_if_closed = lane.state.compare_exchange(met, self.id + TRUSTED, Relaxed, Relaxed);
        }
        Some((ledger, signature))
    }

    /// Keeps `ledger`, whose lane has been closed, for as long as the poller may be using it. It also frees the
    /// earlier ones that it has let go of. `is_quiet` says that it has let go of all.
    pub fn retire(&self, ledger: Option<Shared<Ledger>>, is_quiet: impl FnOnce() -> bool) {
        let mut retired = self.retired.lock();
        let (meetings, is_quiet) = (self.meetings.fetch_add(0, AcqRel), is_quiet());
        let done_with = (is_quiet || meetings != retired.meetings)
            .then(|| mem::replace(&mut *retired, Retired { ledgers: Pile::EMPTY, meetings }));
        if let (false, Some(ledger)) = (is_quiet, &ledger) {
            retired.ledgers.push(ledger.clone());
        }
        // Freeing can take long, and others spin for this lock.
        drop(retired);
        drop(done_with);
    }

    #[inline(always)]
    fn lane(&self, qp_number: u16, side: Side) -> Option<&Lane> {
        // SAFETY: by the invariant the masked number is inside the table, and by the directory's its routes are live.
        let route =
            unsafe { self.routes.add((u32::from(qp_number) & self.mask) as usize).as_ref().load(Acquire).as_ref() };
        route.map(|route| route.lane(side))
    }
}
