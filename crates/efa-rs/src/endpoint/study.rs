// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What tools that study a device can learn from an endpoint. A program that only moves data needs none of it.

use std::mem::zeroed;
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use efa_abi::attr::qp_attr;
use efa_abi::efadv::QpFlags::EFADV_QP_FLAGS_INLINE_WRITE;
use efa_abi::efadv::WqCaps::EFADV_WQ_CAPS_64_BIT_REQ_ID;
use efa_abi::efadv::efadv_wq_attr;
use efa_abi::verbs::{IBV_QP_STATE, IBV_QPS_RESET, IBV_WC_WITH_IMM, IBV_WR_SEND, ibv_wc};
use efa_core::wire;
use efa_core::wire::cqe::{CQE_BYTES, Cqe};
use efa_core::wire::wqe::{Operation, WQE64_INLINE_BYTES, WQE128_INLINE_BYTES};

use super::admit::Data;
use super::direct::{mapped_bytes, query_cq};
use super::objects::Objects;
use super::verbs::Provider;
use super::{Endpoint, Path};
use crate::domain::{Address, Domain, PeerId};
use crate::error::{Error, Result, check, from_errno, offered};
use crate::library::{IndexQuery, OrderQuery, SpeedQuery};
use crate::memory::Access;
use crate::options::{Calls, Options, Verbs, Way};
use crate::region::{Part, Region};
use crate::request::{Memory, Message, Request};
use crate::sys::PORT;

/// What a device and its kernel offer beyond [`Limits`](crate::Limits). `None` means that the libraries cannot ask.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Traits {
    /// The interrupts among which completion queues can choose.
    pub completion_vectors: u32,
    /// How many requests of the ordinary size the device's memory holds for one send queue.
    pub send_ring_requests: Option<u32>,
    /// The same for requests of twice that size, if the device has them.
    pub wide_send_ring_requests: Option<u32>,
    /// Whether each aligned block of 128 bytes lands whole.
    pub has_whole_128_byte_blocks: Option<bool>,
    /// Whether `ibv_query_port_speed` works.
    pub reports_port_speed: Option<bool>,
    /// Whether libibverbs has found the device through netlink.
    pub has_netlink: Option<bool>,
    /// Whether a dmabuf can be registered.
    pub has_dmabuf: bool,
}

/// The shape of an endpoint's rings, and their addresses in this process.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Layout {
    /// The requests that the send ring holds.
    pub send_requests: u32,
    /// The most requests to a doorbell.
    pub batch: u32,
    /// Whether the device echoes all of a request's id.
    pub has_64_bit_ids: bool,
    /// The address of the send ring.
    pub send_ring: usize,
    /// The address of its doorbell.
    pub send_doorbell: usize,
    /// The address of the receive ring's doorbell.
    pub receive_doorbell: usize,
    /// The address of the completion queue's doorbell, if it has one.
    pub cq_doorbell: Option<usize>,
    /// The rings of the completion queue. That shows only if each takes whole pages.
    pub cq_rings: Option<usize>,
}

/// A way to end what a queue pair has in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// `ibv_destroy_qp`.
    Destroy,
    /// `ibv_modify_qp` to RESET.
    Reset,
}

/// The completion entries that a device wrote because a queue pair was stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leftovers {
    /// Those of requests.
    pub sends: usize,
    /// Those of receives.
    pub receives: usize,
}

/// A completion as the provider reports it. After a failure, only the first four fields have a meaning.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// `wr_id`.
    pub id: u64,
    /// `qp_num`.
    pub qp: u32,
    /// The `IBV_WC_*` status, which is 0 for a success.
    pub status: u32,
    /// The device's own status.
    pub vendor_err: u32,
    /// The `IBV_WC_*` opcode.
    pub opcode: u32,
    /// `wc_flags`.
    pub flags: u32,
    /// The bytes that a receive got.
    pub length: u32,
    /// Its immediate data.
    pub immediate: Option<u32>,
    /// Its sender.
    pub source: PeerId,
}

impl Entry {
    fn of(wc: ibv_wc) -> Self {
        let ibv_wc { wr_id: id, qp_num: qp, status, vendor_err, opcode, wc_flags: flags, byte_len: length, .. } = wc;
        let immediate = (flags & IBV_WC_WITH_IMM != 0).then_some(u32::from_be(wc.imm_data));
        let source = PeerId { device: wc.slid, qp: wc.src_qp as u16 };
        Self { id, qp, status, vendor_err, opcode, flags, length, immediate, source }
    }
}

/// A queue pair and its completion queue that threads use at once, with no lock but the provider's own.
///
/// Its requests may use only its own region. Nothing counts them, so the caller must keep within the depths.
pub struct SharedQueues {
    // The fields are dropped in this order, so the region outlives the QP.
    provider: Box<Provider>,
    objects: Objects,
    region: Region,
    address: Address,
}

impl SharedQueues {
    /// Creates the queues, for the [`Verbs`] of `options` but never in a thread domain.
    pub fn new(domain: &Domain, options: &Options, region: Region, has_inline_writes: bool) -> Result<Self> {
        let Way::Verbs(verbs) = options.way else { return Err(Error::Invalid("only the verbs have locks")) };
        let (verbs, qkey) = (Verbs { thread_domain: false, ..verbs }, options.qkey.unwrap_or(0));
        let (mut cap, cq_depth) = super::size(domain.device(), options)?;
        cap.max_recv_sge = domain.device().limits().receive_sges.min(2);
        let flags = if has_inline_writes { EFADV_QP_FLAGS_INLINE_WRITE as u16 } else { 0 };
        let objects = Objects::new(domain, options, verbs, cap, cq_depth, qkey, flags)?;
        // SAFETY: the objects are new, and the provider is dropped first.
        let provider = unsafe { Provider::new(&objects, verbs, [0; 2]) };
        let address = Address { gid: domain.device().gid(), qp: objects.qp_number(), qkey };
        Ok(Self { provider, objects, region, address })
    }

    /// Gives the address at which peers reach it.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Gives the region from which its requests take their [`Part`]s.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Posts a request, whose id is its `wr_id`. If it `is_inline`, the bytes of its part are copied into it.
    pub fn post(&self, Request { id, head, data }: Request, is_inline: bool) -> Result<()> {
        let Message::Registered(Memory::Part(part)) = data else { return Err(FOREIGN_MEMORY) };
        let (buffer, mut bytes) = (self.describe(part)?, [0; WQE128_INLINE_BYTES as usize]);
        if head.peer.domain != self.objects.domain.id() {
            return Err(Error::Invalid("the peer is of another domain than the queues"));
        }
        if head.operation != Operation::Send && self.provider.verbs.post == Calls::Plain {
            return Err(Error::Unsupported("RDMA needs extended posting"));
        }
        let mut data = Data::One(buffer);
        if is_inline {
            let bytes =
                bytes.get_mut(..part.length).ok_or(Error::Invalid("no request has room for that many bytes"))?;
            self.region.read((part.address - self.region.remote().address) as usize, bytes);
            data = Data::Inline(bytes, &[]);
        }
        // SAFETY: the memory is that of the region, and there is no thread domain.
        unsafe { self.provider.post_one(id, head, data) }
    }

    /// Posts a receive that fills one part and then the other.
    pub fn receive(&self, id: u64, [first, second]: [Part; 2]) -> Result<()> {
        let buffers = [self.describe(first)?, self.describe(second)?];
        // SAFETY: as in `post`.
        unsafe { self.provider.receive_one(id, buffers) }
    }

    /// Takes one completion, if one is ready.
    pub fn poll(&self) -> Result<Option<Entry>> {
        // SAFETY: there is no thread domain.
        Ok(unsafe { self.provider.poll_whole() }?.map(Entry::of))
    }

    fn describe(&self, part: Part) -> Result<wire::Buffer> {
        let is_own = Arc::ptr_eq(part.hold, self.region.part(..).hold);
        let length = u32::try_from(part.length).ok().filter(|_| is_own).ok_or(FOREIGN_MEMORY)?;
        Ok(wire::Buffer { addr: part.address, length, lkey: self.region.local_key() })
    }
}

const FOREIGN_MEMORY: Error = Error::Invalid("shared queues take only parts of their own region, below 4 GiB");

/// Makes a region whose keys the device rejects, since they are another domain's, but which `domain`'s endpoints will post.
pub fn region_with_bad_keys(domain: &Domain, length: usize, access: Access) -> Result<Region> {
    let mut region = Region::new(&Domain::new(domain.device())?, length, access)?;
    region.domain = domain.id();
    Ok(region)
}

impl Endpoint {
    /// Takes one completion as the provider reports it. Its request keeps its memory and its place in the queue for good.
    pub fn poll_entry(&mut self) -> Result<Option<Entry>> {
        let Path::Verbs(provider) = &self.path else { return Err(Error::Invalid("the endpoint calls no verbs")) };
        // SAFETY: the endpoint is borrowed exclusively.
        match unsafe { provider.poll_whole() }? {
            Some(wc) if !provider.is_issued(wc.wr_id) => Err(Error::UnknownCompletion(wc.wr_id)),
            polled => Ok(polled.map(Entry::of)),
        }
    }

    /// Asks the verbs that most programs never call.
    pub fn traits(&self) -> Traits {
        const RETURN_CAPS: u32 = 1 << 0;
        const ALIGNED_128_BYTES: i32 = 1 << 1;
        let (context, qp) = (self.objects.context(), self.objects.qp.raw());
        let wide = Some(self.domain().device().limits().wide_inline_bytes).filter(|&bytes| bytes > WQE64_INLINE_BYTES);
        let depth = |inline_bytes| super::send_ring_requests(self.domain().device(), inline_bytes);
        // SAFETY: the context, the PD and the QP are live. Each query fills no more than it is given, and a descriptor of
        // -1 registers nothing.
        unsafe {
            let order = |it: OrderQuery| (it.ibv_query_qp_data_in_order)(qp, IBV_WR_SEND, RETURN_CAPS);
            let speed = |it: SpeedQuery| (it.ibv_query_port_speed)(context.raw(), PORT.into(), &mut 0) == 0;
            let index = |it: IndexQuery| (it.ibv_get_device_index)((*context.raw()).device);
            (context.verbs.ibv_reg_dmabuf_mr)(self.domain().pd().raw(), 0, 1, 0, -1, 0);
            let refusal = from_errno("ibv_reg_dmabuf_mr");
            Traits {
                completion_vectors: (*context.raw()).num_comp_vectors as u32,
                send_ring_requests: depth(0),
                wide_send_ring_requests: wide.and_then(depth),
                has_whole_128_byte_blocks: OrderQuery::find().ok().map(|it| order(it) & ALIGNED_128_BYTES != 0),
                reports_port_speed: SpeedQuery::find().ok().map(speed),
                has_netlink: IndexQuery::find().ok().map(|it| index(it) >= 0),
                has_dmabuf: !matches!(refusal, Error::Call { errno: libc::EOPNOTSUPP | libc::EPROTONOSUPPORT, .. }),
            }
        }
    }

    /// Describes the rings, if the provider hands them out. It takes the endpoint, since the provider may then assume that
    /// the program drives them.
    pub fn layout(self) -> Result<Layout> {
        const VERB: &str = "efadv_query_qp_wqs";
        let query = offered(VERB, self.objects.context().ring_queries.as_ref())?.efadv_query_qp_wqs;
        // SAFETY: zeroes are valid attributes, the QP is live, and the structs' size is passed.
        let (send, receive, page) = unsafe {
            let (mut send, mut receive): (efadv_wq_attr, efadv_wq_attr) = (zeroed(), zeroed());
            check(VERB, query(self.objects.qp.raw(), &mut send, &mut receive, size_of::<efadv_wq_attr>() as u32))?;
            (send, receive, libc::sysconf(libc::_SC_PAGESIZE) as usize)
        };
        let cq = query_cq(&self.objects.cq)?;
        let ring_bytes = (cq.num_entries * CQE_BYTES) as usize;
        Ok(Layout {
            send_requests: send.num_entries,
            batch: send.max_batch,
            has_64_bit_ids: send.caps & EFADV_WQ_CAPS_64_BIT_REQ_ID as u16 != 0,
            send_ring: send.buffer.addr(),
            send_doorbell: send.doorbell.addr(),
            receive_doorbell: receive.doorbell.addr(),
            cq_doorbell: (!cq.doorbell.is_null()).then(|| cq.doorbell.addr()),
            cq_rings: mapped_bytes(cq.buffer.addr()).filter(|_| ring_bytes % page == 0).map(|all| all / ring_bytes),
        })
    }

    /// Stops an endpoint that has had no completion, and counts the entries that the device writes within `patience`. No
    /// poll would show them, so this reads the rings, which the provider must hand out.
    pub fn stop(mut self, how: Stop, patience: Duration) -> Result<Leftovers> {
        let rings = query_cq(&self.objects.cq)?.buffer;
        let bytes = mapped_bytes(rings.addr()).ok_or(Error::Unsupported("/proc does not show the CQ's rings"))?;
        // SAFETY: the QP is live, zeroes are valid attributes, and nothing posts or polls after this.
        unsafe {
            match how {
                Stop::Destroy if self.objects.qp.destroy() => {}
                Stop::Destroy => return Err(Error::Invalid("the QP could not be destroyed")),
                Stop::Reset => {
                    let (mut attr, modify) = (zeroed::<qp_attr>(), self.objects.context().verbs.ibv_modify_qp);
                    attr.qp_state = IBV_QPS_RESET;
                    check("ibv_modify_qp", modify(self.objects.qp.raw(), &mut attr, IBV_QP_STATE))?;
                }
            }
        }
        thread::sleep(patience);
        // SAFETY: the CQ is live, so its rings are mapped, and any bytes are an entry.
        let entry = |index| unsafe { ptr::read_volatile(rings.cast::<Cqe>().add(index)) };
        let written = (0..bytes / CQE_BYTES as usize).map(entry).filter(|entry| entry.0 != [0; CQE_BYTES as usize]);
        let (sends, receives): (Vec<_>, Vec<_>) = written.partition(|entry| entry.flags().is_send());
        Ok(Leftovers { sends: sends.len(), receives: receives.len() })
    }
}
