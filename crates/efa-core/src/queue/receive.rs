// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Posting to a receive queue.

use core::sync::atomic::Ordering::Relaxed;

use super::ledger::Ledger;
use super::work_queue::WorkQueue;
use crate::hw::ReceiveRing;
use crate::mem::{Elidable, Guard};
use crate::wire::Buffer;
use crate::wire::receive::Descriptor;

/// The receive queue of a QP.
pub type ReceiveQueue = WorkQueue<ReceiveRing>;

/// The guard of a [`ReceiveQueue`]'s lock.
pub type ReceiveGuard<'a> = Guard<'a, ReceiveRing, Elidable>;

impl ReceiveQueue {
    /// Starts posting requests. `ring` is what this queue's lock guards.
    #[inline(always)]
    pub fn batch<'a>(&'a self, ring: &'a mut ReceiveRing) -> ReceiveBatch<'a> {
        let ledger = self.ledger();
        ReceiveBatch { ring, ledger, requests: ledger.posted(), descriptors: ledger.descriptors.load(Relaxed) }
    }
}

/// Requests that go to the device with one doorbell. It has its own copies of the counts, to keep in registers.
pub struct ReceiveBatch<'a> {
    ring: &'a mut ReceiveRing,
    ledger: &'a Ledger,
    requests: u64,
    descriptors: u32,
}

impl ReceiveBatch<'_> {
    /// Tells whether another request fits the queue.
    #[inline(always)]
    pub fn has_credit(&mut self) -> bool {
        self.has_credit_fast() || self.ledger.make_room(self.requests, 1) != 0
    }

    /// As [`Self::has_credit`], with no call in it. Now and then it says no when the answer is yes.
    #[inline(always)]
    pub fn has_credit_fast(&mut self) -> bool {
        self.ledger.has_credit(self.requests)
    }

    /// Posts a request, which must have credit, and no more buffers than the ring was sized for.
    #[inline(always)]
    pub fn post(&mut self, wr_id: u64, buffers: &[Buffer]) {
        let id = self.ledger.take_id(self.requests, wr_id);
        self.requests += 1;
        // With no buffers there must still be a descriptor, or the request would never complete.
        let (first, rest) = buffers.split_first().unwrap_or((&Buffer { addr: 0, length: 0, lkey: 0 }, &[]));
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
        self.ledger.descriptors.store(self.descriptors, Relaxed);
        self.ring.ring_doorbell(self.descriptors);
    }

    #[inline(always)]
    fn store(&mut self, descriptor: Descriptor) {
        self.ring.store(self.descriptors, descriptor);
        self.descriptors = self.descriptors.wrapping_add(1);
    }
}
