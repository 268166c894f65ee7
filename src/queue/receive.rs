// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Posting to a receive queue.

use super::work_queue::{PosterState, WorkQueue};
use super::{Ledger, Side};
use crate::hw::ReceiveRing;
use crate::mem::Shared;
use crate::sys::verbs::ibv_sge;
use crate::wire::receive::Descriptor;

/// The receive queue of a QP.
pub type ReceiveQueue = WorkQueue<ReceiveState>;

/// What the poster of a receive queue keeps behind its lock.
pub struct ReceiveState {
    ring: ReceiveRing,
    ledger: Shared<Ledger>,
    /// The count of requests up to which they are known to fit.
    limit: u64,
    /// How many descriptors have been announced to the device. It wraps, as the doorbell does.
    descriptors: u16,
}

impl PosterState for ReceiveState {
    const SIDE: Side = Side::Receive;

    fn ledger(&self) -> &Shared<Ledger> {
        &self.ledger
    }

    fn restart(&mut self, ledger: Shared<Ledger>) {
        (self.ledger, self.limit, self.descriptors) = (ledger, 0, 0);
    }
}

impl ReceiveState {
    /// Makes the state of a new queue, from its ring and its enrolled ledger.
    pub fn new(ring: ReceiveRing, ledger: Shared<Ledger>) -> Self {
        Self { ring, ledger, limit: 0, descriptors: 0 }
    }

    /// Starts posting requests.
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_> {
        let Self { ring, ledger, limit, descriptors } = self;
        ReceiveBatch {
            ring,
            ledger,
            limit,
            requests: ledger.posted(),
            descriptors: *descriptors,
            announced: descriptors,
        }
    }
}

/// Requests that go to the device with one doorbell. It has its own copies of the counts, to keep in registers.
pub struct ReceiveBatch<'a> {
    ring: &'a mut ReceiveRing,
    ledger: &'a Ledger,
    limit: &'a mut u64,
    announced: &'a mut u16,
    requests: u64,
    descriptors: u16,
}

impl ReceiveBatch<'_> {
    /// Tells whether another request fits the queue.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        self.ledger.has_credit(self.requests, self.limit)
    }

    /// Posts a request, which must have credit. The ring has room for the QP's `max_recv_sge` buffers each.
    #[inline(always)]
    pub fn post(&mut self, wr_id: u64, buffers: &[ibv_sge]) {
        let id = self.ledger.take_id(self.requests, wr_id);
        self.requests += 1;
        // With no buffers there must still be a descriptor, or the request would never complete.
        let (first, rest) = buffers.split_first().unwrap_or((&ibv_sge { addr: 0, length: 0, lkey: 0 }, &[]));
        let mut descriptor = Descriptor::new(first).first(id);
        for buffer in rest {
            self.store(descriptor);
            descriptor = Descriptor::new(buffer);
        }
        self.store(descriptor.last());
    }

    /// Tells whether nothing has been posted yet.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.requests == self.ledger.posted()
    }

    /// Hands the requests to the device.
    #[inline(always)]
    pub fn publish(self) {
        self.ledger.set_posted(self.requests);
        *self.announced = self.descriptors;
        self.ring.ring_doorbell(self.descriptors);
    }

    #[inline(always)]
    fn store(&mut self, descriptor: Descriptor) {
        self.ring.store(self.descriptors, descriptor);
        self.descriptors = self.descriptors.wrapping_add(1);
    }
}
