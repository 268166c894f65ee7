// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Just enough of libibverbs 65 and the kernel to test the objects' rules in the process, with no device. It checks
//! nothing, and records what the provider sends. The real ones are the conformance suite's business.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use super::{Driver, Library};
use crate::hw::fake::FakeDevice;
use crate::loader::imports::{Commands, Contexts, Counters};
use crate::loader::release::{NEWEST, Op, RELEASES};
use crate::sys::driver::{ibv_command_buffer, verbs_create_cq_prov_attr, verbs_device_ops};
use crate::sys::kernel::*;
use crate::sys::verbs::*;

type Any = *mut c_void;

// Where each ring and doorbell lies in the fake device's file.
pub const SEND_RING: u64 = 0;
pub const SEND_DOORBELL: u64 = FakeDevice::REGION;
pub const RECEIVE_RING: u64 = 2 * FakeDevice::REGION;
pub const RECEIVE_DOORBELL: u64 = 3 * FakeDevice::REGION;
pub const CQ_RING: u64 = 4 * FakeDevice::REGION;
pub const CQ_DOORBELL: u64 = 5 * FakeDevice::REGION;
/// The number that every QP gets.
pub const QP_NUMBER: u32 = 0x107;
/// The number that every AH gets.
pub const AH_NUMBER: u16 = 0x42;

/// The fake kernel's settings, and what it was last sent. Each test has its own, because each has its own thread.
pub struct Kernel {
    pub memory: FakeDevice,
    pub greeting: efa_alloc_ucontext_resp,
    pub caps: u32,
    /// What commands fail with, or 0.
    pub errno: c_int,
    pub objects: i32,
    /// The driver's flags, and the dmabuf's descriptor if there is one.
    pub last_cq: (u8, Option<c_int>),
    pub last_cq_entries: (u32, u16),
    /// The flags, the service level, and the bytes in the two rings.
    pub last_qp: (u16, u8, u32, u32),
    /// The type, descriptor and address of each value.
    pub last_counter: [(u32, i32, u64); 2],
}

thread_local! {
    pub static KERNEL: RefCell<Kernel> = RefCell::new(Kernel {
        memory: FakeDevice::new(),
        greeting: efa_alloc_ucontext_resp {
            cmds_supp_udata_mask: 0b11,
            sub_cqs_per_cq: 1,
            inline_buf_size: 32,
            inline_buf_size_ex: 80,
            max_llq_size: 64 * 64,
            ..Default::default()
        },
        caps: 0x1ff,
        errno: 0,
        objects: 0,
        last_cq: Default::default(),
        last_cq_entries: Default::default(),
        last_qp: Default::default(),
        last_counter: Default::default(),
    });
}

/// A command that changes the count of objects by `change`, unless commands are failing.
fn command(change: i32, body: impl FnOnce(&mut Kernel)) -> c_int {
    KERNEL.with_borrow_mut(|kernel| {
        if kernel.errno == 0 {
            kernel.objects += change;
            body(kernel);
        }
        kernel.errno
    })
}

/// Declares functions whose bodies may use their pointers.
macro_rules! functions {
    ($(fn $name:ident($($argument:tt)*) -> $result:ty $body:block)*) => {$(
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument)*) -> $result {
            // SAFETY: the provider passes what libibverbs would be passed.
            unsafe { $body }
        }
    )*};
}

functions! {
    fn init_context(device: *mut ibv_device, fd: c_int, size: usize) -> Any {
        let start = libc::calloc(1, size);
        let context = start.byte_add(368).cast::<ibv_context>();
        ((*context).device, (*context).cmd_fd, (*context).num_comp_vectors) = (device, fd, 2);
        start
    }
    fn nothing() -> c_int { 0 }
    fn plain_command() -> c_int { command(0, |_| ()) }
    fn destroy() -> c_int { command(-1, |_| ()) }
    fn get_context(_: Any, _: Any, _: usize, _: Any, reply: *mut efa_alloc_ucontext_resp) -> c_int {
        command(0, |kernel| reply.write(kernel.greeting.clone()))
    }
    fn query_device(_: Any, _: Any, attr: *mut ibv_device_attr, size: usize, reply: &mut efa_query_device_resp) -> c_int {
        command(0, |kernel| {
            ((*attr).max_qp, (*attr).max_sge_rd, (*attr).max_cqe, (*attr).max_mr_size) = (256, 1, 1024, 1 << 20);
            if size > size_of::<ibv_device_attr>() {
                (reply.max_rq_wr, reply.max_sq_sge, reply.max_rq_sge, reply.device_caps) = (64, 2, 3, kernel.caps);
            }
        })
    }
    fn alloc_pd(context: *mut ibv_context, pd: *mut ibv_pd) -> c_int { command(1, |_| (*pd).context = context) }
    fn reg_mr(pd: *mut ibv_pd, _: Any, _: usize, _: u64, _: c_int, mr: *mut ibv_mr) -> c_int {
        command(1, |_| (*mr).context = (*pd).context)
    }
    fn query_mr(_: Any, buffer: &ibv_command_buffer<5>) -> c_int {
        command(0, |_| buffer.attrs[1..].iter().zip([0b111, 1, 2, 3]).for_each(|(attr, id)| *(attr.data as *mut u16) = id))
    }
    fn create_ah(pd: *mut ibv_pd, ah: *mut ibv_ah, _: Any, reply: &mut efa_create_ah_resp) -> c_int {
        command(1, |_| ((*ah).context, reply.efa_address_handle) = ((*pd).context, AH_NUMBER))
    }
    fn create_cq(
        context: *mut ibv_context, attr: &ibv_cq_init_attr_ex, memory: &verbs_create_cq_prov_attr, cq: *mut ibv_cq,
        request: &efa_create_cq, _: usize, reply: &mut efa_create_cq_resp, _: usize, in_dmabuf: u32
    ) -> c_int {
        command(1, |kernel| {
            kernel.last_cq = (request.flags, (in_dmabuf != 0).then_some(memory.fd));
            kernel.last_cq_entries = (request.cq_entry_size, request.num_sub_cqs);
            ((*cq).context, (*cq).cqe) = (context, attr.cqe as c_int);
            (reply.q_mmap_key, reply.q_mmap_size) = (CQ_RING, u64::from(attr.cqe * 32 * u32::from(request.num_sub_cqs)));
            (reply.comp_mask, reply.db_mmap_key) = ((!attr.channel.is_null()).into(), CQ_DOORBELL);
        })
    }
    fn create_qp(context: *mut ibv_context, qp: *mut ibv_qp, _: Any, request: &efa_create_qp, _: usize, reply: &mut efa_create_qp_resp) -> c_int {
        command(1, |kernel| {
            kernel.last_qp = (request.flags, request.sl, request.sq_ring_size, request.rq_ring_size);
            ((*qp).context, (*qp).qp_num) = (context, QP_NUMBER);
            (reply.llq_desc_mmap_key, reply.sq_db_mmap_key) = (SEND_RING, SEND_DOORBELL);
            (reply.rq_mmap_key, reply.rq_mmap_size, reply.rq_db_mmap_key) = (RECEIVE_RING, 4096, RECEIVE_DOORBELL);
        })
    }
    fn create_counter(context: *mut ibv_context, counter: *mut ibv_comp_cntr, buffer: &ibv_command_buffer<2>) -> c_int {
        command(1, |kernel| {
            (*counter).context = context;
            let places = buffer.attrs.each_ref().map(|attr| &*(attr.data as *const ib_uverbs_buffer_desc));
            kernel.last_counter = places.map(|place| (place.type_, place.fd, place.addr));
        })
    }
}

/// A function that ignores the arguments that it does not declare, under the signature wanted.
macro_rules! as_import {
    ($function:ident) => {
        // SAFETY: both calling conventions let a callee ignore trailing arguments.
        unsafe { transmute::<*const (), _>($function as *const ()) }
    };
}

/// Registers `ops` with the fake, and gives the pointer that libibverbs would store in a device.
pub fn register(ops: verbs_device_ops) -> *const verbs_device_ops {
    static DRIVER: OnceLock<usize> = OnceLock::new();
    // SAFETY: the tests pass the provider's operations, and this runs once.
    let register = || std::ptr::from_ref(unsafe { Driver::register(ops, library()) }.unwrap()).expose_provenance();
    std::ptr::with_exposed_provenance(*DRIVER.get_or_init(register))
}

/// The fake under each known layout, with what a release of that layout offers.
pub fn releases() -> [Library; RELEASES.len()] {
    RELEASES.each_ref().map(|release| Library {
        release,
        counters: release.slot(Op::CreateCompCntr).and(library().counters),
        understands_ordering_caps: release.number >= 45,
        ..library()
    })
}

/// The fake, as if it had been found in the process.
#[allow(clippy::missing_transmute_annotations, reason = "each field gives the type")]
pub fn library() -> Library {
    Library {
        release: NEWEST,
        register_driver: as_import!(nothing),
        ioctl_flag_offset: None,
        contexts: Contexts {
            _verbs_init_and_alloc_context: as_import!(init_context),
            verbs_set_ops: as_import!(nothing),
            verbs_uninit_context: as_import!(nothing),
        },
        commands: Commands {
            execute_ioctl: as_import!(query_mr),
            verbs_init_cq: as_import!(nothing),
            ibv_cmd_get_context: as_import!(get_context),
            ibv_cmd_create_cq_ex: as_import!(create_cq),
            ibv_cmd_query_device_any: as_import!(query_device),
            ibv_cmd_query_port: as_import!(plain_command),
            ibv_cmd_alloc_pd: as_import!(alloc_pd),
            ibv_cmd_dealloc_pd: as_import!(destroy),
            ibv_cmd_reg_mr: as_import!(reg_mr),
            ibv_cmd_reg_dmabuf_mr: as_import!(plain_command),
            ibv_cmd_dereg_mr: as_import!(destroy),
            ibv_cmd_create_ah: as_import!(create_ah),
            ibv_cmd_destroy_ah: as_import!(destroy),
            ibv_cmd_destroy_cq: as_import!(destroy),
            ibv_cmd_create_qp_ex: as_import!(create_qp),
            ibv_cmd_query_qp: as_import!(plain_command),
            ibv_cmd_modify_qp: as_import!(plain_command),
            ibv_cmd_destroy_qp: as_import!(destroy),
        },
        log: None,
        port_speed: None,
        counters: Some(Counters {
            ibv_cmd_query_comp_cntr_caps: as_import!(plain_command),
            ibv_cmd_create_comp_cntr: as_import!(create_counter),
            ibv_cmd_destroy_comp_cntr: as_import!(destroy),
            ibv_cmd_set_comp_cntr: as_import!(plain_command),
            ibv_cmd_set_err_comp_cntr: as_import!(plain_command),
            ibv_cmd_inc_comp_cntr: as_import!(plain_command),
            ibv_cmd_inc_err_comp_cntr: as_import!(plain_command),
            ibv_cmd_qp_attach_comp_cntr: as_import!(plain_command),
        }),
        understands_ordering_caps: true,
    }
}
