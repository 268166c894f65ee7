// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Creating, resetting and describing queue pairs.

use core::ptr;

use efa_abi::records;
use efa_core::hw::{ReceiveRing, SendRing};
use efa_core::queue::{QpParts, QueuePair, SendState};
use efa_core::wire::DESCRIPTOR_BYTES;

use super::context::Context;
use super::cq::Cq;
use super::domain::{ParentHold, Pd};
use super::sizing::{PostLimits, Shape};
use super::{qp_rules, refusals};
use crate::error::{Error, Result};
use crate::ibverbs::{Created, Kept, Lent, Object, QpAttr, QpStruct, Uverbs};
use crate::sys::efadv::QpFlags::*;
use crate::sys::efadv::WqCaps::EFADV_WQ_CAPS_64_BIT_REQ_ID;
use crate::sys::efadv::{efadv_qp_init_attr, efadv_wq_attr};
use crate::sys::kernel::*;
use crate::sys::verbs::*;

/// A queue pair.
pub type Qp = Object<QpStruct, QpBody>;

/// The provider's part of a [`Qp`].
#[repr(C)]
pub struct QpBody {
    /// The sizes of both queues.
    pub shape: Shape,
    pub(super) limits: PostLimits,
    /// The send queue and the receive queue.
    pub queues: QueuePair<Kept<Cq>>,
    _domain: ParentHold,
    /// The ring and the doorbell of each queue, kept out here because a session may hold the lock.
    addresses: [(usize, usize); 2],
}

/// All that the application has given for a new QP.
pub struct QpRequest<'a> {
    /// The attributes of the verbs API.
    pub attr: QpAttr<'a>,
    /// EFA's own attributes.
    pub efa: &'a efadv_qp_init_attr,
    /// The object that `attr.pd` points to.
    pub pd: Option<Lent<'a, Pd>>,
    /// The object that `attr.send_cq` points to.
    pub send_cq: Option<Lent<'a, Cq>>,
    /// The object that `attr.recv_cq` points to.
    pub receive_cq: Option<Lent<'a, Cq>>,
}

/// Creates a QP. Also returns the capacities granted.
pub fn create<'a>(context: &'a Context, request: QpRequest) -> Result<(Created<'a, Qp>, ibv_qp_cap)> {
    let QpRequest { attr, efa, pd, send_cq, receive_cq } = request;
    let (kernel, device) = (context.kernel(), &context.limits);
    qp_rules::check(device, &attr, efa)?;
    let pd = pd.ok_or(qp_rules::NO_PD)?;
    let (send_cq, receive_cq) = send_cq.zip(receive_cq).ok_or(Error::invalid("a QP needs a send_cq and a recv_cq"))?;

    let inline_write = efa.flags & EFADV_QP_FLAGS_INLINE_WRITE as u16 != 0;
    let shape = Shape::new(device, &attr.cap, inline_write)?;
    let granted = shape.granted(&attr.cap);
    let (limits, has_sessions) =
        (PostLimits::new(device, &granted, attr.sq_sig_all != 0, inline_write), attr.is_extended());

    let created = kernel.create_qp(attr, granted, driver_command(&shape, efa, device.id64()));
    let (pending, reply, number) = created.map_err(|error| {
        let same_context =
            [pd.uverbs(), send_cq.uverbs(), receive_cq.uverbs()].map(|other: &Uverbs| ptr::eq(other, kernel));
        refusals::create_qp(error, context, same_context == [true; 3], efa)
    })?;
    let number = u16::try_from(number).map_err(|_| Error::bad_reply("a QP number must fit 16 bits", number.into()))?;

    let (send, receive) = map_rings(kernel, &reply, &shape)?;
    let addresses @ [_, (receive_ring, _)] = [send.addresses(), receive.addresses()]
        .map(|(ring, doorbell)| (ring.expose_provenance(), doorbell.expose_provenance()));
    let [send_sub_cq, receive_sub_cq] = reply.sub_cq_idx;
    let parts = QpParts {
        number,
        cqs: [(send_cq.keep(), send_sub_cq), (receive_cq.keep(), receive_sub_cq)],
        send: SendState::try_new(send, shape.max_batch, has_sessions)?,
        receive,
        receive_depth: shape.receive_depth.get(),
        id64: device.id64(),
    };
    let queues = QueuePair::try_new(&context.directory, parts)?;
    let mut qp = pending.finish(QpBody { shape, limits, queues, _domain: ParentHold::on(pd), addresses });

    // The session's drafts have their final addresses only once the QP is whole.
    let (drafts, [send, receive]) = (qp.body_mut().queues.drafts_address(), qp.queue_records());
    qp.publish(records::Qp {
        send,
        receive,
        receive_ring: receive_ring as u64,
        receive_descriptors: shape.receive_descriptors.get(),
        drafts: drafts as u64,
        draft_bytes: shape.wqe_bytes() as u16,
        ..Default::default()
    });
    Ok((qp, granted))
}

fn driver_command(shape: &Shape, efa: &efadv_qp_init_attr, id64: bool) -> efa_create_qp {
    let flags = [
        (efa.flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV as u16 != 0, EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV),
        (id64, EFA_CREATE_QP_WITH_SQ_64_BIT_REQ_ID),
    ];
    efa_create_qp {
        rq_ring_size: shape.receive_ring_bytes(),
        sq_ring_size: shape.send_ring_bytes(),
        flags: flags.into_iter().filter_map(|(wanted, flag)| wanted.then_some(flag)).sum(),
        sl: efa.sl,
        // SRD is driver type 0.
        ..Default::default()
    }
}

fn map_rings(kernel: &Uverbs, reply: &efa_create_qp_resp, shape: &Shape) -> Result<(SendRing, ReceiveRing)> {
    let file = kernel.file();
    let doorbell = file.map_doorbell(reply.rq_db_mmap_key, reply.rq_db_offset)?;
    let memory = file.map_writable(reply.rq_mmap_key, 0, reply.rq_mmap_size)?;
    let receive = ReceiveRing::new(memory, doorbell, shape.receive_descriptors.get())?;
    let doorbell = file.map_doorbell(reply.sq_db_mmap_key, reply.sq_db_offset)?;
    let memory = file.map_writable(reply.llq_desc_mmap_key, reply.llq_desc_offset, shape.send_ring_bytes().into())?;
    Ok((SendRing::new(memory, doorbell, shape.send_depth.get(), shape.wqe128)?, receive))
}

/// Runs `command`, which moves the QP to RESET. Afterwards the QP posts as a new one would, and whatever the device
/// wrote for it before is stale.
pub fn reset(qp: &Qp, command: impl FnOnce() -> Result<()>) -> Result<()> {
    qp.queues.reset(command)?;
    qp.republish(|| qp.queue_records());
    Ok(())
}

impl QpBody {
    /// The answer to `efadv_query_qp_wqs`: the send queue, and the receive queue.
    pub fn describe(&self, id64: bool) -> [efadv_wq_attr; 2] {
        let [send, receive] = self.addresses;
        let describe = |(ring, doorbell), entry_size, entries: u16, max_batch: u16, caps| efadv_wq_attr {
            comp_mask: 0,
            buffer: ptr::with_exposed_provenance_mut(ring),
            entry_size,
            num_entries: entries.into(),
            doorbell: ptr::with_exposed_provenance_mut(doorbell),
            max_batch: max_batch.into(),
            caps,
            reserved: [0; 2],
        };
        let (shape, caps) = (&self.shape, if id64 { EFADV_WQ_CAPS_64_BIT_REQ_ID as u16 } else { 0 });
        let descriptors = shape.receive_descriptors.get();
        [
            describe(send, shape.wqe_bytes(), shape.send_depth.get(), shape.max_batch.get(), caps),
            describe(receive, DESCRIPTOR_BYTES, descriptors, descriptors, 0),
        ]
    }

    /// What `efa-doctor inspect` is told of the send queue and the receive queue.
    fn queue_records(&self) -> [records::WorkQueue; 2] {
        let (queues, [send_cq, receive_cq]) = (&self.queues, self.queues.cqs());
        [
            (queues.send().count_addresses(), self.shape.send_depth, send_cq),
            (queues.receive().count_addresses(), self.shape.receive_depth, receive_cq),
        ]
        .map(|([posted, granted], depth, cq)| records::WorkQueue {
            posted: posted as u64,
            granted: granted as u64,
            depth: depth.get().into(),
            cq: cq.handle(),
        })
    }
}
