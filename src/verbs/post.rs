//! `ibv_post_send` and `ibv_post_recv`, which post a list up to its first bad request.
//!
//! Each posts plain requests, those of one buffer that keep every rule, with the fewest checks, and at the first
//! other one hands the locked queue to a general function. Most lists have one request, so that is posted before
//! any loop is set up.

use core::ffi::c_int;
use core::slice;

use super::post_rules::*;
use super::qp::Qp;
use super::{diagnostics, trace};
use crate::ibverbs::{BadWr, RecvWr, SendWr};
use crate::queue::{Receiver, Sender};
use crate::sys::verbs::*;
use crate::wire::wqe::{BLOCK_BYTES, Draft, Operation};

#[inline(always)]
pub fn receive(qp: &Qp, wr: RecvWr, bad: BadWr<ibv_recv_wr>) -> c_int {
    let (None, Some(buffer)) = (wr.next(), wr.buffers().only()) else { return receive_list(qp, wr, bad) };
    let mut queue = qp.receive.lock();
    // Every QP allows one buffer.
    if check_receive_state(qp).is_err() || !queue.post(wr.wr_id(), slice::from_ref(buffer)) {
        return receive_any(qp, wr, bad, queue, false);
    }
    trace::post_recv(qp, wr.wr_id(), 1);
    queue.publish();
    0
}

#[inline(never)]
fn receive_list(qp: &Qp, first: RecvWr, bad: BadWr<ibv_recv_wr>) -> c_int {
    let mut queue = qp.receive.lock();
    let mut rest = Some(first);
    if check_receive_state(qp).is_ok() {
        queue.post_plain(|| {
            let wr = rest?;
            let buffer = wr.buffers().only()?;
            trace::post_recv(qp, wr.wr_id(), 1);
            rest = wr.next();
            Some((wr.wr_id(), buffer, rest.is_none()))
        });
    }
    if let Some(wr) = rest {
        return receive_any(qp, wr, bad, queue, wr.as_ptr() != first.as_ptr());
    }
    queue.publish();
    0
}

#[inline(never)]
fn receive_any(qp: &Qp, mut wr: RecvWr, bad: BadWr<ibv_recv_wr>, mut queue: Receiver, mut unpublished: bool) -> c_int {
    crate::on_general_path();
    let outcome = check_receive_state(qp).and_then(|()| {
        loop {
            let buffers = wr.buffers().at_most(qp.shape.receive_sge.get().into());
            let buffers = buffers.ok_or_else(|| broke(Rule::ReceiveSge, wr.buffers().len()))?;
            if !queue.post(wr.wr_id(), buffers) {
                return Err(broke(Rule::ReceiveQueueFull, 0));
            }
            unpublished = true;
            trace::post_recv(qp, wr.wr_id(), buffers.len());
            let Some(next) = wr.next() else { return Ok(()) };
            wr = next;
        }
    });
    if unpublished {
        queue.publish();
    }
    drop(queue);
    let Err(fault) = outcome else { return 0 };
    bad.set(wr.as_ptr());
    refuse(qp, "ibv_post_recv", fault)
}

#[inline(always)]
pub fn send<const WIDE_IDS: bool>(qp: &Qp, wr: SendWr, bad: BadWr<ibv_send_wr>) -> c_int {
    let mut queue = qp.send.lock();
    queue.open();
    if check_send_state(qp).is_err()
        || qp.send.was_reset()
        || qp.rules.max_send_sge == 0
        || !send_plain::<WIDE_IDS>(qp, &mut queue, wr)
    {
        return send_any(qp, wr, bad, queue, 0);
    }
    if let Some(second) = wr.next() {
        return send_rest::<WIDE_IDS>(qp, second, bad, queue);
    }
    queue.publish(WIDE_IDS);
    0
}

#[inline(never)]
fn send_rest<const WIDE_IDS: bool>(qp: &Qp, mut wr: SendWr, bad: BadWr<ibv_send_wr>, mut queue: Sender) -> c_int {
    let mut unpublished = 1;
    while unpublished != queue.max_batch() && send_plain::<WIDE_IDS>(qp, &mut queue, wr) {
        unpublished += 1;
        let Some(next) = wr.next() else {
            queue.publish(WIDE_IDS);
            return 0;
        };
        wr = next;
    }
    send_any(qp, wr, bad, queue, unpublished)
}

/// Returns whether the request was plain, and fitted.
#[inline(always)]
fn send_plain<const WIDE_IDS: bool>(qp: &Qp, queue: &mut Sender, wr: SendWr) -> bool {
    if !has_plain_flags(qp, wr.send_flags()) || wr.opcode() != IBV_WR_SEND {
        return false;
    }
    let (Some(buffer), Some(ah)) = (wr.buffers().only(), wr.address_number()) else { return false };
    queue.has_credit()
        && queue.post_narrow::<WIDE_IDS>(wr.wr_id(), |draft| {
            draft.begin(Operation::Send, wr.wr_id(), None);
            draft.set_send_buffers(&[*buffer]);
            set_destination(qp, draft, wr, ah);
        })
}

#[inline(never)]
fn send_any(qp: &Qp, mut wr: SendWr, bad: BadWr<ibv_send_wr>, mut queue: Sender, mut unpublished: u32) -> c_int {
    crate::on_general_path();
    if unpublished == 0 {
        qp.send.catch_up(&mut queue);
    }
    let outcome = check_send_state(qp).and_then(|()| {
        loop {
            let mut wqe = [0; 2 * BLOCK_BYTES];
            check_flags(qp, wr.send_flags())?;
            if !queue.has_credit() {
                return Err(broke(Rule::SendQueueFull, 0));
            }
            build(qp, &mut Draft(&mut wqe), wr)?;
            queue.post(&wqe, &mut unpublished);
            let Some(next) = wr.next() else { return Ok(()) };
            wr = next;
        }
    });
    if unpublished != 0 {
        queue.publish(queue.wide_ids());
    }
    drop(queue);
    let Err(fault) = outcome else { return 0 };
    bad.set(wr.as_ptr());
    refuse(qp, "ibv_post_send", fault)
}

#[inline(always)]
fn build(qp: &Qp, draft: &mut Draft, wr: SendWr) -> Result<(), Fault> {
    let immediate = match wr.opcode() {
        IBV_WR_SEND => None,
        IBV_WR_SEND_WITH_IMM => Some(u32::from_be(wr.imm_data())),
        opcode => return Err(broke(Rule::Opcode, opcode)),
    };
    draft.begin(Operation::Send, wr.wr_id(), immediate);
    if wr.send_flags() & IBV_SEND_INLINE == 0 {
        set_send_buffers(qp, draft, &wr.buffers())?;
    } else {
        set_inline(qp, draft, false, &wr.buffers())?;
    }
    set_destination(qp, draft, wr, wr.address_number().ok_or_else(|| broke(Rule::NoAddress, 0))?);
    Ok(())
}

/// The last step of a draft.
#[inline(always)]
fn set_destination(qp: &Qp, draft: &mut Draft, wr: SendWr, ah: u16) {
    draft.set_destination(ah, wr.remote_qpn(), wr.remote_qkey());
    trace::post_send(qp, wr.wr_id(), draft, (wr.remote_qpn() as u16).into(), ah);
}

#[cold]
fn refuse(qp: &Qp, verb: &str, fault: Fault) -> c_int {
    let error = fault.explain(qp);
    diagnostics::refused_on_qp(qp, verb, &error);
    error.errno()
}
