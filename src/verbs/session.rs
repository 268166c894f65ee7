//! The `ibv_wr_*` interface, which builds requests one call at a time and posts all or none of them.

use core::ffi::c_int;

use super::post_rules::*;
use super::qp::Qp;
use super::{diagnostics, trace};
use crate::ibverbs::{Buffer, Buffers};
use crate::queue::Sender;
use crate::sys::verbs::ibv_sge;
use crate::wire::wqe::{NARROW_INLINE_BYTES, Operation};

/// An open `ibv_wr_*` session, for the length of one call. A fault dooms it, and is reported when it completes.
pub struct Session<'a> {
    pub qp: &'a Qp,
    pub queue: Sender<'a>,
}

impl Session<'_> {
    /// Starts a request. Returns false, having done nothing, if [`Self::find_room`] must
    /// come first.
    #[inline(always)]
    pub fn begin(
        &mut self,
        operation: Operation,
        immediate: Option<u32>,
        remote: Option<(u32, u64)>,
    ) -> Result<bool, Fault> {
        check_send_state(self.qp)?;
        check_flags(self.qp, self.qp.next_wr_flags())?;
        let Some(mut draft) = self.queue.stage() else { return Ok(false) };
        draft.begin(operation, self.qp.next_wr_id(), immediate.map(u32::from_be));
        if let Some((rkey, address)) = remote {
            draft.set_remote(rkey, address);
        }
        Ok(true)
    }

    pub fn find_room(&mut self) -> Result<(), Fault> {
        self.qp.send.catch_up(&mut self.queue);
        if self.queue.find_room() { Ok(()) } else { Err(broke(Rule::SendQueueFull, 0)) }
    }

    #[inline(always)]
    pub fn set_destination(&mut self, ah: Option<u16>, qp_number: u32, qkey: u32) -> Result<(), Fault> {
        let ah = ah.ok_or_else(|| broke(Rule::NoAddress, 0))?;
        self.queue.draft_head().set_destination(ah, qp_number, qkey);
        if trace::ENABLED && !self.queue.has_failed() {
            trace::post_send(self.qp, self.qp.next_wr_id(), &self.queue.draft_head(), qp_number, ah);
        }
        Ok(())
    }

    /// One buffer is allowed whatever the QP's `max_send_sge`, as with the C provider.
    #[inline(always)]
    pub fn set_buffer(&mut self, buffer: ibv_sge) {
        let mut draft = self.queue.draft_head();
        match draft.operation() {
            Operation::Send => draft.set_send_buffers(&[buffer]),
            _ => draft.set_rdma_buffer(Some(&buffer)),
        }
    }

    #[inline(always)]
    pub fn set_buffers(&mut self, buffers: &Buffers<ibv_sge>) -> Result<(), Fault> {
        let mut draft = self.queue.draft_head();
        if draft.operation() == Operation::Send {
            return set_send_buffers(self.qp, &mut draft, buffers);
        }
        let list = buffers.at_most(self.qp.rules.max_rdma_sge.into());
        draft.set_rdma_buffer(list.ok_or_else(|| broke(Rule::RdmaSge, buffers.len()))?.first());
        Ok(())
    }

    /// Sets a send's inline data if it is allowed, and fits the first block. Otherwise [`Self::set_inline`] must.
    #[inline(always)]
    pub fn set_short_inline(&mut self, buffer: &Buffers<impl Buffer>) -> bool {
        let mut draft = self.queue.draft_head();
        draft.operation() == Operation::Send
            && buffer.inline_data(NARROW_INLINE_BYTES).is_ok()
            && set_inline(self.qp, &mut draft, false, buffer).is_ok()
    }

    #[inline(always)]
    pub fn set_inline(&mut self, buffers: &Buffers<impl Buffer>) -> Result<(), Fault> {
        let mut draft = self.queue.draft();
        match draft.operation() {
            Operation::Send => set_inline(self.qp, &mut draft, false, buffers),
            Operation::RdmaWrite if self.qp.rules.inline_write => set_inline(self.qp, &mut draft, true, buffers),
            _ => Err(broke(Rule::InlineOperation, 0)),
        }
    }

    pub fn fail(&mut self, verb: &str, fault: Fault) {
        let error = fault.explain(self.qp);
        if self.queue.fail(error.errno()) {
            diagnostics::refused_on_qp(self.qp, verb, &error);
        }
    }

    /// Whether the queue's quick ways to commit may be tried before [`Self::complete`].
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        !self.queue.has_failed() && !self.qp.send.was_reset()
    }

    /// Returns 0 or the session's first error.
    pub fn complete(mut self) -> c_int {
        // A session that spans a move to RESET posts only if the QP is ready to send again.
        let was_reset = self.qp.send.was_reset();
        self.qp.send.catch_up(&mut self.queue);
        if let (true, Err(fault)) = (was_reset && self.queue.has_staged(), check_send_state(self.qp)) {
            self.fail("ibv_wr_complete", fault);
        }
        if self.queue.has_failed() {
            return self.queue.discard();
        }
        self.queue.commit();
        0
    }
}
