// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Domains, and the memory regions and address handles in them.

use core::ffi::{c_int, c_void};

use super::versioned::{Versioned, through};
use super::{Call, efadv_call};
use crate::ibverbs::{Dmabuf, Lent};
use crate::sys::attr::ibv_ah_attr;
use crate::sys::driver::verbs_mr;
use crate::sys::efadv::{efadv_ah_attr, efadv_mr_attr};
use crate::sys::verbs::*;
use crate::verbs::context::Context;
use crate::verbs::domain::{self, Pd, Td};
use crate::verbs::memory::{self, Ah, Mr, ParentMemory};
use crate::verbs::refusals::{self, Destination, Region};

pub(super) unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: libibverbs passes a context of ours.
    unsafe { Call::new(context, "ibv_alloc_pd").object::<Pd, _>(|| domain::alloc_pd(Context::from_c(context))) }
}

pub(super) unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: libibverbs passes a context of ours, and each domain in `attr` is null or live.
    unsafe {
        Call::new(context, "ibv_alloc_parent_domain").object::<Pd, _>(|| {
            domain::alloc_parent(Lent::argument((*attr).pd)?, Lent::argument((*attr).td)?, (*attr).comp_mask)
        })
    }
}

pub(super) unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: libibverbs passes a domain of ours, which the application gives up.
    unsafe {
        Call::on(pd, "ibv_dealloc_pd").status(|| {
            Pd::from_c(pd).release()?;
            Pd::destroy(pd).map_err(|error| refusals::destroy(error, Some("QPs, MRs or AHs still use the PD")))
        })
    }
}

pub(super) unsafe extern "C" fn alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> *mut ibv_td {
    // SAFETY: libibverbs passes a context of ours, and the application's attributes.
    unsafe {
        Call::new(context, "ibv_alloc_td")
            .object::<Td, _>(|| domain::alloc_td(Context::from_c(context), (*attr).comp_mask))
    }
}

pub(super) unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: libibverbs passes a thread domain of ours, which the application gives up.
    unsafe {
        Call::on(td, "ibv_dealloc_td").status(|| {
            Td::from_c(td).require_none("a parent domain still uses the thread domain")?;
            Td::destroy(td)
        })
    }
}

pub(super) unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    let region = Region { start: address.addr() as u64, length: length as u64, iova, access: access as u32 };
    // SAFETY: libibverbs passes a domain of ours, and the application lends the memory to the device.
    unsafe {
        let (call, context, pd) = (Call::on(pd, "ibv_reg_mr"), Context::from_c((*pd).context), Lent::<Pd>::of(pd));
        call.object::<Mr, _>(|| {
            let mr = pd.register_memory(address, length, iova, access);
            Ok(mr.map_err(|error| refusals::register_memory(error, context, region))?.finish(ParentMemory::of(pd)))
        })
    }
}

pub(super) unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut ibv_mr {
    let region = Region { start: offset, length: length as u64, iova, access: access as u32 };
    // SAFETY: libibverbs passes a domain of ours, and the application lends the dmabuf to the device.
    unsafe {
        let (context, domain) = (Context::from_c((*pd).context), Lent::<Pd>::of(pd));
        Call::on(pd, "ibv_reg_dmabuf_mr").object::<Mr, _>(|| {
            let mr = domain.register_dmabuf(Dmabuf { fd, offset }, length, iova, access);
            let mr = mr.map_err(|error| refusals::register_dmabuf(error, context, region, fd))?;
            Ok(mr.finish(ParentMemory::of(domain)))
        })
    }
}

pub(super) unsafe extern "C" fn dereg_mr(mr: *mut verbs_mr) -> c_int {
    // SAFETY: libibverbs passes an MR of ours, which the application gives up.
    unsafe { Call::on(mr, "ibv_dereg_mr").status(|| Mr::destroy(mr).map_err(|error| refusals::destroy(error, None))) }
}

/// Fills `attr`, whose size is `inlen`, with the interconnects over which the device reaches the region.
///
/// Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_query_mr(ibvmr: *mut ibv_mr, attr: *mut efadv_mr_attr, inlen: u32) -> c_int {
    let end = through!(efadv_mr_attr, rdma_recv_ic_id);
    // SAFETY: the application passes a live MR of some provider, and `inlen` writable bytes.
    unsafe {
        let call = efadv_call!((*ibvmr).context, efadv_query_mr(ibvmr, attr, inlen));
        call.status(|| {
            let attr = call.ours().and(Versioned::new(attr, inlen, end))?;
            attr.clear();
            attr.write(&memory::describe(Mr::from_c(ibvmr).query_interconnects().map_err(refusals::query_mr)?), &[end]);
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: libibverbs passes a domain of ours, and the application's attributes, whose route is set if it is global.
    unsafe {
        let (call, context, pd) = (Call::on(pd, "ibv_create_ah"), Context::from_c((*pd).context), Lent::<Pd>::of(pd));
        let destination = || {
            let (gid, sgid_index) =
                if (*attr).is_global != 0 { (Some((*attr).dgid), (*attr).sgid_index) } else { (None, 0) };
            Destination { gid, sgid_index, port: (*attr).port_num }
        };
        call.object::<Ah, _>(|| {
            let ah = pd.create_ah(attr).map_err(|error| refusals::create_ah(error, context, destination()))?;
            Ok(ah.finish(ParentMemory::of(pd)))
        })
    }
}

pub(super) unsafe extern "C" fn destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: libibverbs passes an AH of ours, which the application gives up.
    unsafe { Call::on(ah, "ibv_destroy_ah").status(|| Ah::destroy(ah).map_err(|error| refusals::destroy(error, None))) }
}

/// Fills `attr`, whose size is `inlen`, with the device's number for the address handle.
///
/// Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_query_ah(ibvah: *mut ibv_ah, attr: *mut efadv_ah_attr, inlen: u32) -> c_int {
    let end = through!(efadv_ah_attr, ahn);
    // SAFETY: the application passes a live AH of some provider, and `inlen` writable bytes.
    unsafe {
        let call = efadv_call!((*ibvah).context, efadv_query_ah(ibvah, attr, inlen));
        call.status(|| {
            let attr = call.ours().and(Versioned::new(attr, inlen, end))?;
            attr.clear();
            attr.write(&efadv_ah_attr { comp_mask: 0, ahn: Ah::from_c(ibvah).number(), reserved: [0; 6] }, &[end]);
            Ok(())
        })
    }
}
