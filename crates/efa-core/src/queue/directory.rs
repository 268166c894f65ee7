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
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::{hint, mem};

use super::ledger::{Ledger, Side};
use crate::mem::sync::{AtomicBool, AtomicPtr, AtomicU16, AtomicU64, AtomicUsize};
use crate::mem::{Link, Linked, Lock, Pile, Shared, try_zeroed_slice};
use crate::wire::cqe::Signature;
use crate::{Result, rarely};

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
    /// This lock is also held while `routes` changes.
    spare: Lock<Pile<Route>>,
    /// This lane is always closed.
    nowhere: Lane,
}

impl Directory {
    /// Makes an empty directory for QP numbers that are unique in the bits of `qp_mask`.
    pub fn try_new(qp_mask: u16) -> Result<Shared<Self>> {
        let len = (usize::from(qp_mask) + 1).next_power_of_two();
        Shared::try_new(Self {
            routes: try_zeroed_slice(len)?,
            generations: try_zeroed_slice(len)?,
            spare: Lock::new(Pile::EMPTY),
            nowhere: Lane::default(),
        })
    }
}

#[inline(always)]
fn place_in<T>(table: &[T], qp_number: u16) -> Option<&T> {
    table.get(usize::from(qp_number) & table.len().wrapping_sub(1))
}

#[repr(C)]
struct Route {
    lanes: [Lane; 2],
    link: Link<Self>,
    /// The number of the QP that has the route now.
    number: AtomicU16,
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
        if self.state.load(Relaxed) != state {
            rarely();
            return None;
        }
        Some((ledger, signature))
    }
}

/// A QP's place in its directory.
pub(super) struct Listing {
    directory: Shared<Directory>,
    route: Shared<Route>,
}

impl Listing {
    /// Takes the place of this number, with both lanes closed.
    pub fn try_new(directory: &Shared<Directory>, number: u16) -> Result<Self> {
        let spare = directory.spare.lock().pop();
        let route = match spare {
            Some(route) => route,
            None => {
                Shared::try_new(Route { lanes: Default::default(), link: Link::empty(), number: AtomicU16::new(0) })?
            }
        };
        route.number.store(number, Relaxed);
        let _no_route_is_reused = directory.spare.lock();
        let displaced = place_in(&directory.routes, number).map(|place| place.swap(Shared::as_ptr(&route), Release));
        // The kernel may give a number away while another thread is still destroying the QP that had it. A poller whose
        // `recent` lane is that QP's must not take the new one's entries by it.
        // SAFETY: by the directory's invariant, its routes are live.
        if let Some(displaced) = displaced.and_then(|displaced| unsafe { displaced.as_ref() }) {
            displaced.lanes.iter().for_each(|lane| _ = lane.signature.fetch_or(Signature::IMPOSSIBLE, Relaxed));
        }
        Ok(Self { directory: directory.clone(), route })
    }

    pub fn number(&self) -> u16 {
        self.route.number.load(Relaxed)
    }

    pub fn lane(&self, side: Side) -> &Lane {
        side.of(&self.route.lanes)
    }

    /// Counts an incarnation. The result is 1 for the first of this number, and never again.
    pub fn next_generation(&self) -> u16 {
        place_in(&self.directory.generations, self.number()).map_or(0, |generation| {
            let next = generation.load(Relaxed).checked_add(1).unwrap_or(2);
            generation.store(next, Relaxed);
            next
        })
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut spare = self.directory.spare.lock();
        if let Some(place) = place_in(&self.directory.routes, self.number()) {
            let _fails_if_taken_over =
                place.compare_exchange(Shared::as_ptr(&self.route), ptr::null_mut(), Relaxed, Relaxed);
        }
        spare.push(self.route.clone());
    }
}

/// One CQ's use of a directory.
///
/// # Invariants
/// No other reader has the same `id`, which is a multiple of 4 and not 0. Each of `recent` is `directory`'s `nowhere`, or
/// a lane of one of its routes.
#[repr(C)]
pub(super) struct Reader {
    id: usize,
    /// The lanes of the last send and the last receive, which only the poller uses. Most CQs serve one QP, whose ledger
    /// is then known before an entry has been read. That makes a batch of `ibv_poll_cq` 15% faster. A lane may have been
    /// reused since, which its state and its signature show.
    recent: [AtomicPtr<Lane>; 2],
    recent_numbers: [AtomicU16; 2],
    /// Whether the poller has met a ledger, and so let go of those in `retired`, since the last of them was put there.
    has_met: AtomicBool,
    directory: Shared<Directory>,
    /// The ledgers of destroyed queues that the poller may still be using. It had met each of them before the first was put
    /// here, so there are never more than there were queues at one time.
    retired: Lock<Pile<Ledger>>,
}

impl Reader {
    pub fn new(directory: &Shared<Directory>) -> Self {
        static NEXT_ID: core::sync::atomic::AtomicUsize = core::sync::atomic::AtomicUsize::new(4);
        Self {
            id: NEXT_ID.fetch_add(4, Relaxed),
            recent: [ptr::from_ref(&directory.nowhere).cast_mut(); 2].map(AtomicPtr::new),
            recent_numbers: Default::default(),
            has_met: AtomicBool::new(false),
            directory: directory.clone(),
            retired: Lock::new(Pile::EMPTY),
        }
    }

    /// Gives the ledger and the signature of a trusted lane.
    ///
    /// # Safety
    /// The caller holds the CQ's lock, and uses the ledger only until it releases that or calls [`Self::meet`].
    #[inline(always)]
    pub unsafe fn find(&self, qp_number: u16, side: Side) -> Option<(&Ledger, Signature)> {
        let lane = if side.of(&self.recent_numbers).load(Relaxed) == qp_number {
            // SAFETY: by the invariants, this lane lives as long as the directory.
            unsafe { &*side.of(&self.recent).load(Relaxed) }
        } else {
            rarely();
            self.look_up(qp_number, side)?
        };
        let (ledger, signature) = lane.read_if(self.id + TRUSTED)?;
        // SAFETY: the poller has met this ledger and has not let go of it, so the caller of `list` keeps it live.
        let ledger = unsafe {
            hint::assert_unchecked(!ledger.is_null());
            &*ledger
        };
        Some((ledger, signature))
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
        let lane = self.look_up(qp_number, side)?;
        let (listed, met) = (self.id + LISTED, self.id + MET);
        if lane.state.load(Relaxed) == listed && lane.state.compare_exchange(listed, met, AcqRel, Relaxed).is_ok() {
            self.has_met.swap(true, AcqRel);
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
        let (has_met, is_quiet) = (self.has_met.swap(false, AcqRel), is_quiet());
        let done_with = (is_quiet || has_met).then(|| mem::replace(&mut *retired, Pile::EMPTY));
        if let (false, Some(ledger)) = (is_quiet, &ledger) {
            retired.push(ledger.clone());
        }
        // Freeing can take long, and others spin for this lock.
        drop(retired);
        drop(done_with);
    }

    #[inline(always)]
    fn look_up(&self, qp_number: u16, side: Side) -> Option<&Lane> {
        // SAFETY: by the directory's invariant, its routes are live.
        let route = unsafe { place_in(&self.directory.routes, qp_number)?.load(Acquire).as_ref() }?;
        let lane = side.of(&route.lanes);
        side.of(&self.recent).store(ptr::from_ref(lane).cast_mut(), Relaxed);
        side.of(&self.recent_numbers).store(qp_number, Relaxed);
        Some(lane)
    }
}
