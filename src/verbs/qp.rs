// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Creating, resetting and describing queue pairs.

use core::ptr;

use efa_abi::records;

use super::context::Context;
use super::cq::Cq;
use super::domain::{ParentHold, Pd};
use super::post_rules::PostRules;
use super::sizing::Shape;
use super::{qp_rules, refusals};
use crate::error::{Error, Result};
use crate::hw::{Doorbell, ReceiveRing, SendRing};
use crate::ibverbs::{Created, Kept, Lent, Object, QpAttr, QpStruct, Uverbs};
use crate::mem::{Shared, Staging};
use crate::queue::{Ledger, ReceiveQueue, ReceiveState, SendQueue, SendState, Side};
use crate::sys::efadv::QpFlags::*;
use crate::sys::efadv::WqCaps::EFADV_WQ_CAPS_64_BIT_REQ_ID;
use crate::sys::efadv::{efadv_qp_init_attr, efadv_wq_attr};
use crate::sys::kernel::*;
use crate::sys::verbs::*;
use crate::wire::receive::DESCRIPTOR_BYTES;
use crate::wire::wqe::{BLOCK_BYTES, NO_REQUEST};

/// A queue pair.
pub type Qp = Object<QpStruct, QpBody>;

/// The provider's part of a [`Qp`].
///
/// What does not change lies between the two queues, to keep their posters off each other's cache lines.
#[repr(C)]
pub struct QpBody {
    /// The send queue.
    pub send: SendQueue,
    pub(super) rules: PostRules,
    /// The sizes of both queues.
    pub shape: Shape,
    cqs: Cqs,
    _domain: ParentHold,
    /// The ring and the doorbell of each queue, kept out here because a session may hold the lock.
    addresses: [(usize, usize); 2],
    /// The receive queue.
    pub receive: ReceiveQueue,
}

struct Cqs {
    send: Kept<Cq>,
    receive: Kept<Cq>,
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
    let (kernel, limits) = (context.kernel(), &context.limits);
    qp_rules::check(limits, &attr, efa)?;
    let pd = pd.ok_or(qp_rules::NO_PD)?;
    let (send_cq, receive_cq) = send_cq.zip(receive_cq).ok_or(Error::invalid("a QP needs a send_cq and a recv_cq"))?;
    let cqs = Cqs { send: send_cq.keep(), receive: receive_cq.keep() };

    let inline_write = efa.flags & EFADV_QP_FLAGS_INLINE_WRITE as u16 != 0;
    let shape = Shape::new(limits, &attr.cap, inline_write)?;
    let granted = shape.granted(&attr.cap);
    let rules = PostRules::new(limits, &granted, attr.sq_sig_all != 0, inline_write);
    // Only `ibv_wr_*` stages its requests, and one session may fill the ring.
    let staged_blocks = if attr.is_extended() { shape.send_ring_bytes() / BLOCK_BYTES as u32 } else { 0 };
    let staging = Staging::try_new(staged_blocks, NO_REQUEST)?;

    let created = kernel.create_qp(attr, granted, driver_command(&shape, efa, limits.id64()));
    let (pending, reply, number) = created.map_err(|error| {
        let same_context =
            [pd.uverbs(), send_cq.uverbs(), receive_cq.uverbs()].map(|other: &Uverbs| ptr::eq(other, kernel));
        refusals::create_qp(error, context, same_context == [true; 3], efa.sl)
    })?;
    let number = u16::try_from(number).map_err(|_| Error::bad_reply("a QP number must fit 16 bits", number.into()))?;

    let file = kernel.file();
    let doorbell = Doorbell::map(file, reply.rq_db_mmap_key, reply.rq_db_offset)?;
    let receive_ring =
        ReceiveRing::map(file, (reply.rq_mmap_key, reply.rq_mmap_size), doorbell, shape.receive_descriptors)?;
    let doorbell = Doorbell::map(file, reply.sq_db_mmap_key, reply.sq_db_offset)?;
    let place = (reply.llq_desc_mmap_key, reply.llq_desc_offset);
    let send_ring = SendRing::map(file, place, doorbell, shape.send_depth, shape.wqe128)?;
    let addresses = [send_ring.addresses(), receive_ring.addresses()]
        .map(|(ring, doorbell)| (ring.expose_provenance(), doorbell.expose_provenance()));

    let incarnation = Incarnation::prepare(context, &cqs, &shape, number)?;
    let (records, [_, (receive_ring_address, _)]) = (incarnation.records(&cqs, &shape), addresses);
    let [send_ledger, receive_ledger] = incarnation.begin(&cqs);
    let send = SendQueue::new(SendState::new(send_ring, shape.max_batch, staging, send_ledger));
    let receive = ReceiveQueue::new(ReceiveState::new(receive_ring, receive_ledger));
    let mut qp = pending.finish(QpBody { send, rules, shape, cqs, _domain: ParentHold::on(pd), addresses, receive });
    qp.publish(records, receive_ring_address, shape.receive_descriptors.get().into());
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

/// Runs `command`, which moves the QP to RESET. Afterwards the QP posts as a new one would, and whatever the device
/// wrote for it before is stale.
pub fn reset(context: &Context, qp: &Qp, command: impl FnOnce() -> Result<()>) -> Result<()> {
    // The command cannot be undone, so whatever can fail comes first.
    let next = Incarnation::prepare(context, &qp.cqs, &qp.shape, qp.number() as u16)?;
    command()?;
    qp.republish(next.records(&qp.cqs, &qp.shape));
    qp.send.reset(&qp.cqs.send.queue, next.number, next.send);
    qp.receive.reset(&qp.cqs.receive.queue, next.number, next.receive);
    Ok(())
}

/// The ledgers for a QP from its creation or reset until the next, or its destruction.
struct Incarnation {
    send: Shared<Ledger>,
    receive: Shared<Ledger>,
    number: u16,
    /// Whether the QP number has never been used before, so that no CQ can hold an entry with it.
    first: bool,
}

impl Incarnation {
    fn prepare(context: &Context, cqs: &Cqs, shape: &Shape, number: u16) -> Result<Self> {
        let generation = context.next_generation(number);
        let ledger =
            |depth, id64, cq: &Kept<Cq>| Ledger::try_new(depth, id64, generation as u16, cq.queue.rings().len());
        Ok(Self {
            send: ledger(shape.send_depth.get(), context.limits.id64(), &cqs.send)?,
            receive: ledger(shape.receive_depth.get(), false, &cqs.receive)?,
            number,
            first: generation == 1,
        })
    }

    /// What `efa-doctor inspect` is told of the send queue and the receive queue.
    fn records(&self, cqs: &Cqs, shape: &Shape) -> [records::WorkQueue; 2] {
        let queues = [(&self.send, shape.send_depth, &cqs.send), (&self.receive, shape.receive_depth, &cqs.receive)];
        queues.map(|(ledger, depth, cq)| {
            let [posted, granted] = ledger.counter_addresses().map(|address| address as u64);
            records::WorkQueue { posted, granted, depth: depth.get().into(), cq: cq.handle() }
        })
    }

    /// Makes the ledgers known to the pollers.
    fn begin(self, cqs: &Cqs) -> [Shared<Ledger>; 2] {
        [
            cqs.send.queue.enrol(Side::Send, self.number, !self.first, self.send),
            cqs.receive.queue.enrol(Side::Receive, self.number, !self.first, self.receive),
        ]
    }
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
}

impl Drop for QpBody {
    fn drop(&mut self) {
        self.send.withdraw(&self.cqs.send.queue);
        self.receive.withdraw(&self.cqs.receive.queue);
    }
}
