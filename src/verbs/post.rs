// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `ibv_post_send` and `ibv_post_recv`, which post a list up to its first bad request.
//!
//! Each has a fast form for a list of one request, which is what most lists are. That form gives up before it has
//! changed anything if the request is invalid or unusual. The slow form is a loop, and takes any list. The two share the
//! functions that check and build a request.

use core::ffi::c_int;
use core::slice;

use super::post_rules::*;
use super::qp::Qp;
use super::{diagnostics, trace};
use crate::ibverbs::{BadWr, InlineData, Message, RecvWr, SendWr};
use crate::sys::verbs::*;
use efa_core::queue::{ReceiveBatch, ReceiveGuard, SendBatch, SendGuard};
use efa_core::rarely;
use efa_core::wire::Buffer;
use efa_core::wire::wqe::{Draft, Operation, Wqe};

/// Posts a list of receives, and returns 0 or an errno.
#[inline(always)]
pub fn receive(qp: &Qp, wr: RecvWr, bad: BadWr<ibv_recv_wr>, mut queue: ReceiveGuard) -> c_int {
    if let (None, Some(buffer)) = (wr.next(), wr.buffers().only()) {
        if is_ready(qp) {
            let mut batch = qp.queues.receive().batch(&mut queue);
            if batch.has_credit_fast() {
                // Every QP allows one buffer.
                post_receive(qp, &mut batch, wr, slice::from_ref(buffer));
                batch.publish();
                return 0;
            }
        }
    }
    rarely();
    receive_slow(qp, wr, bad, queue)
}

#[inline(never)]
fn receive_slow(qp: &Qp, mut wr: RecvWr, bad: BadWr<ibv_recv_wr>, mut queue: ReceiveGuard) -> c_int {
    let mut batch = qp.queues.receive().batch(&mut queue);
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
fn receive_one(qp: &Qp, batch: &mut ReceiveBatch, wr: RecvWr, buffers: &[Buffer]) -> Result<(), Violation> {
    if !batch.has_credit() {
        return Err(violation(Rule::ReceiveQueueFull, 0));
    }
    if buffers.is_empty() {
        diagnostics::receive_without_buffers(qp);
    }
    post_receive(qp, batch, wr, buffers);
    Ok(())
}

#[inline(always)]
fn post_receive(qp: &Qp, batch: &mut ReceiveBatch, wr: RecvWr, buffers: &[Buffer]) {
    batch.post(wr.wr_id(), buffers);
    trace::post_recv(qp, wr.wr_id(), buffers.len());
}

/// Posts a list of sends, and returns 0 or an errno. `elided` says whether the queue's lock is.
#[inline(always)]
pub fn send<const ID64: bool, const BLOCKS: usize>(
    qp: &Qp,
    wr: SendWr,
    bad: BadWr<ibv_send_wr>,
    (queue, elided): (SendGuard, bool),
) -> c_int {
    /// Gathering inline data takes more registers, which other requests should not have to save.
    #[inline(never)]
    fn inline<const ID64: bool, const BLOCKS: usize>(
        qp: &Qp,
        wr: SendWr,
        bad: BadWr<ibv_send_wr>,
        queue: SendGuard,
    ) -> c_int {
        send_fast::<ID64, BLOCKS>(
            qp,
            wr,
            bad,
            queue,
            #[inline(always)]
            |batch, message| {
                let data = message.inline_data().filter(InlineData::has_few_pieces)?;
                post_inline::<ID64, BLOCKS, true>(qp, batch, message, &data).ok()
            },
        )
    }
    SendBatch::first_barrier(!elided);
    if wr.next().is_some() || !is_ready(qp) {
        rarely();
        return send_slow::<ID64, BLOCKS>(qp, wr, bad, queue);
    }
    if wr.send_flags() & IBV_SEND_INLINE != 0 {
        rarely();
        return inline::<ID64, BLOCKS>(qp, wr, bad, queue);
    }
    send_fast::<ID64, BLOCKS>(
        qp,
        wr,
        bad,
        queue,
        #[inline(always)]
        |batch, message| match (message.wr().opcode(), message.wr().buffers().len()) {
            // The two arms are alike, so that each is compiled for its own count and has no branch.
            (IBV_WR_SEND, 1) => post_buffers::<ID64, BLOCKS>(qp, batch, message, None).ok(),
            (IBV_WR_SEND, 2) => post_buffers::<ID64, BLOCKS>(qp, batch, message, None).ok(),
            _ => None,
        },
    )
}

/// The fast form. `post` gives up by returning `None`.
#[inline(always)]
fn send_fast<const ID64: bool, const BLOCKS: usize>(
    qp: &Qp,
    wr: SendWr,
    bad: BadWr<ibv_send_wr>,
    mut queue: SendGuard,
    post: impl FnOnce(&mut SendBatch, Message) -> Option<()>,
) -> c_int {
    let mut batch = qp.queues.send().batch(&mut queue);
    if check_send(qp, wr, || batch.has_credit_fast()).ok().and_then(|message| post(&mut batch, message)).is_none() {
        rarely();
        return send_slow::<ID64, BLOCKS>(qp, wr, bad, queue);
    }
    batch.publish();
    0
}

#[inline(never)]
fn send_slow<const ID64: bool, const BLOCKS: usize>(
    qp: &Qp,
    mut wr: SendWr,
    bad: BadWr<ibv_send_wr>,
    mut queue: SendGuard,
) -> c_int {
    let mut batch = qp.queues.send().batch(&mut queue);
    let outcome = check_send_state(qp).and_then(|()| {
        loop {
            let message = check_send(qp, wr, || batch.has_credit())?;
            if let Some(data) = message.inline_data() {
                post_inline::<ID64, BLOCKS, false>(qp, &mut batch, message, &data)?;
            } else if BLOCKS == 1 && (message.wr().opcode(), message.wr().buffers().len()) == (IBV_WR_SEND, 1) {
                // This is the next arm again, compiled for the commonest request.
                post_buffers::<ID64, BLOCKS>(qp, &mut batch, message, None)?;
            } else {
                post_buffers::<ID64, BLOCKS>(qp, &mut batch, message, message.immediate())?;
            }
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

/// The order of the checks decides the errno of a request that breaks several rules, and is the C provider's.
#[inline(always)]
fn check_send<'a>(qp: &Qp, wr: SendWr<'a>, has_credit: impl FnOnce() -> bool) -> Result<Message<'a>, Violation> {
    check_flags(qp, wr.send_flags())?;
    if !has_credit() {
        return Err(violation(Rule::SendQueueFull, 0));
    }
    wr.as_message().ok_or_else(|| violation(Rule::Opcode, wr.opcode()))
}

#[inline(always)]
fn post_inline<const ID64: bool, const BLOCKS: usize, const FEW: bool>(
    qp: &Qp,
    batch: &mut SendBatch,
    message: Message,
    data: &InlineData<Buffer>,
) -> Result<(), Violation> {
    let mut gathered = Wqe::<BLOCKS>::ZEROED;
    let (length, immediate) = (copy_inline::<FEW>(qp, &mut gathered.draft(), false, data)?, message.immediate());
    post_message::<ID64, BLOCKS>(qp, batch, message, immediate, &gathered, |draft| {
        draft.set_inline_length(false, length)
    })
}

#[inline(always)]
fn post_buffers<const ID64: bool, const BLOCKS: usize>(
    qp: &Qp,
    batch: &mut SendBatch,
    message: Message,
    immediate: Option<u32>,
) -> Result<(), Violation> {
    let buffers = check_send_buffers(qp, &message.wr().buffers())?;
    post_message::<ID64, BLOCKS>(qp, batch, message, immediate, &Wqe::ZEROED, |draft| draft.set_send_buffers(buffers))
}

/// Builds the WQE around the data of `base`, and posts it.
///
/// The WQE is built again for each word that is stored, and the optimiser keeps only what that word needs. Each field
/// then goes straight from the request to the ring.
#[inline(always)]
fn post_message<const ID64: bool, const BLOCKS: usize>(
    qp: &Qp,
    batch: &mut SendBatch,
    message: Message,
    immediate: Option<u32>,
    base: &Wqe<BLOCKS>,
    set_data: impl Fn(&mut Draft),
) -> Result<(), Violation> {
    let (wr, ah) = (message.wr(), message.address_number().ok_or_else(|| violation(Rule::NoAddress, 0))?);
    batch.post::<ID64, BLOCKS>(
        wr.wr_id(),
        #[inline(always)]
        |index| build(message, ah, immediate, base, &set_data).word(index),
    );
    if trace::ENABLED {
        let destination = (message.remote_qp().0 as u16).into();
        trace::post_send(qp, wr.wr_id(), &build(message, ah, immediate, base, &set_data).draft(), destination, ah);
    }
    Ok(())
}

#[inline(always)]
fn build<const BLOCKS: usize>(
    message: Message,
    ah: u16,
    immediate: Option<u32>,
    base: &Wqe<BLOCKS>,
    set_data: &impl Fn(&mut Draft),
) -> Wqe<BLOCKS> {
    let (mut wqe, (qp_number, qkey)) = (base.data_only(), message.remote_qp());
    let mut draft = wqe.draft();
    draft.begin(Operation::Send, message.wr().wr_id(), immediate.map(u32::from_be));
    draft.set_destination(ah, qp_number, qkey);
    set_data(&mut draft);
    wqe
}

#[cold]
fn refuse<C>(qp: &Qp, verb: &str, violation: Violation, bad: BadWr<C>, request: *mut C) -> c_int {
    bad.set(request);
    let error = violation.explain(qp);
    diagnostics::refused_on_qp(qp, verb, &error);
    error.errno()
}
