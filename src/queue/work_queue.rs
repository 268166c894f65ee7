// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a send queue and a receive queue have in common: the poster's lock, and the way to a new incarnation.

use super::{CompletionQueue, Ledger, Side};
use crate::mem::{Lock, Mailbox, QueueLock, Shared};

/// What the poster of one side of a QP keeps behind its lock.
pub trait PosterState {
    /// The side that this is the state of.
    const SIDE: Side;

    /// Gives the ledger that the poster is using.
    fn ledger(&self) -> &Shared<Ledger>;

    /// Goes back to where a new queue starts, with `ledger` in place of the old one.
    fn restart(&mut self, ledger: Shared<Ledger>);
}

/// A send queue or a receive queue.
pub struct WorkQueue<S> {
    state: QueueLock<S>,
    /// A move to RESET cannot use the lock, which may be elided, or held by a session for ever. It leaves the new
    /// ledger here, and the poster starts afresh when it finds one.
    successor: Mailbox<Ledger>,
    /// If two threads reset the queue at once, this makes the poster and the poller end up with the same ledger.
    resetting: Lock<()>,
}

impl<S: PosterState> WorkQueue<S> {
    /// Puts `state` behind a lock.
    pub fn new(state: S) -> Self {
        Self { state: QueueLock::new(state), successor: Mailbox::empty(), resetting: Lock::new(()) }
    }

    /// Gives the poster's lock.
    #[inline(always)]
    pub fn state(&self) -> &QueueLock<S> {
        &self.state
    }

    /// Gives the poster's lock while the queue is not shared yet.
    pub fn state_mut(&mut self) -> &mut QueueLock<S> {
        &mut self.state
    }

    /// Starts the queue's next incarnation with a new ledger, after the device has forgotten this one.
    pub fn reset(&self, cq: &CompletionQueue, qp_number: u16, ledger: Shared<Ledger>) {
        let _alone = self.resetting.lock();
        self.successor.replace(Some(cq.enrol(S::SIDE, qp_number, true, ledger)));
    }

    /// Tells the holder of the lock whether [`Self::catch_up`] must come before its next request.
    #[inline(always)]
    pub fn was_reset(&self) -> bool {
        !self.successor.is_empty()
    }

    /// Brings the poster's state to the queue's newest incarnation.
    #[inline(always)]
    pub fn catch_up(&self, state: &mut S) {
        #[cold]
        #[inline(never)]
        fn restart(successor: &Mailbox<Ledger>, state: &mut impl PosterState) {
            if let Some(ledger) = successor.replace(None) {
                state.restart(ledger);
            }
        }
        if self.was_reset() {
            restart(&self.successor, state);
        }
    }

    /// Takes the queue off its CQ, before it is dropped.
    pub fn withdraw(&mut self, cq: &CompletionQueue) {
        let newest = self.successor.replace(None);
        cq.withdraw(S::SIDE, newest.as_ref().unwrap_or(self.state.get_mut().ledger()));
    }
}
