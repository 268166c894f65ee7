// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A queue pair: how its two work queues join their CQs, start again, and leave.

use super::completion::CompletionQueue;
use super::directory::{Directory, Listing};
use super::ledger::{Ledger, Side};
use super::receive::ReceiveQueue;
use super::send::{SendQueue, SendState};
use super::work_queue::{Source, WorkQueue};
use crate::hw::ReceiveRing;
use crate::mem::Shared;
use crate::{Error, Result};

/// A reference of any kind to a CQ.
///
/// # Safety
/// `get` gives the same CQ each time, and does not panic.
pub unsafe trait CqRef {
    /// Gives the CQ.
    fn get(&self) -> &CompletionQueue;
}

// SAFETY: a reference never changes.
unsafe impl CqRef for &CompletionQueue {
    fn get(&self) -> &CompletionQueue {
        self
    }
}

// SAFETY: a `Shared` never changes.
unsafe impl CqRef for Shared<CompletionQueue> {
    fn get(&self) -> &CompletionQueue {
        self
    }
}

/// What a [`QueuePair`] is made of.
pub struct QpParts<Cq> {
    /// The number that the device has given the QP.
    pub number: u16,
    /// For the send queue and then the receive queue, the CQ and the index of the sub-CQ that the device has chosen.
    pub cqs: [(Cq, u16); 2],
    /// The send ring, and what goes with it.
    pub send: SendState,
    /// The receive ring.
    pub receive: ReceiveRing,
    /// The most receives in flight. The ring must have room for all their buffers.
    pub receive_depth: u16,
    /// Whether the device echoes a send's whole `wr_id`.
    pub id64: bool,
}

/// The two work queues of a QP. Once it is dropped, its entries are stale.
///
/// What does not change lies between the queues, to keep their posters off each other's cache lines.
#[repr(C)]
pub struct QueuePair<Cq: CqRef> {
    send: SendQueue,
    cqs: [Cq; 2],
    listing: Listing,
    receive: ReceiveQueue,
}

impl<Cq: CqRef> QueuePair<Cq> {
    /// Makes the queues, and has their CQs deliver their completions.
    pub fn try_new(directory: &Shared<Directory>, parts: QpParts<Cq>) -> Result<Self> {
        let QpParts { number, cqs, send, receive, receive_depth, id64 } = parts;
        let [send_cq, receive_cq] = &cqs;
        let ledger = |depth, id64, (cq, sub_cq): &(Cq, u16)| {
            Ledger::try_new(depth, id64, *sub_cq, cq.get().rings.all::<false>().len())
        };
        let (send_ledger, receive_ledger) =
            (ledger(send.depth(), id64, send_cq)?, ledger(receive_depth, false, receive_cq)?);
        let listing = Listing::try_new(directory, number)?;
        cqs.iter().for_each(|(cq, sub_cq)| cq.get().join(*sub_cq));
        let (send, receive) = (WorkQueue::new(send, send_ledger), WorkQueue::new(receive, receive_ledger));
        let this = Self { send, cqs: cqs.map(|(cq, _)| cq), listing, receive };
        this.restart([None, None]);
        Ok(this)
    }

    /// Gives the send queue.
    #[inline(always)]
    pub fn send(&self) -> &SendQueue {
        &self.send
    }

    /// Gives the receive queue.
    #[inline(always)]
    pub fn receive(&self) -> &ReceiveQueue {
        &self.receive
    }

    /// Gives the CQ of the send queue, and that of the receive queue.
    pub fn cqs(&self) -> [&Cq; 2] {
        self.cqs.each_ref()
    }

    /// Gives the address of two pointers in a row, for a reader in another process. An open session's drafts lie between them.
    pub fn drafts_address(&mut self) -> usize {
        self.send.state.get_mut().drafts_address()
    }

    /// Says whether the lock of the send queue, and that of the receive queue, is elided.
    ///
    /// # Safety
    /// As for [`Lock::set_elided`](crate::mem::Lock::set_elided).
    pub unsafe fn set_elided(&mut self, [send, receive]: [bool; 2]) {
        // SAFETY: the caller makes the same promise.
        unsafe {
            self.send.state.set_elided(send);
            self.receive.state.set_elided(receive);
        }
    }

    /// Runs `command`, which moves the QP to RESET. Afterwards the QP posts as a new one would, and whatever the device
    /// wrote for it before is stale. If this fails, nothing has changed.
    pub fn reset<E: From<Error>>(
        &self,
        command: impl FnOnce() -> core::result::Result<(), E>,
    ) -> core::result::Result<(), E> {
        // The command cannot be undone, so whatever can fail comes first.
        let spares = [self.send.try_spare()?, self.receive.try_spare()?];
        command()?;
        self.restart(spares);
        Ok(())
    }

    fn restart(&self, [send_spare, receive_spare]: [Option<Shared<Ledger>>; 2]) {
        let generation = self.listing.next_generation();
        // SAFETY: `source` gives the same each time, and `drop` withdraws both queues.
        unsafe {
            self.send.restart(&self.source(Side::Send), generation, send_spare);
            self.receive.restart(&self.source(Side::Receive), generation, receive_spare);
        }
    }

    fn source(&self, side: Side) -> Source<'_> {
        Source { cq: side.of(&self.cqs).get(), lane: self.listing.lane(side), qp_number: self.listing.number(), side }
    }
}

impl<Cq: CqRef> Drop for QueuePair<Cq> {
    fn drop(&mut self) {
        self.send.withdraw(&self.source(Side::Send));
        self.receive.withdraw(&self.source(Side::Receive));
    }
}
