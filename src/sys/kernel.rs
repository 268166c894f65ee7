// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The kernel's ABI: the uverbs core's framing, and the EFA driver's part of each command and reply.
//!
//! A command is a header and the core's part, which libibverbs fills, followed by the driver's. A reply is the
//! core's part followed by the driver's. Here the parts that belong to libibverbs are the `core` arrays.
//!
//! Every name is that of Linux's headers under `include/uapi/rdma`.

use static_assertions::const_assert_eq;

/// The kernel's id of the EFA driver.
pub const RDMA_DRIVER_EFA: u32 = 17;
/// The only version that the driver's ABI has had.
pub const EFA_UVERBS_ABI_VERSION: u32 = 1;

// The flags, objects and methods of the ioctls that the provider builds itself.
pub const UVERBS_ATTR_F_MANDATORY: u16 = 1 << 0;
pub const UVERBS_OBJECT_MR: u16 = 7;
pub const UVERBS_OBJECT_COMP_CNTR: u16 = 19;
pub const UVERBS_METHOD_COMP_CNTR_CREATE: u16 = 0;
/// A driver's own methods, and a method's driver attributes, are numbered from here.
pub const UVERBS_ID_DRIVER_NS: u16 = 0x1000;
pub const EFA_IB_METHOD_MR_QUERY: u16 = UVERBS_ID_DRIVER_NS;

// The values of `ib_uverbs_buffer_desc.type_`. `efadv.h` numbers them the other way round.
pub const IB_UVERBS_BUFFER_TYPE_DMABUF: u32 = 0;
pub const IB_UVERBS_BUFFER_TYPE_VA: u32 = 1;

// The limits that the provider must acknowledge before the kernel opens a device that has them.
pub const EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_TX_BATCH: u32 = 1 << 0;
pub const EFA_ALLOC_UCONTEXT_CMD_SUPP_CAPS_MIN_SQ_WR: u32 = 1 << 1;

// The commands whose replies have a driver part on this kernel.
pub const EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE: u32 = 1 << 0;
pub const EFA_USER_CMDS_SUPP_UDATA_CREATE_AH: u32 = 1 << 1;

// The bits of `efa_query_device_resp.device_caps`.
pub const EFA_QUERY_DEVICE_CAPS_RDMA_READ: u32 = 1 << 0;
pub const EFA_QUERY_DEVICE_CAPS_RNR_RETRY: u32 = 1 << 1;
pub const EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS: u32 = 1 << 2;
pub const EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID: u32 = 1 << 3;
pub const EFA_QUERY_DEVICE_CAPS_DATA_POLLING_128: u32 = 1 << 4;
pub const EFA_QUERY_DEVICE_CAPS_RDMA_WRITE: u32 = 1 << 5;
pub const EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV: u32 = 1 << 6;
pub const EFA_QUERY_DEVICE_CAPS_CQ_WITH_EXT_MEM: u32 = 1 << 7;
pub const EFA_QUERY_DEVICE_CAPS_COMP_CNTR: u32 = 1 << 8;
pub const EFA_QUERY_DEVICE_CAPS_SQ_64_BIT_REQ_ID: u32 = 1 << 9;

// The bits of `efa_create_cq.flags`, and the bit of the reply's mask that says that there is a doorbell.
pub const EFA_CREATE_CQ_WITH_COMPLETION_CHANNEL: u8 = 1 << 0;
pub const EFA_CREATE_CQ_WITH_SGID: u8 = 1 << 1;
pub const EFA_CREATE_CQ_WITH_SQ_COMP_64_BIT_REQ_ID: u8 = 1 << 2;
pub const EFA_CREATE_CQ_RESP_DB_OFF: u32 = 1 << 0;

// The bits of `efa_create_qp.flags`.
pub const EFA_CREATE_QP_WITH_UNSOLICITED_WRITE_RECV: u16 = 1 << 0;
pub const EFA_CREATE_QP_WITH_SQ_64_BIT_REQ_ID: u16 = 1 << 1;

// Commands with no driver part, in 8-byte words, header included.
/// The command that reads a port's attributes.
pub type ibv_query_port = [u64; 3];
/// The command that creates a PD.
pub type ibv_alloc_pd = [u64; 2];
/// The command that registers memory.
pub type ibv_reg_mr = [u64; 6];
/// The command that reads a QP's attributes.
pub type ibv_query_qp = [u64; 3];
/// The command that changes a QP's attributes.
pub type ibv_modify_qp = [u64; 15];
/// The reply to a registration.
pub type ib_uverbs_reg_mr_resp = [u32; 3];

/// The head of an ioctl, which its attributes follow.
#[repr(C, align(8))]
#[derive(Default)]
pub struct ib_uverbs_ioctl_hdr {
    pub length: u16,
    pub object_id: u16,
    pub method_id: u16,
    pub num_attrs: u16,
    pub reserved_and_driver_id: [u64; 2],
}

/// One attribute of an ioctl.
#[repr(C)]
pub struct ib_uverbs_attr {
    pub attr_id: u16,
    pub len: u16,
    pub flags: u16,
    pub reserved: u16,
    pub data: u64,
}

/// A range of memory, by its address or by its place in a dmabuf.
#[repr(C)]
#[derive(Default)]
pub struct ib_uverbs_buffer_desc {
    pub type_: u32,
    pub fd: i32,
    pub flags: [u32; 2],
    pub addr: u64,
    pub length: u64,
}

/// The get-context command, which says what the provider can cope with.
#[repr(C)]
#[derive(Default)]
pub struct efa_alloc_ucontext {
    pub core: [u64; 2],
    pub supported_caps: u32,
    pub reserved: u32,
}

/// The reply to get-context: the limits on rings.
#[repr(C)]
#[derive(Clone, Default)]
pub struct efa_alloc_ucontext_resp {
    pub core: u64,
    pub comp_mask: u32,
    pub cmds_supp_udata_mask: u32,
    pub sub_cqs_per_cq: u16,
    pub inline_buf_size: u16,
    pub max_llq_size: u32,
    /// In units of 64 bytes.
    pub max_tx_batch: u16,
    pub min_sq_wr: u16,
    pub inline_buf_size_ex: u16,
    pub reserved: u16,
}

/// The core's part of the reply to query-device.
#[repr(C)]
#[derive(Default)]
pub struct ib_uverbs_ex_query_device_resp {
    pub fw_ver: [u8; 8],
    pub rest: ([u64; 32], [u64; 5]),
}

/// The reply to query-device: the limits on requests, and the capabilities.
#[repr(C)]
#[derive(Default)]
pub struct efa_query_device_resp {
    pub core: ib_uverbs_ex_query_device_resp,
    pub comp_mask: u32,
    pub max_sq_wr: u32,
    pub max_rq_wr: u32,
    pub max_sq_sge: u16,
    pub max_rq_sge: u16,
    pub max_rdma_size: u32,
    pub device_caps: u32,
}

/// The reply to alloc-PD.
#[repr(C)]
#[derive(Default)]
pub struct efa_alloc_pd_resp {
    pub core: u32,
    pub comp_mask: u32,
    pub pdn: u16,
    pub reserved: u16,
}

/// The reply to create-AH, with the number that WQEs carry.
#[repr(C)]
#[derive(Default)]
pub struct efa_create_ah_resp {
    pub core: u32,
    pub comp_mask: u32,
    pub efa_address_handle: u16,
    pub reserved: u16,
}

/// The create-CQ command.
#[repr(C)]
#[derive(Default)]
pub struct efa_create_cq {
    pub core: [u64; 7],
    pub comp_mask: u32,
    pub cq_entry_size: u32,
    pub num_sub_cqs: u16,
    pub flags: u8,
    pub reserved: [u8; 5],
}

/// The reply to create-CQ: where to map the ring and the doorbell.
#[repr(C)]
#[derive(Default)]
pub struct efa_create_cq_resp {
    pub core: [u64; 2],
    pub comp_mask: u32,
    pub reserved: u32,
    pub q_mmap_key: u64,
    pub q_mmap_size: u64,
    pub cq_idx: u16,
    pub reserved2: u16,
    pub db_off: u32,
    pub db_mmap_key: u64,
}

/// The create-QP command.
#[repr(C)]
#[derive(Default)]
pub struct efa_create_qp {
    pub core: [u64; 8],
    pub comp_mask: u32,
    pub rq_ring_size: u32,
    pub sq_ring_size: u32,
    pub driver_qp_type: u32,
    pub flags: u16,
    pub sl: u8,
    pub reserved: [u8; 5],
}

/// The reply to create-QP: where to map both rings and both doorbells.
#[repr(C)]
#[derive(Default)]
pub struct efa_create_qp_resp {
    pub core: [u32; 8],
    pub comp_mask: u32,
    pub rq_db_offset: u32,
    pub sq_db_offset: u32,
    pub llq_desc_offset: u32,
    pub rq_mmap_key: u64,
    pub rq_mmap_size: u64,
    pub rq_db_mmap_key: u64,
    pub sq_db_mmap_key: u64,
    pub llq_desc_mmap_key: u64,
    pub sub_cq_idx: [u16; 2],
    pub reserved: u32,
}

const_assert_eq!(size_of::<ib_uverbs_ioctl_hdr>(), 24);
const_assert_eq!(size_of::<ib_uverbs_attr>(), 16);
const_assert_eq!(size_of::<ib_uverbs_buffer_desc>(), 32);
const_assert_eq!(size_of::<efa_alloc_ucontext>(), 16 + 8);
const_assert_eq!(size_of::<efa_alloc_ucontext_resp>(), 8 + 24);
const_assert_eq!(size_of::<efa_query_device_resp>(), 304 + 24);
const_assert_eq!(size_of::<efa_alloc_pd_resp>(), 4 + 8);
const_assert_eq!(size_of::<efa_create_ah_resp>(), 4 + 8);
const_assert_eq!(size_of::<efa_create_cq>(), 56 + 16);
const_assert_eq!(size_of::<efa_create_cq_resp>(), 16 + 40);
const_assert_eq!(size_of::<efa_create_qp>(), 64 + 24);
const_assert_eq!(size_of::<efa_create_qp_resp>(), 32 + 64);
