//! Queue pairs: creation, states and attributes.

use std::cell::RefCell;
use std::mem::offset_of;
use std::rc::Rc;

use super::abi::{EfaCreateQp, EfaQpReply, ModifyQp, QpAttributes, QpCaps, QueryQp, mask};
use super::call::{DRIVER_OUT, is_zero};
use super::commands::{CORE_IN, CORE_OUT};
use super::{Command, Object, require};
use crate::nic::{Qp, QpShape, RECEIVE_DESCRIPTOR_SIZE, Ring, State, Transport};
use crate::profile::Profile;
use crate::{Errno, Result};

const HANDLE: u16 = 0;
const PD: u16 = 2;
const SEND_CQ: u16 = 4;
const RECV_CQ: u16 = 5;
const CAPS: u16 = 8;
const TYPE: u16 = 9;
const FLAGS: u16 = 10;
const CAPS_REPLY: u16 = 13;
const NUMBER_REPLY: u16 = 14;
/// An XRC domain, an SRQ, an indirection table and a source QP.
const UNSUPPORTED: [u16; 4] = [1, 3, 6, 11];

const STATE: u32 = 1 << 0;
const CURRENT_STATE: u32 = 1 << 1;
const SQD_NOTIFY: u32 = 1 << 2;
const PKEY_INDEX: u32 = 1 << 4;
const PORT: u32 = 1 << 5;
const QKEY: u32 = 1 << 6;
const RNR_RETRY: u32 = 1 << 11;
const SQ_PSN: u32 = 1 << 16;
const CAP: u32 = 1 << 19;

fn shape(profile: &Profile, kind: u64, caps: &QpCaps, request: &EfaCreateQp) -> Result<QpShape> {
    const UD: u64 = 4;
    const DRIVER: u64 = 0xff;
    require(request.comp_mask == 0 && is_zero(&request.reserved), Errno::INVAL)?;
    let within_limits = caps.send_wr <= profile.max_sq_depth
        && caps.recv_wr <= profile.max_rq_depth
        && caps.send_sge <= profile.max_sq_sge.into()
        && caps.recv_sge <= profile.max_rq_sge.into()
        && caps.inline <= profile.max_inline()
        && request.sq_ring_size <= profile.max_llq_size;
    require(within_limits, Errno::INVAL)?;
    let supported_flags = mask([profile.unsolicited_write_recv, profile.request_id_64]);
    require(u32::from(request.flags) & !supported_flags == 0, Errno::OPNOTSUPP)?;
    let transport = match (kind, request.driver_type) {
        (UD, _) => Transport::Ud,
        (DRIVER, 0) => Transport::Srd,
        _ => return Err(Errno::OPNOTSUPP),
    };

    // From here on it is the device that judges.
    let wqe_size = request.sq_ring_size.checked_div(caps.send_wr).unwrap_or(64);
    let descriptors = request.rq_ring_size / RECEIVE_DESCRIPTOR_SIZE;
    let rings_fit = (caps.send_wr == 0 || (caps.send_wr.is_power_of_two() && caps.send_wr >= profile.min_sq_wr.into()))
        && request.sq_ring_size == caps.send_wr * wqe_size
        && ((wqe_size == 64 && caps.inline <= 32) || (wqe_size == 128 && profile.max_inline() > 32))
        && (descriptors == 0 || descriptors.is_power_of_two())
        && request.rq_ring_size % RECEIVE_DESCRIPTOR_SIZE == 0
        && (caps.recv_wr..=profile.max_rq_depth).contains(&descriptors);
    require(rings_fit, Errno::INVAL)?;
    Ok(QpShape {
        transport,
        caps: zerocopy::transmute!(*caps),
        wqe_size,
        unsolicited_writes: request.flags & 1 != 0,
        wide_ids: request.flags & 2 != 0,
    })
}

pub fn create(command: &mut Command<'_>) -> Result<()> {
    const SIGNAL_ALL: u64 = 1 << 12;
    let (profile, call, context) = (command.profile, &command.call, &*command.context);
    let (kind, caps): (u64, QpCaps) = (call.input(TYPE)?, call.input(CAPS)?);
    require(!UNSUPPORTED.iter().any(|&id| call.has(id)), Errno::OPNOTSUPP)?;
    let pd = context.pd(call.object(PD)?)?;
    let (send_cq, recv_cq) = (context.cq(call.object(SEND_CQ)?)?, context.cq(call.object(RECV_CQ)?)?);
    require(call.input::<u64>(FLAGS)? & !SIGNAL_ALL == 0, Errno::OPNOTSUPP)?;
    let request: EfaCreateQp = call.driver_input(offset_of!(EfaCreateQp, flags))?;
    let arena = Rc::clone(&context.arena);
    command.note(format_args!("type={kind} send_wr={} recv_wr={} inline={}", caps.send_wr, caps.recv_wr, caps.inline));
    command.note(format_args!(
        "sq_bytes={} rq_bytes={} flags={:#x} sl={}",
        request.sq_ring_size, request.rq_ring_size, request.flags, request.service_level
    ));
    let shape = shape(profile, kind, &caps, &request)?;
    require(!shape.wide_ids || send_cq.borrow().shape.wide_ids, Errno::INVAL)?;

    let number = command.device.take_qp_number(profile)?;
    let sq = Ring::new(
        arena.allocate(profile.llq_offset, request.sq_ring_size.into())?,
        arena.allocate(profile.sq_doorbell_offset, 4)?,
        caps.send_wr,
        send_cq,
    );
    let rq = Ring::new(
        arena.allocate(0, request.rq_ring_size.into())?,
        arena.allocate(profile.rq_doorbell_offset, 4)?,
        request.rq_ring_size / RECEIVE_DESCRIPTOR_SIZE,
        recv_cq,
    );
    command.call.output(DRIVER_OUT, describe(&sq, &rq));
    let owner = (command.device.id, Rc::clone(&command.call.process));
    let qp = Qp::new(owner, number, pd, shape, [sq, rq], command.config.seed);
    let number = qp.number;
    command.note(format_args!("qp={number}"));
    let qp = Rc::new(RefCell::new(qp));
    let handle = command.create(Object::Qp(Rc::clone(&qp)))?;
    command.device.qps.insert(number, qp);
    command.call.output_padded(CAPS_REPLY, caps);
    command.call.output(NUMBER_REPLY, u32::from(number));
    command.call.output_handle(HANDLE, handle)
}

fn describe(sq: &Ring, rq: &Ring) -> EfaQpReply {
    let mut reply = EfaQpReply {
        sq_doorbell_offset: sq.doorbell.offset,
        sq_doorbell_key: sq.doorbell.key,
        llq_offset: sq.entries.offset,
        llq_key: sq.entries.key,
        send_sub_cq: sq.sub_cq,
        recv_sub_cq: rq.sub_cq,
        ..EfaQpReply::default()
    };
    if rq.depth != 0 {
        (reply.rq_key, reply.rq_size) = (rq.entries.key, rq.entries.length);
        (reply.rq_doorbell_key, reply.rq_doorbell_offset) = (rq.doorbell.key, rq.doorbell.offset);
    }
    reply
}

pub fn destroy(command: &mut Command<'_>) -> Result<()> {
    const EVENT_COUNT: u16 = 1;
    command.call.output(EVENT_COUNT, 0_u32);
    command.destroy("qp")
}

pub fn query(command: &mut Command<'_>) -> Result<()> {
    let request: QueryQp = command.call.input(CORE_IN)?;
    let qp = command.context.qp(request.qp.into()).map_err(|_| Errno::INVAL)?;
    let qp = qp.borrow();
    command.note(format_args!("qp={} mask={:#x}", qp.number, request.mask));
    require(request.mask & !(STATE | PKEY_INDEX | PORT | QKEY | SQ_PSN | CAP | RNR_RETRY) == 0, Errno::OPNOTSUPP)?;
    let attributes = QpAttributes {
        caps: zerocopy::transmute!(qp.shape.caps),
        qkey: qp.qkey,
        sq_psn: qp.sq_psn,
        state: qp.state as u8,
        port: 1,
        rnr_retry: qp.rnr_retry,
        // The driver leaves the signalling type zero, which the core reports as "all".
        signal_all: 1,
        ..QpAttributes::default()
    };
    command.call.output_padded(CORE_OUT, attributes);
    Ok(())
}

/// The attributes that a transition requires and allows, if it is legal.
fn transition(transport: Transport, from: State, to: State) -> Option<(u32, u32)> {
    use State::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (0, 0),
        (Reset, Init) => (PKEY_INDEX | PORT | QKEY, 0),
        (Init, Init) => (0, PKEY_INDEX | PORT | QKEY),
        (Init, Rtr) | (Sqd, Sqd) => (0, PKEY_INDEX | QKEY),
        (Rtr, Rts) if transport == Transport::Srd => (SQ_PSN, CURRENT_STATE | QKEY | RNR_RETRY),
        (Rtr, Rts) => (SQ_PSN, CURRENT_STATE | QKEY),
        (Rts | Sqd | Sqe, Rts) => (0, CURRENT_STATE | QKEY),
        (Rts, Sqd) => (0, SQD_NOTIFY),
        _ => return None,
    })
}

pub fn modify(command: &mut Command<'_>) -> Result<()> {
    let request: ModifyQp = command.call.input(CORE_IN)?;
    let has = |bits: u32| request.mask & bits != 0;
    let qp = command.context.qp(request.qp.into()).map_err(|_| Errno::INVAL)?;
    let mut qp = qp.borrow_mut();
    command.note(format_args!("qp={} mask={:#x}", qp.number, request.mask));
    require(!has(PORT) || request.port == 1, Errno::INVAL)?;
    let state_if = |bit, code, otherwise| {
        if has(bit) { State::from_code(code).ok_or(Errno::INVAL) } else { Ok(otherwise) }
    };
    let from = state_if(CURRENT_STATE, request.current_state, qp.state)?;
    let to = state_if(STATE, request.state, from)?;
    command.note(format_args!("from={from:?} to={to:?}"));
    // Controlled qkeys take a privilege that the programs of a real job do not have.
    require(!has(QKEY) || request.qkey >> 31 == 0, Errno::PERM)?;
    command.refuse_driver_input()?;
    require(
        !has(!(STATE | CURRENT_STATE | SQD_NOTIFY | PKEY_INDEX | PORT | QKEY | SQ_PSN | RNR_RETRY)),
        Errno::OPNOTSUPP,
    )?;
    let (required, optional) = transition(qp.shape.transport, from, to).ok_or(Errno::INVAL)?;
    require(request.mask & required == required && !has(!(required | optional | STATE)), Errno::INVAL)?;
    require(!has(PKEY_INDEX) || request.pkey_index == 0, Errno::OPNOTSUPP)?;
    require(!has(RNR_RETRY) || (command.profile.rnr_retry && request.rnr_retry <= 7), Errno::INVAL)?;

    qp.enter(to);
    if has(QKEY) {
        qp.qkey = request.qkey;
    }
    if has(SQ_PSN) {
        qp.sq_psn = request.sq_psn & 0xff_ffff;
    }
    if has(RNR_RETRY) {
        qp.rnr_retry = request.rnr_retry;
    }
    Ok(())
}
