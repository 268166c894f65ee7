//! Posting to a send queue: straight from a list, or staged in a session that can be thrown away.

use core::ffi::c_int;

use super::ledger::SharedLedger;
use super::{CompletionQueue, Enrolment, Ledger, Side};
use crate::hw::{Batch, SendRing, Writer};
use crate::mem::{Guard, Listed, Lock, Mailbox, OneThread, Staging};
use crate::rarely;
use crate::wire::wqe::{self, BLOCK_BYTES, Draft};

pub struct SendQueue {
    state: Lock<State>,
    /// A move to RESET cannot wait for the lock, which a session may hold for ever. It leaves the new ledger here,
    /// and the poster starts afresh when it finds one.
    successor: Mailbox<Listed<Ledger>>,
}

pub struct State {
    ring: SendRing,
    ledger: SharedLedger,
    staging: Staging,
    /// Requests known to fit, beyond those issued or staged. The ledger is asked only when this runs out, which
    /// keeps the poster off the poller's cache line.
    credit: u32,
    depth: u32,
    /// The first error of the open session, or 0.
    session_errno: c_int,
}

impl SendQueue {
    pub fn new(ring: SendRing, depth: u16, staging: Staging, ledger: SharedLedger, promise: Option<OneThread>) -> Self {
        let state = State { ring, ledger, staging, credit: 0, depth: depth.into(), session_errno: 0 };
        Self { state: Lock::new(state, promise), successor: Mailbox::empty() }
    }

    #[inline(always)]
    pub fn lock(&self) -> Sender<'_> {
        self.sender(self.state.lock())
    }

    /// For resuming a session.
    #[inline(always)]
    pub fn state(&self) -> &Lock<State> {
        &self.state
    }

    #[inline(always)]
    pub fn sender<'a>(&'a self, state: Guard<'a, State>) -> Sender<'a> {
        Sender { state, successor: &self.successor }
    }

    /// Starts the queue's next life, after the device has forgotten this one.
    pub fn reset(&self, enrolment: Enrolment) {
        self.successor.replace(Some(enrolment.into_ledger()));
    }

    pub fn withdraw(&mut self, cq: &CompletionQueue) {
        let newest = self.successor.replace(None);
        cq.withdraw(Side::Send, newest.as_ref().unwrap_or(&self.state.get_mut().ledger));
    }
}

/// A send queue, locked.
pub struct Sender<'a> {
    state: Guard<'a, State>,
    successor: &'a Mailbox<Listed<Ledger>>,
}

impl Sender<'_> {
    /// Whether [`Self::catch_up`] must come before the next WQE.
    #[inline(always)]
    pub fn was_reset(&self) -> bool {
        !self.successor.is_empty()
    }

    #[cold]
    pub fn catch_up(&mut self) {
        if let Some(ledger) = self.successor.replace(None) {
            self.state.ledger = ledger;
            self.state.ring.rewind();
            self.state.credit = 0;
        }
    }

    pub fn has_staged(&self) -> bool {
        self.state.staging.len() != 0
    }

    /// Leaves the queue locked.
    #[inline(always)]
    pub fn keep(self) {
        self.state.keep();
    }

    /// Posts without staging.
    #[inline(always)]
    pub fn direct(&mut self) -> Direct<'_> {
        let after_atomic = self.state.is_real();
        let State { ring, ledger, credit, depth, .. } = &mut *self.state;
        match ring.writer() {
            Writer::Narrow(batch) => Direct::Narrow(Post { batch, ledger, credit, depth, after_atomic }),
            Writer::Wide(batch) => Direct::Wide(Post { batch, ledger, credit, depth, after_atomic }),
        }
    }

    /// Stages a zeroed draft, if it is known to fit. Otherwise [`Self::find_credit`] may help.
    #[inline(always)]
    pub fn stage(&mut self) -> Option<Draft<'_>> {
        let state = &mut *self.state;
        state.credit = state.credit.checked_sub(1)?;
        state.staging.push().map(|block| Draft(block))
    }

    /// Whether another draft fits.
    pub fn find_credit(&mut self) -> bool {
        self.catch_up();
        let state = &mut *self.state;
        state.credit = state.ledger.credit(state.ring.written()).saturating_sub(state.staging.len() as u32);
        state.credit != 0
    }

    /// The newest draft, without the room for inline data that a wide one has.
    #[inline(always)]
    pub fn draft_head(&mut self) -> Draft<'_> {
        Draft(self.state.staging.current_head())
    }

    #[inline(always)]
    pub fn draft(&mut self) -> Draft<'_> {
        Draft(self.state.staging.current())
    }

    /// Dooms the session. Returns whether this is its first error, the one that counts.
    ///
    /// Later calls go on staging. That is harmless, and spares each of them a check.
    pub fn fail(&mut self, errno: c_int) -> bool {
        let first = self.state.session_errno == 0;
        if first {
            self.state.session_errno = errno;
        }
        first
    }

    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.state.session_errno != 0
    }

    /// Ends the session, posting nothing, and returns its error or 0.
    pub fn discard(mut self) -> c_int {
        self.state.staging.clear();
        self.state.credit = 0;
        core::mem::take(&mut self.state.session_errno)
    }

    /// Ends the session, posting its drafts.
    #[inline(always)]
    pub fn commit<const WIDE_IDS: bool>(mut self) {
        let after_atomic = self.state.is_real();
        let State { ring, ledger, credit, depth, staging, .. } = &mut *self.state;
        match ring.writer() {
            Writer::Narrow(batch) => {
                Post { batch, ledger, credit, depth, after_atomic }.all::<WIDE_IDS>(staging.records());
            }
            Writer::Wide(batch) => {
                Post { batch, ledger, credit, depth, after_atomic }.all::<WIDE_IDS>(staging.records());
            }
        }
        staging.clear();
    }
}

pub enum Direct<'a> {
    Narrow(Post<'a, 1>),
    Wide(Post<'a, 2>),
}

/// Posts WQEs of `BLOCKS` blocks: [`Self::open`], any number of [`Self::push`], and [`Self::close`] if there were any.
pub struct Post<'a, const BLOCKS: usize> {
    batch: Batch<'a, BLOCKS>,
    ledger: &'a SharedLedger,
    credit: &'a mut u32,
    depth: &'a u32,
    after_atomic: bool,
}

impl<const BLOCKS: usize> Post<'_, BLOCKS> {
    #[inline(always)]
    pub fn open(&mut self) {
        self.batch.open(self.after_atomic);
    }

    /// Whether another request fits.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        if *self.credit == 0 {
            rarely();
            *self.credit = self.ledger.credit(self.batch.written());
            return *self.credit != 0;
        }
        true
    }

    /// [`Self::has_credit`] comes first.
    #[inline(always)]
    pub fn push<const WIDE_IDS: bool>(&mut self, draft: &[[u8; BLOCK_BYTES]; BLOCKS]) {
        *self.credit = self.credit.wrapping_sub(1);
        self.write::<WIDE_IDS>(draft);
    }

    #[inline(always)]
    pub fn close<const WIDE_IDS: bool>(&mut self) {
        if WIDE_IDS {
            self.ledger.count_issued(self.batch.written(), *self.depth);
        }
        self.batch.close();
    }

    /// Staged drafts have their credit already.
    #[inline(always)]
    fn all<const WIDE_IDS: bool>(mut self, drafts: &[[[u8; BLOCK_BYTES]; BLOCKS]]) {
        if drafts.is_empty() {
            return rarely();
        }
        self.open();
        for draft in drafts {
            self.write::<WIDE_IDS>(draft);
        }
        self.close::<WIDE_IDS>();
    }

    #[inline(always)]
    fn write<const WIDE_IDS: bool>(&mut self, draft: &[[u8; BLOCK_BYTES]; BLOCKS]) {
        if self.batch.is_full() {
            rarely();
            self.close::<WIDE_IDS>();
            self.batch.reopen();
        }
        let draft = draft.as_flattened();
        let wr_id = wqe::wr_id(draft);
        let id = if WIDE_IDS { wr_id } else { self.ledger.issue(self.batch.written(), wr_id).into() };
        let phase = self.batch.odd_lap();
        self.batch.push(|index| wqe::sealed_word(draft, index, id, phase));
    }
}
