// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Queue pairs: creation, states and attributes.

use std::mem::offset_of;

use efa_sim_model::admin::{self, CreateQp, DoorbellSource, QpState, Transport, WorkQueue};
use efa_sim_model::profile::Profile;

use super::abi::{EfaCreateQp, EfaQpReply, ModifyQp, QpAttributes, QpCaps, QueryQp, mask};
use super::call::{CORE_OUT, DRIVER_IN, DRIVER_OUT, is_zero, require};
use super::command::Command;
use super::cq::check_event_file;
use crate::arena::Region;
use crate::context::{Object, QpRecord};
use crate::privilege::{self, Capability};
use crate::protocol::news;
use crate::{Errno, Result};

const HANDLE: u16 = 0;
const PD: u16 = 2;
const SEND_CQ: u16 = 4;
const RECV_CQ: u16 = 5;
const USER_HANDLE: u16 = 7;
const CAPS: u16 = 8;
const TYPE: u16 = 9;
const FLAGS: u16 = 10;
const EVENT_FILE: u16 = 12;
const CAPS_REPLY: u16 = 13;
const NUMBER_REPLY: u16 = 14;
/// An XRC domain, an SRQ, an indirection table and a source QP.
const UNSUPPORTED: [u16; 4] = [1, 3, 6, 11];

const UD: u32 = 4;
const RAW_PACKET: u32 = 8;
const DRIVER: u32 = 0xff;
/// The types that the core knows and the driver does not: RC, UC, raw packets and an XRC initiator.
const OTHER_TYPES: [u32; 4] = [2, 3, RAW_PACKET, 9];

const STATE: u32 = 1 << 0;
const CURRENT_STATE: u32 = 1 << 1;
const SQD_NOTIFY: u32 = 1 << 2;
const PKEY_INDEX: u32 = 1 << 4;
const PORT: u32 = 1 << 5;
const QKEY: u32 = 1 << 6;
const PATH: u32 = 1 << 7;
const RNR_RETRY: u32 = 1 << 11;
const ALTERNATE_PATH: u32 = 1 << 14;
const SQ_PSN: u32 = 1 << 16;
const CAP: u32 = 1 << 19;
/// The attributes that the command has room for.
const STANDARD: u32 = (1 << 21) - 1;

/// The driver's checks of a new QP. Returns its transport.
fn check(profile: &Profile, kind: u32, caps: &QpCaps, request: &EfaCreateQp) -> Result<Transport> {
    /// The largest run of pages that Linux can allocate.
    const MAX_CONTIGUOUS: u32 = 4 << 20;
    require(request.comp_mask == 0, Errno::OPNOTSUPP)?;
    require(is_zero(&request.reserved), Errno::INVAL)?;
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
    // A size that wraps when it is rounded up to pages is left for the device to refuse.
    require(request.rq_ring_size.wrapping_add(4095) <= MAX_CONTIGUOUS + 4095, Errno::NOMEM)?;
    Ok(transport)
}

/// The command behind `ibv_create_qp`.
pub fn create(command: &mut Command<'_>) -> Result<()> {
    const SIGNAL_ALL: u64 = 1 << 12;
    check_event_file(command, EVENT_FILE)?;
    let (call, context) = (&command.call, &mut *command.context);
    let (kind, caps): (u32, QpCaps) = (call.constant(TYPE)?, call.input(CAPS)?);
    require(kind == UD || kind == DRIVER || OTHER_TYPES.contains(&kind), Errno::INVAL)?;
    require(kind != RAW_PACKET || privilege::has(&call.process, Capability::NetRaw), Errno::PERM)?;
    require(!UNSUPPORTED.iter().any(|&id| call.has(id)), Errno::OPNOTSUPP)?;
    let pd = context.pd(call.object(PD)?)?;
    let (send_cq, recv_cq) = (context.cq(call.object(SEND_CQ)?)?, context.cq(call.object(RECV_CQ)?)?);
    require(call.input::<u64>(FLAGS)? & !SIGNAL_ALL == 0, Errno::OPNOTSUPP)?;
    let request: EfaCreateQp = call.growing_input(DRIVER_IN, offset_of!(EfaCreateQp, flags))?;
    command.note(format_args!("type={kind} send_wr={} recv_wr={} inline={}", caps.send_wr, caps.recv_wr, caps.inline));
    command.note(format_args!(
        "sq_bytes={} rq_bytes={} flags={:#x} sl={}",
        request.sq_ring_size, request.rq_ring_size, request.flags, request.service_level
    ));
    let (profile, process) = (command.profile(), &command.call.process);
    let transport = check(profile, kind, &caps, &request)?;

    let arena = &command.context.arena;
    let on_device = |offset, bytes: u32| arena.allocate_on_device(offset, bytes.into(), process);
    let sq = [on_device(profile.llq_offset, request.sq_ring_size)?, on_device(profile.sq_doorbell_offset, 4)?];
    let rq = [arena.allocate(0, request.rq_ring_size.into(), process)?, on_device(profile.rq_doorbell_offset, 4)?];
    let reply = describe(&sq, (request.rq_ring_size != 0).then_some(&rq));
    let queue = |[ring, doorbell]: [Region; 2], depth, cq| WorkQueue {
        cq,
        depth,
        ring: ring.into_window(),
        doorbell: DoorbellSource::Polled(doorbell.into_window()),
    };
    let (pid, flags, user_handle) = (process.pid(), request.flags, command.call.input(USER_HANDLE)?);
    let request = CreateQp {
        owner: process.owner(),
        pd,
        transport,
        unsolicited_writes: flags & 1 != 0,
        id64: flags & 2 != 0,
        send: queue(sq, caps.send_wr, send_cq),
        receive: queue(rq, caps.recv_wr, recv_cq),
    };
    let created = command.admin(|admin| admin.create_qp(request))?;
    let number = created.number;
    command.note(format_args!("qp={number}"));
    let record = QpRecord {
        number,
        pd,
        cqs: [send_cq, recv_cq],
        counters: [None; 6],
        transport,
        state: QpState::Reset,
        sq_psn: 0,
        caps: zerocopy::transmute!(caps),
        pid,
        user_handle,
    };
    // A QP whose context was closed under it may have had this address.
    command.announce(news::OBJECT_GONE, [user_handle, 0, 0]);
    let handle = command.create(Object::Qp(record))?;
    let reply = EfaQpReply { send_sub_cq: created.send_sub_cq, recv_sub_cq: created.receive_sub_cq, ..reply };
    command.call.output(DRIVER_OUT, reply);
    command.call.output_padded(CAPS_REPLY, caps);
    command.call.output(NUMBER_REPLY, u32::from(number));
    command.call.output_handle(HANDLE, handle)
}

/// Tells the provider where to map each queue's ring and doorbell.
fn describe([llq, doorbell]: &[Region; 2], rq: Option<&[Region; 2]>) -> EfaQpReply {
    let mut reply = EfaQpReply {
        sq_doorbell_offset: doorbell.offset,
        sq_doorbell_key: doorbell.key,
        llq_offset: llq.offset,
        llq_key: llq.key,
        ..EfaQpReply::default()
    };
    if let Some([ring, doorbell]) = rq {
        (reply.rq_key, reply.rq_size) = (ring.key, ring.length);
        (reply.rq_doorbell_key, reply.rq_doorbell_offset) = (doorbell.key, doorbell.offset);
    }
    reply
}

/// The command behind `ibv_destroy_qp`.
pub fn destroy(command: &mut Command<'_>) -> Result<()> {
    const EVENT_COUNT: u16 = 1;
    let events = command.destroy("qp")?;
    command.call.output(EVENT_COUNT, events);
    Ok(())
}

/// The command behind `ibv_query_qp`.
pub fn query(command: &mut Command<'_>) -> Result<()> {
    let request: QueryQp = command.call.request()?;
    let QpRecord { number, caps, .. } = *command.context.qp(request.qp.into())?;
    command.note(format_args!("qp={number} mask={:#x}", request.mask));
    require(request.mask & !(STATE | PKEY_INDEX | PORT | QKEY | SQ_PSN | CAP | RNR_RETRY) == 0, Errno::OPNOTSUPP)?;
    let qp = command.admin(|admin| admin.query_qp(number))?;
    let attributes = QpAttributes {
        caps: zerocopy::transmute!(caps),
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
fn transition(transport: Transport, from: QpState, to: QpState) -> Option<(u32, u32)> {
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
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

/// The command behind `ibv_modify_qp`.
pub fn modify(command: &mut Command<'_>) -> Result<()> {
    let request: ModifyQp = command.call.request()?;
    let has = |bits: u32| request.mask & bits != 0;
    require(!has(!STANDARD), Errno::OPNOTSUPP)?;
    let qp = *command.context.qp(request.qp.into())?;
    command.note(format_args!("qp={} mask={:#x}", qp.number, request.mask));
    // The port is the last byte of a path.
    let [port_of_path, port_of_alternate] = request.paths.map(|path| path[31]);
    let ports = [
        (PORT, request.port),
        (PATH, port_of_path),
        (ALTERNATE_PATH, port_of_alternate),
        (ALTERNATE_PATH, request.alternate_port),
    ];
    require(ports.iter().all(|&(attribute, port)| !has(attribute) || port == 1), Errno::INVAL)?;
    let state_if = |bit, code, otherwise| {
        if has(bit) { QpState::from_code(code).ok_or(Errno::INVAL) } else { Ok(otherwise) }
    };
    let from = state_if(CURRENT_STATE, request.current_state, qp.state)?;
    let to = state_if(STATE, request.state, from)?;
    command.note(format_args!("from={from:?} to={to:?}"));
    let is_controlled_qkey = has(QKEY) && request.qkey >> 31 != 0;
    require(!is_controlled_qkey || privilege::has(&command.call.process, Capability::NetRaw), Errno::PERM)?;
    command.refuse_driver_input()?;
    require(
        !has(!(STATE | CURRENT_STATE | SQD_NOTIFY | PKEY_INDEX | PORT | QKEY | SQ_PSN | RNR_RETRY)),
        Errno::OPNOTSUPP,
    )?;
    let (required, optional) = transition(qp.transport, from, to).ok_or(Errno::INVAL)?;
    require(request.mask & required == required && !has(!(required | optional | STATE)), Errno::INVAL)?;
    require(!has(PKEY_INDEX) || request.pkey_index == 0, Errno::OPNOTSUPP)?;

    let change = admin::ModifyQp {
        state: has(STATE).then_some(to),
        qkey: has(QKEY).then_some(request.qkey),
        sq_psn: has(SQ_PSN).then_some(request.sq_psn),
        rnr_retry: has(RNR_RETRY).then_some(request.rnr_retry),
    };
    command.admin(|admin| admin.modify_qp(qp.number, change))?;
    *command.context.qp(request.qp.into())? = QpRecord { state: to, sq_psn: change.sq_psn.unwrap_or(qp.sq_psn), ..qp };
    if qp.state == QpState::Reset && command.is_verbs_object(qp.user_handle) {
        command.announce(news::QP_STARTED, [qp.user_handle, 0, 0]);
    }
    Ok(())
}
