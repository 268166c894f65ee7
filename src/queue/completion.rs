//! Polling a completion queue.
//!
//! An entry is untrusted. It counts only if it names a queue that is enrolled here, was written in that queue's
//! present life, and answers a request in flight. Any other is stale: consumed, reported, and credited to nobody.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU64};

use super::ledger::SharedLedger;
use super::{Ledger, Side};
use crate::error::Result;
use crate::hw::{CompletionRing, Doorbell, Entry};
use crate::mem::{Directory, Found, OneThread, Reader, Shared};
use crate::rarely;
use crate::wire::cqe::{self, Cqe, CqeTail};

/// The fields that a poller changes are atomic because others read them without the lock.
pub struct CompletionQueue {
    /// The sub-CQ, where there is exactly one.
    only: Option<CompletionRing>,
    /// The sub-CQs otherwise: none if the CPU cannot see them.
    several: Box<[CompletionRing]>,
    ledgers: Directory<Ledger>,
    doorbell: Option<Doorbell>,
    /// A copy of the session's entry. It outlasts the session, because applications read it afterwards.
    current: [AtomicU64; 4],
    /// The sub-CQ to look at first, so that none starves.
    turn: AtomicU16,
    events: AtomicU8,
    session: AtomicU8,
}

// Values of `session`.
const CLOSED: u8 = 0;
/// Open, and its last step consumed an entry.
const AT_ENTRY: u8 = 1;
/// Open, and its last step found nothing.
const DRAINED: u8 = 2;

/// Why a poll gave no completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    Empty,
    Stale {
        qp_number: u16,
    },
    /// The ring is in memory that the CPU cannot see.
    Unmapped,
}

pub struct Completion<'a> {
    pub wr_id: u64,
    pub cqe: Cqe,
    entry: Entry<'a>,
}

impl Completion<'_> {
    #[inline(always)]
    pub fn tail(&self) -> CqeTail {
        CqeTail(self.entry.half::<1>())
    }
}

/// A ledger that its CQ knows.
pub struct Enrolment(SharedLedger);

impl Enrolment {
    pub fn into_ledger(self) -> SharedLedger {
        self.0
    }
}

impl CompletionQueue {
    /// QP numbers are unique in the bits of `qp_mask`.
    pub fn try_new(
        rings: Box<[CompletionRing]>,
        doorbell: Option<Doorbell>,
        qp_mask: u16,
        promise: Option<OneThread>,
    ) -> Result<Self> {
        let (only, several) = match Box::<[CompletionRing; 1]>::try_from(rings).map(|only| *only) {
            Ok([only]) => (Some(only), Box::default()),
            Err(several) => (None, several),
        };
        Ok(Self {
            only,
            several,
            ledgers: Directory::try_new(qp_mask, promise)?,
            doorbell,
            current: Default::default(),
            turn: AtomicU16::new(0),
            events: AtomicU8::new(0),
            session: AtomicU8::new(CLOSED),
        })
    }

    fn rings(&self) -> &[CompletionRing] {
        if self.only.is_some() { self.only.as_slice() } else { &self.several }
    }

    pub fn sub_cqs(&self) -> usize {
        self.rings().len()
    }

    pub fn doorbell(&self) -> Option<&Doorbell> {
        self.doorbell.as_ref()
    }

    /// Routes a queue's entries to `ledger` from now on.
    ///
    /// `reused` says that an earlier queue may have had this number. The device writes nothing for a queue once its
    /// destruction or reset has returned, and this one has not posted yet, so whatever waits in the rings now is not
    /// its own. Generations alone could not tell: a 64-bit id has no room for one, and theirs is another width in a
    /// queue of another depth.
    pub fn enrol(&self, side: Side, qp_number: u16, reused: bool, mut ledger: SharedLedger) -> Enrolment {
        if let Some(fresh) = Shared::get_mut(&mut ledger) {
            let rings = if reused { self.rings() } else { &[] };
            fresh.assign(qp_number, rings.iter().map(|ring| (ring.end_of_backlog(), ring.position())));
        }
        self.ledgers.insert(qp_number, side == Side::Send, &ledger);
        Enrolment(ledger)
    }

    pub(super) fn withdraw(&self, side: Side, ledger: &SharedLedger) {
        self.ledgers.remove(ledger.qp_number(), side == Side::Send, ledger);
    }

    /// Asks for an event. Returns whether there is a doorbell to ask with.
    #[must_use]
    pub fn arm(&self) -> bool {
        self.ring_doorbell::<false>(true);
        self.doorbell.is_some()
    }

    pub fn count_event(&self) {
        self.events.fetch_add(1, Relaxed);
    }

    #[inline(always)]
    fn ring_doorbell<const ONE_RING: bool>(&self, arm: bool) {
        let Some(doorbell) = &self.doorbell else { return };
        let consumed = match &self.only {
            Some(only) => only.entries_consumed(),
            None if ONE_RING => 0,
            None => self.several.iter().fold(0, |sum, ring| ring.entries_consumed().wrapping_add(sum)),
        };
        doorbell.ring(cqe::doorbell(consumed as u16, self.events.load(Relaxed), arm));
    }

    /// Whether a poll would find nothing. It takes no lock, and most polls end here.
    #[inline(always)]
    pub fn is_empty<const ONE_RING: bool>(&self) -> bool {
        if ONE_RING {
            self.only.as_ref().is_some_and(CompletionRing::is_empty)
        } else {
            !self.several.is_empty() && self.several.iter().all(CompletionRing::is_empty)
        }
    }

    #[inline(always)]
    pub fn in_session(&self) -> bool {
        // The first test is the one that a session's next step needs anyway.
        self.ledgers.is_holding() || self.session.load(Relaxed) != CLOSED
    }

    /// Whether a session would find nothing. While another is open the answer is no, so that the caller waits for
    /// the lock: some applications end a session that failed to start, and would end the other one.
    #[inline(always)]
    pub fn is_idle<const ONE_RING: bool>(&self) -> bool {
        self.is_empty::<ONE_RING>() && self.session.load(Relaxed) == CLOSED
    }

    #[inline(always)]
    pub fn current(&self) -> Cqe {
        let [low, high, ..] = &self.current;
        Cqe([low.load(Relaxed), high.load(Relaxed)])
    }

    #[inline(always)]
    pub fn current_tail(&self) -> CqeTail {
        let [.., low, high] = &self.current;
        CqeTail([low.load(Relaxed), high.load(Relaxed)])
    }

    #[inline(always)]
    pub fn lock(&self) -> Poller<'_> {
        self.poller(self.ledgers.lock())
    }

    /// For resuming a session.
    #[inline(always)]
    pub fn ledgers(&self) -> &Directory<Ledger> {
        &self.ledgers
    }

    #[inline(always)]
    pub fn poller<'a>(&'a self, ledgers: Reader<'a, Ledger>) -> Poller<'a> {
        Poller { cq: self, ledgers }
    }

    #[inline(always)]
    fn pop<const ONE_RING: bool>(&self) -> core::result::Result<Entry<'_>, Miss> {
        if ONE_RING {
            return self.only.as_ref().ok_or(Miss::Unmapped)?.pop().ok_or(Miss::Empty);
        }
        let first = usize::from(self.turn.load(Relaxed));
        let mut turn = first;
        loop {
            let ring = self.several.get(turn).ok_or(Miss::Unmapped)?;
            turn = if turn + 1 == self.several.len() { 0 } else { turn + 1 };
            if let Some(entry) = ring.pop() {
                self.turn.store(turn as u16, Relaxed);
                return Ok(entry);
            }
            if turn == first {
                return Err(Miss::Empty);
            }
        }
    }

    /// Whether the entry just popped is `ledger`'s, where its QP number alone does not say.
    #[cold]
    #[inline(never)]
    fn settle_doubt(&self, ledger: &Ledger, qp_number: u16) -> bool {
        let rings = self.rings();
        let turn = usize::from(self.turn.load(Relaxed));
        let popped = turn.checked_sub(1).unwrap_or(rings.len().saturating_sub(1));
        ledger.owns(qp_number, popped, rings.iter().map(CompletionRing::position))
    }
}

/// A completion queue, locked.
pub struct Poller<'a> {
    cq: &'a CompletionQueue,
    ledgers: Reader<'a, Ledger>,
}

impl<'a> Poller<'a> {
    /// Takes one completion outside a session. Its place in the work queue is free at once.
    #[inline(always)]
    pub fn take<const ONE_RING: bool, const WIDE_IDS: bool>(&self) -> core::result::Result<Completion<'a>, Miss> {
        let entry = self.cq.pop::<ONE_RING>()?;
        let cqe = Cqe(entry.half::<0>());
        let wr_id = self.redeem::<WIDE_IDS>(cqe, |ledger| ledger.grant())?;
        Ok(Completion { wr_id, cqe, entry })
    }

    /// Tells the device how far the CQ has been consumed.
    #[inline(always)]
    pub fn acknowledge<const ONE_RING: bool>(&self) {
        self.cq.ring_doorbell::<ONE_RING>(false);
    }

    /// Frees the place of the session's completion in its work queue. As with the C provider, that waits until the
    /// application has moved on.
    #[inline(always)]
    pub fn release_current(&self) -> bool {
        self.ledgers.take_held().map(Ledger::grant).is_some()
    }

    /// A session's first step. It stays open, and the CQ locked, only if this succeeds.
    #[inline(always)]
    pub fn start<const ONE_RING: bool, const WIDE_IDS: bool>(self) -> core::result::Result<Completion<'a>, Miss> {
        self.release_current();
        let completion = self.step::<ONE_RING, WIDE_IDS>()?;
        self.cq.session.store(AT_ENTRY, Relaxed);
        self.ledgers.keep();
        Ok(completion)
    }

    /// A session's next step. It stays open whatever happens.
    #[inline(always)]
    pub fn next<const ONE_RING: bool, const WIDE_IDS: bool>(self) -> core::result::Result<Completion<'a>, Miss> {
        if !self.release_current() {
            rarely();
            self.cq.session.store(AT_ENTRY, Relaxed);
        }
        let step = self.step::<ONE_RING, WIDE_IDS>();
        if let Err(Miss::Empty) = step {
            self.cq.session.store(DRAINED, Relaxed);
        }
        self.ledgers.keep();
        step
    }

    /// A session that ends on an empty CQ rings no doorbell, because the C provider's does not.
    #[inline(always)]
    pub fn end<const ONE_RING: bool>(mut self) {
        if self.release_current() || self.cq.session.load(Relaxed) == AT_ENTRY {
            self.acknowledge::<ONE_RING>();
        }
        self.cq.session.store(CLOSED, Relaxed);
        if self.cq.ledgers.has_retired() {
            self.ledgers.free_retired();
        }
    }

    #[inline(always)]
    fn step<const ONE_RING: bool, const WIDE_IDS: bool>(&self) -> core::result::Result<Completion<'a>, Miss> {
        let entry = self.cq.pop::<ONE_RING>()?;
        let cqe = Cqe(entry.half::<0>());
        let keep = |at: usize, words: [u64; 2]| {
            self.cq.current.iter().skip(at).zip(words).for_each(|(kept, word)| kept.store(word, Relaxed));
        };
        keep(0, cqe.0);
        if !cqe.is_send() {
            keep(2, entry.half::<1>());
        }
        let wr_id = self.redeem::<WIDE_IDS>(cqe, Found::hold)?;
        Ok(Completion { wr_id, cqe, entry })
    }

    /// The entry's `wr_id`. `settle` gets the ledger that is owed a place, unless the entry was unsolicited.
    #[inline(always)]
    fn redeem<'s, const WIDE_IDS: bool>(
        &'s self,
        cqe: Cqe,
        settle: impl FnOnce(Found<'s, Ledger>),
    ) -> core::result::Result<u64, Miss> {
        let qp_number = cqe.qp_number();
        let stale = || {
            rarely();
            Miss::Stale { qp_number }
        };
        let find = |send| {
            let ledger = self.ledgers.get(qp_number, send)?;
            (ledger.is_certainly(qp_number) || self.cq.settle_doubt(&ledger, qp_number)).then_some(ledger)
        };
        let (ledger, wr_id);
        if cqe.is_send() {
            ledger = find(true).ok_or_else(stale)?;
            wr_id = if WIDE_IDS { ledger.awaits_completion().then(|| cqe.wide_id()) } else { ledger.redeem(cqe.id()) };
        } else {
            ledger = find(false).ok_or_else(stale)?;
            if cqe.is_unsolicited() {
                return Ok(0);
            }
            wr_id = ledger.redeem(cqe.id());
        }
        let wr_id = wr_id.ok_or_else(stale)?;
        settle(ledger);
        Ok(wr_id)
    }
}
