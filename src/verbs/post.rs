//! Turns work requests into WQEs and descriptors, if they keep the QP's rules.

use core::ffi::{c_int, c_uint};

use super::limits::Limits;
use super::qp::Qp;
use super::{diagnostics, trace};
use crate::error::Error;
use crate::ibverbs::{Buffer, Buffers, RecvWr, SendWr};
use crate::queue::{Direct, Post, Sender};
use crate::rarely;
use crate::sys::verbs::*;
use crate::wire::wqe::{BLOCK_BYTES, Draft, Operation, RDMA_BUFFERS};

pub struct PostRules {
    /// `IBV_SEND_INLINE`, which is always allowed, and `IBV_SEND_SIGNALED` if the QP signals everything.
    implied_flags: c_uint,
    max_inline_bytes: u8,
    max_send_sge: u8,
    max_rdma_sge: u8,
    inline_write: bool,
}

impl PostRules {
    /// `cap` is within `limits`, and so within what a WQE holds.
    pub fn new(limits: &Limits, cap: &ibv_qp_cap, signal_all: bool, inline_write: bool) -> Self {
        Self {
            implied_flags: if signal_all { IBV_SEND_INLINE + IBV_SEND_SIGNALED } else { IBV_SEND_INLINE },
            max_inline_bytes: cap.max_inline_data as u8,
            max_send_sge: cap.max_send_sge as u8,
            max_rdma_sge: limits.max_rdma_sge.min(RDMA_BUFFERS) as u8,
            inline_write,
        }
    }
}

/// The rule that a request broke, with the offending value. It fits two registers, unlike the [`Error`] that it
/// becomes off the data path.
#[derive(Clone, Copy)]
pub struct Fault(Rule, u64);

#[derive(Clone, Copy)]
enum Rule {
    SendState,
    ReceiveState,
    Flags,
    SendQueueFull,
    ReceiveQueueFull,
    Opcode,
    SendSge,
    RdmaSge,
    ReceiveSge,
    InlineLength,
    InlineOperation,
    NoAddress,
}

#[inline(always)]
fn broke(rule: Rule, value: impl TryInto<u64>) -> Fault {
    rarely();
    Fault(rule, value.try_into().unwrap_or(0))
}

impl Fault {
    pub fn explain(self, qp: &Qp) -> Error {
        let Self(rule, value) = self;
        let (rules, shape) = (&qp.rules, &qp.shape);
        let invalid = |why| Error::invalid(why).got(value as i64);
        match rule {
            Rule::SendState => invalid("the QP's state must be RTS (3) or SQD (4)"),
            Rule::ReceiveState => invalid("the QP's state must not be RESET (0) or ERR (6)"),
            Rule::Flags => {
                invalid("the send flags must have IBV_SEND_SIGNALED (2), and may add only IBV_SEND_INLINE (8)")
            }
            Rule::SendQueueFull => Error::full("the send queue", shape.send_depth.get().into()),
            Rule::ReceiveQueueFull => Error::full("the receive queue", shape.receive_depth.get().into()),
            Rule::Opcode => invalid("opcode must be a send; RDMA needs the ibv_wr_* interface"),
            Rule::SendSge => Error::above_qp_limit("num_sge", value, rules.max_send_sge.into()),
            Rule::RdmaSge => Error::above_qp_limit("num_sge of an RDMA request", value, rules.max_rdma_sge.into()),
            Rule::ReceiveSge => Error::above_qp_limit("num_sge", value, shape.receive_sge.get().into()),
            Rule::InlineLength => Error::above_qp_limit("inline length", value, rules.max_inline_bytes.into()),
            Rule::InlineOperation => {
                Error::invalid("inline data needs a send, or a write on a QP with EFADV_QP_FLAGS_INLINE_WRITE")
            }
            Rule::NoAddress => Error::invalid("the address handle is NULL"),
        }
    }
}

#[inline(always)]
fn check_send_state(qp: &Qp) -> Result<(), Fault> {
    match qp.state() {
        IBV_QPS_RTS | IBV_QPS_SQD => Ok(()),
        state => Err(broke(Rule::SendState, state)),
    }
}

#[inline(always)]
fn check_flags(qp: &Qp, flags: c_uint) -> Result<(), Fault> {
    if flags | qp.rules.implied_flags != IBV_SEND_SIGNALED + IBV_SEND_INLINE {
        return Err(broke(Rule::Flags, flags));
    }
    Ok(())
}

#[inline(always)]
fn set_send_buffers(qp: &Qp, draft: &mut Draft, buffers: &Buffers<ibv_sge>) -> Result<(), Fault> {
    let buffers = buffers.at_most(qp.rules.max_send_sge.into()).ok_or_else(|| broke(Rule::SendSge, buffers.len()))?;
    draft.set_send_buffers(buffers);
    Ok(())
}

#[inline(always)]
fn set_inline(qp: &Qp, draft: &mut Draft, rdma: bool, buffers: &Buffers<impl Buffer>) -> Result<(), Fault> {
    let data = buffers.inline_data(qp.rules.max_inline_bytes.into());
    let (length, pieces) = data.map_err(|length| broke(Rule::InlineLength, length))?;
    draft.set_inline(rdma, length, pieces);
    Ok(())
}

/// Posts the list up to its first bad request, which is returned.
#[inline(always)]
pub fn receive<'a>(qp: &Qp, first: RecvWr<'a>) -> Result<(), (RecvWr<'a>, Fault)> {
    if let state @ (IBV_QPS_RESET | IBV_QPS_ERR) = qp.state() {
        return Err((first, broke(Rule::ReceiveState, state)));
    }
    let mut queue = qp.receive.lock();
    let mut wr = first;
    let fault = loop {
        let Some(buffers) = wr.buffers().at_most(qp.shape.receive_sge.get().into()) else {
            break broke(Rule::ReceiveSge, wr.buffers().len());
        };
        if !queue.push(wr.wr_id(), buffers) {
            break broke(Rule::ReceiveQueueFull, 0);
        }
        trace::post_recv(qp, wr.wr_id(), buffers.len());
        let Some(next) = wr.next() else {
            queue.publish();
            return Ok(());
        };
        wr = next;
    };
    if wr.as_ptr() != first.as_ptr() {
        queue.publish();
    }
    Err((wr, fault))
}

/// Posts the list up to its first bad request, which is returned.
#[inline(always)]
pub fn send<'a, const WIDE_IDS: bool>(qp: &Qp, first: SendWr<'a>) -> Result<(), (SendWr<'a>, Fault)> {
    let mut queue = qp.send.lock();
    check_send_state(qp).map_err(|fault| (first, fault))?;
    if queue.was_reset() {
        queue.catch_up();
    }
    match queue.direct() {
        Direct::Narrow(post) => send_list::<WIDE_IDS, 1>(qp, post, first),
        Direct::Wide(post) => send_list::<WIDE_IDS, 2>(qp, post, first),
    }
}

#[inline(always)]
fn send_list<'a, const WIDE_IDS: bool, const BLOCKS: usize>(
    qp: &Qp,
    mut post: Post<BLOCKS>,
    first: SendWr<'a>,
) -> Result<(), (SendWr<'a>, Fault)> {
    post.open();
    let mut wr = first;
    let fault = loop {
        if let Err(fault) = send_one::<WIDE_IDS, BLOCKS>(qp, &mut post, wr) {
            break fault;
        }
        let Some(next) = wr.next() else {
            post.close::<WIDE_IDS>();
            return Ok(());
        };
        wr = next;
    };
    if wr.as_ptr() != first.as_ptr() {
        post.close::<WIDE_IDS>();
    }
    Err((wr, fault))
}

#[inline(always)]
fn send_one<const WIDE_IDS: bool, const BLOCKS: usize>(
    qp: &Qp,
    post: &mut Post<BLOCKS>,
    wr: SendWr,
) -> Result<(), Fault> {
    let flags = wr.send_flags();
    check_flags(qp, flags)?;
    if !post.has_credit() {
        return Err(broke(Rule::SendQueueFull, 0));
    }
    let immediate = match wr.opcode() {
        IBV_WR_SEND => None,
        IBV_WR_SEND_WITH_IMM => Some(u32::from_be(wr.imm_data())),
        opcode => return Err(broke(Rule::Opcode, opcode)),
    };
    // Each branch has a WQE of its own: one that inline data is copied into cannot live in registers.
    if flags & IBV_SEND_INLINE == 0 {
        build_and_push::<WIDE_IDS, BLOCKS>(qp, post, wr, immediate, |draft| set_send_buffers(qp, draft, &wr.buffers()))
    } else {
        build_and_push::<WIDE_IDS, BLOCKS>(qp, post, wr, immediate, |draft| set_inline(qp, draft, false, &wr.buffers()))
    }
}

#[inline(always)]
fn build_and_push<const WIDE_IDS: bool, const BLOCKS: usize>(
    qp: &Qp,
    post: &mut Post<BLOCKS>,
    wr: SendWr,
    immediate: Option<u32>,
    set_data: impl FnOnce(&mut Draft) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut wqe = [[0; BLOCK_BYTES]; BLOCKS];
    let mut draft = Draft(wqe.as_flattened_mut());
    draft.begin(Operation::Send, wr.wr_id(), immediate);
    set_data(&mut draft)?;
    let ah = wr.address_number().ok_or_else(|| broke(Rule::NoAddress, 0))?;
    draft.set_destination(ah, wr.remote_qpn(), wr.remote_qkey());
    trace::post_send(qp, wr.wr_id(), &draft, wr.remote_qpn() as u16 as u32, ah);
    post.push::<WIDE_IDS>(&wqe);
    Ok(())
}

/// An open `ibv_wr_*` session, for the length of one call. A fault dooms it, and is reported when it completes.
pub struct Session<'a> {
    pub qp: &'a Qp,
    pub queue: Sender<'a>,
}

impl Session<'_> {
    /// Starts a request. Returns false, having done nothing, if [`Self::find_credit`] must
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

    pub fn find_credit(&mut self) -> Result<(), Fault> {
        if self.queue.find_credit() { Ok(()) } else { Err(broke(Rule::SendQueueFull, 0)) }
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

    /// Whether [`Self::complete_after_trouble`] must take the place of `queue.commit`.
    #[inline(always)]
    pub fn is_troubled(&self) -> bool {
        self.queue.has_failed() || self.queue.was_reset()
    }

    /// A session that spans a move to RESET posts only if the QP is ready to send again.
    pub fn complete_after_trouble<const WIDE_IDS: bool>(mut self) -> c_int {
        self.queue.catch_up();
        if let (true, Err(fault)) = (self.queue.has_staged(), check_send_state(self.qp)) {
            self.fail("ibv_wr_complete", fault);
        }
        if self.queue.has_failed() {
            return self.queue.discard();
        }
        self.queue.commit::<WIDE_IDS>();
        0
    }
}
