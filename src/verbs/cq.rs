// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Creating and describing completion queues.

use core::ptr;

use efa_abi::records;

use super::context::Context;
use super::domain::{ParentHold, Pd};
use super::limits::Limits;
use super::{cq_rules, refusals};
use crate::error::{Error, Result};
use crate::ibverbs::{CqAttr, CqStruct, Created, Lent, Object};
use crate::sys::efadv::WcFlags::*;
use crate::sys::efadv::{efadv_cq_attr, efadv_cq_init_attr};
use crate::sys::kernel::*;
use crate::sys::verbs::*;
use efa_core::hw::{CompletionRings, DeviceMemory, Doorbell, InDmabuf};
use efa_core::queue::CompletionQueue;
use efa_core::wire::cqe::CQE_BYTES;

/// A completion queue.
pub type Cq = Object<CqStruct, CqBody>;

/// The provider's part of a [`Cq`].
#[repr(C)]
pub struct CqBody {
    /// The rings, and the state of polling them.
    pub queue: CompletionQueue,
    /// The parent domain, if the CQ has one.
    pub domain: ParentHold,
}

/// All that the application has given for a new CQ.
pub struct CqRequest<'a> {
    /// The attributes of the verbs API.
    pub attr: CqAttr<'a>,
    /// EFA's own attributes, which have passed [`cq_rules::check_efa`].
    pub efa: &'a efadv_cq_init_attr,
    /// The object that `attr.parent_domain` points to.
    pub domain: Option<Lent<'a, Pd>>,
    /// The CPU's view of a ring in a dmabuf, if there is one that can be read.
    pub external: Option<DeviceMemory<InDmabuf>>,
}

/// Creates a CQ. Also returns the depth that was asked of the kernel.
pub fn create<'a>(context: &'a Context, request: CqRequest) -> Result<(Created<'a, Cq>, u32)> {
    let CqRequest { attr, efa, domain, external } = request;
    let (kernel, limits) = (context.kernel(), &context.limits);
    cq_rules::check(limits, &attr)?;
    let domain = match domain {
        Some(pd) if pd.is_parent() => ParentHold::on(pd),
        None if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD == 0 => ParentHold::NONE,
        _ => return Err(Error::invalid("parent_domain is not a parent domain")),
    };

    // The kernel refuses 0, which is what a depth too large to round becomes.
    let (asked, vector, dmabuf) = (attr.cqe, attr.comp_vector, attr.ring());
    let rounded = asked.checked_next_power_of_two().unwrap_or(0);
    let driver = driver_command(limits, &attr, efa);
    let created = kernel.create_cq(attr, rounded, driver);
    let (pending, reply, depth) =
        created.map_err(|error| refusals::create_cq(error, context, asked, vector, dmabuf))?;

    let sub_cqs = limits.sub_cqs;
    let rings = match (dmabuf, external) {
        (Some(_), Some(memory)) => CompletionRings::in_dmabuf(memory, sub_cqs, depth)?,
        (Some(_), None) => CompletionRings::unmapped(sub_cqs, efa.ext_mem_dmabuf.buffer)?,
        (None, _) => {
            CompletionRings::new(kernel.file().map_readable(reply.q_mmap_key, reply.q_mmap_size)?, sub_cqs, depth)?
        }
    };
    let doorbell = (reply.comp_mask & EFA_CREATE_CQ_RESP_DB_OFF != 0)
        .then(|| kernel.file().map_doorbell(reply.db_mmap_key, reply.db_off))
        .transpose()?;
    // The stock providers before release 59 do not look at a sub-CQ that no QP uses, and libfabric 2.1 takes a stale
    // entry's EINVAL for a failure.
    let drops_orphans = kernel.library().release.number < 59;
    let queue = CompletionQueue::new(rings, doorbell, &context.directory).dropping_orphans(drops_orphans);

    // The rings have their final addresses only once the CQ is whole.
    let mut cq = pending.finish(CqBody { queue, domain });
    let states = cq.queue.rings().states_address() as u64;
    cq.publish(records::Cq { depth, sub_cqs: states, sub_cq_count: sub_cqs, ..Default::default() });
    Ok((cq, rounded))
}

fn driver_command(limits: &Limits, attr: &ibv_cq_init_attr_ex, efa: &efadv_cq_init_attr) -> efa_create_cq {
    let flags = [
        (!attr.channel.is_null(), EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL),
        (efa.wc_flags & EFADV_WC_EX_WITH_SGID as u64 != 0, EFA_CREATE_CQ_WITH_SGID),
        (limits.id64(), EFA_CREATE_CQ_WITH_SQ_COMP_64_BIT_REQ_ID),
    ];
    efa_create_cq {
        cq_entry_size: CQE_BYTES,
        num_sub_cqs: limits.sub_cqs,
        flags: flags.into_iter().filter_map(|(wanted, flag)| wanted.then_some(flag)).sum(),
        ..Default::default()
    }
}

impl CqBody {
    /// `ibv_req_notify_cq`.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        if solicited_only {
            return Err(Error::unsupported("solicited_only: EFA has no solicited events"));
        }
        if !self.queue.arm() {
            return Err(Error::unsupported("the CQ has no doorbell to arm: it has no channel, or is in a dmabuf"));
        }
        Ok(())
    }

    /// The answer to `efadv_query_cq`, for sub-CQs of `depth` entries.
    pub fn describe(&self, depth: u32) -> efadv_cq_attr {
        efadv_cq_attr {
            comp_mask: 0,
            buffer: self.queue.rings().address(),
            entry_size: CQE_BYTES,
            num_entries: depth,
            doorbell: self.queue.doorbell().map_or(ptr::null_mut(), Doorbell::address),
        }
    }
}
