// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The parts of `verbs.h` that only an application uses. `efa-abi` has those that the provider uses too.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use efa_abi::verbs::*;

/// An EFA device has one port.
pub const PORT: u8 = 1;

/// The head of `ibv_context`, with the functions that the inline verbs call.
#[repr(C)]
pub struct context_ops {
    _device: *mut ibv_device,
    _0_to_10: [usize; 11],
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    _13_to_24: [usize; 12],
    pub post_send: Post<ibv_send_wr>,
    pub post_recv: Post<ibv_recv_wr>,
}

type Post<W> = unsafe extern "C" fn(*mut ibv_qp, *mut W, *mut *mut W) -> c_int;

/// The members of `verbs_context` just before its `ibv_context`. It grows at the front, and every supported release has
/// these.
#[repr(C)]
pub struct extended_ops {
    pub alloc_parent_domain: Create<ibv_parent_domain_init_attr, ibv_pd>,
    pub dealloc_td: Option<unsafe extern "C" fn(*mut ibv_td) -> c_int>,
    pub alloc_td: Create<ibv_td_init_attr, ibv_td>,
    _modify_cq_to_query_rt_values: [usize; 8],
    pub create_cq_ex: Create<ibv_cq_init_attr_ex, ibv_cq_ex>,
    _priv_to_open_qp: [usize; 7],
    pub create_qp_ex: Create<ibv_qp_init_attr_ex, ibv_qp>,
    _rest: [usize; 6],
}

type Create<Attr, T> = Option<unsafe extern "C" fn(*mut ibv_context, *mut Attr) -> *mut T>;

/// A C struct of which `efa-abi` declares only the head, with room for the rest.
#[repr(C)]
pub struct Whole<Head>(pub Head, pub [u64; 9]);

/// `ibv_device_attr`, with the limits that EFA has.
#[repr(C)]
pub struct device_attr {
    pub fw_ver: [u8; 64],
    _guids: [u64; 2],
    pub max_mr_size: u64,
    _page_sizes_and_vendor: [u32; 3],
    pub vendor_part_id: u32,
    _hw_ver: u32,
    pub max_qp: u32,
    _depth_flags_and_sges: [u32; 3],
    pub max_sge_rd: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    _other_transports: [u32; 14],
    pub max_ah: u32,
    _rest: [u32; 7],
}

/// `ibv_port_attr`, with its sizes.
#[repr(C)]
pub struct port_attr {
    _state_and_max_mtu: [u32; 2],
    pub active_mtu: u32,
    _gids_and_flags: [u32; 2],
    pub max_msg_sz: u32,
    _rest: [u32; 8],
}

/// `ibv_mr`, with its keys.
#[repr(C)]
pub struct mr {
    _owners_and_range: [usize; 4],
    _handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// The head of a completion channel.
#[repr(C)]
pub struct ibv_comp_channel {
    _context: *mut c_void,
    pub fd: c_int,
}

const _: () = {
    assert!(size_of::<device_attr>() == 232 && offset_of!(device_attr, max_ah) == 200);
    assert!(size_of::<port_attr>() == 56 && size_of::<Whole<ibv_send_wr>>() == 128);
};
