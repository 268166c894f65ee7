// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Posting to a send queue: straight from a list, or from the drafts that a session has staged.

use core::ffi::c_int;
use core::num::NonZeroU16;

use super::work_queue::{PosterState, WorkQueue};
use super::{Ledger, Side};
use crate::hw::SendRing;
use crate::mem::{IdRingView, Shared, Staging};
use crate::rarely;
use crate::wire::wqe::{Draft, Wqe, word_just_built};

/// The send queue of a QP.
pub type SendQueue = WorkQueue<SendState>;

/// What the poster of a send queue keeps behind its lock.
pub struct SendState {
    writer: Writer,
    /// The open session's drafts. It never allows more than fit the queue, and none once the session has failed.
    staging: Staging,
    /// The first error of the open session, or 0.
    session_errno: c_int,
}

/// What it takes to write WQEs, whichever interface they come from.
struct Writer {
    ring: SendRing,
    ledger: Shared<Ledger>,
    /// The count of requests up to which they are known to fit.
    limit: u64,
    /// The most WQEs between two doorbells.
    max_batch: NonZeroU16,
}

impl PosterState for SendState {
    const SIDE: Side = Side::Send;

    fn ledger(&self) -> &Shared<Ledger> {
        &self.writer.ledger
    }

    /// An open session keeps its drafts. They fitted the old incarnation, so they fit the empty one.
    fn restart(&mut self, ledger: Shared<Ledger>) {
        (self.writer.ledger, self.writer.limit) = (ledger, 0);
        self.writer.ring.rewind();
    }
}

impl SendState {
    /// Makes the state of a new queue, from its ring and its enrolled ledger.
    pub fn new(ring: SendRing, max_batch: NonZeroU16, staging: Staging, ledger: Shared<Ledger>) -> Self {
        Self { writer: Writer { ring, ledger, limit: 0, max_batch }, staging, session_errno: 0 }
    }

    /// Starts posting a list, after [`SendBatch::first_barrier`].
    #[inline(always)]
    pub fn batch(&mut self) -> SendBatch<'_> {
        // The list uses credit that the staging area has counted on. Drafts that are already staged keep theirs: a list
        // inside an open session, which only a thread domain lets through, can overfill the ring, as it does with C.
        self.staging.revoke();
        self.writer.batch()
    }

    /// Stages a zeroed draft, if it is known to fit.
    #[inline(always)]
    pub fn stage_fast<const BLOCKS: usize>(&mut self) -> Option<Draft<'_>> {
        self.staging.push::<BLOCKS>().map(Draft::over)
    }

    /// Stages a zeroed draft, unless the queue is full or the session has failed.
    pub fn stage_slow<const BLOCKS: usize>(&mut self) -> Option<Draft<'_>> {
        if self.session_errno == 0 {
            let ledger = &self.writer.ledger;
            self.staging.allow(ledger.granted().saturating_sub(ledger.posted()) as u32 * BLOCKS as u32);
        }
        self.stage_fast::<BLOCKS>()
    }

    /// Gives the newest draft. If there is none, as in a failed session, it gives one with no operation.
    #[inline(always)]
    pub fn draft<const BLOCKS: usize>(&mut self) -> Draft<'_> {
        Draft::over(self.staging.newest::<BLOCKS>())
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
    pub fn fail_session(&mut self, errno: c_int) -> bool {
        let is_first = self.session_errno == 0;
        if is_first {
            self.session_errno = errno;
            self.staging.clear();
        }
        is_first
    }

    /// Forgets the session, and returns its error or 0.
    pub fn discard_session(&mut self) -> c_int {
        self.staging.clear();
        core::mem::take(&mut self.session_errno)
    }

    /// Posts the session's drafts. `after_atomic` says that the queue's lock was really taken. `LONE` changes only the
    /// speed: it says that the first draft has only just been built.
    #[inline(always)]
    pub fn commit_session<const ID64: bool, const BLOCKS: usize, const LONE: bool>(&mut self, after_atomic: bool) {
        let chunks = self.staging.drain::<BLOCKS>().chunks(self.writer.max_batch.get().into());
        for (index, drafts) in chunks.enumerate() {
            SendBatch::first_barrier(after_atomic && index == 0);
            let mut batch = self.writer.batch();
            for draft in drafts {
                batch.post::<ID64, BLOCKS, LONE>(
                    Wqe(*draft).wr_id(),
                    #[inline(always)]
                    |index| if LONE { word_just_built(draft, index) } else { Wqe(*draft).word(index) },
                );
            }
            batch.publish();
        }
    }
}

impl Writer {
    #[inline(always)]
    fn batch(&mut self) -> SendBatch<'_> {
        let Self { ring, ledger, limit, max_batch } = self;
        let count = ledger.posted();
        SendBatch {
            ring,
            ledger,
            ids: *ledger.ids(),
            limit,
            max_batch,
            count,
            full_at: count + u64::from(max_batch.get()),
        }
    }
}

/// WQEs that are being written to the ring, and that the device hears of with the next doorbell.
pub struct SendBatch<'a> {
    ring: &'a mut SendRing,
    ledger: &'a Ledger,
    /// A loop keeps this copy in registers. A lone request is better off with the ledger's own.
    ids: IdRingView<'a>,
    limit: &'a mut u64,
    max_batch: &'a NonZeroU16,
    /// How many WQEs the queue has had, these included.
    count: u64,
    /// The count at which the device needs a doorbell.
    full_at: u64,
}

impl SendBatch<'_> {
    /// Issues the barrier that comes before a batch's first WQE. `after_atomic` says that the queue's lock has just been
    /// taken with an atomic instruction.
    #[inline(always)]
    pub fn first_barrier(after_atomic: bool) {
        SendRing::open_batch(after_atomic);
    }

    /// Tells whether another request fits the queue.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        self.ledger.has_credit(self.count, self.limit)
    }

    /// Gives a request its id and its phase, and stores it in the ring. It must have credit.
    ///
    /// `draft` gives each 8-byte word of the request by its index.
    #[inline(always)]
    pub fn post<const ID64: bool, const BLOCKS: usize, const LONE: bool>(
        &mut self,
        wr_id: u64,
        draft: impl Fn(usize) -> u64,
    ) {
        let ids = if LONE { self.ledger.ids() } else { &self.ids };
        let id = if ID64 { wr_id } else { ids.take(self.count, wr_id).into() };
        self.ring.push::<BLOCKS>(id, draft);
        self.count += 1;
    }

    /// Rings the doorbell if the device takes no more WQEs without one. This comes between any two requests.
    #[inline(always)]
    pub fn publish_if_full(&mut self) {
        if self.count == self.full_at {
            rarely();
            self.publish();
            Self::first_barrier(false);
            self.full_at += u64::from(self.max_batch.get());
        }
    }

    /// Tells whether no WQE has been stored since the last doorbell.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == self.ledger.posted()
    }

    /// Hands the WQEs to the device.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.ledger.set_posted(self.count);
        self.ring.ring_doorbell(self.count);
    }
}
