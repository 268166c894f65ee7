//! Creating and describing completion queues.

use core::ptr;

use super::context::Context;
use super::domain::{ParentHold, PdHandle};
use super::limits::Limits;
use crate::error::{Error, Result, at_most, reserved, supported_bits};
use crate::hw::{CompletionMemory, CompletionRing, Doorbell};
use crate::ibverbs::{CqCommand, CqStruct, Dmabuf, Object};
use crate::mem::{Shared, try_slice};
use crate::queue::CompletionQueue;
use crate::sys::efadv::CqFlags::EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF;
use crate::sys::efadv::WcFlags::*;
use crate::sys::efadv::{efadv_cq_attr, efadv_cq_init_attr};
use crate::sys::kernel::*;
use crate::sys::verbs::*;
use crate::wire::cqe::CQE_BYTES;

pub type Cq = Object<CqStruct, CqBody>;

pub struct CqBody {
    pub queue: CompletionQueue,
    pub(super) domain: ParentHold,
    ring_address: usize,
    /// Of each sub-CQ.
    depth: u32,
}

pub struct CqRequest<'a> {
    /// Members whose mask bit is clear are zero.
    pub attr: ibv_cq_init_attr_ex,
    pub efa: &'a efadv_cq_init_attr,
    /// `attr.parent_domain`.
    pub domain: Option<&'a PdHandle>,
    /// `efa.ext_mem_dmabuf.buffer`, if it can be read through.
    pub external: Option<CompletionMemory>,
}

/// Also returns the depth that was asked of the kernel.
pub fn create(context: &Context, request: CqRequest) -> Result<(Shared<Cq>, u32)> {
    let CqRequest { mut attr, efa, domain, external } = request;
    let (kernel, limits) = (context.kernel(), &context.limits);
    check(limits, &attr, efa)?;
    let domain = match domain {
        Some(pd) if pd.is_parent() => ParentHold::on(pd),
        None if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD == 0 => ParentHold::NONE,
        _ => return Err(Error::invalid("parent_domain is not a parent domain")),
    };
    let dmabuf = &efa.ext_mem_dmabuf;
    let memory = (efa.flags & EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF as u64 != 0)
        .then_some((Dmabuf { fd: dmabuf.fd, offset: dmabuf.offset }, dmabuf.length));
    if memory.is_some() && external.is_none() && !dmabuf.buffer.is_null() {
        return Err(Error::invalid("ext_mem_dmabuf.buffer must be 8-byte aligned"));
    }

    // The kernel refuses 0, which is what a depth too large to round becomes.
    let asked = attr.cqe;
    attr.cqe = asked.checked_next_power_of_two().unwrap_or(0);
    let driver = driver_command(limits, &attr, efa);
    let (pending, reply, depth) = kernel.create_cq(CqCommand { attr: &attr, driver, memory }).map_err(|error| {
        let last_vector = kernel.completion_vectors().saturating_sub(1);
        error.explained_by(at_most("cqe", asked, context.max_cqe).and(at_most(
            "comp_vector",
            attr.comp_vector,
            last_vector,
        )))
    })?;

    let memory = match memory {
        Some(_) => external,
        None => Some(CompletionMemory::map(kernel.file(), reply.q_mmap_key, reply.q_mmap_size)?),
    };
    let ring_address = memory.as_ref().map_or(0, |memory| memory.address().expose_provenance());
    let rings = match memory {
        Some(memory) => memory.into_rings(limits.sub_cqs, depth)?,
        None => try_slice(limits.sub_cqs.into(), |_| CompletionRing::absent())?,
    };
    let doorbell = (reply.comp_mask & EFA_CREATE_CQ_RESP_DB_OFF != 0)
        .then(|| Doorbell::map(kernel.file(), reply.db_mmap_key, reply.db_off))
        .transpose()?;
    let one_thread = domain.has_thread_domain() || attr.flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0;
    let queue = CompletionQueue::try_new(rings, doorbell, limits.qp_mask, one_thread.then(|| kernel.one_thread()))?;
    Ok((pending.finish(CqBody { queue, domain, ring_address, depth }), attr.cqe))
}

fn check(limits: &Limits, attr: &ibv_cq_init_attr_ex, efa: &efadv_cq_init_attr) -> Result<()> {
    reserved("the EFA comp_mask", efa.comp_mask)?;
    let readers = limits.bits_if(EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID, EFADV_WC_EX_WITH_SGID as u32)
        + limits.bits_if(EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV, EFADV_WC_EX_WITH_IS_UNSOLICITED as u32);
    supported_bits("the EFA wc_flags", efa.wc_flags, readers)?;
    supported_bits("comp_mask", attr.comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS + IBV_CQ_INIT_ATTR_MASK_PD)?;
    supported_bits("wc_flags", attr.wc_flags, IBV_WC_STANDARD_FLAGS)?;
    supported_bits("flags", attr.flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED)?;
    if !attr.channel.is_null() && !limits.has(EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS) {
        return Err(Error::unsupported("channel: the device has no completion events"));
    }
    Ok(())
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
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        if solicited_only {
            return Err(Error::unsupported("solicited_only: EFA has no solicited events"));
        }
        if !self.queue.arm() {
            return Err(Error::unsupported("the CQ has no doorbell to arm: it has no channel, or is in a dmabuf"));
        }
        Ok(())
    }

    pub fn describe(&self) -> efadv_cq_attr {
        efadv_cq_attr {
            comp_mask: 0,
            buffer: ptr::with_exposed_provenance_mut(self.ring_address),
            entry_size: CQE_BYTES,
            num_entries: self.depth,
            doorbell: self.queue.doorbell().map_or(ptr::null_mut(), Doorbell::address),
        }
    }
}
