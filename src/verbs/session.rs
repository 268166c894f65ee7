// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The `ibv_wr_*` interface, which builds requests one call at a time and posts all or none of them.

use core::ffi::c_int;
use core::slice;

use super::post_rules::*;
use super::qp::Qp;
use super::{diagnostics, trace};
use crate::ibverbs::{Buffers, InlineData, Piece};
use crate::sys::verbs::{IBV_QPS_RESET, IBV_QPS_RTS};
use efa_core::queue::{SendGuard, SendState};
use efa_core::rarely;
use efa_core::wire::Buffer;
use efa_core::wire::wqe::{Draft, Operation};

/// An open send session on a QP whose WQEs have `BLOCKS` blocks, for the length of one call.
/// A violation makes the session fail, and is reported when it completes.
pub struct SendSession<'a, const BLOCKS: usize> {
    qp: &'a Qp,
    queue: &'a mut SendState,
}

/// What a builder, such as `ibv_wr_send`, says of the request that it starts.
#[derive(Clone, Copy)]
pub struct Opening {
    /// What the request does.
    pub operation: Operation,
    /// The immediate data, in network order.
    pub immediate: Option<u32>,
    /// The key and the address of an RDMA request's remote buffer.
    pub remote: Option<(u32, u64)>,
}

impl Opening {
    #[inline(always)]
    fn write(self, wr_id: u64, mut draft: Draft) {
        draft.begin(self.operation, wr_id, self.immediate.map(u32::from_be));
        if let Some((rkey, address)) = self.remote {
            draft.set_remote(rkey, address);
        }
    }
}

impl<'a, const BLOCKS: usize> SendSession<'a, BLOCKS> {
    /// Pairs a QP with the state of its send queue, which stays locked.
    #[inline(always)]
    pub fn new(qp: &'a Qp, queue: &'a mut SendState) -> Self {
        Self { qp, queue }
    }

    /// Starts a request that keeps every rule and is known to fit. If this returns false, it has changed nothing.
    #[inline(always)]
    pub fn begin_fast(&mut self, opening: Opening) -> bool {
        let wr_id = self.qp.next_wr_id();
        is_ready(self.qp)
            && check_flags(self.qp, self.qp.next_wr_flags()).is_ok()
            && self.queue.stage_fast::<BLOCKS>().map(|draft| opening.write(wr_id, draft)).is_some()
    }

    /// Starts any request.
    pub fn begin_slow(&mut self, opening: Opening) -> Result<(), Violation> {
        opening.write(self.qp.next_wr_id(), self.stage_slow()?);
        Ok(())
    }

    /// All the builders share one copy of this.
    #[inline(never)]
    fn stage_slow(&mut self) -> Result<Draft<'_>, Violation> {
        check_send_state(self.qp)?;
        check_flags(self.qp, self.qp.next_wr_flags())?;
        self.qp.queues.send().stage_slow::<BLOCKS>(self.queue).ok_or_else(|| violation(Rule::SendQueueFull, 0))
    }

    /// Says where the newest request goes.
    #[inline(always)]
    pub fn set_destination(&mut self, ah: Option<u16>, qp_number: u32, qkey: u32) -> Result<(), Violation> {
        let ah = ah.ok_or_else(|| violation(Rule::NoAddress, 0))?;
        let Some(mut draft) = self.queue.draft::<BLOCKS>() else { return Ok(()) };
        draft.set_destination(ah, qp_number, qkey);
        trace::post_send(self.qp, self.qp.next_wr_id(), &draft, qp_number, ah);
        Ok(())
    }

    /// Says whether the newest request is part of a burst of small ones.
    #[inline(always)]
    pub fn set_burst_hint(&mut self, burst: bool) {
        if let Some(mut draft) = self.queue.draft::<BLOCKS>() {
            draft.set_burst_hint(burst);
        }
    }

    /// Gives the newest request one buffer. That is allowed whatever the QP's `max_send_sge`, as with C.
    #[inline(always)]
    pub fn set_buffer(&mut self, buffer: &Buffer) {
        let Some(mut draft) = self.queue.draft::<BLOCKS>() else { return };
        if draft.is_send() {
            draft.set_send_buffers(slice::from_ref(buffer));
        } else {
            rarely();
            draft.set_rdma_buffer(Some(buffer));
        }
    }

    /// Gives the newest request a list of buffers. A failed session does not read the list, as with C.
    #[inline(always)]
    pub fn set_buffers(&mut self, buffers: &Buffers) -> Result<(), Violation> {
        let Some(mut draft) = self.queue.draft::<BLOCKS>() else { return Ok(()) };
        if draft.is_send() {
            match check_send_buffers(self.qp, buffers)? {
                [buffer] => draft.set_send_buffers(slice::from_ref(buffer)),
                buffers => draft.set_send_buffers(buffers),
            }
            return Ok(());
        }
        rarely();
        match check_rdma_buffers(self.qp, buffers)? {
            [buffer] => draft.set_rdma_buffer(Some(buffer)),
            _ => draft.set_rdma_buffer(None),
        }
        Ok(())
    }

    /// Copies `data` into the newest request. A failed session does not read it, as with C.
    #[inline(always)]
    pub fn set_inline<const FEW: bool>(&mut self, data: &InlineData<impl Piece>) -> Result<(), Violation> {
        let Some(mut draft) = self.queue.draft::<BLOCKS>() else { return Ok(()) };
        let rdma = !draft.is_send();
        if rdma {
            rarely();
            // Only a WQE of two blocks has the room.
            if !(draft.operation() == Operation::RdmaWrite && BLOCKS == 2 && self.qp.limits.inline_write) {
                return Err(violation(Rule::InlineOperation, 0));
            }
        }
        let length = copy_inline::<FEW>(self.qp, &mut draft, rdma, data)?;
        draft.set_inline_length(rdma, length);
        Ok(())
    }

    /// Makes the session fail, and logs why if this is its first violation.
    pub fn fail(&mut self, verb: &str, violation: Violation) {
        let error = violation.explain(self.qp);
        if self.queue.fail_session(error.errno()) {
            diagnostics::refused_on_qp(self.qp, verb, &error);
        }
    }
}

/// Posts the session's requests, unlocks the queue, and returns 0 or the session's first error. `ELIDED` says whether the
/// queue's lock is.
///
/// This is the fast form, for the single request that most sessions have. It is the same commit without its loops.
#[inline(always)]
pub fn complete<const ID64: bool, const BLOCKS: usize, const ELIDED: bool>(qp: &Qp, mut queue: SendGuard) -> c_int {
    if !is_ready(qp) || !queue.has_one_draft::<BLOCKS>() {
        rarely();
        return complete_slow::<ID64, BLOCKS>(qp, queue);
    }
    qp.queues.send().commit_one::<ID64, BLOCKS>(&mut queue, !ELIDED);
    0
}

#[inline(never)]
fn complete_slow<const ID64: bool, const BLOCKS: usize>(qp: &Qp, mut queue: SendGuard) -> c_int {
    // Drafts were accepted in RTS, so an earlier state shows that the QP has been reset since, and is not ready again.
    if queue.has_drafts() && (IBV_QPS_RESET..IBV_QPS_RTS).contains(&qp.state()) {
        SendSession::<BLOCKS>::new(qp, &mut queue).fail("ibv_wr_complete", violation(Rule::SendState, qp.state()));
    }
    if !queue.has_drafts() {
        return queue.discard_session();
    }
    qp.queues.send().commit_session::<ID64, BLOCKS>(&mut queue, !qp.queues.send().state().is_elided());
    0
}
