// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A completion queue, and all that can be done with one without polling it.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::directory::{Directory, Reader};
use super::ledger::Ledger;
use crate::hw::{CompletionRings, Doorbell};
use crate::mem::sync::fence;
use crate::mem::{Elidable, Lock, Shared};
use crate::wire::cqe;

/// The rings and the doorbell of a CQ. A [`Poller`](super::Poller) takes its completions.
#[repr(C)]
pub struct CompletionQueue {
    pub(super) rings: CompletionRings,
    /// It guards the number of the sub-CQ whose turn it is.
    pub(super) lock: Lock<u16, Elidable>,
    /// The count of events received, as the doorbell wants it.
    events: AtomicU32,
    pub(super) drops_orphans: bool,
    doorbell: Option<Doorbell>,
    pub(super) reader: Reader,
}

impl CompletionQueue {
    /// Builds a CQ for the QPs of `directory`.
    pub fn new(rings: CompletionRings, doorbell: Option<Doorbell>, directory: &Shared<Directory>) -> Self {
        let reader = Reader::new(directory);
        Self { rings, lock: Lock::new(0), events: AtomicU32::new(0), drops_orphans: false, doorbell, reader }
    }

    /// Says whether a poll passes over the entries of a sub-CQ that no work queue uses any more, instead of reporting
    /// them as stale.
    pub fn dropping_orphans(self, drops_orphans: bool) -> Self {
        Self { drops_orphans, ..self }
    }

    /// Gives the rings of the sub-CQs.
    #[inline(always)]
    pub fn rings(&self) -> &CompletionRings {
        &self.rings
    }

    /// Gives the doorbell. A CQ in a dmabuf has none, and one without a channel may have none.
    pub fn doorbell(&self) -> Option<&Doorbell> {
        self.doorbell.as_ref()
    }

    /// Asks the device for an event. Returns whether there is a doorbell to ask with.
    #[must_use]
    pub fn arm(&self) -> bool {
        self.ring_doorbell::<false>(true);
        self.doorbell.is_some()
    }

    /// Notes that the application has received an event.
    pub fn count_event(&self) {
        let _always_ok = self.events.fetch_update(Relaxed, Relaxed, |events| Some(cqe::one_more_event(events)));
    }

    #[inline(always)]
    pub(super) fn ring_doorbell<const ONE_RING: bool>(&self, arm: bool) {
        let Some(doorbell) = &self.doorbell else { return };
        let consumed =
            self.rings.all::<ONE_RING>().iter().fold(0, |sum, ring| ring.entries_consumed().wrapping_add(sum));
        doorbell.ring(cqe::doorbell(consumed as u16, self.events.load(Relaxed), arm));
    }

    /// Counts a work queue that completes to `sub_cq`, and frees what earlier ones have left if it can.
    pub(super) fn join(&self, sub_cq: u16) {
        self.users(sub_cq).map(|users| users.fetch_add(1, Relaxed));
        self.reader.retire(None, || self.is_quiet());
    }

    /// Undoes [`Self::join`]. `met` is the queue's ledger that the poller may be using, whose lane has been closed.
    pub(super) fn leave(&self, sub_cq: u16, met: Option<Shared<Ledger>>) {
        self.users(sub_cq).map(|users| users.fetch_sub(1, Relaxed));
        self.reader.retire(met, || self.is_quiet());
    }

    fn users(&self, sub_cq: u16) -> Option<&AtomicU32> {
        self.rings.all::<false>().get(usize::from(sub_cq)).map(|ring| &ring.users)
    }

    /// Tells whether the poller has let go of every ledger whose lane has been closed. It never waits.
    ///
    /// A real lock that is free shows that. An elided one is marked by a plain store, which this thread may not see yet.
    /// But a poller looks up a ledger only once it has found an entry, and consumes the entry only after that store.
    pub(super) fn is_quiet(&self) -> bool {
        let has_no_entry = || {
            fence(SeqCst);
            self.rings.is_drained()
        };
        (!self.lock.is_elided() || has_no_entry()) && self.lock.synchronise_if_free()
    }
}
