// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `ibv_post_send` and `ibv_post_recv`, which post a list up to its first bad request.
//!
//! One function says how a request is posted, and is compiled twice. Most lists have a single request, and get a copy
//! with no loop around it. Any other list, and any request that this copy gives up on, goes to the loop.

use core::ffi::c_int;
use core::slice;

use super::post_rules::*;
use super::qp::Qp;
use super::{diagnostics, trace};
use crate::ibverbs::{BadWr, Message, RecvWr, SendWr};
use crate::mem::Guard;
use crate::queue::{ReceiveBatch, ReceiveState, SendBatch, SendState};
use crate::rarely;
use crate::sys::verbs::*;
use crate::wire::wqe::{Draft, Operation, Wqe};

/// Posts a list of receives, and returns 0 or an errno.
#[inline(always)]
pub fn receive(qp: &Qp, mut queue: Guard<ReceiveState>, wr: RecvWr, bad: BadWr<ibv_recv_wr>) -> c_int {
    if let (None, Some(buffer)) = (wr.next(), wr.buffers().only()) {
        if is_ready(qp) && !qp.receive.was_reset() {
            let mut batch = queue.batch();
            // Every QP allows one buffer.
            if receive_one(qp, &mut batch, wr, slice::from_ref(buffer)).is_ok() {
                batch.publish();
                return 0;
            }
        }
    }
    rarely();
    receive_list(qp, queue, wr, bad)
}

#[inline(never)]
fn receive_list(qp: &Qp, mut queue: Guard<ReceiveState>, mut wr: RecvWr, bad: BadWr<ibv_recv_wr>) -> c_int {
    qp.receive.catch_up(&mut queue);
    let mut batch = queue.batch();
    let outcome = check_receive_state(qp).and_then(|()| {
        loop {
            if let Some(buffer) = wr.buffers().only() {
                receive_one(qp, &mut batch, wr, slice::from_ref(buffer))?;
            } else {
                rarely();
                receive_one(qp, &mut batch, wr, check_receive_buffers(qp, &wr.buffers())?)?;
            }
            let Some(next) = wr.next() else { return Ok(()) };
            wr = next;
        }
    });
    if outcome.is_ok() || !batch.is_empty() {
        batch.publish();
    }
    drop(queue);
    outcome.map_or_else(|violation| refuse(qp, "ibv_post_recv", violation, bad, wr.as_ptr()), |()| 0)
}

#[inline(always)]
fn receive_one(qp: &Qp, batch: &mut ReceiveBatch, wr: RecvWr, buffers: &[ibv_sge]) -> Result<(), Violation> {
    if !batch.has_credit() {
        return Err(violation(Rule::ReceiveQueueFull, 0));
    }
    batch.post(wr.wr_id(), buffers);
    trace::post_recv(qp, wr.wr_id(), buffers.len());
    Ok(())
}

/// Posts a list of sends, and returns 0 or an errno. `elided` says whether the queue's lock is.
#[inline(always)]
pub fn send<const ID64: bool, const BLOCKS: usize>(
    qp: &Qp,
    (mut queue, elided): (Guard<SendState>, bool),
    wr: SendWr,
    bad: BadWr<ibv_send_wr>,
) -> c_int {
    let mut batch = queue.batch(!elided);
    if wr.next().is_none()
        && is_ready(qp)
        && !qp.send.was_reset()
        && send_one::<ID64, BLOCKS, true>(qp, &mut batch, wr).is_ok()
    {
        batch.publish();
        return 0;
    }
    rarely();
    send_list::<ID64, BLOCKS>(qp, queue, wr, bad)
}

/// The barrier before the first WQE has been issued.
#[inline(never)]
fn send_list<const ID64: bool, const BLOCKS: usize>(
    qp: &Qp,
    mut queue: Guard<SendState>,
    mut wr: SendWr,
    bad: BadWr<ibv_send_wr>,
) -> c_int {
    qp.send.catch_up(&mut queue);
    let mut batch = queue.batch(true);
    let outcome = check_send_state(qp).and_then(|()| {
        loop {
            send_one::<ID64, BLOCKS, false>(qp, &mut batch, wr)?;
            let Some(next) = wr.next() else { return Ok(()) };
            wr = next;
            batch.publish_if_full();
        }
    });
    if outcome.is_ok() || !batch.is_empty() {
        batch.publish();
    }
    drop(queue);
    outcome.map_or_else(|violation| refuse(qp, "ibv_post_send", violation, bad, wr.as_ptr()), |()| 0)
}

/// Posts a request, or changes nothing. The order of the checks decides the errno of a request that breaks several
/// rules, and is the C provider's. With `NO_LOOP`, it also refuses inline data that has many pieces.
#[inline(always)]
fn send_one<const ID64: bool, const BLOCKS: usize, const NO_LOOP: bool>(
    qp: &Qp,
    batch: &mut SendBatch,
    wr: SendWr,
) -> Result<(), Violation> {
    check_flags(qp, wr.send_flags())?;
    if !batch.has_credit() {
        return Err(violation(Rule::SendQueueFull, 0));
    }
    let message = wr.as_message().ok_or_else(|| violation(Rule::Opcode, wr.opcode()))?;
    if let Some(data) = message.inline_data() {
        if NO_LOOP && !data.has_few_pieces() {
            return Err(violation(Rule::InlineLength, 0));
        }
        let mut gathered = Wqe::<BLOCKS>::ZEROED;
        let length = copy_inline(qp, &mut gathered.draft(), false, &data)?;
        post_message::<ID64, BLOCKS>(qp, batch, wr, message, &gathered, |draft| draft.set_inline_length(false, length))
    } else {
        // Each number of buffers gets a copy of what follows, which then has no branch.
        macro_rules! post {
            () => {{
                let buffers = check_send_buffers(qp, &wr.buffers())?;
                post_message::<ID64, BLOCKS>(qp, batch, wr, message, &Wqe::ZEROED, |it| it.set_send_buffers(buffers))
            }};
        }
        match wr.buffers().len() {
            1 => post!(),
            2 => post!(),
            count if NO_LOOP => Err(violation(Rule::SendSge, count)),
            _ => post!(),
        }
    }
}

/// Builds the WQE on top of `base`, and posts it.
#[inline(always)]
fn post_message<const ID64: bool, const BLOCKS: usize>(
    qp: &Qp,
    batch: &mut SendBatch,
    wr: SendWr,
    message: Message,
    base: &Wqe<BLOCKS>,
    set_data: impl Fn(&mut Draft),
) -> Result<(), Violation> {
    let ah = message.address_number().ok_or_else(|| violation(Rule::NoAddress, 0))?;
    let build = inlined(
        #[inline(always)]
        || {
            let (mut wqe, (qp_number, qkey)) = (base.data_only(), message.remote_qp());
            let mut draft = wqe.draft();
            draft.begin(Operation::Send, wr.wr_id(), message.immediate().map(u32::from_be));
            draft.set_destination(ah, qp_number, qkey);
            set_data(&mut draft);
            wqe
        },
    );
    batch.post::<ID64, BLOCKS>(wr.wr_id(), build);
    if trace::ENABLED {
        trace::post_send(qp, wr.wr_id(), &build().draft(), (message.remote_qp().0 as u16).into(), ah);
    }
    Ok(())
}

/// A closure can have an attribute only where it is an argument.
#[inline(always)]
fn inlined<F>(closure: F) -> F {
    closure
}

#[cold]
fn refuse<C>(qp: &Qp, verb: &str, violation: Violation, bad: BadWr<C>, request: *mut C) -> c_int {
    bad.set(request);
    let error = violation.explain(qp);
    diagnostics::refused_on_qp(qp, verb, &error);
    error.errno()
}
