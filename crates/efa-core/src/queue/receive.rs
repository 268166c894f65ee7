// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Posting to a receive queue.

use core::sync::atomic::Ordering::Relaxed;

use super::poster::Tally;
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
        ReceiveBatch { ring, tally: self.poster.tally(), descriptors: self.poster.descriptors.load(Relaxed) }
    }
}

/// Requests that go to the device with one doorbell.
pub struct ReceiveBatch<'a> {
    ring: &'a mut ReceiveRing,
    tally: Tally<'a>,
    descriptors: u32,
}

impl ReceiveBatch<'_> {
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

    /// Posts a request, which must have credit, and no more buffers than the ring was sized for.
    #[inline(always)]
    pub fn post(&mut self, wr_id: u64, buffers: &[Buffer]) {
        // With no buffers there must still be a descriptor, or the request would never complete.
        let (first, rest) = buffers.split_first().unwrap_or((&Buffer { addr: 0, length: 0, lkey: 0 }, &[]));
        let tally = self.tally;
        tally.take_id(
            wr_id,
            #[inline(always)]
            |id| {
                let mut descriptor = Descriptor::new(first).first(id);
                for buffer in rest {
                    self.store(descriptor);
                    descriptor = Descriptor::new(buffer);
                }
                self.store(descriptor.last());
            },
        );
        self.tally.count += 1;
    }

    /// Posts a request with the caller's own 16-bit id. The caller also keeps the credit, and polls with
    /// [`Poller::take_entry`](super::Poller::take_entry).
    #[inline(always)]
    pub fn post_with_id(&mut self, id: u16, buffer: &Buffer) {
        self.store(Descriptor::new(buffer).first(id.into()).last());
        self.tally.count += 1;
    }

    /// Tells whether nothing has been posted yet.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tally.is_announced()
    }

    /// Hands the requests to the device.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.tally.announce(false);
        self.tally.poster.descriptors.store(self.descriptors, Relaxed);
        self.ring.ring_doorbell(self.descriptors);
    }

    #[inline(always)]
    fn store(&mut self, descriptor: Descriptor) {
        self.ring.store(self.descriptors, descriptor);
        self.descriptors = self.descriptors.wrapping_add(1);
    }
}
