// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The types of `<infiniband/efadv.h>`, which cbindgen generates from this file and from the entry points.
//!
//! The enums only name constants. A value that comes from C stays an integer.

use core::ffi::c_int;

use static_assertions::const_assert_eq;

use super::verbs::ibv_gid;

/// Bits of `efadv_device_attr.device_caps`.
#[repr(C)]
pub enum DeviceCaps {
    /// SRD QPs can do RDMA reads.
    EFADV_DEVICE_ATTR_CAPS_RDMA_READ = 1 << 0,
    /// The RNR retry count of an SRD QP can be set.
    EFADV_DEVICE_ATTR_CAPS_RNR_RETRY = 1 << 1,
    /// A completion can carry the GID of an unknown sender.
    EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID = 1 << 2,
    /// SRD QPs can do RDMA writes.
    EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE = 1 << 3,
    /// A write with immediate data can complete without a posted receive.
    EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV = 1 << 4,
    /// A CQ's ring can live in a dmabuf.
    EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF = 1 << 5,
    /// Completion counters can be created.
    EFADV_DEVICE_ATTR_CAPS_COMP_CNTR = 1 << 6,
}

/// The limits and capabilities that `ibv_query_device` has no room for.
#[repr(C)]
pub struct efadv_device_attr {
    /// Comes back 0.
    pub comp_mask: u64,
    /// The deepest send queue.
    pub max_sq_wr: u32,
    /// The most descriptors in a receive queue; each SGE takes one.
    pub max_rq_wr: u32,
    /// The most SGEs in a send.
    pub max_sq_sge: u16,
    /// The most SGEs in a receive.
    pub max_rq_sge: u16,
    /// The most inline bytes in a 64-byte WQE.
    pub inline_buf_size: u16,
    /// The most inline bytes in any WQE.
    pub inline_buf_size_ex: u16,
    /// `EFADV_DEVICE_ATTR_CAPS_*`.
    pub device_caps: u32,
    /// The longest RDMA read or write, in bytes.
    pub max_rdma_size: u32,
}

/// What the device knows an address handle by.
#[repr(C)]
pub struct efadv_ah_attr {
    /// Comes back 0.
    pub comp_mask: u64,
    /// The number that receives from this peer carry as their `slid`.
    pub ahn: u16,
    pub reserved: [u8; 6],
}

/// Bits of `efadv_sq_depth_attr.flags`.
#[repr(C)]
pub enum SqDepthFlags {
    /// The QP will have `EFADV_QP_FLAGS_INLINE_WRITE`.
    EFADV_SQ_DEPTH_ATTR_INLINE_WRITE = 1 << 0,
}

/// The send queue that `efadv_get_max_sq_depth` is asked about.
#[repr(C)]
pub struct efadv_sq_depth_attr {
    /// Must be 0.
    pub comp_mask: u64,
    /// `EFADV_SQ_DEPTH_ATTR_*`.
    pub flags: u32,
    pub max_send_sge: u32,
    pub max_rdma_sge: u32,
    pub max_inline_data: u32,
}

/// The receive queue that `efadv_get_max_rq_depth` is asked about.
#[repr(C)]
pub struct efadv_rq_depth_attr {
    /// Must be 0.
    pub comp_mask: u64,
    pub max_recv_sge: u32,
}

/// The transports of `IBV_QPT_DRIVER`.
#[repr(C)]
pub enum DriverQpType {
    /// Scalable Reliable Datagram: reliable, unconnected and unordered.
    EFADV_QP_DRIVER_TYPE_SRD = 0,
}

/// Bits of `efadv_qp_init_attr.flags`.
#[repr(C)]
pub enum QpFlags {
    /// Incoming writes with immediate data use no posted receive.
    EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV = 1 << 0,
    /// RDMA writes may carry inline data. Implies 128-byte WQEs.
    EFADV_QP_FLAGS_INLINE_WRITE = 1 << 1,
}

/// Bits of `efadv_qp_init_attr.wr_flags`.
#[repr(C)]
pub enum WrFlags {
    /// Enables `efadv_wr_set_processing_hints`.
    EFADV_WR_EX_WITH_PROCESSING_HINTS = 1 << 0,
}

/// The EFA part of a QP's attributes.
#[repr(C)]
#[derive(Default)]
pub struct efadv_qp_init_attr {
    /// Must be 0.
    pub comp_mask: u64,
    /// `EFADV_QP_DRIVER_TYPE_*`.
    pub driver_qp_type: u32,
    /// `EFADV_QP_FLAGS_*`.
    pub flags: u16,
    /// The service level; 0 is the default.
    pub sl: u8,
    /// Must be 0.
    pub reserved: u8,
    /// `EFADV_WR_EX_WITH_*`.
    pub wr_flags: u64,
}

/// Bits of `efadv_wq_attr.caps`.
#[repr(C)]
pub enum WqCaps {
    /// The device echoes all 64 bits of a request id.
    EFADV_WQ_CAPS_64_BIT_REQ_ID = 1 << 0,
}

/// A work queue's ring, for a program that drives it without the provider.
#[repr(C)]
pub struct efadv_wq_attr {
    /// Comes back 0.
    pub comp_mask: u64,
    pub buffer: *mut u8,
    /// In bytes.
    pub entry_size: u32,
    /// WQEs of a send queue, descriptors of a receive queue.
    pub num_entries: u32,
    pub doorbell: *mut u32,
    /// The most entries between two doorbells.
    pub max_batch: u32,
    /// `EFADV_WQ_CAPS_*`.
    pub caps: u16,
    pub reserved: [u8; 2],
}

/// Bits for `efadv_wr_set_processing_hints`.
#[repr(C)]
pub enum efadv_wr_processing_hint {
    /// The request is part of a burst: favour packet rate over latency.
    EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE = 1 << 0,
}

/// The EFA setters of an extended QP. Those not asked for at creation are NULL.
#[repr(C)]
pub struct efadv_qp {
    pub comp_mask: u64,
    pub wr_set_processing_hints: Option<unsafe extern "C" fn(efadv_qp: *mut efadv_qp, hints: u32)>,
}

/// Bits of `efadv_cq_init_attr.wc_flags`.
#[repr(C)]
pub enum WcFlags {
    /// Enables `efadv_wc_read_sgid`.
    EFADV_WC_EX_WITH_SGID = 1 << 0,
    /// Enables `efadv_wc_is_unsolicited`.
    EFADV_WC_EX_WITH_IS_UNSOLICITED = 1 << 1,
}

/// Bits of `efadv_cq_init_attr.flags`.
#[repr(C)]
pub enum CqFlags {
    /// The ring lives in `ext_mem_dmabuf`.
    EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF = 1 << 0,
}

/// The part of a dmabuf that holds a CQ's ring.
#[repr(C)]
pub struct efadv_cq_ext_mem_dmabuf {
    /// Where the CPU sees the ring, or NULL if it does not.
    pub buffer: *mut u8,
    pub length: u64,
    pub offset: u64,
    pub fd: i32,
    pub reserved: [u8; 4],
}

/// The EFA part of a CQ's attributes.
#[repr(C)]
pub struct efadv_cq_init_attr {
    /// Must be 0.
    pub comp_mask: u64,
    /// `EFADV_WC_EX_WITH_*`.
    pub wc_flags: u64,
    /// `EFADV_CQ_INIT_FLAGS_*`.
    pub flags: u64,
    pub ext_mem_dmabuf: efadv_cq_ext_mem_dmabuf,
}

/// A CQ's ring, for a program that polls it without the provider.
#[repr(C)]
pub struct efadv_cq_attr {
    /// Comes back 0.
    pub comp_mask: u64,
    pub buffer: *mut u8,
    /// In bytes.
    pub entry_size: u32,
    /// Of one sub-CQ.
    pub num_entries: u32,
    /// NULL if the CQ has none.
    pub doorbell: *mut u32,
}

/// The EFA readers of an extended CQ. Those not asked for at creation are NULL.
#[repr(C)]
pub struct efadv_cq {
    pub comp_mask: u64,
    pub wc_read_sgid: Option<unsafe extern "C" fn(efadv_cq: *mut efadv_cq, sgid: *mut ibv_gid) -> c_int>,
    pub wc_is_unsolicited: Option<unsafe extern "C" fn(efadv_cq: *mut efadv_cq) -> bool>,
}

/// Values of `efadv_memory_location.type`.
#[repr(C)]
pub enum MemoryLocationType {
    /// At `ptr`.
    EFADV_MEMORY_LOCATION_VA,
    /// In `dmabuf`, and for the CPU at `ptr` unless that is NULL.
    EFADV_MEMORY_LOCATION_DMABUF,
}

/// A place in a dmabuf.
#[repr(C)]
pub struct efadv_dmabuf_location {
    pub offset: u64,
    pub fd: i32,
    pub reserved: u32,
}

/// Where the device keeps one 8-byte, 8-aligned counter value.
#[repr(C)]
pub struct efadv_memory_location {
    pub ptr: *mut u8,
    pub dmabuf: efadv_dmabuf_location,
    /// `EFADV_MEMORY_LOCATION_*`.
    pub r#type: u8,
    pub reserved: [u8; 7],
}

/// Bits of `efadv_comp_cntr_init_attr.flags`.
#[repr(C)]
pub enum CounterFlags {
    /// The completion count lives in `comp_cntr_ext_mem`.
    EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM = 1 << 0,
    /// The error count lives in `err_cntr_ext_mem`.
    EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM = 1 << 1,
}

/// The EFA part of a completion counter's attributes.
#[repr(C)]
pub struct efadv_comp_cntr_init_attr {
    /// Must be 0.
    pub comp_mask: u64,
    /// `EFADV_COMP_CNTR_INIT_WITH_*`.
    pub flags: u32,
    pub reserved: u32,
    pub comp_cntr_ext_mem: efadv_memory_location,
    pub err_cntr_ext_mem: efadv_memory_location,
}

/// Bits of `efadv_mr_attr.ic_id_validity`.
#[repr(C)]
pub enum MrValidity {
    EFADV_MR_ATTR_VALIDITY_RECV_IC_ID = 1 << 0,
    EFADV_MR_ATTR_VALIDITY_RDMA_READ_IC_ID = 1 << 1,
    EFADV_MR_ATTR_VALIDITY_RDMA_RECV_IC_ID = 1 << 2,
}

/// The interconnects over which the device reaches a memory region.
#[repr(C)]
#[derive(Debug, PartialEq, Eq)]
pub struct efadv_mr_attr {
    /// Comes back 0.
    pub comp_mask: u64,
    /// `EFADV_MR_ATTR_VALIDITY_*`: which of the ids below mean something.
    pub ic_id_validity: u16,
    /// For received messages.
    pub recv_ic_id: u16,
    /// For the data of RDMA reads.
    pub rdma_read_ic_id: u16,
    /// For incoming RDMA writes.
    pub rdma_recv_ic_id: u16,
}

const_assert_eq!(size_of::<efadv_device_attr>(), 32);
const_assert_eq!(size_of::<efadv_ah_attr>(), 16);
const_assert_eq!(size_of::<efadv_qp_init_attr>(), 24);
const_assert_eq!(size_of::<efadv_wq_attr>(), 40);
const_assert_eq!(size_of::<efadv_cq_init_attr>(), 56);
const_assert_eq!(size_of::<efadv_cq_attr>(), 32);
const_assert_eq!(size_of::<efadv_comp_cntr_init_attr>(), 80);
const_assert_eq!(size_of::<efadv_mr_attr>(), 16);
