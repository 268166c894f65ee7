// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Builds the driver's own ioctl attributes, in the buffer that libibverbs' `execute_ioctl` takes.

use core::ffi::c_void;
use core::ptr;

use crate::sys::driver::{UHW_NO_INDEX, ibv_command_buffer};
use crate::sys::kernel::{UVERBS_ATTR_F_MANDATORY, UVERBS_ID_DRIVER_NS, ib_uverbs_attr, ib_uverbs_ioctl_hdr};

/// One argument of an ioctl. It is only numbers: whoever sends it vouches for an address in it.
pub(super) struct Attribute {
    len: u16,
    data: u64,
}

impl Attribute {
    /// An existing object.
    pub fn handle(handle: u32) -> Self {
        Self { len: 0, data: handle.into() }
    }

    /// An output, or an input of more than 8 bytes: shorter ones would travel in the attribute itself.
    pub fn pointer<T>(value: *mut T) -> Self {
        Self { len: size_of::<T>() as u16, data: value.expose_provenance() as u64 }
    }
}

/// Calls `execute` with a command buffer of mandatory attributes, numbered from the driver's first.
pub(super) fn with_buffer<const N: usize, R>(
    (object_id, method_id): (u16, u16),
    attributes: [Attribute; N],
    execute: impl FnOnce(*mut c_void) -> R,
) -> R {
    let mut attr_id = UVERBS_ID_DRIVER_NS - 1;
    let mut buffer = ibv_command_buffer {
        next: ptr::null_mut(),
        next_attr: ptr::null_mut(),
        last_attr: ptr::null_mut(),
        uhw_idx: [UHW_NO_INDEX; 2],
        uhw_headroom_and_flags: [0; 6],
        hdr: ib_uverbs_ioctl_hdr { object_id, method_id, ..Default::default() },
        attrs: attributes.map(|Attribute { len, data }| {
            attr_id += 1;
            ib_uverbs_attr { attr_id, len, flags: UVERBS_ATTR_F_MANDATORY, reserved: 0, data }
        }),
    };
    let buffer = &raw mut buffer;
    // SAFETY: the buffer is a local, and its attributes end where it does.
    unsafe {
        let end = buffer.add(1).cast();
        ((*buffer).next_attr, (*buffer).last_attr) = (end, end);
    }
    execute(buffer.cast())
}
