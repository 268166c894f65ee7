// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The private interface between libibverbs and its providers: the structs that are the same in every supported
//! release. No distribution ships their header.

use core::ffi::{c_char, c_int, c_void};

use static_assertions::const_assert_eq;

use super::kernel::{ib_uverbs_attr, ib_uverbs_ioctl_hdr};
use super::verbs::{ibv_device, ibv_mr};

/// The kind of entry that ends a match table.
pub const VERBS_MATCH_SENTINEL: u8 = 0;
/// The kind of entry that matches a PCI vendor and device.
pub const VERBS_MATCH_PCI: u8 = 1;
/// The kind of entry that matches the kernel's driver id.
pub const VERBS_MATCH_DRIVER_ID: u8 = 3;

/// In `verbs_qp.comp_mask`: the QP has the `ibv_wr_*` interface.
pub const VERBS_QP_EX: u32 = 1 << 1;

/// Tells `ibv_cmd_create_cq_ex` that the ring is in a dmabuf.
pub const CREATE_CQ_CMD_FLAGS_WITH_MEM_DMABUF: u32 = 1 << 2;

/// One kind of device that a provider takes.
#[repr(C)]
pub struct verbs_match_ent {
    pub driver_data: usize,
    pub driver_id: u64,
    pub vendor: u16,
    pub device: u16,
    pub kind: u8,
}

/// What a provider registers with libibverbs. The members that EFA leaves NULL are integers here.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct verbs_device_ops {
    pub name: &'static c_char,
    pub match_min_abi_version: u32,
    pub match_max_abi_version: u32,
    pub match_table: &'static [verbs_match_ent; 7],
    pub static_providers: usize,
    pub match_device: usize,
    pub alloc_context: unsafe extern "C" fn(*mut ibv_device, c_int, *mut c_void) -> *mut c_void,
    pub import_context: usize,
    pub alloc_device: unsafe extern "C" fn(*mut c_void) -> *mut verbs_device,
    pub uninit_device: unsafe extern "C" fn(*mut verbs_device),
}

/// A device, with libibverbs' own members after the public ones.
#[repr(C)]
pub struct verbs_device {
    pub device: ibv_device,
    pub ops: *const verbs_device_ops,
    pub refcount: c_int,
    _rest: [u64; 4],
}

/// A memory region, with libibverbs' own members after the public ones.
#[repr(C)]
pub struct verbs_mr {
    pub ibv_mr: ibv_mr,
    _type_and_access: [c_int; 2],
}

/// The part of a dmabuf that holds a CQ's ring.
#[repr(C)]
pub struct verbs_create_cq_prov_attr {
    pub length: u64,
    pub offset: u64,
    pub fd: c_int,
}

/// `ibv_command_buffer`, with its attributes.
#[repr(C)]
pub struct ibv_command_buffer<const ATTRS: usize> {
    pub next: *mut c_void,
    pub next_attr: *mut ib_uverbs_attr,
    pub last_attr: *mut ib_uverbs_attr,
    pub uhw_idx: [u8; 2],
    pub uhw_headroom_and_flags: [u8; 6],
    pub hdr: ib_uverbs_ioctl_hdr,
    pub attrs: [ib_uverbs_attr; ATTRS],
}

/// In `ibv_command_buffer.uhw_idx`: the command has no driver part of the old kind.
pub const UHW_NO_INDEX: u8 = 0xff;

const_assert_eq!(size_of::<verbs_match_ent>(), 24);
const_assert_eq!(size_of::<verbs_device_ops>(), 72);
const_assert_eq!(size_of::<verbs_device>(), 712);
const_assert_eq!(size_of::<verbs_mr>(), 56);
const_assert_eq!(size_of::<ibv_command_buffer<0>>(), 56);
