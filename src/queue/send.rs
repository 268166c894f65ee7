//! Posting to a send queue: straight from a list, or staged in a session that can be thrown away.

use core::ffi::c_int;
use core::num::NonZeroU16;

use super::ledger::SharedLedger;
use super::{CompletionQueue, Enrolment, Ledger, Side};
use crate::error::Result;
use crate::hw::{SendRing, Slot};
use crate::mem::{Guard, Listed, Lock, Mailbox, OneThread, SlotsRef, Staging};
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
    /// It never has more room than the queue, and none once the session has failed.
    staging: Staging,
    /// The count of WQEs written up to which requests are known to fit. The ledger is asked only when this is
    /// reached, which keeps the poster off the poller's cache line.
    limit: u64,
    /// The first error of the open session, or 0.
    session_errno: c_int,
    /// The most WQEs between two doorbells.
    max_batch: u16,
    wqe128: bool,
}

impl SendQueue {
    pub fn new(
        (ring, wqe128): (SendRing, bool),
        max_batch: NonZeroU16,
        staging: Staging,
        ledger: SharedLedger,
        promise: Option<OneThread>,
    ) -> Self {
        let state = State { ring, ledger, staging, limit: 0, session_errno: 0, max_batch: max_batch.get(), wqe128 };
        Self { state: Lock::new(state, promise), successor: Mailbox::empty() }
    }

    /// Locks the queue for posting without staging.
    #[inline(always)]
    pub fn open(&self) -> Sender<'_> {
        let after_atomic = self.state.is_real();
        let mut state = self.state.lock();
        SendRing::open(after_atomic);
        state.staging.revoke();
        Sender(state)
    }

    /// For starting and resuming a session.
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

/// A request for a narrow WQE.
pub trait Request {
    fn wr_id(&self) -> u64;

    /// Fills in a zeroed draft. It runs once for each word of the WQE, of which the optimiser keeps what that word
    /// needs. Each field is then loaded just before it is stored, and no register is spilled.
    fn build(&self, draft: &mut Draft);
}

/// A send queue, locked.
pub struct Sender<'a>(pub Guard<'a, State>);

/// Lists.
impl Sender<'_> {
    /// Whether another request fits.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        self.0.has_credit()
    }

    /// Posts to a queue of narrow WQEs, if the request fits.
    #[inline(always)]
    #[must_use]
    pub fn post_one<const ID64: bool>(&mut self, request: &impl Request) -> bool {
        if !self.has_credit() {
            return false;
        }
        let State { ring, ledger, .. } = &mut *self.0;
        ring.writer().map(|writer| store(ledger.slots(), ID64, request, writer.one())).is_some()
    }

    /// Posts to a queue of narrow WQEs for as long as `next` gives requests, and they fit the queue and one batch.
    /// Returns how many did.
    #[inline(always)]
    pub fn post_batch<const ID64: bool, R: Request>(&mut self, mut next: impl FnMut() -> Option<R>) -> u16 {
        let state = &mut *self.0;
        let first = state.ring.written();
        let (last, mut declined) = (first + u64::from(state.max_batch), false);
        while !declined && state.ring.written() != last && state.has_credit() {
            let (most, ids) = (state.limit.min(last) - state.ring.written(), *state.ledger.slots());
            let Some(writer) = state.ring.writer() else { break };
            writer.run(most as usize, |_, slot| {
                declined = next().map(|request| store(&ids, ID64, &request, slot)).is_none();
                !declined
            });
        }
        (state.ring.written() - first) as u16
    }

    /// Posts a draft, which must have credit. `unpublished` counts the WQEs since the last doorbell.
    #[inline(always)]
    pub fn post(&mut self, draft: &[u8], unpublished: &mut u16) {
        let State { ring, ledger, max_batch, wqe128, .. } = &mut *self.0;
        post((ring, *wqe128), ledger, *max_batch, draft, unpublished);
    }

    /// Hands what was posted to the device.
    #[inline(always)]
    pub fn publish(&mut self, id64: bool) {
        publish(&self.0.ring, &self.0.ledger, id64);
    }

    pub fn id64(&self) -> bool {
        self.0.ledger.id64()
    }
}

/// Sessions. `BLOCKS` is the size of the queue's WQEs.
impl Sender<'_> {
    /// Stages a zeroed draft, if it is known to fit.
    #[inline(always)]
    pub fn stage_quickly<const BLOCKS: usize>(&mut self) -> Option<Draft<'_>> {
        self.0.staging.push::<BLOCKS>().map(|block| Draft(block))
    }

    /// Stages a zeroed draft, unless the queue is full or the session has failed.
    pub fn stage(&mut self) -> Result<Option<Draft<'_>>> {
        let state = &mut *self.0;
        state.limit = state.ledger.granted();
        let credit = state.limit.saturating_sub(state.ring.written()) as u32;
        if state.session_errno != 0 || !state.staging.allow(credit << u32::from(state.wqe128))? {
            return Ok(None);
        }
        Ok(if state.wqe128 { self.stage_quickly::<2>() } else { self.stage_quickly::<1>() })
    }

    /// The newest draft, without the room for inline data that a wide one has.
    #[inline(always)]
    pub fn draft_head(&mut self) -> Draft<'_> {
        Draft(self.0.staging.current_head())
    }

    /// The newest draft, if there is one and it is wide.
    #[inline(always)]
    pub fn wide_draft(&mut self) -> Option<Draft<'_>> {
        self.0.staging.current::<2>().map(|blocks| Draft(blocks.as_flattened_mut()))
    }

    pub fn has_staged(&self) -> bool {
        !self.0.staging.records::<1>().is_empty()
    }

    /// Dooms the session. Returns whether this is its first error, the one that counts.
    ///
    /// Nothing is staged from then on, so the quick ways to commit need no test for it.
    pub fn fail(&mut self, errno: c_int) -> bool {
        let first = !self.has_failed();
        if first {
            self.0.session_errno = errno;
            self.0.staging.clear();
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

    /// Posts the session's draft if there is exactly one, and it fits the lap. `LOCKED` says that the lock is real.
    #[inline(always)]
    #[must_use]
    pub fn commit_one<const ID64: bool, const BLOCKS: usize, const LOCKED: bool>(&mut self) -> bool {
        let State { ring, ledger, staging, .. } = &mut *self.0;
        let Some(writer) = ring.writer_in_lap::<BLOCKS>() else { return false };
        let Some(draft) = staging.spend_only::<BLOCKS>() else { return false };
        let slot = writer.one();
        SendRing::open(LOCKED);
        seal::<true, BLOCKS>(ledger.slots(), ID64, draft.as_flattened(), slot);
        publish(ring, ledger, ID64);
        true
    }

    /// Posts the session's drafts if there are some, and they fit one batch and what is left of the lap.
    #[inline(always)]
    #[must_use]
    pub fn commit_run<const ID64: bool, const BLOCKS: usize>(&mut self) -> bool {
        let after_atomic = self.0.is_real();
        let State { ring, ledger, staging, max_batch, .. } = &mut *self.0;
        let (drafts, ids) = (staging.records::<BLOCKS>(), *ledger.slots());
        let Some(writer) = ring.writer::<BLOCKS>() else { return false };
        if drafts.is_empty() || drafts.len() > writer.room().min((*max_batch).into()) || staging.has_grown() {
            return false;
        }
        SendRing::open(after_atomic);
        writer.run(drafts.len(), |index, slot| {
            drafts.get(index).map(|draft| seal::<false, BLOCKS>(&ids, ID64, draft.as_flattened(), slot)).is_some()
        });
        staging.spend();
        publish(ring, ledger, ID64);
        true
    }

    /// Ends the session, posting its drafts.
    pub fn commit(mut self) {
        if !self.has_staged() {
            return;
        }
        SendRing::open(self.0.is_real());
        let State { ring, ledger, max_batch, staging, wqe128, .. } = &mut *self.0;
        let mut unpublished = 0;
        for draft in staging.records::<1>().as_flattened().chunks_exact(1 << u32::from(*wqe128)) {
            post((ring, *wqe128), ledger, *max_batch, draft.as_flattened(), &mut unpublished);
        }
        publish(ring, ledger, ledger.id64());
        staging.clear();
    }
}

impl State {
    #[inline(always)]
    fn has_credit(&mut self) -> bool {
        // Sessions go by the staging's room, and may have passed the limit.
        if self.ring.written() >= self.limit {
            rarely();
            self.limit = self.ledger.granted();
        }
        self.ring.written() < self.limit
    }
}

#[inline(always)]
fn post((ring, wide): (&mut SendRing, bool), ledger: &Ledger, max_batch: u16, draft: &[u8], unpublished: &mut u16) {
    if *unpublished == max_batch {
        publish(ring, ledger, ledger.id64());
        SendRing::open(false);
        *unpublished = 0;
    }
    if wide {
        post_sized::<2>(ring, ledger, draft)
    } else {
        post_sized::<1>(ring, ledger, draft)
    }
    *unpublished += 1;
}

#[inline(always)]
fn post_sized<const BLOCKS: usize>(ring: &mut SendRing, ledger: &Ledger, draft: &[u8]) {
    if let Some(writer) = ring.writer() {
        seal::<false, BLOCKS>(ledger.slots(), ledger.id64(), draft, writer.one());
    }
}

#[inline(always)]
fn store(ids: &SlotsRef, id64: bool, request: &impl Request, slot: Slot<1>) {
    let (id, control) = (id(ids, id64, slot.number, request.wr_id()), slot.control);
    slot.store(
        #[inline(always)]
        |index| {
            let mut draft = [0; BLOCK_BYTES];
            request.build(&mut Draft(&mut draft));
            wqe::sealed_word::<false>(&draft, index, id, control)
        },
    );
}

/// Gives a draft its id and control byte, and stores it.
#[inline(always)]
fn seal<const FRESH: bool, const BLOCKS: usize>(ids: &SlotsRef, id64: bool, draft: &[u8], slot: Slot<BLOCKS>) {
    let (id, control) = (id(ids, id64, slot.number, wqe::wr_id(draft)), slot.control);
    slot.store(|index| wqe::sealed_word::<FRESH>(draft, index, id, control));
}

#[inline(always)]
fn id(ids: &SlotsRef, id64: bool, issued: u64, wr_id: u64) -> u64 {
    if id64 { wr_id } else { ids.fill(issued, wr_id) }
}

#[inline(always)]
fn publish(ring: &SendRing, ledger: &Ledger, id64: bool) {
    if id64 {
        ledger.count_issued(ring.written());
    }
    ring.publish();
}
