// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a send queue and a receive queue have in common: the poster's lock, and a ledger for each incarnation.
//!
//! A move to RESET empties the ledger where it is, if the poller cannot be using it. Otherwise the queue changes to a
//! second ledger, and the poller finishes undisturbed on the first. Two are always enough: the poller lets go of one when
//! it meets the other, and a ledger that it has not met is emptied where it is.

use core::mem;

use super::completion::CompletionQueue;
use super::directory::Lane;
use super::ledger::{Ledger, Side};
use super::poster::Poster;
use crate::Result;
use crate::mem::{Elidable, Lock, Shared};
use crate::wire::cqe::Signature;

/// A send queue or a receive queue. `S` is what its poster keeps behind its lock.
///
/// # Invariants
/// Every ledger that `poster` has been given stays in `ledgers`.
#[repr(C)]
pub struct WorkQueue<S> {
    pub(super) poster: Poster,
    pub(super) state: Lock<S, Elidable>,
    /// Only resets take this lock.
    ledgers: Lock<Ledgers>,
}

struct Ledgers {
    current: Shared<Ledger>,
    /// The poller may be using this one until it meets `current`.
    previous: Option<Shared<Ledger>>,
}

/// Where the completions of a work queue come from. It is the same for the life of the queue.
pub(super) struct Source<'a> {
    pub cq: &'a CompletionQueue,
    pub lane: &'a Lane,
    pub qp_number: u16,
    pub side: Side,
}

impl<S> WorkQueue<S> {
    pub(super) fn new(state: S, ledger: Shared<Ledger>) -> Self {
        Self {
            // SAFETY: the ledger goes into `ledgers`.
            poster: unsafe { Poster::new(&ledger) },
            state: Lock::new(state),
            ledgers: Lock::new(Ledgers { current: ledger, previous: None }),
        }
    }

    /// Gives the poster's lock.
    #[inline(always)]
    pub fn state(&self) -> &Lock<S, Elidable> {
        &self.state
    }

    /// Gives the addresses of two 64-bit counts, for a reader in another process: the requests posted, and the requests
    /// completed plus the depth. A reset may change them.
    pub fn count_addresses(&self) -> [usize; 2] {
        self.poster.count_addresses()
    }

    /// Allocates the second ledger that a [`Self::restart`] may need, unless the queue has one.
    pub(super) fn try_spare(&self) -> Result<Option<Shared<Ledger>>> {
        let has_two = self.ledgers.lock().previous.is_some();
        (!has_two).then(|| self.poster.ledger().try_twin()).transpose()
    }

    /// Starts the queue's first or next incarnation. Whatever waits in the CQ now is an earlier one's. Generations alone
    /// could not tell: a 64-bit id has no room for one, and where it starts in a 16-bit id depends on the queue's depth.
    ///
    /// # Safety
    /// `source` is the same in each call, and [`Self::withdraw`] gets it before the queue is dropped. After the first call,
    /// `spare` is from [`Self::try_spare`].
    pub(super) unsafe fn restart(&self, source: &Source, generation: u16, mut spare: Option<Shared<Ledger>>) {
        let Ledgers { current, previous } = &mut *self.ledgers.lock();
        if source.lane.close() && !source.cq.is_quiet() {
            let Some(next) = previous.take().or_else(|| spare.take()) else { return };
            *previous = Some(mem::replace(current, next));
        }
        let rings_to_scan = if generation == 1 { 0 } else { usize::MAX };
        current.restart(source.cq.rings.ends().take(rings_to_scan));
        // SAFETY: the ledger is in `ledgers`, and is the first one or its twin.
        let first_id = unsafe { self.poster.restart(current, generation) };
        let signature = Signature::of_success(source.qp_number, source.side == Side::Send, first_id);
        // SAFETY: the lane is closed. The ledger stays in `ledgers` until `withdraw` hands it to the CQ.
        unsafe { source.lane.list(&source.cq.reader, current, signature) }
    }

    /// Makes the queue's entries stale, and leaves its ledgers with the CQ if the poller may be using them.
    pub(super) fn withdraw(&self, source: &Source) {
        let Ledgers { current, previous } = &*self.ledgers.lock();
        let met = source.lane.close().then_some(current).or(previous.as_ref());
        source.cq.leave(current.sub_cq, met.cloned());
    }
}
