// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What tools that study a device can learn from an endpoint. A program that only moves data needs none of it.

use std::mem::zeroed;
use std::time::Duration;
use std::{ptr, thread};

use efa_abi::attr::qp_attr;
use efa_abi::efadv::WqCaps::EFADV_WQ_CAPS_64_BIT_REQ_ID;
use efa_abi::efadv::{efadv_sq_depth_attr, efadv_wq_attr};
use efa_abi::verbs::{IBV_QP_STATE, IBV_QPS_RESET, IBV_WR_SEND};
use efa_core::wire::cqe::{CQE_BYTES, Cqe};

use super::Endpoint;
use super::direct::{mapped_bytes, query_cq};
use crate::error::{Error, Result, check, from_errno, offered};
use crate::library::{DepthQuery, IndexQuery, OrderQuery, SpeedQuery};
use crate::sys::PORT;

/// What a device and its kernel offer beyond [`Limits`](crate::Limits). `None` means that the libraries cannot ask.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Traits {
    /// The interrupts among which completion queues can choose.
    pub completion_vectors: u32,
    /// How many requests of the ordinary size the device's memory holds for one send queue.
    pub send_ring_requests: Option<u32>,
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

impl Endpoint {
    /// Asks the verbs that most programs never call.
    pub fn traits(&self) -> Traits {
        const RETURN_CAPS: u32 = 1 << 0;
        const ALIGNED_128_BYTES: i32 = 1 << 1;
        let (context, qp) = (self.objects.context(), self.objects.qp.raw());
        // SAFETY: the context, the PD and the QP are live. Each query fills no more than it is given, and a descriptor of
        // -1 registers nothing.
        unsafe {
            let depth = |query: DepthQuery| {
                let size = size_of::<efadv_sq_depth_attr>() as u32;
                u32::try_from((query.efadv_get_max_sq_depth)(context.raw(), &mut zeroed(), size)).ok()
            };
            let order = |it: OrderQuery| (it.ibv_query_qp_data_in_order)(qp, IBV_WR_SEND, RETURN_CAPS);
            let speed = |it: SpeedQuery| (it.ibv_query_port_speed)(context.raw(), PORT.into(), &mut 0) == 0;
            let index = |it: IndexQuery| (it.ibv_get_device_index)((*context.raw()).device);
            (context.verbs.ibv_reg_dmabuf_mr)(self.domain().pd().raw(), 0, 1, 0, -1, 0);
            let refusal = from_errno("ibv_reg_dmabuf_mr");
            Traits {
                completion_vectors: (*context.raw()).num_comp_vectors as u32,
                send_ring_requests: DepthQuery::find().ok().and_then(depth),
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
