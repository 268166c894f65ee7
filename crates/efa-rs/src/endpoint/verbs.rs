// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The way through the verbs.
//!
//! A batch is staged whole before the provider hears of it, so none of the program's code runs under a send queue's lock.

use std::mem::zeroed;
use std::ops::Range;
use std::ptr::{self, null_mut};

use efa_abi::verbs::*;
use efa_core::wire;
use efa_core::wire::wqe::{Operation, WQE128_INLINE_BYTES};

use super::admit::{Data, ReceiveSink, Requests, Rules, SendSink};
use super::objects::Objects;
use super::slots::{InFlight, Slots};
use crate::completion::{Completion, Kind, Outcome};
use crate::domain::PeerId;
use crate::error::{Error, Result, check};
use crate::listing::Unlisted;
use crate::options::{Calls, Verbs};
use crate::region::Remote;
use crate::request::{Head, Memory, Message, Refused};
use crate::sys::{Whole, context_ops};

/// How many completions one `ibv_poll_cq` may return.
const POLL_BATCH: usize = 16;
/// The bit of a `wr_id` that marks a receive. The slot's number is below it, and a serial number above.
const RECEIVE: u64 = 1 << 16;
/// Serial numbers start here, so that no id is 0, and a provider that loses the upper bits of one is found out.
const FIRST_SERIAL: u64 = 0xefad_0c70 << 32;

/// Calls a member that a provider fills in each extended queue that was created as ours are.
macro_rules! call {
    ($queue:ident.$function:ident($($argument:expr),*)) => {
        (*$queue).$function.expect(concat!("the provider has no ", stringify!($function)))($queue, $($argument),*)
    };
}

/// An endpoint's use of the verbs.
///
/// # Invariants
/// The pointers are those of the endpoint's [`Objects`]. Each staged request has its memory in a slot.
pub struct Provider {
    pub verbs: Verbs,
    ops: *const context_ops,
    qp: *mut ibv_qp,
    /// It is null unless posting is extended.
    qp_ex: *mut ibv_qp_ex,
    cq: *mut ibv_cq,
    /// The `wr_id` that each send slot, and each receive slot, was last posted with. A completion must match all 64 bits,
    /// so a repeated one cannot end the slot's next request.
    issued: [Box<[u64]>; 2],
    serial: u64,
    sends: Vec<StagedSend>,
    receives: Vec<(ibv_recv_wr, ibv_sge)>,
    polled: [ibv_wc; POLL_BATCH],
    /// Those of `polled` that have not been delivered, which a panic or an error can leave for the next poll.
    waiting: Range<usize>,
    _unlisted: Unlisted,
}

// SAFETY: the queues belong to no thread, and the staged requests are empty between calls.
unsafe impl Send for Provider {}
// SAFETY: a shared reference gives only `verbs`, and unsafe methods whose callers answer for the locks.
unsafe impl Sync for Provider {}

struct StagedSend {
    wr: Whole<ibv_send_wr>,
    operation: Operation,
    remote: Remote,
    sges: [ibv_sge; 2],
    inline: [u8; WQE128_INLINE_BYTES as usize],
}

fn sge(wire::Buffer { addr, length, lkey }: wire::Buffer) -> ibv_sge {
    ibv_sge { addr, length, lkey }
}

impl Provider {
    /// # Safety
    /// The objects were created for `verbs`, nothing else will post or poll, and they outlive every use of the result.
    pub unsafe fn new(objects: &Objects, verbs: Verbs, depths: [u16; 2]) -> Box<Self> {
        let (context, qp) = (objects.context(), objects.qp.raw());
        Box::new(Self {
            verbs,
            ops: ptr::from_ref(context.ops()),
            qp,
            qp_ex: if verbs.post == Calls::Extended {
                // SAFETY: the QP is live.
                unsafe { (context.verbs.ibv_qp_to_qp_ex)(qp) }
            } else {
                null_mut()
            },
            cq: objects.cq.raw(),
            issued: depths.map(|depth| vec![0; depth.into()].into()),
            serial: FIRST_SERIAL,
            sends: Vec::with_capacity(depths[0].into()),
            receives: Vec::with_capacity(depths[1].into()),
            // SAFETY: a work completion is integers.
            polled: unsafe { zeroed() },
            waiting: 0..0,
            _unlisted: Unlisted::new(),
        })
    }

    fn issue(&mut self, side: u64, slot: u16) -> u64 {
        self.serial = self.serial.checked_add(RECEIVE << 1).unwrap_or(FIRST_SERIAL);
        let wr_id = self.serial | side | u64::from(slot);
        self.issued[usize::from(side == RECEIVE)][usize::from(slot)] = wr_id;
        wr_id
    }

    #[inline(never)]
    pub fn post<'a>(&mut self, rules: &Rules, slots: &mut Slots, requests: impl Requests<'a>) -> Result<(), Refused> {
        // The peers are borrowed for `'a`, so their address handles outlive the batch.
        let mut batch = Batch(self);
        let admitted = rules.admit(slots, requests, &mut batch);
        batch.submit().and(admitted)
    }

    #[inline(never)]
    pub fn receive<'a>(
        &mut self,
        rules: &Rules,
        slots: &mut Slots,
        receives: impl Iterator<Item = (u64, Memory<'a>)>,
    ) -> Result<(), Refused> {
        let mut batch = Batch(self);
        let admitted = rules.admit_receives(slots, receives, &mut batch);
        batch.submit().and(admitted)
    }

    /// Posts what has been staged. The error says how many requests were posted before the one that failed.
    fn submit_sends(&mut self) -> Result<(), (Error, usize)> {
        let (first, count) = (self.sends.as_mut_ptr(), self.sends.len());
        // SAFETY: by the invariant the queue and the requests' memory are live. The list is linked where it lies.
        unsafe {
            for index in 0..count {
                let send = first.add(index);
                if (*send).wr.0.send_flags & IBV_SEND_INLINE != 0 {
                    (*send).sges[0].addr = (&raw const (*send).inline).expose_provenance() as u64;
                }
                (*send).wr.0.sg_list = (&raw mut (*send).sges).cast();
                (*send).wr.0.next = if index + 1 < count { (&raw mut (*send.add(1)).wr).cast() } else { null_mut() };
            }
            if self.qp_ex.is_null() {
                let (list, mut bad) = ((&raw mut (*first).wr).cast(), null_mut());
                let posted = check("ibv_post_send", ((*self.ops).post_send)(self.qp, list, &mut bad));
                return posted
                    .map_err(|error| (error, bad.addr().saturating_sub(list.addr()) / size_of::<StagedSend>()));
            }
            let qp = self.qp_ex;
            call!(qp.wr_start());
            self.sends.iter().for_each(|send| add_to_session(qp, send));
            check("ibv_wr_complete", call!(qp.wr_complete())).map_err(|error| (error, 0))
        }
    }

    /// As [`Self::submit_sends`].
    fn submit_receives(&mut self) -> Result<(), (Error, usize)> {
        let (first, count) = (self.receives.as_mut_ptr(), self.receives.len());
        // SAFETY: as in `submit_sends`.
        unsafe {
            for index in 0..count {
                let receive = first.add(index);
                (*receive).0.sg_list = &raw mut (*receive).1;
                (*receive).0.next = if index + 1 < count { &raw mut (*receive.add(1)).0 } else { null_mut() };
            }
            let (list, mut bad) = (&raw mut (*first).0, null_mut());
            let posted = check("ibv_post_recv", ((*self.ops).post_recv)(self.qp, list, &mut bad));
            posted
                .map_err(|error| (error, bad.addr().saturating_sub(list.addr()) / size_of::<(ibv_recv_wr, ibv_sge)>()))
        }
    }

    pub fn arm(&mut self) -> Result<()> {
        // SAFETY: by the invariant the CQ is live. The caller has checked that it has a channel, and so a doorbell.
        check("ibv_req_notify_cq", unsafe { ((*self.ops).req_notify_cq)(self.cq, 0) })
    }

    #[inline(never)]
    pub fn poll(&mut self, in_flight: &mut InFlight, most: usize, each: impl FnMut(Completion)) -> Result<usize> {
        match self.verbs.poll {
            Calls::Plain => self.poll_plain(in_flight, most, each),
            Calls::Extended => self.poll_extended(in_flight, most, each),
        }
    }

    fn poll_plain(&mut self, in_flight: &mut InFlight, most: usize, mut each: impl FnMut(Completion)) -> Result<usize> {
        let (mut count, mut is_drained) = (0, false);
        while count < most {
            if let Some(index) = self.waiting.next() {
                each(self.complete(in_flight, &self.polled[index])?);
                count += 1;
            } else if is_drained {
                break;
            } else {
                let room = POLL_BATCH.min(most - count);
                // SAFETY: by the invariant the CQ is live, and there is room for the completions.
                let found = unsafe { ((*self.ops).poll_cq)(self.cq, room as i32, self.polled.as_mut_ptr()) };
                self.waiting =
                    0..usize::try_from(found).map_err(|_| Error::Call { verb: "ibv_poll_cq", errno: -found })?;
                is_drained = self.waiting.end < room;
            }
        }
        Ok(count)
    }

    fn poll_extended(
        &mut self,
        in_flight: &mut InFlight,
        most: usize,
        mut each: impl FnMut(Completion),
    ) -> Result<usize> {
        struct Session(*mut ibv_cq_ex);

        impl Drop for Session {
            fn drop(&mut self) {
                let cq = self.0;
                // SAFETY: the session is open.
                unsafe { call!(cq.end_poll()) }
            }
        }

        let (cq, mut session) = (self.cq.cast::<ibv_cq_ex>(), None);
        for count in 0..most {
            // SAFETY: by the invariant the CQ is live and extended. The readers are called inside the session.
            let wc = unsafe {
                let (verb, code) = match session {
                    None => ("ibv_start_poll", call!(cq.start_poll(&mut ibv_poll_cq_attr { comp_mask: 0 }))),
                    Some(_) => ("ibv_next_poll", call!(cq.next_poll())),
                };
                if code == libc::ENOENT {
                    return Ok(count);
                }
                check(verb, code)?;
                session.get_or_insert_with(|| Session(cq));
                read_completion(cq)
            };
            each(self.complete(in_flight, &wc)?);
        }
        Ok(most)
    }

    #[inline]
    fn complete(&self, in_flight: &mut InFlight, wc: &ibv_wc) -> Result<Completion> {
        let (slot, is_receive) = (wc.wr_id as u16, is_receive(wc.wr_id));
        // A failure must not look like a success, whatever the provider says of its cause.
        let status = (wc.status != IBV_WC_SUCCESS)
            .then(|| wc.vendor_err.try_into().ok().filter(|&it| it != 0).unwrap_or(u8::MAX));
        let outcome = match (is_receive, status) {
            (false, _) => Outcome::bare(Kind::Request, status.unwrap_or(0)),
            (true, Some(status)) => Outcome::bare(Kind::Receive, status),
            (true, None) => Outcome {
                kind: if wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM { Kind::RemoteWrite } else { Kind::Receive },
                status: 0,
                prefix: in_flight.prefix,
                length: wc.byte_len,
                immediate: (wc.wc_flags & IBV_WC_WITH_IMM != 0).then_some(u32::from_be(wc.imm_data)),
                source: PeerId { device: wc.slid, qp: wc.src_qp as u16 },
            },
        };
        if wc.wr_id == 0 && (outcome.kind == Kind::RemoteWrite || status.is_some()) {
            return Ok(Completion::unsolicited(outcome));
        }
        let slots = if is_receive { &mut in_flight.receives } else { &mut in_flight.sends };
        self.is_issued(wc.wr_id)
            .then(|| slots.release(slot, outcome))
            .flatten()
            .ok_or(Error::UnknownCompletion(wc.wr_id))
    }

    /// Whether a slot was last posted with this id.
    #[inline]
    pub fn is_issued(&self, wr_id: u64) -> bool {
        wr_id != 0 && self.issued[usize::from(is_receive(wr_id))].get(usize::from(wr_id as u16)) == Some(&wr_id)
    }
}

/// The calls of [`study`](super::study), which keep no record of a request.
///
/// # Safety
/// The memory of a request stays registered until the QP is destroyed. In a thread domain, no two calls overlap.
impl Provider {
    pub unsafe fn post_one(&self, wr_id: u64, head: Head, data: Data) -> Result<()> {
        let (mut send, qp) = (StagedSend::new(wr_id, head, data), self.qp_ex);
        // SAFETY: by the invariant the queue is live, and the caller vouches for the memory.
        unsafe {
            if qp.is_null() {
                if send.wr.0.send_flags & IBV_SEND_INLINE != 0 {
                    send.sges[0].addr = (&raw const send.inline).expose_provenance() as u64;
                }
                send.wr.0.sg_list = (&raw mut send.sges).cast();
                let wr = (&raw mut send.wr).cast();
                return check("ibv_post_send", ((*self.ops).post_send)(self.qp, wr, &mut null_mut()));
            }
            call!(qp.wr_start());
            add_to_session(qp, &send);
            check("ibv_wr_complete", call!(qp.wr_complete()))
        }
    }

    pub unsafe fn receive_one(&self, wr_id: u64, buffers: [wire::Buffer; 2]) -> Result<()> {
        let mut sges = buffers.map(sge);
        let mut wr = ibv_recv_wr { wr_id, next: null_mut(), sg_list: sges.as_mut_ptr(), num_sge: 2 };
        // SAFETY: as in `post_one`.
        check("ibv_post_recv", unsafe { ((*self.ops).post_recv)(self.qp, &mut wr, &mut null_mut()) })
    }

    /// Takes one completion, with each field that its kind has.
    pub unsafe fn poll_whole(&self) -> Result<Option<ibv_wc>> {
        // SAFETY: by the invariant the CQ is live, and extended if `verbs` say so. The readers are called in the session.
        unsafe {
            let (mut wc, cq) = (zeroed::<ibv_wc>(), self.cq.cast::<ibv_cq_ex>());
            if self.verbs.poll == Calls::Plain {
                return match ((*self.ops).poll_cq)(self.cq, 1, &mut wc) {
                    found @ 0.. => Ok((found != 0).then_some(wc)),
                    code => Err(Error::Call { verb: "ibv_poll_cq", errno: -code }),
                };
            }
            match call!(cq.start_poll(&mut ibv_poll_cq_attr { comp_mask: 0 })) {
                libc::ENOENT => return Ok(None),
                code => check("ibv_start_poll", code)?,
            }
            (wc.wr_id, wc.status) = ((*cq).wr_id, (*cq).status);
            (wc.vendor_err, wc.qp_num) = (call!(cq.read_vendor_err()), call!(cq.read_qp_num()));
            if wc.status == IBV_WC_SUCCESS {
                (wc.opcode, wc.wc_flags) = (call!(cq.read_opcode()), call!(cq.read_wc_flags()));
            }
            if wc.opcode & IBV_WC_RECV != 0 {
                (wc.byte_len, wc.imm_data) = (call!(cq.read_byte_len()), call!(cq.read_imm_data()));
                (wc.src_qp, wc.slid) = (call!(cq.read_src_qp()), call!(cq.read_slid()) as u16);
            }
            call!(cq.end_poll());
            Ok(Some(wc))
        }
    }
}

/// An unsolicited write has the id 0.
fn is_receive(wr_id: u64) -> bool {
    wr_id & RECEIVE != 0 || wr_id == 0
}

/// Reads those fields of the current completion that [`Provider::complete`] will look at.
///
/// # Safety
/// The CQ's session is at a completion.
#[inline]
unsafe fn read_completion(cq: *mut ibv_cq_ex) -> ibv_wc {
    // SAFETY: a work completion is integers, and the caller vouches for the session.
    unsafe {
        let mut wc: ibv_wc = zeroed();
        (wc.wr_id, wc.status) = ((*cq).wr_id, (*cq).status);
        if wc.status != IBV_WC_SUCCESS {
            wc.vendor_err = call!(cq.read_vendor_err());
        } else if is_receive(wc.wr_id) {
            (wc.opcode, wc.byte_len) = (call!(cq.read_opcode()), call!(cq.read_byte_len()));
            (wc.src_qp, wc.slid) = (call!(cq.read_src_qp()), call!(cq.read_slid()) as u16);
            wc.wc_flags = call!(cq.read_wc_flags());
            if wc.wc_flags & IBV_WC_WITH_IMM != 0 {
                wc.imm_data = call!(cq.read_imm_data());
            }
        }
        wc
    }
}

/// # Safety
/// The QP's session is open, and all that `send` points to is live.
unsafe fn add_to_session(qp: *mut ibv_qp_ex, send: &StagedSend) {
    let (wr, Remote { address, key }, [first, _]) = (&send.wr.0, send.remote, send.sges);
    // SAFETY: the request is built in the order that the verbs ask for.
    unsafe {
        ((*qp).wr_id, (*qp).wr_flags) = (wr.wr_id, IBV_SEND_SIGNALED);
        match (send.operation, wr.opcode == IBV_WR_SEND_WITH_IMM) {
            (Operation::Send, false) => call!(qp.wr_send()),
            (Operation::Send, true) => call!(qp.wr_send_imm(wr.imm_data)),
            (Operation::RdmaRead, _) => call!(qp.wr_rdma_read(key, address)),
            (Operation::RdmaWrite, false) => call!(qp.wr_rdma_write(key, address)),
            (Operation::RdmaWrite, true) => call!(qp.wr_rdma_write_imm(key, address, wr.imm_data)),
        }
        if wr.send_flags & IBV_SEND_INLINE != 0 {
            call!(qp.wr_set_inline_data(send.inline.as_ptr().cast_mut().cast(), first.length as usize));
        } else if wr.num_sge == 1 {
            call!(qp.wr_set_sge(first.lkey, first.addr, first.length));
        } else {
            call!(qp.wr_set_sge_list(send.sges.len(), send.sges.as_ptr()));
        }
        call!(qp.wr_set_ud_addr(wr.ah, wr.remote_qpn, wr.remote_qkey));
    }
}

/// The requests that are being staged. They are posted even if the program's iterator panics, as on the direct way.
struct Batch<'a>(&'a mut Provider);

impl Batch<'_> {
    fn submit(&mut self) -> Result<(), Refused> {
        let submitted = match (self.0.sends.len(), self.0.receives.len()) {
            (0, 0) => Ok(()),
            (0, _) => self.0.submit_receives(),
            _ => self.0.submit_sends(),
        };
        self.0.sends.clear();
        self.0.receives.clear();
        submitted.map_err(|(error, posted)| Refused::new(error, posted, Message::Inline(&[], &[])))
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let _nobody_to_tell = self.submit();
    }
}

impl SendSink for Batch<'_> {
    #[inline]
    fn send(&mut self, slot: u16, head: Head, data: Data) {
        let wr_id = self.0.issue(0, slot);
        self.0.sends.push(StagedSend::new(wr_id, head, data));
    }
}

impl StagedSend {
    #[inline(always)]
    fn new(wr_id: u64, head: Head, data: Data) -> Self {
        let Head { operation, peer, remote, immediate } = head;
        let mut inline = [0; WQE128_INLINE_BYTES as usize];
        let (sges, num_sge, flags) = match data {
            Data::One(buffer) => ([sge(buffer); 2], 1, 0),
            Data::Two(buffers) => (buffers.map(sge), 2, 0),
            Data::Inline(first, second) => {
                let length = first.len() + second.len();
                inline[..first.len()].copy_from_slice(first);
                inline[first.len()..length].copy_from_slice(second);
                ([ibv_sge { addr: 0, length: length as u32, lkey: 0 }; 2], 1, IBV_SEND_INLINE)
            }
        };
        let wr = ibv_send_wr {
            wr_id,
            next: null_mut(),
            sg_list: null_mut(),
            num_sge,
            opcode: if immediate.is_some() { IBV_WR_SEND_WITH_IMM } else { IBV_WR_SEND },
            send_flags: IBV_SEND_SIGNALED | flags,
            imm_data: immediate.unwrap_or(0).to_be(),
            ah: peer.ah(),
            remote_qpn: peer.id.qp.into(),
            remote_qkey: peer.qkey,
        };
        Self { wr: Whole(wr, [0; 9]), operation, remote, sges, inline }
    }
}

impl ReceiveSink for Batch<'_> {
    #[inline]
    fn receive(&mut self, slot: u16, buffer: wire::Buffer) {
        let wr = ibv_recv_wr { wr_id: self.0.issue(RECEIVE, slot), next: null_mut(), sg_list: null_mut(), num_sge: 1 };
        self.0.receives.push((wr, sge(buffer)));
    }
}
