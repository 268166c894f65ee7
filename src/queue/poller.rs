// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Taking completions from a CQ.
//!
//! An entry is untrusted. It is delivered only if it names a work queue of this CQ, was written in that queue's present
//! incarnation and, if its id has 16 bits, answers a request in flight. Any other is stale: it is consumed and
//! reported, and earns nobody credit.
//!
//! Taking one has a fast form, for successes, and a slow form for everything else. Their steps are the same:
//!
//! 1. Find the next entry.
//! 2. Find its ledger.
//! 3. Claim it from the ledger. Until here the fast form may give up, and has changed nothing.
//! 4. Deliver it.
//! 5. Consume it. This must follow step 2: a reset takes a consumed entry for one that needs no ledger any more.
//! 6. Grant the credit. This must come last, because the device may then overwrite the entry.

use super::completion::PollState;
use super::directory::Key;
use super::ledger::Claim;
use super::sub_cqs::Next;
use super::{CompletionQueue, Ledger, PollSession, Side};
use crate::hw::{CompletionRing, Entry, Polling};
use crate::mem::{SessionGuard, SessionWord};
use crate::rarely;

/// An entry that is being delivered.
pub struct Completion<'a> {
    /// The id that the application gave the request, or 0 if the entry is unsolicited.
    pub wr_id: u64,
    /// The entry in the ring, which has the other fields.
    pub entry: Entry<'a>,
    /// The entry says this too, but here the optimiser can see it.
    pub side: Side,
}

/// Why the fast form gave no completion. It has consumed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// The device has written no further entry.
    Empty,
    /// The slow form must look at the entry.
    Unusual,
}

/// Why the slow form gave no completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The device has written no further entry.
    Empty,
    /// The entry belongs to no request, and has been consumed.
    Stale { qp_number: u16 },
    /// The ring is in memory that the CPU cannot see.
    Unmapped,
}

/// When the work queue of a completion may post another request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Credit {
    /// As soon as the completion has been delivered, as in `ibv_poll_cq`.
    AtOnce,
    /// When the application moves on. The completion opens a session, or continues one.
    AfterSessionStep,
}

/// A completion queue, locked. Dropping this unlocks it, unless a session is open.
pub struct Poller<'a> {
    cq: &'a CompletionQueue,
    state: SessionGuard<'a, PollState>,
    polling: Polling<'a>,
}

impl<'a> Poller<'a> {
    /// Pairs a CQ with the guard of its [`CompletionQueue::state`].
    #[inline(always)]
    pub fn new(cq: &'a CompletionQueue, state: SessionGuard<'a, PollState>, polling: Polling<'a>) -> Self {
        Self { cq, state, polling }
    }

    /// Prepares for a session's first step. Only an `elided` lock lets that come inside another session.
    #[inline(always)]
    pub fn starting(mut self, elided: bool) -> Self {
        if elided {
            self.interrupt_session();
        }
        self
    }

    /// Takes the next completion, if it is a success of a queue that this poller has met before.
    #[inline(always)]
    pub fn take_fast<const ONE_RING: bool, const ID64: bool>(
        &mut self,
        credit: Credit,
        deliver: impl FnOnce(&Completion),
    ) -> Result<(), Halt> {
        let (cq, polling, (PollState { cursors, cache }, session)) = (self.cq, self.polling, self.state.parts());
        let next = cq.sub_cqs.next::<ONE_RING>(cursors, polling).ok_or(Halt::Empty)?;
        let (entry, head) = (next.entry(), next.entry().head());
        // Each side gets its own copy of the steps, without the other's branches.
        macro_rules! take {
            ($side:expr, $id64:expr) => {{
                let key = Key::new(entry.qp_hint(), $side);
                if let Some(ledger) = cache.get(key) {
                    if let Some(claim) = ledger.claim_fast::<{ $id64 }>(head, $side, || entry.copy().id64()) {
                        finish(session, next, ($side, key, ledger), claim, credit, deliver);
                        return Ok(());
                    }
                }
            }};
        }
        if head.may_be_send() {
            take!(Side::Send, ID64)
        } else {
            take!(Side::Receive, false)
        }
        rarely();
        Err(Halt::Unusual)
    }

    /// Takes the next completion, whatever it is.
    pub fn take_slow(&mut self, credit: Credit, deliver: impl FnOnce(&Completion)) -> Result<(), Miss> {
        let (cq, polling, (PollState { cursors, cache }, session)) = (self.cq, self.polling, self.state.parts());
        let rings = cq.rings();
        if rings.iter().any(CompletionRing::is_absent) {
            return Err(Miss::Unmapped);
        }
        let next = if rings.len() == 1 {
            cq.sub_cqs.next::<true>(cursors, polling)
        } else {
            cq.sub_cqs.next::<false>(cursors, polling)
        };
        let next = next.ok_or(Miss::Empty)?;
        let (entry, head) = (next.entry(), next.entry().head());
        let side = if head.flags().is_send() { Side::Send } else { Side::Receive };
        let key = Key::new(head.qp_number(), side);
        let ledger = cache.get_current(key, &cq.directory);
        if let Some(ledger) = ledger.filter(|it| it.owns(head, next.sub_cq, rings.iter().map(CompletionRing::position)))
        {
            if let Some(claim) = ledger.claim_slow(head, side, || entry.copy().id64()) {
                finish(session, next, (side, key, ledger), claim, credit, deliver);
                return Ok(());
            }
        }
        next.consume();
        Err(Miss::Stale { qp_number: head.qp_number() })
    }

    /// Grants the credit that the last step of `session` still owes, if any. The session's state must change next.
    #[inline(always)]
    pub fn move_on_from(&self, session: PollSession) {
        let PollSession::Owing(key) = session else { return rarely() };
        // The ledger is still there, even if it has been retired: a cache changes only after this.
        if let Some(ledger) = self.state.cache.get(key) {
            ledger.grant();
        }
    }

    /// Prepares for a poll that is not a session's next step. On a single-threaded CQ it can come inside a session.
    #[inline(always)]
    pub fn interrupt_session(&mut self) {
        if self.cq.session_owes() {
            rarely();
            self.move_on_from(self.cq.session());
            self.set_session(PollSession::AtEntry);
        }
    }

    /// Tells the device how far the CQ has been consumed.
    #[inline(always)]
    pub fn acknowledge<const ONE_RING: bool>(&self) {
        self.cq.ring_doorbell::<ONE_RING>(false);
    }

    /// Records the outcome of a session's step that delivered nothing.
    #[inline(always)]
    pub fn note_miss(&mut self, miss: Miss) {
        self.set_session(if miss == Miss::Empty { PollSession::Drained } else { PollSession::AtEntry });
    }

    /// Returns to the application with the session open and the CQ locked.
    #[inline(always)]
    pub fn pause(self) {
        self.state.keep_locked();
    }

    /// Ends `session`. One that ends on an empty CQ rings no doorbell, because the C provider's does not.
    #[inline(always)]
    pub fn end<const ONE_RING: bool>(self, session: PollSession) {
        self.move_on_from(session);
        if session != PollSession::Drained {
            self.acknowledge::<ONE_RING>();
        }
        self.state.close();
    }

    #[inline(always)]
    fn set_session(&mut self, session: PollSession) {
        self.state.parts().1.set(session.encode());
    }
}

/// The last three steps of both forms.
#[inline(always)]
fn finish(
    session: SessionWord,
    next: Next,
    (side, key, ledger): (Side, Key, &Ledger),
    claim: Claim,
    credit: Credit,
    deliver: impl FnOnce(&Completion),
) {
    let entry = next.entry();
    match claim {
        Claim::Counted(wr_id) => {
            deliver(&Completion { wr_id, entry, side });
            next.consume();
            match credit {
                Credit::AtOnce => ledger.grant(),
                Credit::AfterSessionStep => session.set(PollSession::Owing(key).encode()),
            }
        }
        Claim::Uncounted(wr_id) => {
            if credit == Credit::AfterSessionStep {
                session.set(PollSession::AtEntry.encode());
            }
            deliver(&Completion { wr_id, entry, side });
            next.consume();
        }
    }
}
