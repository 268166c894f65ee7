//! `ibv_post_send` and `ibv_post_recv`, which post a list up to its first bad request.
//!
//! Each posts plain requests, those of one buffer that keep every rule, in a tight loop. At the first other one it
//! hands the locked queue to a general function.

use core::ffi::c_int;

use super::post_rules::*;
use super::qp::Qp;
use super::{diagnostics, trace};
use crate::ibverbs::{BadWr, RecvWr, SendWr};
use crate::queue::{Receiver, Sender};
use crate::sys::verbs::*;
use crate::wire::wqe::{BLOCK_BYTES, Draft, Operation};

#[inline(always)]
pub fn receive(qp: &Qp, first: RecvWr, bad: BadWr<ibv_recv_wr>) -> c_int {
    let mut queue = qp.receive.lock();
    let mut wr = first;
    if check_receive_state(qp).is_ok() {
        // Every QP allows one buffer.
        while wr.buffers().only().is_some_and(|buffer| queue.post_one(wr.wr_id(), buffer)) {
            trace::post_recv(qp, wr.wr_id(), 1);
            let Some(next) = wr.next() else {
                queue.publish();
                return 0;
            };
            wr = next;
        }
    }
    receive_any(qp, wr, bad, queue, wr.as_ptr() != first.as_ptr())
}

#[inline(never)]
fn receive_any(qp: &Qp, mut wr: RecvWr, bad: BadWr<ibv_recv_wr>, mut queue: Receiver, mut unpublished: bool) -> c_int {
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
pub fn send<const WIDE_IDS: bool>(qp: &Qp, mut wr: SendWr, bad: BadWr<ibv_send_wr>) -> c_int {
    let mut queue = qp.send.lock();
    queue.open();
    let (mut posted, mut done) = (0, false);
    if check_send_state(qp).is_ok() && !qp.send.was_reset() && qp.rules.max_send_sge != 0 {
        posted = queue.post_run::<WIDE_IDS>(
            #[inline(always)]
            || {
                let wqe = plain_wqe(qp, wr)?;
                match wr.next() {
                    Some(next) => wr = next,
                    None => done = true,
                }
                Some((wqe, done))
            },
        );
    }
    if !done {
        return send_any(qp, wr, bad, queue, posted);
    }
    queue.publish(WIDE_IDS);
    0
}

#[inline(always)]
fn plain_wqe(qp: &Qp, wr: SendWr) -> Option<[u8; BLOCK_BYTES]> {
    let flags = wr.send_flags();
    if flags & IBV_SEND_INLINE != 0 || check_flags(qp, flags).is_err() || wr.opcode() != IBV_WR_SEND {
        return None;
    }
    let mut wqe = [0; BLOCK_BYTES];
    let mut draft = Draft(&mut wqe);
    draft.begin(Operation::Send, wr.wr_id(), None);
    draft.set_send_buffers(&[*wr.buffers().only()?]);
    set_destination(qp, &mut draft, wr).ok()?;
    Some(wqe)
}

#[inline(never)]
fn send_any(qp: &Qp, mut wr: SendWr, bad: BadWr<ibv_send_wr>, mut queue: Sender, mut unpublished: u32) -> c_int {
    if unpublished == 0 {
        qp.send.catch_up(&mut queue);
    }
    let outcome = check_send_state(qp).and_then(|()| {
        loop {
            let mut wqe = [0; 2 * BLOCK_BYTES];
            check_flags(qp, wr.send_flags())?;
            if queue.credit() == 0 {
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
    set_destination(qp, draft, wr)
}

/// The last step of a draft.
#[inline(always)]
fn set_destination(qp: &Qp, draft: &mut Draft, wr: SendWr) -> Result<(), Fault> {
    let ah = wr.address_number().ok_or_else(|| broke(Rule::NoAddress, 0))?;
    draft.set_destination(ah, wr.remote_qpn(), wr.remote_qkey());
    trace::post_send(qp, wr.wr_id(), draft, (wr.remote_qpn() as u16).into(), ah);
    Ok(())
}

#[cold]
fn refuse(qp: &Qp, verb: &str, fault: Fault) -> c_int {
    let error = fault.explain(qp);
    diagnostics::refused_on_qp(qp, verb, &error);
    error.errno()
}
