// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The attributes in `<infiniband/verbs.h>` that the provider passes on to the kernel, and reads only to explain a
//! refusal.

use core::ffi::{c_int, c_uint};
use core::mem::offset_of;

use static_assertions::const_assert_eq;

pub const IBV_QPS_INIT: c_uint = 1;
pub const IBV_QPS_RTR: c_uint = 2;
pub const IBV_QPS_SQE: c_uint = 5;

pub const IBV_QP_CUR_STATE: c_int = 1 << 1;
pub const IBV_QP_EN_SQD_ASYNC_NOTIFY: c_int = 1 << 2;
pub const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
pub const IBV_QP_PORT: c_int = 1 << 5;
pub const IBV_QP_QKEY: c_int = 1 << 6;
pub const IBV_QP_RNR_RETRY: c_int = 1 << 11;
pub const IBV_QP_SQ_PSN: c_int = 1 << 16;
pub const IBV_QP_CAP: c_int = 1 << 19;

/// `ibv_qp_attr`, with the members that EFA has rules for.
#[repr(C)]
pub struct qp_attr {
    pub qp_state: c_uint,
    pub cur_qp_state: c_uint,
    _path: [c_uint; 2],
    pub qkey: u32,
    _other_transports: [u32; 25],
    pub pkey_index: u16,
    _flags: [u8; 7],
    pub port_num: u8,
    _rest: [u8; 14],
}

/// `ibv_ah_attr`, with the members that EFA has rules for.
#[repr(C)]
pub struct ibv_ah_attr {
    pub dgid: [u8; 16],
    _flow_label: u32,
    pub sgid_index: u8,
    _route_and_link: [u8; 8],
    pub is_global: u8,
    pub port_num: u8,
}

/// What a device's completion counters can do.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ibv_comp_cntr_caps {
    pub max_value: u64,
    pub max_counters: u32,
    pub supported_qp_attach_ops: u32,
}

/// Which operations of a QP a counter counts.
#[repr(C)]
pub struct ibv_qp_attach_comp_cntr_attr {
    pub comp_mask: u32,
    pub op_mask: u32,
}

const_assert_eq!(size_of::<qp_attr>(), 144);
const_assert_eq!(offset_of!(qp_attr, pkey_index), 120);
const_assert_eq!(offset_of!(qp_attr, port_num), 129);
const_assert_eq!(offset_of!(ibv_ah_attr, port_num), 30);
