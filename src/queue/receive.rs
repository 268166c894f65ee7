// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Posting to a receive queue.

use super::work_queue::{PosterState, WorkQueue};
use super::{Ledger, Side};
use crate::hw::ReceiveRing;
use crate::mem::{IdRingView, Shared};
use crate::sys::verbs::ibv_sge;
use crate::wire::receive::{DESCRIPTOR_BYTES, Descriptor};

/// The receive queue of a QP.
pub type ReceiveQueue = WorkQueue<ReceiveState>;

/// What the poster of a receive queue keeps behind its lock.
pub struct ReceiveState {
    ring: ReceiveRing,
    ledger: Shared<Ledger>,
    /// The count of requests up to which they are known to fit.
    limit: u64,
    /// The bytes of all the descriptors that have been announced to the device. It may wrap.
    position: u32,
}

impl PosterState for ReceiveState {
    const SIDE: Side = Side::Receive;

    fn ledger(&self) -> &Shared<Ledger> {
        &self.ledger
    }

    fn restart(&mut self, ledger: Shared<Ledger>) {
        (self.ledger, self.limit, self.position) = (ledger, 0, 0);
    }
}

impl ReceiveState {
    /// Makes the state of a new queue, from its ring and its enrolled ledger.
    pub fn new(ring: ReceiveRing, ledger: Shared<Ledger>) -> Self {
        Self { ring, ledger, limit: 0, position: 0 }
    }

    /// Starts posting requests.
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_> {
        let Self { ring, ledger, limit, position } = self;
        ReceiveBatch {
            ring,
            ledger,
            ids: *ledger.ids(),
            limit,
            requests: ledger.posted(),
            position: *position,
            announced: position,
        }
    }
}

/// Requests that go to the device with one doorbell. It has its own copies of the counts, to keep in registers.
pub struct ReceiveBatch<'a> {
    ring: &'a mut ReceiveRing,
    ledger: &'a Ledger,
    /// A loop keeps this copy in registers. A lone request is better off with the ledger's own.
    ids: IdRingView<'a>,
    limit: &'a mut u64,
    announced: &'a mut u32,
    requests: u64,
    position: u32,
}

impl ReceiveBatch<'_> {
    /// Tells whether another request fits the queue.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        self.ledger.has_credit(self.requests, self.limit)
    }

    /// Posts a request, which must have credit. The ring has room for the QP's `max_recv_sge` buffers each.
    #[inline(always)]
    pub fn post<const LONE: bool>(&mut self, wr_id: u64, buffers: &[ibv_sge]) {
        let id = if LONE { self.ledger.ids() } else { &self.ids }.take(self.requests, wr_id);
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
        *self.announced = self.position;
        self.ring.ring_doorbell(self.position);
    }

    #[inline(always)]
    fn store(&mut self, descriptor: Descriptor) {
        self.ring.store(self.position, descriptor);
        self.position = self.position.wrapping_add(DESCRIPTOR_BYTES);
    }
}
