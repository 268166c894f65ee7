//! Creating, arming and destroying completion queues.

use core::ffi::{c_int, c_void};
use core::{mem, ptr};

use super::context::ours;
use super::sized::{Versioned, through};
use super::{Call, destroy, optional, poll};
use crate::error::Result;
use crate::hw::CompletionMemory;
use crate::ibverbs::CqStruct;
use crate::ibverbs::library::library;
use crate::mem::Shared;
use crate::sys::efadv::{efadv_cq, efadv_cq_attr, efadv_cq_init_attr};
use crate::sys::verbs::*;
use crate::verbs::context::Context;
use crate::verbs::cq::{self, Cq, CqBody, CqRequest};

/// # Safety
/// The contract, under which a ring in `efa` outlives the CQ.
unsafe fn create(context: &Context, caller: *mut ibv_cq_init_attr_ex, efa: &efadv_cq_init_attr) -> Result<Shared<Cq>> {
    // SAFETY: as required of the caller. The last two members exist only if the mask says so.
    unsafe {
        let comp_mask = (*caller).comp_mask;
        let attr = ibv_cq_init_attr_ex {
            cqe: (*caller).cqe,
            cq_context: ptr::null_mut(),
            channel: (*caller).channel,
            comp_vector: (*caller).comp_vector,
            wc_flags: (*caller).wc_flags,
            comp_mask,
            flags: if comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { (*caller).flags } else { 0 },
            parent_domain: if comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0 {
                (*caller).parent_domain
            } else {
                ptr::null_mut()
            },
        };
        let (domain, wc_flags) = (optional(attr.parent_domain), attr.wc_flags);
        let external = CompletionMemory::borrow(efa.ext_mem_dmabuf.buffer, efa.ext_mem_dmabuf.length);
        let (cq, depth) = cq::create(context, CqRequest { attr, efa, domain: domain.as_deref(), external })?;
        poll::install(cq.c_struct(), &context.limits, wc_flags, efa.wc_flags);
        (*caller).cqe = depth;
        Ok(cq)
    }
}

pub(super) unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    channel: *mut c_void,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: the contract; and zeroed attributes ask for nothing.
    unsafe {
        let mut attr = ibv_cq_init_attr_ex { cqe: cqe as u32, channel, comp_vector: vector as u32, ..mem::zeroed() };
        Call::new(context, "ibv_create_cq").object(|| create(Context::from_c(context), &mut attr, &mem::zeroed()))
    }
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the contract; and zeroed attributes ask for nothing.
    unsafe { Call::new(context, "ibv_create_cq_ex").object(|| create(Context::from_c(context), attr, &mem::zeroed())) }
}

/// Creates an extended CQ with the EFA features that `efa_attr`, of size `inlen`, asks for.
///
/// Returns NULL and sets errno on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_create_cq(
    ibvctx: *mut ibv_context,
    attr_ex: *mut ibv_cq_init_attr_ex,
    efa_attr: *mut efadv_cq_init_attr,
    inlen: u32,
) -> *mut ibv_cq_ex {
    // SAFETY: the contract.
    unsafe {
        Call::new(ibvctx, "efadv_create_cq").object(|| {
            let (context, init_cq) = (ours(ibvctx)?, library()?.commands.verbs_init_cq);
            let efa = Versioned::new(efa_attr, inlen, through!(efadv_cq_init_attr, wc_flags))?.read_all()?;
            let cq = create(context, attr_ex, &efa)?;
            // libibverbs does this for the CQs that pass through it, which this one does not.
            init_cq(cq.c_struct().cast(), ibvctx, (*attr_ex).channel, (*attr_ex).cq_context);
            Ok(cq)
        })
    }
}

/// Gives the EFA readers of an extended CQ. They last as long as it does.
///
/// Returns NULL and sets errno if the CQ is not of an EFA device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_cq_from_ibv_cq_ex(ibvcqx: *mut ibv_cq_ex) -> *mut efadv_cq {
    // SAFETY: the contract.
    unsafe {
        Call::on(ibvcqx, "efadv_cq_from_ibv_cq_ex").pointer(|| {
            ours((*ibvcqx).cq.context)?;
            Ok(&raw mut (*ibvcqx.cast::<CqStruct>()).efadv)
        })
    }
}

/// Fills `attr`, whose size is `inlen`, with the CQ's ring and doorbell.
///
/// Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_query_cq(ibvcq: *mut ibv_cq, attr: *mut efadv_cq_attr, inlen: u32) -> c_int {
    let ends @ [oldest, _] = [through!(efadv_cq_attr, num_entries), through!(efadv_cq_attr, doorbell)];
    // SAFETY: the contract.
    unsafe {
        Call::on(ibvcq, "efadv_query_cq").status(|| {
            ours((*ibvcq).context)?;
            Versioned::new(attr, inlen, oldest)?.write(&Cq::from_c(ibvcq).describe(), &ends);
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the contract.
    unsafe { Call::on(cq, "ibv_req_notify_cq").status(|| Cq::from_c(cq).arm(solicited_only != 0)) }
}

pub(super) unsafe extern "C" fn cq_event(cq: *mut ibv_cq) {
    // SAFETY: the contract.
    unsafe { Cq::from_c(cq) }.queue.count_event();
}

pub(super) unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the contract.
    unsafe { destroy::<CqStruct, CqBody, _>(cq, "ibv_destroy_cq") }
}
