//! Polling a completion queue.
//!
//! An entry is untrusted. It counts only if it names a queue that is enrolled here, was written in that queue's
//! present life, and answers a request in flight. Any other is stale: consumed, reported, and credited to nobody.

use alloc::boxed::Box;
use core::slice;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32};

use super::ledger::SharedLedger;
use super::{Ledger, Side};
use crate::error::Error;
use crate::hw::{CompletionRing, Doorbell, Entry, Run};
use crate::mem::{Directory, Found, OneThread, Reader, Shared};
use crate::rarely;
use crate::wire::cqe;

/// The fields that a poller changes are atomic because others read them without the lock.
pub struct CompletionQueue {
    /// The sub-CQ, where there is exactly one.
    only: CompletionRing,
    /// The sub-CQs otherwise.
    several: Box<[CompletionRing]>,
    ledgers: Directory<Ledger>,
    doorbell: Option<Doorbell>,
    /// The sub-CQ to look at first, so that none starves.
    turn: AtomicU16,
    /// As the doorbell wants them.
    events: AtomicU32,
    session: AtomicU8,
}

// Values of `session`. Most sessions hold a ledger from start to end, which shows that they are open, and never set it.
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

/// Why the quick form of a poll gave no completion. It has consumed nothing.
pub enum Halt {
    Empty,
    /// The general form must look at the entry.
    NotPlain,
}

pub struct Completion<'a> {
    pub wr_id: u64,
    pub entry: Entry<'a>,
    /// As the entry says, but where the optimiser can see it.
    pub is_send: bool,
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
    ) -> Result<Self, Error> {
        let (only, several) = match Box::<[CompletionRing; 1]>::try_from(rings).map(|only| *only) {
            Ok([only]) => (only, Box::default()),
            Err(several) => (CompletionRing::absent(), several),
        };
        Ok(Self {
            only,
            several,
            ledgers: Directory::try_new(qp_mask, promise)?,
            doorbell,
            turn: AtomicU16::new(0),
            events: AtomicU32::new(0),
            session: AtomicU8::new(CLOSED),
        })
    }

    fn rings(&self) -> &[CompletionRing] {
        if self.several.is_empty() { slice::from_ref(&self.only) } else { &self.several }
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
            fresh.assign(qp_number, side, rings.iter().map(|ring| (ring.end_of_backlog(), ring.position())));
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
        let _always_ok = self.events.fetch_update(Relaxed, Relaxed, |events| Some(cqe::one_more_event(events)));
    }

    #[inline(always)]
    fn ring_doorbell<const ONE_RING: bool>(&self, arm: bool) {
        let Some(doorbell) = &self.doorbell else { return };
        let rings = if ONE_RING { slice::from_ref(&self.only) } else { self.rings() };
        let consumed = rings.iter().fold(0, |sum, ring| ring.entries_consumed().wrapping_add(sum));
        doorbell.ring(cqe::doorbell(consumed as u16, self.events.load(Relaxed), arm));
    }

    /// Whether a poll would find nothing. It takes no lock, and most polls end here.
    #[inline(always)]
    pub fn is_empty<const ONE_RING: bool>(&self) -> bool {
        if ONE_RING { self.only.is_empty() } else { self.several.iter().all(CompletionRing::is_empty) }
    }

    #[inline(always)]
    pub fn in_session(&self) -> bool {
        self.ledgers.is_holding() || self.session.load(Relaxed) != CLOSED
    }

    /// Whether a session would find nothing. While another is open the answer is no, so that the caller waits for
    /// the lock: some applications end a session that failed to start, and would end the other one.
    #[inline(always)]
    pub fn is_idle<const ONE_RING: bool>(&self) -> bool {
        self.is_empty::<ONE_RING>() && !self.ledgers.is_locked()
    }

    #[inline(always)]
    pub fn lock(&self) -> Poller<'_> {
        let (real, poller) = (self.ledgers.has_real_lock(), self.poller(self.ledgers.lock()));
        // Without a lock, this can be inside a session.
        if !real && self.ledgers.is_holding() {
            rarely();
            poller.release_current();
            self.session.store(AT_ENTRY, Relaxed);
        }
        poller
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

    /// The next entries, and the number of their sub-CQ.
    #[inline(always)]
    fn front<const ONE_RING: bool>(&self) -> Option<(Run<'_>, usize)> {
        if ONE_RING {
            return Some((self.only.front()?, 0));
        }
        let first = usize::from(self.turn.load(Relaxed));
        let mut sub_cq = first;
        loop {
            if let Some(run) = self.several.get(sub_cq)?.front() {
                return Some((run, sub_cq));
            }
            sub_cq = self.after(sub_cq);
            if sub_cq == first {
                return None;
            }
        }
    }

    #[inline(always)]
    fn pass_turn(&self, sub_cq: usize) {
        self.turn.store(self.after(sub_cq) as u16, Relaxed);
    }

    #[inline(always)]
    fn after(&self, sub_cq: usize) -> usize {
        if sub_cq + 1 < self.several.len() { sub_cq + 1 } else { 0 }
    }
}

/// A completion queue, locked.
///
/// Outside a session, a completion's place in its work queue is free at once. Inside one that waits until the
/// application has moved on, as with the C provider.
pub struct Poller<'a> {
    cq: &'a CompletionQueue,
    ledgers: Reader<'a, Ledger>,
}

impl<'a> Poller<'a> {
    /// Gives completions to `deliver` for as long as it asks for more.
    #[inline(always)]
    pub fn take_plain<const ONE_RING: bool, const ID64: bool>(
        &self,
        mut deliver: impl FnMut(&Completion) -> bool,
    ) -> Result<(), Halt> {
        loop {
            let (mut run, sub_cq) = self.cq.front::<ONE_RING>().ok_or(Halt::Empty)?;
            loop {
                let (more, ledger) =
                    self.redeem_plain::<ID64, _>(&run, |ledger, completion| (deliver(completion), ledger))?;
                let rest = run.consume_first();
                ledger.grant();
                if !ONE_RING {
                    self.cq.pass_turn(sub_cq);
                }
                match rest {
                    _ if !more => return Ok(()),
                    Some(rest) if ONE_RING => run = rest,
                    _ => break,
                }
            }
        }
    }

    pub fn take(&self, deliver: impl FnOnce(&Completion)) -> Result<(), Miss> {
        let (completion, ledger) = self.next()?;
        deliver(&completion);
        if let Some(ledger) = ledger {
            ledger.grant();
        }
        Ok(())
    }

    /// Tells the device how far the CQ has been consumed.
    #[inline(always)]
    pub fn acknowledge<const ONE_RING: bool>(&self) {
        self.cq.ring_doorbell::<ONE_RING>(false);
    }

    /// Frees the place of the session's completion. Returns whether it had one.
    #[inline(always)]
    pub fn release_current(&self) -> bool {
        self.ledgers.take_held().map(Ledger::grant).is_some()
    }

    /// [`Self::release_current`], then [`Self::step_plain`] if there was something to release. The session stays open.
    #[inline(always)]
    pub fn next_plain<const ONE_RING: bool, const ID64: bool>(
        &self,
        deliver: impl FnMut(&Completion),
    ) -> Result<(), Halt> {
        self.ledgers.held().ok_or(Halt::NotPlain)?.grant();
        // A step that succeeds holds its own ledger in that one's place.
        self.step_plain::<ONE_RING, ID64>(deliver).inspect_err(|_| {
            self.ledgers.take_held();
            self.cq.session.store(DRAINED, Relaxed);
        })
    }

    /// A session's step, after [`Self::release_current`].
    #[inline(always)]
    pub fn step_plain<const ONE_RING: bool, const ID64: bool>(
        &self,
        mut deliver: impl FnMut(&Completion),
    ) -> Result<(), Halt> {
        let (run, sub_cq) = self.cq.front::<ONE_RING>().ok_or(Halt::Empty)?;
        self.redeem_plain::<ID64, _>(&run, |ledger, completion| {
            ledger.hold();
            deliver(completion);
        })?;
        run.consume_first();
        if !ONE_RING {
            self.cq.pass_turn(sub_cq);
        }
        Ok(())
    }

    /// A session's step, after [`Self::release_current`].
    pub fn step(&self) -> Result<Completion<'a>, Miss> {
        let (completion, ledger) = self.next()?;
        if let Some(ledger) = ledger {
            ledger.hold();
        }
        Ok(completion)
    }

    /// Leaves the session open and the CQ locked. `consumed` says whether the last step consumed an entry.
    #[inline(always)]
    pub fn pause(self, consumed: bool) {
        self.cq.session.store(if consumed { AT_ENTRY } else { DRAINED }, Relaxed);
        self.keep();
    }

    /// Leaves everything as it is.
    #[inline(always)]
    pub fn keep(self) {
        self.ledgers.keep();
    }

    /// A session that ends on an empty CQ rings no doorbell, because the C provider's does not. With no session open,
    /// everything is left as it is.
    #[inline(always)]
    pub fn end<const ONE_RING: bool>(self) {
        let state = if self.release_current() {
            AT_ENTRY
        } else {
            rarely();
            self.cq.session.load(Relaxed)
        };
        match state {
            CLOSED => return self.keep(),
            AT_ENTRY => self.acknowledge::<ONE_RING>(),
            _ => {}
        }
        self.cq.session.store(CLOSED, Relaxed);
        self.ledgers.tidy_and_unlock();
    }

    /// `settle` gets the run's first completion, and the ledger that is owed a place for it.
    #[inline(always)]
    fn redeem_plain<'p, const ID64: bool, R>(
        &'p self,
        run: &Run,
        mut settle: impl FnMut(Found<'p, Ledger>, &Completion) -> R,
    ) -> Result<R, Halt> {
        let (entry, head) = (run.first(), run.first().head());
        // Each side gets its own copy of what follows, with the other's branches gone.
        macro_rules! side {
            ($is_send:literal) => {
                if let Some(ledger) = self.ledgers.get(entry.qp_hint(), $is_send) {
                    if let Some(wr_id) = ledger.redeem_plain(entry, head, $is_send && ID64) {
                        return Ok(settle(ledger, &Completion { wr_id, entry, is_send: $is_send }));
                    }
                }
            };
        }
        if head.may_be_send() {
            side!(true);
        } else {
            side!(false);
        }
        rarely();
        Err(Halt::NotPlain)
    }

    /// Also returns the ledger that is owed a place, unless the entry was unsolicited.
    fn next(&self) -> Result<(Completion<'a>, Option<Found<'_, Ledger>>), Miss> {
        let (cq, rings) = (self.cq, self.cq.rings());
        if rings.iter().any(CompletionRing::is_absent) {
            return Err(Miss::Unmapped);
        }
        let front = if cq.several.is_empty() { cq.front::<true>() } else { cq.front::<false>() };
        let (run, sub_cq) = front.ok_or(Miss::Empty)?;
        let (entry, head) = (run.first(), run.first().head());
        run.consume_first();
        cq.pass_turn(sub_cq);

        let (qp_number, is_send) = (head.qp_number(), head.flags().is_send());
        let stale = Miss::Stale { qp_number };
        let ledger = self.ledgers.get(qp_number, is_send).ok_or(stale)?;
        if !ledger.owns(qp_number, sub_cq, rings.iter().map(CompletionRing::position)) {
            return Err(stale);
        }
        if head.flags().is_unsolicited() && !is_send {
            return Ok((Completion { wr_id: 0, entry, is_send }, None));
        }
        let wr_id = ledger.redeem(entry, head).ok_or(stale)?;
        Ok((Completion { wr_id, entry, is_send }, Some(ledger)))
    }
}
