//! Posting to a receive queue.

use super::ledger::SharedLedger;
use super::{CompletionQueue, Enrolment, Side};
use crate::hw::ReceiveRing;
use crate::mem::{Guard, Lock, OneThread};
use crate::rarely;
use crate::sys::verbs::ibv_sge;
use crate::wire::receive::Descriptor;

pub struct ReceiveQueue(Lock<State>);

struct State {
    ring: ReceiveRing,
    ledger: SharedLedger,
    /// Requests posted, ever.
    issued: u32,
    /// The value of `issued` up to which requests are known to fit.
    limit: u32,
}

impl ReceiveQueue {
    pub fn new(ring: ReceiveRing, ledger: SharedLedger, promise: Option<OneThread>) -> Self {
        Self(Lock::new(State { ring, ledger, issued: 0, limit: 0 }, promise))
    }

    #[inline(always)]
    pub fn lock(&self) -> Receiver<'_> {
        Receiver(self.0.lock())
    }

    /// Starts the queue's next life, after the device has forgotten this one.
    pub fn reset(&self, enrolment: Enrolment) {
        let state = &mut *self.0.lock();
        state.ring.rewind();
        (state.ledger, state.issued, state.limit) = (enrolment.into_ledger(), 0, 0);
    }

    pub fn withdraw(&mut self, cq: &CompletionQueue) {
        cq.withdraw(Side::Receive, &self.0.get_mut().ledger);
    }
}

/// A receive queue, locked.
pub struct Receiver<'a>(Guard<'a, State>);

impl Receiver<'_> {
    /// Posts a request of one buffer, if it fits.
    #[inline(always)]
    #[must_use]
    pub fn post_one(&mut self, wr_id: u64, buffer: &ibv_sge) -> bool {
        let Some(id) = self.issue(wr_id) else { return false };
        self.0.ring.push(Descriptor::new(buffer).first(id).last());
        true
    }

    /// Posts a request, if it fits. The ring has room for the QP's `max_recv_sge` buffers a request.
    #[must_use]
    pub fn post(&mut self, wr_id: u64, buffers: &[ibv_sge]) -> bool {
        let Some(id) = self.issue(wr_id) else { return false };
        // With no buffers there must still be a descriptor, or the request would never complete.
        let (first, rest) = buffers.split_first().unwrap_or((&ibv_sge { addr: 0, length: 0, lkey: 0 }, &[]));
        let mut descriptor = Descriptor::new(first).first(id);
        for buffer in rest {
            self.0.ring.push(descriptor);
            descriptor = Descriptor::new(buffer);
        }
        self.0.ring.push(descriptor.last());
        true
    }

    #[inline(always)]
    fn issue(&mut self, wr_id: u64) -> Option<u16> {
        let state = &mut *self.0;
        let issued = state.issued;
        if issued == state.limit {
            rarely();
            state.limit = state.ledger.granted();
            if issued == state.limit {
                return None;
            }
        }
        state.issued = issued.wrapping_add(1);
        Some(state.ledger.issue(issued, wr_id))
    }

    /// Hands what was posted to the device.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.0.ring.publish();
    }
}
