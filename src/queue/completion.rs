// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A completion queue, and all that can be done with one without its lock.

use alloc::boxed::Box;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::directory::{Cache, Directory, Key};
use super::sub_cqs::{Cursors, SubCqs};
use super::{Ledger, Side};
use crate::error::Result;
use crate::hw::{CompletionRing, Doorbell, Polling};
use crate::mem::{SessionLock, Shared};
use crate::rarely;
use crate::wire::cqe;

/// The rings and the doorbell of a CQ, and the work queues that complete to it.
pub struct CompletionQueue {
    pub(super) sub_cqs: SubCqs,
    /// The session's word is a [`PollSession`].
    state: SessionLock<PollState>,
    /// The count of events received, as the doorbell wants it.
    events: AtomicU32,
    doorbell: Option<Doorbell>,
    pub(super) directory: Directory,
}

/// What only the poller uses.
pub struct PollState {
    pub(super) cursors: Cursors,
    pub(super) cache: Cache,
}

/// Where a CQ is between `ibv_start_poll` and `ibv_end_poll`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollSession {
    /// No session is open.
    Closed,
    /// The last step found nothing.
    Drained,
    /// The last step consumed an entry, for which nothing is owed.
    AtEntry,
    /// The last step consumed an entry, whose work queue gets its credit when the application moves on, as with C.
    Owing(Key),
}

impl PollSession {
    #[inline(always)]
    pub(super) fn encode(self) -> u32 {
        match self {
            Self::Closed => 0,
            Self::Drained => 1,
            Self::AtEntry => 2,
            Self::Owing(key) => key.0,
        }
    }

    /// Gives the state that the word of a CQ's lock stands for.
    #[inline(always)]
    pub fn decode(word: u32) -> Self {
        if word & Key::MARK != 0 {
            return Self::Owing(Key(word));
        }
        rarely();
        match word {
            0 => Self::Closed,
            1 => Self::Drained,
            _ => Self::AtEntry,
        }
    }
}

impl CompletionQueue {
    /// Builds a CQ over `rings`, for QP numbers that are unique in the bits of `qp_mask`.
    pub fn try_new(rings: Box<[CompletionRing]>, doorbell: Option<Doorbell>, qp_mask: u16) -> Result<Self> {
        let (sub_cqs, cursors) = SubCqs::try_new(rings)?;
        Ok(Self {
            sub_cqs,
            state: SessionLock::new(PollState { cursors, cache: Cache::try_new(qp_mask)? }),
            events: AtomicU32::new(0),
            doorbell,
            directory: Directory::try_new(qp_mask)?,
        })
    }

    /// Gives the lock, whose guard makes a [`Poller`](super::Poller).
    #[inline(always)]
    pub fn state(&self) -> &SessionLock<PollState> {
        &self.state
    }

    /// Gives the lock while the queue is not shared yet.
    pub fn state_mut(&mut self) -> &mut SessionLock<PollState> {
        &mut self.state
    }

    /// Gives the ring of each sub-CQ.
    pub fn rings(&self) -> &[CompletionRing] {
        self.sub_cqs.rings::<false>()
    }

    /// Gives the doorbell. A CQ in a dmabuf has none, and one without a channel may have none.
    pub fn doorbell(&self) -> Option<&Doorbell> {
        self.doorbell.as_ref()
    }

    /// Routes a work queue's entries to `ledger` from now on. No other reference to the ledger may exist yet.
    ///
    /// `reused` says that an earlier queue may have had this number. The new one has not posted yet, so whatever waits
    /// in the rings now is not its own. Generations alone could not tell: a 64-bit id has no room for one, and where
    /// it starts in a 16-bit id depends on the queue's depth.
    pub fn enrol(&self, side: Side, qp_number: u16, reused: bool, mut ledger: Shared<Ledger>) -> Shared<Ledger> {
        if let Some(fresh) = Shared::get_mut(&mut ledger) {
            let rings = if reused { self.rings() } else { &[] };
            fresh.assign(qp_number, side, rings.iter().map(|ring| (ring.end_of_backlog(), ring.position())));
        }
        let key = Key::new(qp_number, side);
        if self.directory.insert(key, ledger.clone()) {
            self.evict(key);
        }
        ledger
    }

    /// Undoes [`Self::enrol`]. The queue's entries are stale from now on.
    pub(super) fn withdraw(&self, side: Side, ledger: &Shared<Ledger>) {
        let key = Key::new(ledger.qp_number(), side);
        self.directory.remove(key, ledger);
        self.evict(key);
    }

    /// Makes the poller let go of a retired ledger: now if it is certainly not at work, and otherwise later.
    fn evict(&self, key: Key) {
        match self.state.try_lock() {
            Some(mut state) => state.cache.evict_if_retired(key),
            None => self.directory.ask_for_sweep(),
        }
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
        let rings = self.sub_cqs.rings::<ONE_RING>();
        let consumed = rings.iter().fold(0, |sum, ring| ring.entries_consumed().wrapping_add(sum));
        doorbell.ring(cqe::doorbell(consumed as u16, self.events.load(Relaxed), arm));
    }

    /// Tells whether a poll would find nothing. It takes no lock, and most polls end here.
    #[inline(always)]
    pub fn is_empty<const ONE_RING: bool>(&self, polling: Polling) -> bool {
        self.sub_cqs.is_empty::<ONE_RING>(polling)
    }

    /// Tells whether a CQ of one ring has more than one entry. It takes no lock.
    #[inline(always)]
    pub fn has_several(&self, polling: Polling) -> bool {
        self.sub_cqs.rings::<true>().iter().any(|ring| ring.has_several(polling))
    }

    /// Tells whether a session would find nothing. While another is open the answer is no, so that the caller waits
    /// for the lock: some applications end a session that failed to start, and would end the other one.
    #[inline(always)]
    pub fn is_idle<const ONE_RING: bool>(&self, polling: Polling) -> bool {
        self.is_empty::<ONE_RING>(polling) && !self.state.is_taken()
    }

    /// Gives the state of the poll session. Unless it is closed, the session holds the lock.
    #[inline(always)]
    pub fn session(&self) -> PollSession {
        PollSession::decode(self.state.session())
    }

    /// Tells whether the session's state is [`PollSession::Owing`], where that is not expected.
    #[inline(always)]
    pub(super) fn session_owes(&self) -> bool {
        self.state.session() & Key::MARK != 0
    }
}
