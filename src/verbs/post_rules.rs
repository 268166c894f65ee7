// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The rules that a work request must keep, and the words for each one that it can break.

use core::ffi::c_uint;

use super::qp::Qp;
use crate::error::Error;
use crate::ibverbs::{Buffers, InlineData, Piece};
use crate::sys::verbs::*;
use efa_core::rarely;
use efa_core::wire::Buffer;
use efa_core::wire::wqe::Draft;

/// The rule that a request broke, with the offending value. It fits in two registers, unlike the [`Error`] that it
/// becomes off the data path.
#[derive(Clone, Copy)]
pub struct Violation(Rule, u64);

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
}

/// Makes a [`Violation`], and tells the optimiser that this is rare.
#[inline(always)]
pub(super) fn violation(rule: Rule, value: impl TryInto<u64>) -> Violation {
    rarely();
    Violation(rule, value.try_into().unwrap_or(0))
}

impl Violation {
    /// Puts the violation into words, with the limit of `qp` that it concerns.
    pub fn explain(self, qp: &Qp) -> Error {
        let Self(rule, value) = self;
        let (limits, shape) = (&qp.limits, &qp.shape);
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
            Rule::SendSge => Error::above_qp_limit("num_sge", value, limits.max_send_sge.into()),
            Rule::RdmaSge => Error::above_qp_limit("num_sge of an RDMA request", value, limits.max_rdma_sge.into()),
            Rule::ReceiveSge => Error::above_qp_limit("num_sge", value, shape.receive_sge.get().into()),
            Rule::InlineLength => Error::above_qp_limit("inline length", value, limits.max_inline_bytes.into()),
            Rule::InlineOperation => {
                Error::invalid("inline data needs a send, or a write on a QP with EFADV_QP_FLAGS_INLINE_WRITE")
            }
            Rule::NoAddress => Error::invalid("the address handle is NULL"),
        }
    }
}

/// Tells whether the QP is in the state of nearly all traffic, in which anything may be posted.
#[inline(always)]
pub(super) fn is_ready(qp: &Qp) -> bool {
    qp.state() == IBV_QPS_RTS
}

#[inline(always)]
pub(super) fn check_send_state(qp: &Qp) -> Result<(), Violation> {
    match qp.state() {
        IBV_QPS_RTS | IBV_QPS_SQD => Ok(()),
        state => Err(violation(Rule::SendState, state)),
    }
}

#[inline(always)]
pub(super) fn check_receive_state(qp: &Qp) -> Result<(), Violation> {
    match qp.state() {
        state @ (IBV_QPS_RESET | IBV_QPS_ERR) => Err(violation(Rule::ReceiveState, state)),
        _ => Ok(()),
    }
}

#[inline(always)]
pub(super) fn check_flags(qp: &Qp, flags: c_uint) -> Result<(), Violation> {
    if flags | qp.limits.optional_flags != IBV_SEND_SIGNALED + IBV_SEND_INLINE {
        return Err(violation(Rule::Flags, flags));
    }
    Ok(())
}

#[inline(always)]
pub(super) fn check_send_buffers<'a>(qp: &Qp, buffers: &Buffers<'a>) -> Result<&'a [Buffer], Violation> {
    buffers.at_most(qp.limits.max_send_sge).ok_or_else(|| violation(Rule::SendSge, buffers.len()))
}

#[inline(always)]
pub(super) fn check_rdma_buffers<'a>(qp: &Qp, buffers: &Buffers<'a>) -> Result<&'a [Buffer], Violation> {
    buffers.at_most(qp.limits.max_rdma_sge).ok_or_else(|| violation(Rule::RdmaSge, buffers.len()))
}

#[inline(always)]
pub(super) fn check_receive_buffers<'a>(qp: &Qp, buffers: &Buffers<'a>) -> Result<&'a [Buffer], Violation> {
    buffers.at_most(qp.shape.receive_sge.get()).ok_or_else(|| violation(Rule::ReceiveSge, buffers.len()))
}

/// Copies `data` into `draft` and returns its length, if that is within the QP's limit. [`InlineData::gather`] explains
/// `FEW`.
#[inline(always)]
pub(super) fn copy_inline<const FEW: bool>(
    qp: &Qp,
    draft: &mut Draft,
    rdma: bool,
    data: &InlineData<impl Piece>,
) -> Result<u8, Violation> {
    data.gather::<FEW>(
        qp.limits.max_inline_bytes,
        #[inline(always)]
        |offset, piece| draft.copy_inline(rdma, offset, piece),
    )
    .map_err(|length| violation(Rule::InlineLength, length))
}
