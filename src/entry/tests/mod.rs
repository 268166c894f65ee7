// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The objects' rules, through the entry points, over a fake libibverbs. These run in milliseconds and need nothing
//! installed; the conformance suite checks the same rules against the real one, and against the C provider.

#![allow(clippy::undocumented_unsafe_blocks, reason = "the tests are C callers, and keep the contract")]

mod objects;
mod traffic;

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::mem::zeroed;
use std::ptr::{self, null_mut};

use libc::{EBUSY, EINVAL, EIO, ENOENT, ENOMEM, EOPNOTSUPP};

use super::*;
use crate::ibverbs::fake::{self, *};
use crate::os::errno;
use crate::sys::driver::verbs_device;
use crate::sys::efadv::*;
use crate::sys::verbs::*;
use crate::verbs::context::Context;

thread_local! {
    pub static SLOW_PATHS: Cell<u32> = const { Cell::new(0) };
    static LOG: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Capture;

impl log::Log for Capture {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        LOG.with_borrow_mut(|lines| lines.push(format!("{} {}", record.level(), record.args())));
    }

    fn flush(&self) {}
}

/// What this thread has logged since the last call.
pub fn logged() -> Vec<String> {
    let _already_set = log::set_logger(&Capture);
    log::set_max_level(log::LevelFilter::Debug);
    LOG.take()
}

#[track_caller]
fn assert_logged(text: &str) {
    let lines = logged();
    assert!(lines.last().is_some_and(|line| line.contains(text)), "{text:?} is not in {lines:?}");
}

fn kernel<R>(body: impl FnOnce(&mut Kernel) -> R) -> R {
    KERNEL.with_borrow_mut(body)
}

fn made<T>(object: *mut T) -> core::result::Result<*mut T, c_int> {
    if object.is_null() { Err(errno()) } else { Ok(object) }
}

type Made<T> = core::result::Result<*mut T, c_int>;

struct Device {
    context: *mut ibv_context,
    pd: *mut ibv_pd,
}

impl Device {
    fn open() -> Self {
        Self::try_open().unwrap()
    }

    fn try_open() -> core::result::Result<Self, c_int> {
        logged();
        unsafe {
            let device = Box::leak(Box::new(zeroed::<verbs_device>()));
            (device.ops, device.device.name[0]) = (fake::register(device::OPERATIONS), b'e' as _);
            let fd = kernel(|kernel| kernel.memory.fd());
            let context = made((device::OPERATIONS.alloc_context)(ptr::from_mut(device).cast(), fd, null_mut()))?
                .byte_add(368)
                .cast();
            Ok(Self { context, pd: domain::alloc_pd(context) })
        }
    }

    fn parent(&self, td: *mut ibv_td) -> *mut ibv_pd {
        made(unsafe {
            domain::alloc_parent_domain(
                self.context,
                &mut ibv_parent_domain_init_attr { pd: self.pd, td, comp_mask: 2 },
            )
        })
        .unwrap()
    }

    fn td(&self) -> *mut ibv_td {
        made(unsafe { domain::alloc_td(self.context, &mut ibv_td_init_attr { comp_mask: 0 }) }).unwrap()
    }

    fn cq(&self, change: impl FnOnce(&mut ibv_cq_init_attr_ex, &mut efadv_cq_init_attr)) -> Made<ibv_cq_ex> {
        unsafe {
            let (mut attr, mut efa) = (ibv_cq_init_attr_ex { cqe: 60, ..zeroed() }, zeroed());
            change(&mut attr, &mut efa);
            made(cq::efadv_create_cq(self.context, &mut attr, &mut efa, 56))
        }
    }

    /// An SRD QP with every operation, 4 requests deep.
    fn qp(
        &self,
        cq: *mut ibv_cq_ex,
        change: impl FnOnce(&mut ibv_qp_init_attr_ex, &mut efadv_qp_init_attr),
    ) -> Made<ibv_qp_ex> {
        unsafe {
            let mut attr = ibv_qp_init_attr_ex {
                send_cq: cq.cast(),
                recv_cq: cq.cast(),
                cap: ibv_qp_cap {
                    max_send_wr: 4,
                    max_recv_wr: 4,
                    max_send_sge: 2,
                    max_recv_sge: 2,
                    max_inline_data: 32,
                },
                qp_type: IBV_QPT_DRIVER,
                comp_mask: 0x41,
                pd: self.pd,
                send_ops_flags: 0x1f,
                ..zeroed()
            };
            let mut efa = efadv_qp_init_attr::default();
            change(&mut attr, &mut efa);
            made(match attr.qp_type {
                IBV_QPT_UD => qp::create_qp_ex(self.context, &mut attr),
                _ => qp::efadv_create_qp_ex(self.context, &mut attr, &mut efa, 24),
            })
            .map(<*mut ibv_qp>::cast)
        }
    }
}
