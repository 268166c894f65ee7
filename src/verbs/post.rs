//! `ibv_post_send` and `ibv_post_recv`, which post a list up to its first bad request.
//!
//! Each posts plain requests, those of one buffer that keep every rule, with the fewest checks, and at the first
//! other one hands the locked queue to a general function. Most lists have one request, and are spared the
//! set-up of a loop.

use core::ffi::c_int;
use core::slice;

use super::post_rules::*;
use super::qp::Qp;
use super::{diagnostics, trace};
use crate::ibverbs::{BadWr, RecvWr, SendWr};
use crate::queue::{Receiver, Request, Sender};
use crate::rarely;
use crate::sys::verbs::*;
use crate::wire::wqe::{BLOCK_BYTES, Draft, Operation};

#[inline(always)]
pub fn receive(qp: &Qp, wr: RecvWr, bad: BadWr<ibv_recv_wr>) -> c_int {
    let (None, Some(buffer)) = (wr.next(), wr.buffers().only()) else { return receive_list(qp, wr, bad) };
    let mut queue = qp.receive.lock();
    // Every QP allows one buffer.
    if !is_ready(qp) || !queue.post(wr.wr_id(), slice::from_ref(buffer)) {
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
    if is_ready(qp) {
        queue.post_plain(|| {
            let wr = rest?;
            let buffer = wr.buffers().only()?;
            trace::post_recv(qp, wr.wr_id(), 1);
            rest = wr.next();
            Some((wr.wr_id(), buffer))
        });
    }
    if let Some(wr) = rest {
        return receive_any(qp, wr, bad, queue, wr.as_ptr() != first.as_ptr());
    }
    queue.publish();
    0
}

#[cold]
#[inline(never)]
fn receive_any(qp: &Qp, mut wr: RecvWr, bad: BadWr<ibv_recv_wr>, mut queue: Receiver, mut unpublished: bool) -> c_int {
    crate::on_general_path();
    let outcome = check_receive_state(qp).and_then(|()| {
        loop {
            let buffers = wr.buffers().at_most(qp.shape.receive_sge.get().into());
            let buffers = buffers.ok_or_else(|| violation(Rule::ReceiveSge, wr.buffers().len()))?;
            if !queue.post(wr.wr_id(), buffers) {
                return Err(violation(Rule::ReceiveQueueFull, 0));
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
pub fn send<const ID64: bool>(qp: &Qp, wr: SendWr, bad: BadWr<ibv_send_wr>) -> c_int {
    if wr.next().is_some() {
        rarely();
        return send_list::<ID64>(qp, wr, bad);
    }
    let mut queue = qp.send.open();
    match PlainSend::new(qp, wr) {
        Some(send) if is_ready(qp) && !qp.send.was_reset() && queue.post_one::<ID64>(&send) => send.trace(qp),
        _ => return send_any(qp, wr, bad, queue, 0),
    }
    queue.publish(ID64);
    0
}

#[inline(never)]
fn send_list<const ID64: bool>(qp: &Qp, first: SendWr, bad: BadWr<ibv_send_wr>) -> c_int {
    let mut queue = qp.send.open();
    let (mut rest, mut unpublished) = (Some(first), 0);
    if is_ready(qp) && !qp.send.was_reset() {
        unpublished = queue.post_batch::<ID64, _>(
            #[inline(always)]
            || {
                let send = PlainSend::new(qp, rest?)?;
                send.trace(qp);
                rest = send.wr.next();
                Some(send)
            },
        );
    }
    if let Some(wr) = rest {
        return send_any(qp, wr, bad, queue, unpublished);
    }
    queue.publish(ID64);
    0
}

struct PlainSend<'a> {
    wr: SendWr<'a>,
    buffer: &'a ibv_sge,
    ah: u16,
}

impl<'a> PlainSend<'a> {
    #[inline(always)]
    fn new(qp: &Qp, wr: SendWr<'a>) -> Option<Self> {
        if !has_plain_flags(qp, wr.send_flags()) || wr.opcode() != IBV_WR_SEND {
            return None;
        }
        Some(Self { wr, buffer: wr.buffers().only()?, ah: wr.address_number()? })
    }

    #[inline(always)]
    fn trace(&self, qp: &Qp) {
        if trace::ENABLED {
            let mut wqe = [0; BLOCK_BYTES];
            self.build(&mut Draft(&mut wqe));
            trace_send(qp, &Draft(&mut wqe), self.wr, self.ah);
        }
    }
}

impl Request for PlainSend<'_> {
    #[inline(always)]
    fn wr_id(&self) -> u64 {
        self.wr.wr_id()
    }

    #[inline(always)]
    fn build(&self, draft: &mut Draft) {
        draft.begin(Operation::Send, self.wr_id(), None);
        draft.set_send_buffers(&[*self.buffer]);
        draft.set_destination(self.ah, self.wr.remote_qpn(), self.wr.remote_qkey());
    }
}

#[cold]
#[inline(never)]
fn send_any(qp: &Qp, mut wr: SendWr, bad: BadWr<ibv_send_wr>, mut queue: Sender, mut unpublished: u16) -> c_int {
    crate::on_general_path();
    if unpublished == 0 {
        qp.send.catch_up(&mut queue);
    }
    let outcome = check_send_state(qp).and_then(|()| {
        loop {
            let mut wqe = [0; 2 * BLOCK_BYTES];
            check_flags(qp, wr.send_flags())?;
            if !queue.has_credit() {
                return Err(violation(Rule::SendQueueFull, 0));
            }
            build(qp, &mut Draft(&mut wqe), wr)?;
            queue.post(&wqe, &mut unpublished);
            let Some(next) = wr.next() else { return Ok(()) };
            wr = next;
        }
    });
    if unpublished != 0 {
        queue.publish(queue.id64());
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
        opcode => return Err(violation(Rule::Opcode, opcode)),
    };
    draft.begin(Operation::Send, wr.wr_id(), immediate);
    if wr.send_flags() & IBV_SEND_INLINE == 0 {
        set_send_buffers(qp, draft, &wr.buffers())?;
    } else {
        set_inline(qp, draft, false, &wr.buffers())?;
    }
    let ah = wr.address_number().ok_or_else(|| violation(Rule::NoAddress, 0))?;
    draft.set_destination(ah, wr.remote_qpn(), wr.remote_qkey());
    trace_send(qp, draft, wr, ah);
    Ok(())
}

#[inline(always)]
fn trace_send(qp: &Qp, draft: &Draft, wr: SendWr, ah: u16) {
    trace::post_send(qp, wr.wr_id(), draft, (wr.remote_qpn() as u16).into(), ah);
}

#[cold]
fn refuse(qp: &Qp, verb: &str, fault: Fault) -> c_int {
    let error = fault.explain(qp);
    diagnostics::refused_on_qp(qp, verb, &error);
    error.errno()
}
