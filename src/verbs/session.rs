//! The `ibv_wr_*` interface, which builds requests one call at a time and posts all or none of them.

use core::ffi::c_int;

use super::post_rules::*;
use super::qp::Qp;
use super::{diagnostics, trace};
use crate::ibverbs::{Buffer, Buffers};
use crate::queue::Sender;
use crate::sys::verbs::ibv_sge;
use crate::wire::wqe::{Draft, Operation, WQE64_INLINE_BYTES, WQE128_INLINE_BYTES};

/// An open `ibv_wr_*` session, for the length of one call. A fault dooms it, and is reported when it completes.
pub struct Session<'a> {
    pub qp: &'a Qp,
    pub queue: Sender<'a>,
}

/// What a builder says of its request.
#[derive(Clone, Copy)]
pub struct Opening {
    pub operation: Operation,
    /// In network order.
    pub immediate: Option<u32>,
    /// The key and the address.
    pub remote: Option<(u32, u64)>,
}

impl Opening {
    #[inline(always)]
    fn write(self, qp: &Qp, mut draft: Draft) {
        draft.begin(self.operation, qp.next_wr_id(), self.immediate.map(u32::from_be));
        if let Some((rkey, address)) = self.remote {
            draft.set_remote(rkey, address);
        }
    }
}

impl Session<'_> {
    /// Starts a request that keeps every rule and is known to fit. Otherwise [`Self::begin`] must.
    #[inline(always)]
    pub fn begin_quickly<const BLOCKS: usize>(&mut self, opening: Opening) -> bool {
        is_ready(self.qp)
            && check_flags(self.qp, self.qp.next_wr_flags()).is_ok()
            && self.queue.stage_quickly::<BLOCKS>().map(|draft| opening.write(self.qp, draft)).is_some()
    }

    pub fn begin(&mut self, opening: Opening) -> Result<(), Fault> {
        check_send_state(self.qp)?;
        check_flags(self.qp, self.qp.next_wr_flags())?;
        self.qp.send.catch_up(&mut self.queue);
        let draft = self.queue.stage().map_err(|_| violation(Rule::SessionMemory, 0))?;
        opening.write(self.qp, draft.ok_or_else(|| violation(Rule::SendQueueFull, 0))?);
        Ok(())
    }

    #[inline(always)]
    pub fn set_destination(&mut self, ah: Option<u16>, qp_number: u32, qkey: u32) -> Result<(), Fault> {
        let ah = ah.ok_or_else(|| violation(Rule::NoAddress, 0))?;
        self.queue.draft_head().set_destination(ah, qp_number, qkey);
        if trace::ENABLED && !self.queue.has_failed() {
            trace::post_send(self.qp, self.qp.next_wr_id(), &self.queue.draft_head(), qp_number, ah);
        }
        Ok(())
    }

    #[inline(always)]
    pub fn set_buffers(&mut self, buffers: &Buffers<ibv_sge>) -> Result<(), Fault> {
        let mut draft = self.queue.draft_head();
        if draft.operation() == Operation::Send {
            return set_send_buffers(self.qp, &mut draft, buffers);
        }
        let list = buffers.at_most(self.qp.rules.max_rdma_sge.into());
        draft.set_rdma_buffer(list.ok_or_else(|| violation(Rule::RdmaSge, buffers.len()))?.first());
        Ok(())
    }

    /// Sets a send's inline data if it is allowed. Otherwise [`Self::set_inline`] must.
    #[inline(always)]
    pub fn set_inline_quickly<const BLOCKS: usize>(&mut self, buffer: &Buffers<impl Buffer>) -> bool {
        let (draft, most) = match BLOCKS {
            1 => (Some(self.queue.draft_head()), WQE64_INLINE_BYTES),
            _ => (self.queue.wide_draft(), WQE128_INLINE_BYTES),
        };
        // The QP's limit is within `most`, but the optimiser does not know that.
        draft.is_some_and(|mut draft| {
            draft.operation() == Operation::Send
                && buffer.inline_data(most).is_ok()
                && set_inline(self.qp, &mut draft, false, buffer).is_ok()
        })
    }

    #[inline(always)]
    pub fn set_inline(&mut self, buffers: &Buffers<impl Buffer>) -> Result<(), Fault> {
        let qp = self.qp;
        let mut draft = match self.queue.wide_draft() {
            Some(draft) => draft,
            None => self.queue.draft_head(),
        };
        match draft.operation() {
            Operation::Send => set_inline(qp, &mut draft, false, buffers),
            Operation::RdmaWrite if qp.rules.inline_write => set_inline(qp, &mut draft, true, buffers),
            _ => Err(violation(Rule::InlineOperation, 0)),
        }
    }

    pub fn fail(&mut self, verb: &str, fault: Fault) {
        let error = fault.explain(self.qp);
        if self.queue.fail(error.errno()) {
            diagnostics::refused_on_qp(self.qp, verb, &error);
        }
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
