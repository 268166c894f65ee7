// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Posting to a send queue: straight from a list, or from the drafts that a session has staged.

use core::num::NonZeroU16;

use super::poster::Tally;
use super::work_queue::WorkQueue;
use crate::hw::SendRing;
use crate::mem::{Elidable, Guard, Staging};
use crate::wire::wqe::{Draft, Wqe, word_just_built};
use crate::{Result, rarely};

/// The send queue of a QP.
pub type SendQueue = WorkQueue<SendState>;

/// The guard of a [`SendQueue`]'s lock.
pub type SendGuard<'a> = Guard<'a, SendState, Elidable>;

/// What the poster of a send queue keeps behind its lock.
#[repr(C)]
pub struct SendState {
    /// The open session's drafts. It never allows more than fit the queue, and none once the session has failed.
    staging: Staging,
    /// The first error of the open session, or 0.
    session_error: i32,
    /// The most WQEs between two doorbells.
    max_batch: NonZeroU16,
    ring: SendRing,
}

impl SendState {
    /// Makes the state of a new queue. One that `has_sessions` gets room to stage a whole ring of drafts.
    pub fn try_new(ring: SendRing, max_batch: NonZeroU16, has_sessions: bool) -> Result<Self> {
        let staging = Staging::try_new(if has_sessions { ring.blocks() } else { 0 })?;
        Ok(Self { staging, session_error: 0, max_batch, ring })
    }

    pub(super) fn depth(&self) -> u16 {
        self.ring.depth()
    }

    /// Stages a zeroed draft, if it is known to fit.
    #[inline(always)]
    pub fn stage_fast<const BLOCKS: usize>(&mut self) -> Option<Draft<'_>> {
        self.staging.push::<BLOCKS>().map(Draft::over)
    }

    /// Gives the newest draft. A failed session has none.
    #[inline(always)]
    pub fn draft<const BLOCKS: usize>(&mut self) -> Option<Draft<'_>> {
        let draft = self.staging.newest::<BLOCKS>().map(Draft::over);
        if draft.is_none() {
            rarely();
        }
        draft
    }

    /// Tells whether the session has any draft. A failed one has none.
    #[inline(always)]
    pub fn has_drafts(&self) -> bool {
        self.staging.blocks() != 0
    }

    /// Tells whether the session has exactly one draft.
    #[inline(always)]
    pub fn has_one_draft<const BLOCKS: usize>(&self) -> bool {
        self.staging.blocks() == BLOCKS
    }

    /// Makes the session post nothing. Returns whether this is its first error, which is the one that counts.
    pub fn fail_session(&mut self, error: i32) -> bool {
        let is_first = self.session_error == 0;
        if is_first {
            self.session_error = error;
            self.staging.clear();
        }
        is_first
    }

    /// Forgets the session, and returns its error or 0.
    pub fn discard_session(&mut self) -> i32 {
        self.staging.clear();
        core::mem::take(&mut self.session_error)
    }

    pub(super) fn drafts_address(&self) -> usize {
        self.staging.bounds_address()
    }
}

/// `state` is what this queue's lock guards.
impl SendQueue {
    /// Starts posting a list, after [`SendBatch::first_barrier`].
    #[inline(always)]
    pub fn batch<'a>(&'a self, state: &'a mut SendState) -> SendBatch<'a> {
        // The list uses credit that the staging area has counted on. Drafts that are already staged keep theirs: a list
        // inside an open session, which only a thread domain lets through, can overfill the ring, as with rdma-core.
        state.staging.revoke();
        SendBatch::new(self.poster.tally(), &mut state.ring, &state.max_batch)
    }

    /// Stages a zeroed draft, unless the queue is full or the session has failed.
    pub fn stage_slow<'a, const BLOCKS: usize>(&self, state: &'a mut SendState) -> Option<Draft<'a>> {
        if state.session_error == 0 {
            let room = self.poster.tally().make_room((state.staging.blocks() / BLOCKS) as u64 + 1);
            state.staging.allow((room as u32).saturating_mul(BLOCKS as u32));
        }
        state.stage_fast::<BLOCKS>()
    }

    /// Posts the session's drafts. `after_atomic` says that the queue's lock was really taken.
    #[inline(always)]
    pub fn commit_session<const ID64: bool, const BLOCKS: usize>(&self, state: &mut SendState, after_atomic: bool) {
        self.commit::<ID64, BLOCKS>(state, after_atomic, |draft, index| Wqe(*draft).word(index));
    }

    /// As [`Self::commit_session`], for a session that [`SendState::has_one_draft`].
    #[inline(always)]
    pub fn commit_one<const ID64: bool, const BLOCKS: usize>(&self, state: &mut SendState, after_atomic: bool) {
        self.commit::<ID64, BLOCKS>(state, after_atomic, word_just_built);
    }

    #[inline(always)]
    fn commit<const ID64: bool, const BLOCKS: usize>(
        &self,
        state: &mut SendState,
        after_atomic: bool,
        word: impl Fn(&[[u8; 64]; BLOCKS], usize) -> u64,
    ) {
        let chunks = state.staging.drain::<BLOCKS>().chunks(state.max_batch.get().into());
        for (index, drafts) in chunks.enumerate() {
            SendBatch::first_barrier(after_atomic && index == 0);
            let mut batch = SendBatch::new(self.poster.tally(), &mut state.ring, &state.max_batch);
            for draft in drafts {
                batch.post::<ID64, BLOCKS>(
                    Wqe(*draft).wr_id(),
                    #[inline(always)]
                    |index| word(draft, index),
                );
            }
            batch.publish();
        }
    }
}

/// WQEs that are being written to the ring, and that the device hears of with the next doorbell.
pub struct SendBatch<'a> {
    ring: &'a mut SendRing,
    tally: Tally<'a>,
    max_batch: &'a NonZeroU16,
    /// The count at which the device needs a doorbell.
    full_at: u64,
    /// Whether the WQEs have 64-bit ids. It is a constant wherever `post` has been inlined.
    id64: bool,
}

impl<'a> SendBatch<'a> {
    #[inline(always)]
    fn new(tally: Tally<'a>, ring: &'a mut SendRing, max_batch: &'a NonZeroU16) -> Self {
        Self { ring, tally, max_batch, id64: false, full_at: tally.count + u64::from(max_batch.get()) }
    }

    /// Issues the barrier that comes before a batch's first WQE. `after_atomic` says that the queue's lock has just been
    /// taken with an atomic instruction.
    #[inline(always)]
    pub fn first_barrier(after_atomic: bool) {
        SendRing::open_batch(after_atomic);
    }

    /// Tells whether another request fits the queue.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        self.tally.has_credit()
    }

    /// As [`Self::has_credit`], with no call in it. Now and then it says no when the answer is yes.
    #[inline(always)]
    pub fn has_credit_fast(&mut self) -> bool {
        self.tally.has_credit_fast()
    }

    /// Gives a request its id and its phase, and stores it in the ring. It must have credit.
    ///
    /// `draft` gives each 8-byte word of the request by its index.
    #[inline(always)]
    pub fn post<const ID64: bool, const BLOCKS: usize>(&mut self, wr_id: u64, draft: impl Fn(usize) -> u64) {
        let (ring, number) = (&mut *self.ring, self.tally.count);
        if ID64 {
            ring.store::<ID64, BLOCKS>(number, wr_id, draft);
        } else {
            self.tally.take_id(
                wr_id,
                #[inline(always)]
                |id| ring.store::<ID64, BLOCKS>(number, id, draft),
            );
        }
        (self.tally.count, self.id64) = (self.tally.count + 1, ID64);
    }

    /// Stores a request with the caller's own 16-bit id. The caller also keeps the credit, and polls with
    /// [`Poller::take_entry`](super::Poller::take_entry).
    #[inline(always)]
    pub fn post_with_id<const BLOCKS: usize>(&mut self, id: u16, draft: impl Fn(usize) -> u64) {
        self.ring.store::<true, BLOCKS>(self.tally.count, id.into(), draft);
        self.tally.count += 1;
    }

    /// Rings the doorbell if the device takes no more WQEs without one. This comes between any two requests.
    #[inline(always)]
    pub fn publish_if_full(&mut self) {
        if self.tally.count == self.full_at {
            rarely();
            self.publish();
            Self::first_barrier(false);
            self.full_at += u64::from(self.max_batch.get());
        }
    }

    /// Tells whether no WQE has been stored since the last doorbell.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tally.is_announced()
    }

    /// Hands the WQEs to the device.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.tally.announce(self.id64);
        self.ring.ring_doorbell(self.tally.count);
    }
}
