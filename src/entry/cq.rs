// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Creating, arming and destroying completion queues.

use core::ffi::{c_int, c_void};
use core::mem;
use core::ptr::{self, NonNull};

use super::versioned::{Versioned, through};
use super::{Call, efadv_call, efadv_member, poll};
use crate::error::Result;
use crate::ibverbs::{CqAttr, CqStruct, Created, Dmabuf, Kept, Lent};
use crate::sys::efadv::CqFlags::EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF;
use crate::sys::efadv::{efadv_cq, efadv_cq_attr, efadv_cq_init_attr};
use crate::sys::verbs::*;
use crate::verbs::context::Context;
use crate::verbs::cq::{self, Cq, CqRequest};
use crate::verbs::domain::Pd;
use crate::verbs::{cq_rules, refusals};
use efa_core::hw::DeviceMemory;
use efa_core::queue::{CompletionQueue, CqRef};

// SAFETY: a kept CQ always leads to the same body, and that to the same queue.
unsafe impl CqRef for Kept<Cq> {
    fn get(&self) -> &CompletionQueue {
        &self.queue
    }
}

/// A copy of the application's attributes.
///
/// # Safety
/// `caller` is readable, but for the last two members if its mask does not name them.
unsafe fn read_attr(caller: *mut ibv_cq_init_attr_ex) -> ibv_cq_init_attr_ex {
    // SAFETY: each of those two members is read only if the mask names it.
    unsafe {
        let comp_mask = (*caller).comp_mask;
        let named = |bit| comp_mask & bit != 0;
        ibv_cq_init_attr_ex {
            cqe: (*caller).cqe,
            cq_context: ptr::null_mut(),
            channel: (*caller).channel,
            comp_vector: (*caller).comp_vector,
            wc_flags: (*caller).wc_flags,
            comp_mask,
            flags: if named(IBV_CQ_INIT_ATTR_MASK_FLAGS) { (*caller).flags } else { 0 },
            parent_domain: if named(IBV_CQ_INIT_ATTR_MASK_PD) { (*caller).parent_domain } else { ptr::null_mut() },
        }
    }
}

/// Creates a CQ, and writes its depth back to `caller`.
///
/// # Safety
/// `caller` and `efa` are the application's attributes for a CQ of this context, and the former is writable.
unsafe fn create<'a>(
    context: &'a Context,
    caller: *mut ibv_cq_init_attr_ex,
    efa: &efadv_cq_init_attr,
) -> Result<Created<'a, Cq>> {
    cq_rules::check_efa(&context.limits, efa)?;
    let ring = &efa.ext_mem_dmabuf;
    let dmabuf = (efa.flags & EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF as u64 != 0)
        .then_some((Dmabuf { fd: ring.fd, offset: ring.offset }, ring.length));
    // SAFETY: the objects that the application names are live during the call, and a ring that it lends outlives the
    // CQ. With a thread domain or the flag, it promises that its polls do not overlap.
    unsafe {
        let attr = CqAttr::new(read_attr(caller), dmabuf);
        let (domain, wc_flags) = (Lent::<Pd>::argument(attr.parent_domain)?, attr.wc_flags);
        let single_threaded = attr.flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0;
        let one_thread = single_threaded || domain.is_some_and(|domain| domain.has_thread_domain());
        let view = NonNull::new(ring.buffer).filter(|view| dmabuf.is_some() && view.cast::<u64>().is_aligned());
        let external = view.map(|view| DeviceMemory::new(view, ring.length as usize, None));
        let (mut cq, depth) = cq::create(context, CqRequest { attr, efa, domain, external })?;
        cq.body_mut().queue.set_elided(one_thread);
        poll::install(&cq, &context.limits, wc_flags, efa.wc_flags);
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
    // SAFETY: libibverbs passes a context of ours, and a channel that is null or live. Zeroes ask for nothing.
    unsafe {
        let mut attr = ibv_cq_init_attr_ex { cqe: cqe as u32, channel, comp_vector: vector as u32, ..mem::zeroed() };
        let call = Call::new(context, "ibv_create_cq");
        call.object(|| create(Context::from_c(context), &mut attr, &mem::zeroed()))
    }
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: libibverbs passes a context of ours and the application's attributes. Zeroed EFA ones ask for nothing.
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
    // SAFETY: the application passes a live context of some provider, and lends the memory that it names.
    unsafe {
        let call = efadv_call!(ibvctx, efadv_create_cq(ibvctx, attr_ex, efa_attr, inlen));
        call.object(|| {
            let context = call.ours()?;
            let efa = Versioned::new(efa_attr, inlen, through!(efadv_cq_init_attr, wc_flags))?.read_all()?;
            let cq = create(context, attr_ex, &efa)?;
            cq.initialise((*attr_ex).channel, (*attr_ex).cq_context);
            Ok(cq)
        })
    }
}

/// Gives the EFA readers of an extended CQ. They last as long as it does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_cq_from_ibv_cq_ex(ibvcqx: *mut ibv_cq_ex) -> *mut efadv_cq {
    // SAFETY: the application passes NULL, or a live CQ of some provider.
    unsafe { efadv_member!(efadv_cq_from_ibv_cq_ex(ibvcqx: *mut ibv_cq_ex) -> *mut efadv_cq, CqStruct) }
}

/// Fills `attr`, whose size is `inlen`, with the CQ's ring and doorbell.
///
/// Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_query_cq(ibvcq: *mut ibv_cq, attr: *mut efadv_cq_attr, inlen: u32) -> c_int {
    let ends @ [oldest, _] = [through!(efadv_cq_attr, num_entries), through!(efadv_cq_attr, doorbell)];
    // SAFETY: the application passes a live CQ of some provider, and `inlen` writable bytes.
    unsafe {
        let call = efadv_call!((*ibvcq).context, efadv_query_cq(ibvcq, attr, inlen));
        call.status(|| {
            let (attr, cq) = (call.ours().and(Versioned::new(attr, inlen, oldest))?, Cq::from_c(ibvcq));
            attr.write(&cq.describe(cq.depth()), &ends);
            cq.note_handed_out();
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: libibverbs passes a CQ of ours.
    unsafe {
        Cq::from_c(cq)
            .arm(solicited_only != 0)
            .map_or_else(|error| Call::on(cq, "ibv_req_notify_cq").refuse(&error), |()| 0)
    }
}

pub(super) unsafe extern "C" fn cq_event(cq: *mut ibv_cq) {
    // SAFETY: libibverbs passes a CQ of ours.
    unsafe { Cq::from_c(cq) }.queue.count_event();
}

pub(super) unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: libibverbs passes a CQ of ours, which the application gives up. These frames own nothing.
    unsafe {
        let call = Call::on(cq, "ibv_destroy_cq");
        call.status(|| Cq::destroy(cq).map_err(|error| refusals::destroy(error, Some("a QP still uses the CQ"))))
    }
}
