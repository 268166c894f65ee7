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

use core::ptr;
use core::sync::atomic::Ordering::Relaxed;

use super::completion::CompletionQueue;
use super::ledger::{Claim, Ledger, Side};
use crate::hw::{CompletionRing, Entry, Front};
use crate::mem::{Elidable, Guard};
use crate::rarely;
use crate::wire::cqe::Cqe;

// The note that a session leaves in the CQ's lock is one of these, or the address of the ledger to which its last step owes
// a credit.
/// The last step found nothing.
const DRAINED: usize = 2;
/// The last step consumed an entry, for which nothing is owed.
const AT_ENTRY: usize = 3;

/// An entry that is being delivered. It cannot be kept, because the device may overwrite it afterwards:
///
/// ```compile_fail,E0521
/// # use efa_core::queue::{Credit, Poller};
/// fn keep(poller: &mut Poller) {
///     let mut kept = None;
///     let _ = poller.take_slow(Credit::AtOnce, |completion| kept = Some(completion.entry));
/// }
/// ```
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
    /// This entry belongs to no request, and has been consumed.
    Stale(Cqe),
    /// The ring is in memory that the CPU cannot see.
    Unmapped,
}

/// When the work queue of a completion may post another request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Credit {
    /// As soon as the completion has been delivered, as in `ibv_poll_cq`.
    AtOnce,
    /// When the session is resumed, as in `ibv_start_poll` and `ibv_next_poll`. [`Poller::pause`] must come next.
    OnResuming,
}

/// A completion queue, locked. Dropping this unlocks it, and ends its session.
///
/// Every way to one is `unsafe`. They share a contract: the application is polling the CQ, so that a ring in a dmabuf is
/// readable, and this thread has no other `Poller` of it.
///
/// # Invariants
/// If the lock's note is a ledger's address, the poller has not let go of that ledger: it has neither released the lock nor
/// called `meet` since it found it.
pub struct Poller<'a> {
    cq: &'a CompletionQueue,
    turn: Guard<'a, u16, Elidable>,
}

impl CompletionQueue {
    /// Says whether the lock of poll sessions is elided.
    ///
    /// # Safety
    /// If it is, the application has promised that no session overlaps another thread's poll.
    pub unsafe fn set_elided(&mut self, elided: bool) {
        // SAFETY: the caller makes the same promise.
        unsafe { self.lock.set_elided(elided) }
    }

    /// Tells whether a poll would find nothing. It takes no lock, and most polls end here.
    ///
    /// # Safety
    /// The application is polling the CQ.
    #[inline(always)]
    pub unsafe fn is_empty<const ONE_RING: bool>(&self) -> bool {
        // SAFETY: the caller makes the same promise.
        unsafe { self.rings.is_empty::<ONE_RING>() }
    }

    /// Tells whether a session would find nothing. While another is open the answer is no, so that the caller waits
    /// for the lock: some applications end a session that failed to start, and would end the other one.
    ///
    /// # Safety
    /// The application is polling the CQ.
    #[inline(always)]
    pub unsafe fn is_idle<const ONE_RING: bool>(&self) -> bool {
        // SAFETY: the caller makes the same promise.
        (unsafe { self.is_empty::<ONE_RING>() }) && self.lock.is_free()
    }
}

impl<'a> Poller<'a> {
    /// Takes the lock, unless it is elided. Then it takes over any open session instead.
    ///
    /// # Safety
    /// See [`Poller`].
    #[inline(always)]
    pub unsafe fn start(cq: &'a CompletionQueue) -> Self {
        let elided = cq.lock.is_elided();
        // SAFETY: the caller has no other guard.
        let this = Self { cq, turn: unsafe { cq.lock.lock_unless_elided() } };
        if elided {
            if let Some(note) = cq.lock.note() {
                rarely();
                // SAFETY: the note is the lock's.
                unsafe { settle(note) };
            }
            // `CompletionQueue::is_quiet` looks for this.
            this.turn.set_note(None);
        }
        this
    }

    /// Takes no lock, for a caller that owns the CQ and all its QPs, and opens no session.
    ///
    /// # Safety
    /// See [`Poller`]. While the result lives, no other thread uses the CQ or any QP of it.
    #[inline(always)]
    pub unsafe fn exclusive(cq: &'a CompletionQueue) -> Self {
        // SAFETY: the caller's ownership does the lock's job.
        Self { cq, turn: unsafe { cq.lock.resume() } }
    }

    /// Takes the lock if it is free, even if it is elided.
    ///
    /// # Safety
    /// See [`Poller`].
    #[inline(always)]
    pub unsafe fn try_lock(cq: &'a CompletionQueue) -> Option<Self> {
        // SAFETY: the caller has no other guard.
        unsafe { cq.lock.try_lock() }.map(|turn| Self { cq, turn })
    }

    /// Runs `poll` with the lock really taken, even if it is elided. A session that is open on an elided lock stays open.
    ///
    /// # Safety
    /// See [`Poller`].
    pub unsafe fn with_lock<R>(cq: &'a CompletionQueue, poll: impl FnOnce(&mut Self) -> R) -> R {
        // SAFETY: the caller has no other guard.
        let (turn, session) = unsafe { cq.lock.lock_past_session() };
        // SAFETY: the note was the lock's, which has not been released since.
        session.inspect(|&note| unsafe { settle(note) });
        let mut this = Self { cq, turn };
        let result = poll(&mut this);
        if let Some(note) = session {
            this.pause_after(note == DRAINED);
        }
        result
    }

    /// Takes up the open session, and grants the credit that its last step owes. Applications also go on with a session
    /// that failed to start. That starts one if the lock is elided, and otherwise gives `None`.
    ///
    /// # Safety
    /// See [`Poller`]. If a session is open, it is the caller's.
    #[inline(always)]
    pub unsafe fn resume(cq: &'a CompletionQueue) -> Option<Self> {
        // SAFETY: the caller has no other guard. A note shows that its session has kept the lock.
        unsafe {
            let Some(note) = cq.lock.note() else {
                rarely();
                return cq.lock.is_elided().then(|| Self::start(cq));
            };
            settle(note);
            Some(Self { cq, turn: cq.lock.resume() })
        }
    }

    /// Ends the open session, if there is one. One that ends on an empty CQ rings no doorbell, as with rdma-core.
    ///
    /// # Safety
    /// As for [`Self::resume`].
    #[inline(always)]
    pub unsafe fn end<const ONE_RING: bool>(cq: &'a CompletionQueue) {
        let Some(note) = cq.lock.note() else { return };
        // SAFETY: the caller has no other guard. A note shows that its session has kept the lock.
        let this = unsafe { Self { cq, turn: cq.lock.resume() } };
        if note != DRAINED {
            // SAFETY: the note is the lock's.
            unsafe { settle(note) };
            this.acknowledge::<ONE_RING>();
        }
    }

    /// Returns to the application with the session open, after a step that delivered a completion.
    #[inline(always)]
    pub fn pause(self) {
        self.turn.keep_locked();
    }

    /// As [`Self::pause`], after a step that delivered nothing: it found the CQ `empty`, or consumed a stale entry.
    #[inline(always)]
    pub fn pause_after(self, empty: bool) {
        self.turn.set_note(Some(if empty { DRAINED } else { AT_ENTRY }));
        self.pause();
    }

    /// Tells the device how far the CQ has been consumed.
    #[inline(always)]
    pub fn acknowledge<const ONE_RING: bool>(&self) {
        self.cq.ring_doorbell::<ONE_RING>(false);
    }

    /// Consumes the next entry of a CQ of one ring, and gives it unchecked. No queue gets credit for it, so this is for a
    /// caller that keeps the ids and the credit by itself.
    #[inline(always)]
    pub fn take_entry(&mut self) -> Option<Cqe> {
        // SAFETY: a poller exists only while the application polls.
        let front = unsafe { self.cq.rings.front::<true>(*self.turn) }?;
        let cqe = front.entry.copy();
        front.consume();
        Some(cqe)
    }

    /// Takes the next completion, by the fast form if it can.
    #[inline(always)]
    pub fn take<const ONE_RING: bool, const ID64: bool>(
        &mut self,
        credit: Credit,
        mut deliver: impl FnMut(&Completion),
    ) -> Result<(), Miss> {
        match self.take_fast::<ONE_RING, ID64>(credit, &mut deliver) {
            Ok(()) => Ok(()),
            Err(Halt::Empty) => Err(Miss::Empty),
            Err(Halt::Unusual) => self.take_slow(credit, deliver),
        }
    }

    /// Takes the next completion, if it is a success of a queue whose lane is trusted.
    #[inline(always)]
    pub fn take_fast<const ONE_RING: bool, const ID64: bool>(
        &mut self,
        credit: Credit,
        deliver: impl FnOnce(&Completion),
    ) -> Result<(), Halt> {
        let cq = self.cq;
        // SAFETY: a poller exists only while the application polls.
        let front = unsafe { cq.rings.front::<ONE_RING>(*self.turn) }.ok_or(Halt::Empty)?;
        let (entry, head) = (front.entry, front.entry.head());
        // Each side gets its own copy of the steps, without the other's branches.
        macro_rules! take {
            ($side:expr, $id64:expr) => {
                // SAFETY: this holds the lock, and only its note keeps the ledger past this call.
                if let Some((ledger, expected)) = unsafe { cq.reader.find(head.qp_number(), $side) } {
                    if let Some(claim) = ledger.claim_fast::<{ $id64 }>((head, expected), $side, || entry.copy().id64())
                    {
                        self.finish::<ONE_RING>(front, ($side, ledger), claim, credit, deliver);
                        return Ok(());
                    }
                }
            };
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
    #[cold]
    pub fn take_slow(&mut self, credit: Credit, deliver: impl FnOnce(&Completion)) -> Result<(), Miss> {
        let cq = self.cq;
        if !cq.rings.is_mapped() {
            return Err(Miss::Unmapped);
        }
        // `meet` lets go of the ledger that the note may name.
        self.turn.set_note(None);
        loop {
            // SAFETY: a poller exists only while the application polls.
            let front = unsafe { cq.rings.front::<false>(*self.turn) }.ok_or(Miss::Empty)?;
            let (entry, head) = (front.entry, front.entry.head());
            let side = if head.flags().is_send() { Side::Send } else { Side::Receive };
            let is_passed = |ledger: &Ledger| {
                let positions = cq.rings.all::<false>().iter().map(CompletionRing::position);
                positions.enumerate().all(|(sub_cq, position)| !ledger.is_before_horizon(sub_cq, position))
            };
            // SAFETY: this holds the lock, and only its note keeps the ledger past this call.
            let found = unsafe { cq.reader.meet(head.qp_number(), side, is_passed) };
            if let Some((ledger, expected)) =
                found.filter(|(it, _)| !it.is_before_horizon(front.sub_cq, front.position))
            {
                if let Some(claim) = ledger.claim_slow((head, expected), side, || entry.copy().id64()) {
                    self.finish::<false>(front, (side, ledger), claim, credit, deliver);
                    return Ok(());
                }
            }
            let (stale, is_orphan) = (entry.copy(), front.ring.users.load(Relaxed) == 0);
            self.consume::<false>(front);
            if !(is_orphan && cq.drops_orphans) {
                return Err(Miss::Stale(stale));
            }
        }
    }

    /// The last three steps of both forms.
    #[inline(always)]
    fn finish<const ONE_RING: bool>(
        &mut self,
        front: Front,
        (side, ledger): (Side, &Ledger),
        claim: Claim,
        credit: Credit,
        deliver: impl FnOnce(&Completion),
    ) {
        let entry = front.entry;
        match claim {
            Claim::Counted(wr_id) => {
                deliver(&Completion { wr_id, entry, side });
                self.consume::<ONE_RING>(front);
                match credit {
                    Credit::AtOnce => ledger.grant(),
                    Credit::OnResuming => self.turn.set_note(Some(ptr::from_ref(ledger).expose_provenance())),
                }
            }
            Claim::Uncounted(wr_id) => {
                if credit == Credit::OnResuming {
                    self.turn.set_note(Some(AT_ENTRY));
                }
                deliver(&Completion { wr_id, entry, side });
                self.consume::<ONE_RING>(front);
            }
        }
    }

    #[inline(always)]
    fn consume<const ONE_RING: bool>(&mut self, front: Front) {
        if !ONE_RING {
            *self.turn = self.cq.rings.after(front.sub_cq) as u16;
        }
        front.consume();
    }
}

/// Grants the credit that a session's last step owes, if any.
///
/// # Safety
/// `note` is that of a CQ's lock, which the caller holds.
#[inline(always)]
unsafe fn settle(note: usize) {
    if note > AT_ENTRY {
        // SAFETY: by the invariant of `Poller` the ledger is live, even if its queue has been destroyed.
        unsafe { &*ptr::with_exposed_provenance::<Ledger>(note) }.grant();
    }
}
