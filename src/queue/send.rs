//! Posting to a send queue: straight from a list, or staged in a session that can be thrown away.

use core::ffi::c_int;
use core::num::NonZeroU16;

use super::ledger::{Issuer, SharedLedger};
use super::{CompletionQueue, Enrolment, Ledger, Side};
use crate::hw::{SendRing, Slot};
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
    /// It never has more room than the queue.
    staging: Staging,
    /// The count of WQEs written up to which requests are known to fit. The ledger is asked only when this is
    /// reached, which keeps the poster off the poller's cache line.
    limit: u32,
    /// The most WQEs between two doorbells.
    max_batch: u32,
    /// The first error of the open session, or 0.
    session_errno: c_int,
}

impl SendQueue {
    pub fn new(
        ring: SendRing,
        max_batch: NonZeroU16,
        staging: Staging,
        ledger: SharedLedger,
        promise: Option<OneThread>,
    ) -> Self {
        let state = State { ring, ledger, staging, limit: 0, max_batch: max_batch.get().into(), session_errno: 0 };
        Self { state: Lock::new(state, promise), successor: Mailbox::empty() }
    }

    #[inline(always)]
    pub fn lock(&self) -> Sender<'_> {
        Sender(self.state.lock())
    }

    /// For resuming a session.
    #[inline(always)]
    pub fn state(&self) -> &Lock<State> {
        &self.state
    }

    /// Whether [`Self::catch_up`] must come before the next WQE.
    #[inline(always)]
    pub fn was_reset(&self) -> bool {
        !self.successor.is_empty()
    }

    pub fn catch_up(&self, Sender(state): &mut Sender) {
        if self.was_reset() {
            if let Some(ledger) = self.successor.replace(None) {
                (state.ledger, state.limit) = (ledger, 0);
                state.ring.rewind();
            }
        }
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
pub struct Sender<'a>(pub Guard<'a, State>);

impl Sender<'_> {
    /// Leaves the queue locked.
    #[inline(always)]
    pub fn keep(self) {
        self.0.keep();
    }

    /// Comes before posting without staging.
    #[inline(always)]
    pub fn open(&mut self) {
        self.0.staging.revoke();
        self.0.ring.open(self.0.is_real());
    }

    /// Whether another request fits.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        let state = &mut *self.0;
        // Sessions go by the staging's room, and may have passed the limit.
        if state.limit.wrapping_sub(state.ring.written()) as i32 > 0 {
            return true;
        }
        rarely();
        state.refresh_credit() != 0
    }

    #[inline(always)]
    pub fn max_batch(&self) -> u32 {
        self.0.max_batch
    }

    /// Posts what `build` makes of a zeroed draft, unless the queue's WQEs are wide. It must have credit and fit the
    /// batch.
    #[inline(always)]
    #[must_use]
    pub fn post_narrow<const WIDE_IDS: bool>(&mut self, wr_id: u64, build: impl FnOnce(&mut Draft)) -> bool {
        let State { ring, ledger, .. } = &mut *self.0;
        let Some(writer) = ring.writer::<1>() else { return false };
        // The draft comes last, so that it is built in registers that nothing else needs any more.
        let slot = writer.one();
        let (id, phase) = (id(&ledger.issuer(), WIDE_IDS, slot.number, wr_id), slot.phase);
        let mut draft = [0; BLOCK_BYTES];
        build(&mut Draft(&mut draft));
        slot.store(|index| wqe::sealed_word(&draft, index, id, phase));
        true
    }

    /// Posts a draft, which must have credit. `unpublished` counts the WQEs since the last doorbell.
    #[inline(always)]
    pub fn post(&mut self, draft: &[u8], unpublished: &mut u32) {
        let State { ring, ledger, max_batch, .. } = &mut *self.0;
        post(ring, ledger, *max_batch, draft, unpublished);
    }

    /// Hands what was posted to the device.
    #[inline(always)]
    pub fn publish(&mut self, wide_ids: bool) {
        publish(&self.0.ring, &self.0.ledger, wide_ids);
    }

    pub fn wide_ids(&self) -> bool {
        self.0.ledger.wide_ids()
    }

    /// Stages a zeroed draft, if it is known to fit. Otherwise [`Self::find_room`] may help.
    #[inline(always)]
    pub fn stage(&mut self) -> Option<Draft<'_>> {
        self.0.staging.push().map(|block| Draft(block))
    }

    /// Whether another draft fits.
    pub fn find_room(&mut self) -> bool {
        let credit = self.0.refresh_credit();
        self.0.staging.allow(credit as usize)
    }

    /// The newest draft, without the room for inline data that a wide one has.
    #[inline(always)]
    pub fn draft_head(&mut self) -> Draft<'_> {
        Draft(self.0.staging.current_head())
    }

    #[inline(always)]
    pub fn draft(&mut self) -> Draft<'_> {
        Draft(self.0.staging.current())
    }

    pub fn has_staged(&self) -> bool {
        !self.0.staging.records::<1>().is_empty()
    }

    /// Dooms the session. Returns whether this is its first error, the one that counts.
    ///
    /// Later calls go on staging. That is harmless, and spares each of them a check.
    pub fn fail(&mut self, errno: c_int) -> bool {
        let first = !self.has_failed();
        if first {
            self.0.session_errno = errno;
        }
        first
    }

    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.0.session_errno != 0
    }

    /// Ends the session, posting nothing, and returns its error or 0.
    pub fn discard(mut self) -> c_int {
        self.0.staging.clear();
        core::mem::take(&mut self.0.session_errno)
    }

    /// Posts the session's draft if there is exactly one, and the queue's WQEs are of `BLOCKS` blocks.
    #[inline(always)]
    #[must_use]
    pub fn commit_one<const WIDE_IDS: bool, const BLOCKS: usize>(&mut self) -> bool {
        let after_atomic = self.0.is_real();
        let State { ring, ledger, staging, .. } = &mut *self.0;
        let Some(draft) = staging.only::<BLOCKS>() else { return false };
        ring.open(after_atomic);
        let Some(writer) = ring.writer::<BLOCKS>() else { return false };
        seal(&ledger.issuer(), WIDE_IDS, draft.as_flattened(), writer.one());
        staging.spend();
        publish(ring, ledger, WIDE_IDS);
        true
    }

    /// Posts the session's drafts if there are some, they fit both one batch and what is left of the lap, and the
    /// queue's WQEs are of `BLOCKS` blocks.
    #[inline(always)]
    #[must_use]
    pub fn commit_run<const WIDE_IDS: bool, const BLOCKS: usize>(&mut self) -> bool {
        let after_atomic = self.0.is_real();
        let State { ring, ledger, staging, max_batch, .. } = &mut *self.0;
        let (drafts, issuer) = (staging.records::<BLOCKS>(), ledger.issuer());
        if !(1..=*max_batch as usize).contains(&drafts.len()) {
            return false;
        }
        ring.open(after_atomic);
        let Some(writer) = ring.writer::<BLOCKS>() else { return false };
        if !writer.run(drafts, |draft, slot| seal(&issuer, WIDE_IDS, draft.as_flattened(), slot)) {
            return false;
        }
        staging.spend();
        publish(ring, ledger, WIDE_IDS);
        true
    }

    /// Ends the session, posting its drafts.
    pub fn commit(mut self) {
        if !self.has_staged() {
            return;
        }
        self.0.ring.open(self.0.is_real());
        let State { ring, ledger, max_batch, staging, .. } = &mut *self.0;
        let mut unpublished = 0;
        for draft in staging.iter() {
            post(ring, ledger, *max_batch, draft, &mut unpublished);
        }
        staging.spend();
        publish(ring, ledger, ledger.wide_ids());
    }
}

impl State {
    #[inline(always)]
    fn refresh_credit(&mut self) -> u32 {
        self.limit = self.ledger.granted();
        // Negative only if the application has posted a list from inside a session.
        (self.limit.wrapping_sub(self.ring.written()) as i32).max(0) as u32
    }
}

#[inline(always)]
fn post(ring: &mut SendRing, ledger: &Ledger, max_batch: u32, draft: &[u8], unpublished: &mut u32) {
    if *unpublished == max_batch {
        publish(ring, ledger, ledger.wide_ids());
        ring.open(false);
        *unpublished = 0;
    }
    if let Some(writer) = ring.writer::<1>() {
        seal(&ledger.issuer(), ledger.wide_ids(), draft, writer.one());
    } else if let Some(writer) = ring.writer::<2>() {
        seal(&ledger.issuer(), ledger.wide_ids(), draft, writer.one());
    }
    *unpublished += 1;
}

/// Gives a draft its id and phase, and stores it.
#[inline(always)]
fn seal<const BLOCKS: usize>(issuer: &Issuer, wide_ids: bool, draft: &[u8], slot: Slot<BLOCKS>) {
    let (id, phase) = (id(issuer, wide_ids, slot.number, wqe::wr_id(draft)), slot.phase);
    slot.store(|index| wqe::sealed_word(draft, index, id, phase));
}

#[inline(always)]
fn id(issuer: &Issuer, wide_ids: bool, issued: u32, wr_id: u64) -> u64 {
    if wide_ids { wr_id } else { issuer.issue(issued, wr_id).into() }
}

#[inline(always)]
fn publish(ring: &SendRing, ledger: &Ledger, wide_ids: bool) {
    if wide_ids {
        ledger.count_issued(ring.written());
    }
    ring.publish();
}
