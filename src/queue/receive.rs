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
    issued: u64,
    /// The value of `issued` up to which requests are known to fit.
    limit: u64,
}

impl State {
    #[inline(always)]
    fn has_credit(&mut self) -> bool {
        if self.issued == self.limit {
            rarely();
            self.limit = self.ledger.granted();
        }
        self.issued != self.limit
    }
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
    /// Posts requests of one buffer, each with its `wr_id`, for as long as `next` gives them and they are known to fit.
    #[inline(always)]
    pub fn post_plain<'b>(&mut self, mut next: impl FnMut() -> Option<(u64, &'b ibv_sge)>) {
        let state = &mut *self.0;
        if !state.has_credit() {
            return;
        }
        let (ids, mut ring, mut issued) = (*state.ledger.slots(), state.ring.writer(), state.issued);
        while let Some((wr_id, buffer)) = next() {
            let id = ids.fill(issued, wr_id) as u16;
            ring.push(Descriptor::new(buffer).first(id).last());
            issued += 1;
            if issued == state.limit {
                break;
            }
        }
        state.issued = issued;
    }

    /// Posts a request, if it fits. The ring has room for the QP's `max_recv_sge` buffers a request.
    #[inline(always)]
    #[must_use]
    pub fn post(&mut self, wr_id: u64, buffers: &[ibv_sge]) -> bool {
        let state = &mut *self.0;
        if !state.has_credit() {
            return false;
        }
        let id = state.ledger.slots().fill(state.issued, wr_id) as u16;
        state.issued += 1;
        // With no buffers there must still be a descriptor, or the request would never complete.
        let (first, rest) = buffers.split_first().unwrap_or((&ibv_sge { addr: 0, length: 0, lkey: 0 }, &[]));
        let mut descriptor = Descriptor::new(first).first(id);
        for buffer in rest {
            state.ring.writer().push(descriptor);
            descriptor = Descriptor::new(buffer);
        }
        state.ring.writer().push(descriptor.last());
        true
    }

    /// Hands what was posted to the device.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.0.ring.publish();
    }
}
