//! Registering the driver, opening and closing a device, and the queries about it.

use core::ffi::{c_int, c_void};
use core::ptr;

use super::sized::{Versioned, through};
use super::{Call, counter, cq, domain, poll, post, qp};
use crate::error::{Error, Result};
use crate::ibverbs::library::{self, library};
use crate::ibverbs::release::Op;
use crate::ibverbs::{ContextBox, Uverbs, any, checked, errno, log, set_errno};
use crate::sys::driver::*;
use crate::sys::efadv::{efadv_device_attr, efadv_rq_depth_attr, efadv_sq_depth_attr};
use crate::sys::kernel::{EFA_UVERBS_ABI_VERSION, RDMA_DRIVER_EFA, ibv_query_port};
use crate::sys::verbs::{ibv_context, ibv_device, ibv_device_attr};
use crate::verbs::context::{Context, ContextBody};
use crate::verbs::limits::Limits;
use crate::verbs::{diagnostics, sizing};

const NO_MATCH: verbs_match_ent =
    verbs_match_ent { driver_data: 0, driver_id: 0, vendor: 0, device: 0, kind: VERBS_MATCH_SENTINEL };

/// Kernels too old to give a driver id are matched by PCI id.
const fn part(device: u16) -> verbs_match_ent {
    const AMAZON: u16 = 0x1d0f;
    verbs_match_ent { vendor: AMAZON, device, kind: VERBS_MATCH_PCI, ..NO_MATCH }
}

pub(super) static DRIVER: verbs_device_ops = verbs_device_ops {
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
static CONSTRUCTOR: unsafe extern "C" fn() = register;

/// For `efa-doctor` and `what(1)`, which must tell this library from rdma-core's even when it is stripped.
static IDENTITY: &str = concat!("@(#)libefa-rs ", env!("CARGO_PKG_VERSION"), "\0");

unsafe extern "C" fn register() {
    // The linker drops what nothing refers to.
    core::hint::black_box(IDENTITY);
    let saved = errno();
    // SAFETY: this is the constructor.
    unsafe { library::register(&DRIVER) };
    set_errno(saved);
}

/// The context of an `efadv_*` call, which may be another provider's.
///
/// # Safety
/// `context` is a live context of some provider.
pub(super) unsafe fn ours<'a>(context: *mut ibv_context) -> Result<&'a Context> {
    library()?;
    // SAFETY: every device is a `verbs_device`, and the context of one with our operations is ours.
    unsafe {
        if !ptr::eq((*(*context).device.cast::<verbs_device>()).ops, &DRIVER) {
            return Err(Error::unsupported("not an EFA device, or one that another copy of libefa drives"));
        }
        Ok(Context::from_c(context))
    }
}

unsafe extern "C" fn alloc_device(_sysfs: *mut c_void) -> *mut verbs_device {
    // Not in the constructor: a program may set the variable after that, and libibverbs has only just read it.
    log::follow_environment();
    // SAFETY: libibverbs wants it zeroed, and fills it in.
    unsafe { libc::calloc(1, size_of::<verbs_device>()).cast() }
}

unsafe extern "C" fn uninit_device(device: *mut verbs_device) {
    // SAFETY: it came from `alloc_device`.
    unsafe { libc::free(device.cast()) }
}

unsafe extern "C" fn alloc_context(device: *mut ibv_device, fd: c_int, _private_data: *mut c_void) -> *mut c_void {
    let open = || {
        // SAFETY: these are libibverbs' arguments.
        let context = unsafe { ContextBox::new(device, fd) }?;
        let body = ContextBody::open(context.uverbs(), &context.greet_kernel()?)?;
        let operations = operations(&body.limits);
        // SAFETY: each function has its operation's signature.
        Ok(unsafe { context.into_c(body, &operations) })
    };
    open().unwrap_or_else(|error: Error| {
        // SAFETY: the caller holds the device, whose name is a C string.
        let name = unsafe { core::ffi::CStr::from_ptr((&raw const (*device).name).cast()) };
        diagnostics::refused(name.to_str().unwrap_or_default(), "ibv_open_device", &error);
        set_errno(error.errno());
        ptr::null_mut()
    })
}

unsafe extern "C" fn free_context(context: *mut ibv_context) {
    // SAFETY: the contract.
    unsafe { ContextBox::<ContextBody>::close(context) }
}

fn operations(limits: &Limits) -> [(Op, *const ()); 38] {
    macro_rules! table {
        ($($op:ident: $function:expr,)*) => { [$((Op::$op, $function as *const ())),*] };
    }
    table! {
        FreeContext: free_context,
        QueryDeviceEx: query_device,
        QueryPort: query_port,
        QueryPortSpeed: query_port_speed,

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
        PollCq: poll::Functions::for_device(limits).poll_cq,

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
        DestroyCompCntr: counter::destroy_counter,
        QpAttachCompCntr: counter::attach,
        SetCompCntr: counter::set,
        SetErrCompCntr: counter::set_errors,
        IncCompCntr: counter::increment,
        IncErrCompCntr: counter::increment_errors,
        ReadCompCntr: counter::read,
        ReadErrCompCntr: counter::read_errors,
    }
}

unsafe extern "C" fn query_device(
    context: *mut ibv_context,
    input: *mut c_void,
    attr: *mut ibv_device_attr,
    size: usize,
) -> c_int {
    // SAFETY: the contract. Success shows that `size` covers the fields written here.
    unsafe {
        Call::new(context, "ibv_query_device").status(|| {
            let context = Context::from_c(context);
            let reply = context.kernel().query_device_into(context.queries_driver, input, attr, size)?;
            (*attr).max_qp_wr = sizing::max_qp_wr(&context.limits, (*attr).max_qp_wr);
            let version = Uverbs::firmware_version(&reply);
            let version = version.as_c_str().to_bytes_with_nul();
            (*attr).fw_ver.iter_mut().zip(version).for_each(|(place, &byte)| *place = byte);
            Ok(())
        })
    }
}

unsafe extern "C" fn query_port(context: *mut ibv_context, port: u8, attr: *mut c_void) -> c_int {
    let mut command = ibv_query_port::default();
    // SAFETY: the contract.
    unsafe {
        Call::new(context, "ibv_query_port").status(|| {
            let query = library()?.commands.ibv_cmd_query_port;
            checked(
                "the query-port command",
                query(context, port, attr, any(&mut command), size_of::<ibv_query_port>()),
            )
        })
    }
}

unsafe extern "C" fn query_port_speed(context: *mut ibv_context, port: u32, speed: *mut u64) -> c_int {
    // SAFETY: the contract.
    unsafe {
        Call::new(context, "ibv_query_port_speed").status(|| {
            checked(
                "the query-port-speed command",
                (library()?.port_speed()?.ibv_cmd_query_port_speed)(context, port, speed),
            )
        })
    }
}

/// Fills `attr`, whose size is `inlen`, with the device's limits and capabilities.
///
/// Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_query_device(
    ibvctx: *mut ibv_context,
    attr: *mut efadv_device_attr,
    inlen: u32,
) -> c_int {
    let ends @ [oldest, _, newest] = [
        through!(efadv_device_attr, inline_buf_size_ex),
        through!(efadv_device_attr, device_caps),
        through!(efadv_device_attr, max_rdma_size),
    ];
    // SAFETY: the contract.
    unsafe {
        Call::new(ibvctx, "efadv_query_device").status(|| {
            let (context, attr) = (ours(ibvctx)?, Versioned::new(attr, inlen, oldest)?);
            attr.clear();
            attr.write(&context.limits.describe(attr.reaches(newest)), &ends);
            Ok(())
        })
    }
}

/// Finds the largest `max_send_wr` of a QP like `attr`, whose size is `inlen`.
///
/// Returns that depth, or a negated errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_get_max_sq_depth(
    ibvctx: *mut ibv_context,
    attr: *mut efadv_sq_depth_attr,
    inlen: u32,
) -> c_int {
    // SAFETY: the contract.
    unsafe {
        Call::new(ibvctx, "efadv_get_max_sq_depth").count(|| {
            let context = ours(ibvctx)?;
            let attr = Versioned::new(attr, inlen, through!(efadv_sq_depth_attr, max_inline_data))?;
            sizing::query_send_depth(&context.limits, &attr.read())
        })
    }
}

/// Finds the largest `max_recv_wr` of a QP like `attr`, whose size is `inlen`.
///
/// Returns that depth, or a negated errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn efadv_get_max_rq_depth(
    ibvctx: *mut ibv_context,
    attr: *mut efadv_rq_depth_attr,
    inlen: u32,
) -> c_int {
    // SAFETY: the contract.
    unsafe {
        Call::new(ibvctx, "efadv_get_max_rq_depth").count(|| {
            let context = ours(ibvctx)?;
            let attr = Versioned::new(attr, inlen, through!(efadv_rq_depth_attr, max_recv_sge))?;
            sizing::query_receive_depth(&context.limits, &attr.read())
        })
    }
}
