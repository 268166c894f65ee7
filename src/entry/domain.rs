//! Domains, and the memory regions and address handles in them.

use core::ffi::{c_int, c_void};

use super::context::ours;
use super::sized::{Versioned, through};
use super::{Call, destroy, destroy_if, optional};
use crate::ibverbs::{AhStruct, Dmabuf, address_number};
use crate::sys::driver::verbs_mr;
use crate::sys::efadv::{efadv_ah_attr, efadv_mr_attr};
use crate::sys::verbs::*;
use crate::verbs::context::Context;
use crate::verbs::domain::{self, ParentHold, Pd};
use crate::verbs::memory::{self, Mr};

pub(super) unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the contract.
    unsafe { Call::new(context, "ibv_alloc_pd").object(|| domain::alloc_pd(Context::from_c(context))) }
}

pub(super) unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the contract.
    unsafe {
        let (pd, td) = (optional((*attr).pd), optional((*attr).td));
        Call::new(context, "ibv_alloc_parent_domain")
            .object(|| domain::alloc_parent(pd.as_deref(), td.as_deref(), (*attr).comp_mask))
    }
}

pub(super) unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the contract.
    unsafe { destroy_if(pd, "ibv_dealloc_pd", domain::dealloc_pd) }
}

pub(super) unsafe extern "C" fn alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> *mut ibv_td {
    // SAFETY: the contract.
    unsafe {
        Call::new(context, "ibv_alloc_td").object(|| domain::alloc_td(Context::from_c(context), (*attr).comp_mask))
    }
}

pub(super) unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the contract.
    unsafe { destroy_if(td, "ibv_dealloc_td", domain::dealloc_td) }
}

pub(super) unsafe extern "C" fn reg_mr(
    pd: *mut ibv_pd,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the contract.
    let (call, context, pd) =
        unsafe { (Call::on(pd, "ibv_reg_mr"), Context::from_c((*pd).context), Pd::handle_from_c(pd)) };
    call.object(|| {
        memory::register(context, &pd, (length, access), || pd.register_memory(address, length, iova, access))
    })
}

pub(super) unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    access: c_int,
) -> *mut ibv_mr {
    // SAFETY: the contract.
    let (call, context, pd) =
        unsafe { (Call::on(pd, "ibv_reg_dmabuf_mr"), Context::from_c((*pd).context), Pd::handle_from_c(pd)) };
    call.object(|| {
        memory::register(context, &pd, (length, access), || {
            pd.register_dmabuf(Dmabuf { fd, offset }, length, iova, access)
        })
    })
}

pub(super) unsafe extern "C" fn dereg_mr(mr: *mut verbs_mr) -> c_int {
    // SAFETY: the contract.
    unsafe { destroy::<verbs_mr, ParentHold, _>(mr, "ibv_dereg_mr") }
}

/// Fills `attr`, whose size is `inlen`, with the interconnects over which the device reaches the region.
///
/// Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_query_mr(ibvmr: *mut ibv_mr, attr: *mut efadv_mr_attr, inlen: u32) -> c_int {
    let end = through!(efadv_mr_attr, rdma_recv_ic_id);
    // SAFETY: the contract.
    unsafe {
        Call::on(ibvmr, "efadv_query_mr").status(|| {
            ours((*ibvmr).context)?;
            let attr = Versioned::new(attr, inlen, end)?;
            attr.clear();
            attr.write(&memory::query_mr(Mr::from_c(ibvmr))?, &[end]);
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: *mut c_void) -> *mut ibv_ah {
    // SAFETY: the contract.
    unsafe {
        let (call, pd) = (Call::on(pd, "ibv_create_ah"), Pd::handle_from_c(pd));
        call.object(|| Ok(pd.create_ah(attr)?.finish(ParentHold::on(&pd))))
    }
}

pub(super) unsafe extern "C" fn destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the contract.
    unsafe { destroy::<AhStruct, ParentHold, _>(ah, "ibv_destroy_ah") }
}

/// Fills `attr`, whose size is `inlen`, with the device's number for the address handle.
///
/// Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_query_ah(ibvah: *mut ibv_ah, attr: *mut efadv_ah_attr, inlen: u32) -> c_int {
    let end = through!(efadv_ah_attr, ahn);
    // SAFETY: the contract.
    unsafe {
        Call::on(ibvah, "efadv_query_ah").status(|| {
            ours((*ibvah).context)?;
            let attr = Versioned::new(attr, inlen, end)?;
            attr.clear();
            let ahn = address_number(ibvah).unwrap_or_default();
            attr.write(&efadv_ah_attr { comp_mask: 0, ahn, reserved: [0; 6] }, &[end]);
            Ok(())
        })
    }
}
