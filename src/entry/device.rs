// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Loading the provider, and opening and closing a device.

use core::ffi::{c_int, c_void};
use core::ptr;

use super::{context, counter, cq, domain, log_refusal, poll, post, qp};
use crate::error::Error;
use crate::ibverbs::{ContextBox, Op};
use crate::loader;
use crate::os::{cancel, keeping_errno, log, set_errno};
use crate::sys::driver::*;
use crate::sys::kernel::{EFA_UVERBS_ABI_VERSION, RDMA_DRIVER_EFA};
use crate::sys::verbs::{ibv_context, ibv_device};
use crate::verbs::context::ContextBody;
use crate::verbs::limits::Limits;
use crate::verbs::refusals;

const NO_MATCH: verbs_match_ent =
    verbs_match_ent { driver_data: 0, driver_id: 0, vendor: 0, device: 0, kind: VERBS_MATCH_SENTINEL };

/// Kernels too old to give a driver id are matched by PCI id.
const fn part(device: u16) -> verbs_match_ent {
    const AMAZON: u16 = 0x1d0f;
    verbs_match_ent { vendor: AMAZON, device, kind: VERBS_MATCH_PCI, ..NO_MATCH }
}

/// What libibverbs needs to know of the provider: which devices it takes, and how to open one.
pub(super) const OPERATIONS: verbs_device_ops = verbs_device_ops {
    // SAFETY: a C string has a first byte.
    name: unsafe { &*c"efa".as_ptr() },
    match_min_abi_version: EFA_UVERBS_ABI_VERSION,
    match_max_abi_version: EFA_UVERBS_ABI_VERSION,
    match_table: &[
        verbs_match_ent { driver_id: RDMA_DRIVER_EFA as u64, kind: VERBS_MATCH_DRIVER_ID, ..NO_MATCH },
        part(0xefa0),
        part(0xefa1),
        part(0xefa2),
        part(0xefa3),
        part(0xefa4),
        NO_MATCH,
    ],
    static_providers: 0,
    match_device: 0,
    alloc_context,
    import_context: 0,
    alloc_device,
    uninit_device,
};

#[used]
#[cfg_attr(not(test), unsafe(link_section = ".init_array"))]
static CONSTRUCTOR: unsafe extern "C" fn() = on_load;

/// For `efa-doctor` and `what(1)`, which must tell this library from rdma-core's even when it is stripped.
static IDENTITY: &str = concat!("@(#)libefa-rs ", env!("CARGO_PKG_VERSION"), "\0");

unsafe extern "C" fn on_load() {
    // The linker drops what nothing refers to.
    core::hint::black_box(IDENTITY);
    // SAFETY: this is the constructor. A thread that ended in it would keep the dynamic loader's lock.
    keeping_errno(|| cancel::held_off(|| unsafe { loader::attach(OPERATIONS) }));
}

unsafe extern "C" fn alloc_device(_sysfs: *mut c_void) -> *mut verbs_device {
    // The constructor is too early: a program may set the variables after it, and libibverbs has only just read them.
    log::follow_environment();
    loader::forward::note_own_device();
    // SAFETY: `calloc` accepts any size. libibverbs wants the device zeroed, and fills it in.
    unsafe { libc::calloc(1, size_of::<verbs_device>()).cast() }
}

unsafe extern "C" fn uninit_device(device: *mut verbs_device) {
    // SAFETY: the device came from `alloc_device`, and libibverbs has dropped its last reference.
    unsafe { libc::free(device.cast()) }
}

unsafe extern "C" fn alloc_context(device: *mut ibv_device, fd: c_int, _private_data: *mut c_void) -> *mut c_void {
    let open = || {
        // SAFETY: these are the arguments that libibverbs gave.
        let context = unsafe { ContextBox::new(device, fd) }?;
        let body = ContextBody::open(context.uverbs(), &context.greet_kernel().map_err(refusals::open_device)?)?;
        let operations = context_operations(&body.limits);
        // SAFETY: each function has its operation's signature.
        Ok(unsafe { context.into_c(body, &operations) })
    };
    open().unwrap_or_else(|error: Error| {
        // SAFETY: the application holds the device while it opens it.
        unsafe { log_refusal(device, "ibv_open_device", &error) };
        set_errno(error.errno());
        ptr::null_mut()
    })
}

unsafe extern "C" fn free_context(context: *mut ibv_context) {
    // SAFETY: the application is done with the context and its objects.
    unsafe { ContextBox::<ContextBody>::close(context) }
}

/// The operations of a context. Posting and polling are chosen to suit the device.
fn context_operations(limits: &Limits) -> [(Op, *const ()); 38] {
    macro_rules! table {
        ($($op:ident: $function:expr,)*) => { [$((Op::$op, $function as *const ())),*] };
    }
    table! {
        FreeContext: free_context,
        QueryDeviceEx: context::query_device,
        QueryPort: context::query_port,
        QueryPortSpeed: context::query_port_speed,

        AllocPd: domain::alloc_pd,
        AllocParentDomain: domain::alloc_parent_domain,
        DeallocPd: domain::dealloc_pd,
        AllocTd: domain::alloc_td,
        DeallocTd: domain::dealloc_td,
        RegMr: domain::reg_mr,
        RegDmabufMr: domain::reg_dmabuf_mr,
        DeregMr: domain::dereg_mr,
        CreateAh: domain::create_ah,
        DestroyAh: domain::destroy_ah,

        CreateCq: cq::create_cq,
        CreateCqEx: cq::create_cq_ex,
        DestroyCq: cq::destroy_cq,
        ReqNotifyCq: cq::req_notify_cq,
        CqEvent: cq::cq_event,
        PollCq: poll::Functions::new(limits.sub_cqs == 1, limits.id64()).poll_cq,

        CreateQp: qp::create_qp,
        CreateQpEx: qp::create_qp_ex,
        ModifyQp: qp::modify_qp,
        QueryQp: qp::query_qp,
        QueryQpDataInOrder: qp::query_data_in_order,
        DestroyQp: qp::destroy_qp,
        PostSend: post::post_send_for(limits),
        PostRecv: post::post_recv,

        QueryCompCntrCaps: counter::query_caps,
        CreateCompCntr: counter::create,
        DestroyCompCntr: counter::destroy,
        QpAttachCompCntr: counter::attach,
        SetCompCntr: counter::set,
        SetErrCompCntr: counter::set_errors,
        IncCompCntr: counter::increment,
        IncErrCompCntr: counter::increment_errors,
        ReadCompCntr: counter::read,
        ReadErrCompCntr: counter::read_errors,
    }
}
