// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The part of `<infiniband/verbs.h>` that the provider reads or fills.
//!
//! Everything has the name and the meaning that it has in C. A member that starts with `_` only keeps the layout.

use core::ffi::{c_char, c_int, c_uint, c_void};
use core::mem::offset_of;

use libc::{pthread_cond_t, pthread_mutex_t};
use static_assertions::const_assert_eq;

/// A function pointer that the provider leaves NULL.
type Unused = *const c_void;

pub const IBV_QPT_UD: c_uint = 4;
pub const IBV_QPT_DRIVER: c_uint = 0xff;

pub const IBV_QPS_RESET: c_uint = 0;
pub const IBV_QPS_RTS: c_uint = 3;
pub const IBV_QPS_SQD: c_uint = 4;
pub const IBV_QPS_ERR: c_uint = 6;
pub const IBV_QP_STATE: c_int = 1 << 0;

pub const IBV_QP_INIT_ATTR_PD: u32 = 1 << 0;
pub const IBV_QP_INIT_ATTR_SEND_OPS_FLAGS: u32 = 1 << 6;

pub const IBV_QP_EX_WITH_RDMA_WRITE: u32 = 1 << 0;
pub const IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM: u32 = 1 << 1;
pub const IBV_QP_EX_WITH_SEND: u32 = 1 << 2;
pub const IBV_QP_EX_WITH_SEND_WITH_IMM: u32 = 1 << 3;
pub const IBV_QP_EX_WITH_RDMA_READ: u32 = 1 << 4;

pub const IBV_WR_SEND: c_uint = 2;
pub const IBV_WR_SEND_WITH_IMM: c_uint = 3;
pub const IBV_SEND_SIGNALED: c_uint = 1 << 1;
pub const IBV_SEND_INLINE: c_uint = 1 << 3;

pub const IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES: c_int = 1 << 1;
pub const IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT: u32 = 1 << 1;
pub const IBV_COMP_CNTR_TYPE_WRS: c_uint = 0;

pub const IBV_ACCESS_LOCAL_WRITE: u32 = 1 << 0;
pub const IBV_ACCESS_REMOTE_WRITE: u32 = 1 << 1;
pub const IBV_ACCESS_REMOTE_READ: u32 = 1 << 2;
pub const IBV_ACCESS_OPTIONAL_RANGE: u32 = 0x3ff0_0000;

pub const IBV_CQ_INIT_ATTR_MASK_FLAGS: u32 = 1 << 0;
pub const IBV_CQ_INIT_ATTR_MASK_PD: u32 = 1 << 1;
pub const IBV_CREATE_CQ_ATTR_SINGLE_THREADED: u32 = 1 << 0;

pub const IBV_WC_EX_WITH_BYTE_LEN: u32 = 1 << 0;
pub const IBV_WC_EX_WITH_IMM: u32 = 1 << 1;
pub const IBV_WC_EX_WITH_QP_NUM: u32 = 1 << 2;
pub const IBV_WC_EX_WITH_SRC_QP: u32 = 1 << 3;
pub const IBV_WC_EX_WITH_SLID: u32 = 1 << 4;
pub const IBV_WC_EX_WITH_SL: u32 = 1 << 5;
pub const IBV_WC_EX_WITH_DLID_PATH_BITS: u32 = 1 << 6;
pub const IBV_WC_STANDARD_FLAGS: u32 = (1 << 7) - 1;

pub const IBV_WC_SEND: c_uint = 0;
pub const IBV_WC_RDMA_WRITE: c_uint = 1;
pub const IBV_WC_RECV: c_uint = 128;
pub const IBV_WC_RECV_RDMA_WITH_IMM: c_uint = 129;
pub const IBV_WC_WITH_IMM: c_uint = 1 << 1;

pub const IBV_WC_SUCCESS: c_uint = 0;
pub const IBV_WC_LOC_LEN_ERR: c_uint = 1;
pub const IBV_WC_LOC_QP_OP_ERR: c_uint = 2;
pub const IBV_WC_LOC_PROT_ERR: c_uint = 4;
pub const IBV_WC_WR_FLUSH_ERR: c_uint = 5;
pub const IBV_WC_BAD_RESP_ERR: c_uint = 7;
pub const IBV_WC_REM_INV_REQ_ERR: c_uint = 9;
pub const IBV_WC_REM_ACCESS_ERR: c_uint = 10;
pub const IBV_WC_REM_OP_ERR: c_uint = 11;
pub const IBV_WC_RNR_RETRY_EXC_ERR: c_uint = 13;
pub const IBV_WC_REM_INV_RD_REQ_ERR: c_uint = 15;
pub const IBV_WC_REM_ABORT_ERR: c_uint = 16;
pub const IBV_WC_RESP_TIMEOUT_ERR: c_uint = 20;
pub const IBV_WC_GENERAL_ERR: c_uint = 21;

/// An RDMA device, as libibverbs lists it.
#[repr(C)]
pub struct ibv_device {
    _ops: [Unused; 2],
    _types: [c_int; 2],
    pub name: [c_char; 64],
    _paths: [c_char; 576],
}

/// An open device.
#[repr(C)]
pub struct ibv_context {
    pub device: *mut ibv_device,
    _earlier_ops: [Unused; 11],
    /// `ops.poll_cq`, which every provider fills.
    pub poll_cq: *const c_void,
    _later_ops: [Unused; 20],
    pub cmd_fd: c_int,
    _async_fd: c_int,
    pub num_comp_vectors: c_int,
    _mutex: pthread_mutex_t,
    _abi_compat: *mut c_void,
}

/// The limits that every RDMA device reports.
#[repr(C)]
pub struct ibv_device_attr {
    pub fw_ver: [u8; 64],
    _guids: [u64; 2],
    pub max_mr_size: u64,
    _page_size_cap: u64,
    _ids: [u32; 3],
    pub max_qp: c_int,
    pub max_qp_wr: c_int,
    _device_cap_flags: c_uint,
    _max_sge: c_int,
    pub max_sge_rd: c_int,
    pub max_cq: c_int,
    pub max_cqe: c_int,
    pub max_mr: c_int,
    pub max_pd: c_int,
    _unused: [c_int; 14],
    pub max_ah: c_int,
    _rest: [u32; 7],
}

/// The limits with their later extensions, none of which EFA has.
#[repr(C)]
pub struct ibv_device_attr_ex {
    pub orig_attr: ibv_device_attr,
    _rest: [u64; 21],
}

/// A protection domain, or a parent domain.
#[repr(C)]
pub struct ibv_pd {
    pub context: *mut ibv_context,
    pub handle: u32,
}

/// A thread domain, whose objects only one thread uses at a time.
#[repr(C)]
pub struct ibv_td {
    pub context: *mut ibv_context,
}

/// What a thread domain is created with.
#[repr(C)]
pub struct ibv_td_init_attr {
    pub comp_mask: u32,
}

/// What a parent domain is created with. The allocator callbacks that follow in C are not supported.
#[repr(C)]
pub struct ibv_parent_domain_init_attr {
    pub pd: *mut ibv_pd,
    pub td: *mut ibv_td,
    pub comp_mask: u32,
}

/// A registered memory region.
#[repr(C)]
pub struct ibv_mr {
    pub context: *mut ibv_context,
    _pd: *mut ibv_pd,
    _addr: *mut c_void,
    _length: usize,
    pub handle: u32,
    _keys: [u32; 2],
}

/// An address handle, which names a peer device.
#[repr(C)]
pub struct ibv_ah {
    pub context: *mut ibv_context,
    _pd: *mut ibv_pd,
    _handle: u32,
}

/// A completion counter.
#[repr(C)]
pub struct ibv_comp_cntr {
    pub context: *mut ibv_context,
    pub handle: u32,
}

/// What a completion counter is created with.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ibv_comp_cntr_init_attr {
    pub comp_mask: u32,
    pub type_: c_uint,
    pub flags: u32,
}

/// A completion queue.
#[repr(C)]
pub struct ibv_cq {
    pub context: *mut ibv_context,
    _channel: *mut c_void,
    _cq_context: *mut c_void,
    pub handle: u32,
    pub cqe: c_int,
    pub mutex: pthread_mutex_t,
    _cond: pthread_cond_t,
    _events_completed: [u32; 2],
}

type Reader<T> = Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>;

/// An extended completion queue, with the functions that poll it and read its current completion.
#[repr(C)]
pub struct ibv_cq_ex {
    pub cq: ibv_cq,
    _comp_mask: u32,
    pub status: c_uint,
    pub wr_id: u64,
    pub start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
    pub next_poll: Reader<c_int>,
    pub end_poll: Reader<()>,
    pub read_opcode: Reader<c_uint>,
    pub read_vendor_err: Reader<u32>,
    pub read_byte_len: Reader<u32>,
    pub read_imm_data: Reader<u32>,
    pub read_qp_num: Reader<u32>,
    pub read_src_qp: Reader<u32>,
    pub read_wc_flags: Reader<c_uint>,
    pub read_slid: Reader<u32>,
    pub read_sl: Reader<u8>,
    pub read_dlid_path_bits: Reader<u8>,
    _other_readers: [Unused; 5],
}

/// The argument of `ibv_start_poll`.
#[repr(C)]
pub struct ibv_poll_cq_attr {
    pub comp_mask: u32,
}

/// What an extended completion queue is created with.
#[repr(C)]
pub struct ibv_cq_init_attr_ex {
    pub cqe: u32,
    pub cq_context: *mut c_void,
    pub channel: *mut c_void,
    pub comp_vector: u32,
    pub wc_flags: u64,
    pub comp_mask: u32,
    pub flags: u32,
    pub parent_domain: *mut ibv_pd,
}

/// A work completion, as `ibv_poll_cq` returns it.
#[repr(C)]
pub struct ibv_wc {
    pub wr_id: u64,
    pub status: c_uint,
    pub opcode: c_uint,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: c_uint,
    _pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    _dlid_path_bits: u8,
}

/// A queue pair.
#[repr(C)]
pub struct ibv_qp {
    pub context: *mut ibv_context,
    _qp_context: *mut c_void,
    _pd: *mut ibv_pd,
    _cqs: [*mut ibv_cq; 2],
    _srq: *mut c_void,
    _handle: u32,
    pub qp_num: u32,
    pub state: c_uint,
    pub qp_type: c_uint,
    _mutex: pthread_mutex_t,
    _cond: pthread_cond_t,
    _events_completed: u32,
}

/// An extended queue pair, with the members that every supported release has. Later releases append more.
#[repr(C)]
pub struct ibv_qp_ex {
    pub qp_base: ibv_qp,
    _comp_mask: u64,
    pub wr_id: u64,
    pub wr_flags: c_uint,
    _atomics_and_windows: [Unused; 4],
    pub wr_rdma_read: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
    pub wr_rdma_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64)>,
    pub wr_rdma_write_imm: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
    pub wr_send: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
    pub wr_send_imm: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32)>,
    _wr_send_inv_and_tso: [Unused; 2],
    pub wr_set_ud_addr: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut ibv_ah, u32, u32)>,
    _wr_set_xrc_srqn: Unused,
    pub wr_set_inline_data: Option<unsafe extern "C" fn(*mut ibv_qp_ex, *mut c_void, usize)>,
    pub wr_set_inline_data_list: Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_data_buf)>,
    pub wr_set_sge: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, u32)>,
    pub wr_set_sge_list: Option<unsafe extern "C" fn(*mut ibv_qp_ex, usize, *const ibv_sge)>,
    pub wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
    pub wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
    pub wr_abort: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
}

/// The depths of a QP's queues, and the most that one request may carry.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ibv_qp_cap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

/// The first member of a QP's attributes, which is all that the data path needs.
#[repr(C)]
pub struct ibv_qp_attr {
    pub qp_state: c_uint,
}

/// What `ibv_create_qp` creates a QP with.
#[repr(C)]
pub struct ibv_qp_init_attr {
    pub qp_context: *mut c_void,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut c_void,
    pub cap: ibv_qp_cap,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
}

/// What `ibv_create_qp_ex` creates a QP with.
#[repr(C)]
pub struct ibv_qp_init_attr_ex {
    pub qp_context: *mut c_void,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut c_void,
    pub cap: ibv_qp_cap,
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
    pub comp_mask: u32,
    pub pd: *mut ibv_pd,
    pub unsupported: [u64; 7],
    pub send_ops_flags: u64,
}

/// One buffer of a request, in registered memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ibv_sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

/// One buffer of inline data, which need not be registered.
#[repr(C)]
pub struct ibv_data_buf {
    pub addr: *mut c_void,
    pub length: usize,
}

/// A request for the send queue, up to the end of the `ud` member of its union.
#[repr(C)]
pub struct ibv_send_wr {
    pub wr_id: u64,
    pub next: *mut ibv_send_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
    pub opcode: c_uint,
    pub send_flags: c_uint,
    pub imm_data: u32,
    pub ah: *mut ibv_ah,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

/// A request for the receive queue.
#[repr(C)]
pub struct ibv_recv_wr {
    pub wr_id: u64,
    pub next: *mut ibv_recv_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
}

/// The address of a device.
#[repr(C, align(8))]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

// A mutex is 40 bytes on x86-64 and 48 on aarch64: the only difference between the two.
const_assert_eq!(size_of::<ibv_device>(), 664);
const_assert_eq!(size_of::<ibv_context>(), 288 + size_of::<pthread_mutex_t>());
const_assert_eq!(offset_of!(ibv_context, cmd_fd), 264);
const_assert_eq!(size_of::<ibv_device_attr>(), 232);
const_assert_eq!(offset_of!(ibv_device_attr, max_qp), 108);
const_assert_eq!(offset_of!(ibv_device_attr, max_sge_rd), 124);
const_assert_eq!(offset_of!(ibv_device_attr, max_ah), 200);
const_assert_eq!(size_of::<ibv_device_attr_ex>(), 400);
const_assert_eq!(size_of::<ibv_mr>(), 48);
const_assert_eq!(size_of::<ibv_ah>(), 24);
const_assert_eq!(size_of::<ibv_cq_ex>(), 248 + size_of::<pthread_mutex_t>());
const_assert_eq!(size_of::<ibv_wc>(), 48);
const_assert_eq!(size_of::<ibv_qp>(), 120 + size_of::<pthread_mutex_t>());
const_assert_eq!(size_of::<ibv_qp_ex>(), 304 + size_of::<pthread_mutex_t>());
const_assert_eq!(size_of::<ibv_qp_init_attr>(), 64);
const_assert_eq!(offset_of!(ibv_qp_init_attr_ex, pd), 64);
const_assert_eq!(offset_of!(ibv_qp_init_attr_ex, send_ops_flags), 128);
const_assert_eq!(offset_of!(ibv_send_wr, ah), 40);
