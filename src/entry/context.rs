// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The queries about an open device.

use core::ffi::{c_int, c_void};

use super::versioned::{Versioned, through};
use super::{Call, efadv_call};
use crate::os::Line;
use crate::sys::efadv::{efadv_device_attr, efadv_rq_depth_attr, efadv_sq_depth_attr};
use crate::sys::verbs::{ibv_context, ibv_device_attr};
use crate::verbs::context::Context;
use crate::verbs::{refusals, sizing};

pub(super) unsafe extern "C" fn query_device(
    context: *mut ibv_context,
    input: *mut c_void,
    attr: *mut ibv_device_attr,
    size: usize,
) -> c_int {
    // SAFETY: libibverbs passes a context of ours, and `size` writable bytes. Success shows that those cover `attr`.
    unsafe {
        Call::new(context, "ibv_query_device").status(|| {
            let context = Context::from_c(context);
            let reply = context.kernel().query_device_into(context.queries_driver, input, attr, size);
            let [major, minor, patch, build, ..] = reply.map_err(refusals::query_device)?.core.fw_ver;
            let version = Line::of(format_args!("{major}.{minor}.{patch}.{build}"));
            (*attr).fw_ver.iter_mut().zip(version.as_c_str().to_bytes_with_nul()).for_each(|(to, &byte)| *to = byte);
            (*attr).max_qp_wr = sizing::max_qp_wr(&context.limits, (*attr).max_qp_wr);
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn query_port(context: *mut ibv_context, port: u8, attr: *mut c_void) -> c_int {
    // SAFETY: libibverbs passes a context of ours, and an `ibv_port_attr` of its own size.
    unsafe {
        Call::new(context, "ibv_query_port").status(|| {
            let queried = Context::from_c(context).kernel().query_port(port, attr);
            queried.map_err(|error| refusals::query_port(error, port.into()))
        })
    }
}

pub(super) unsafe extern "C" fn query_port_speed(context: *mut ibv_context, port: u32, speed: *mut u64) -> c_int {
    // SAFETY: libibverbs passes a context of ours, and the application's place for the speed.
    unsafe {
        Call::new(context, "ibv_query_port_speed").status(|| {
            let queried = Context::from_c(context).kernel().query_port_speed(port, speed);
            queried.map_err(|error| refusals::query_port(error, port))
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
    // SAFETY: the application passes a live context of some provider, and `inlen` writable bytes.
    unsafe {
        let call = efadv_call!(ibvctx, efadv_query_device(ibvctx, attr, inlen));
        call.status(|| {
            let (context, attr) = (call.ours()?, Versioned::new(attr, inlen, oldest)?);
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
    // SAFETY: the application passes a live context of some provider, and `inlen` readable bytes.
    unsafe {
        let call = efadv_call!(ibvctx, efadv_get_max_sq_depth(ibvctx, attr, inlen));
        call.count(|| {
            let context = call.ours()?;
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
    // SAFETY: the application passes a live context of some provider, and `inlen` readable bytes.
    unsafe {
        let call = efadv_call!(ibvctx, efadv_get_max_rq_depth(ibvctx, attr, inlen));
        call.count(|| {
            let context = call.ours()?;
            let attr = Versioned::new(attr, inlen, through!(efadv_rq_depth_attr, max_recv_sge))?;
            sizing::query_receive_depth(&context.limits, &attr.read())
        })
    }
}
