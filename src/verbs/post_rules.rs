//! The rules that a work request must keep, and the words for each that it can break.

use core::ffi::c_uint;

use super::limits::Limits;
use super::qp::Qp;
use crate::error::Error;
use crate::ibverbs::{Buffer, Buffers};
use crate::rarely;
use crate::sys::verbs::*;
use crate::wire::wqe::{Draft, RDMA_BUFFERS};

pub struct PostRules {
    /// The flags that a request may have or lack: inline, and signalled if the QP signals everything.
    optional_flags: c_uint,
    /// The same for a plain request of a list. All ones, which nothing passes, if the QP has no such requests.
    optional_plain_flags: c_uint,
    max_inline_bytes: u8,
    pub(super) max_send_sge: u8,
    pub(super) max_rdma_sge: u8,
    pub(super) inline_write: bool,
}

impl PostRules {
    /// `cap` is within `limits`, and so within what a WQE holds.
    pub fn new(limits: &Limits, cap: &ibv_qp_cap, signal_all: bool, inline_write: bool, wqe128: bool) -> Self {
        let implied = if signal_all { IBV_SEND_SIGNALED } else { 0 };
        Self {
            optional_flags: implied + IBV_SEND_INLINE,
            optional_plain_flags: if wqe128 || cap.max_send_sge == 0 { c_uint::MAX } else { implied },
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
pub(super) enum Rule {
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
    SessionMemory,
}

#[inline(always)]
pub(super) fn violation(rule: Rule, value: impl TryInto<u64>) -> Fault {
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
            Rule::SessionMemory => Error::OUT_OF_MEMORY,
        }
    }
}

/// The state of nearly all traffic, in which everything may be posted.
#[inline(always)]
pub(super) fn is_ready(qp: &Qp) -> bool {
    qp.state() == IBV_QPS_RTS
}

#[inline(always)]
pub(super) fn check_send_state(qp: &Qp) -> Result<(), Fault> {
    match qp.state() {
        IBV_QPS_RTS | IBV_QPS_SQD => Ok(()),
        state => Err(violation(Rule::SendState, state)),
    }
}

#[inline(always)]
pub(super) fn has_plain_flags(qp: &Qp, flags: c_uint) -> bool {
    flags | qp.rules.optional_plain_flags == IBV_SEND_SIGNALED
}

#[inline(always)]
pub(super) fn check_flags(qp: &Qp, flags: c_uint) -> Result<(), Fault> {
    if flags | qp.rules.optional_flags != IBV_SEND_SIGNALED + IBV_SEND_INLINE {
        return Err(violation(Rule::Flags, flags));
    }
    Ok(())
}

#[inline(always)]
pub(super) fn set_send_buffers(qp: &Qp, draft: &mut Draft, buffers: &Buffers<ibv_sge>) -> Result<(), Fault> {
    let buffers =
        buffers.at_most(qp.rules.max_send_sge.into()).ok_or_else(|| violation(Rule::SendSge, buffers.len()))?;
    draft.set_send_buffers(buffers);
    Ok(())
}

#[inline(always)]
pub(super) fn set_inline(qp: &Qp, draft: &mut Draft, rdma: bool, buffers: &Buffers<impl Buffer>) -> Result<(), Fault> {
    let data = buffers.inline_data(qp.rules.max_inline_bytes.into());
    let (length, pieces) = data.map_err(|length| violation(Rule::InlineLength, length))?;
    draft.set_inline(rdma, length, pieces);
    Ok(())
}

#[inline(always)]
pub(super) fn check_receive_state(qp: &Qp) -> Result<(), Fault> {
    match qp.state() {
        state @ (IBV_QPS_RESET | IBV_QPS_ERR) => Err(violation(Rule::ReceiveState, state)),
        _ => Ok(()),
    }
}
