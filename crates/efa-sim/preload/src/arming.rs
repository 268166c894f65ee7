// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Making sure that the device sees each arming of a CQ.
//!
//! Hardware sees every store to a doorbell; the model sees only the latest. A poll straight after
//! `ibv_req_notify_cq` would overwrite the arm bit and lose the event. So once a context has a CQ
//! with a channel, that one operation waits, after the provider's own, for the device to look.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use efa_sim_kernel::protocol::Call;

use crate::client::ask;
use crate::device::context_of;

type Notify = unsafe extern "C" fn(*mut Cq, c_int) -> c_int;

/// The start of the public `struct ibv_context`.
#[repr(C)]
struct Context {
    device: *mut c_void,
    operations: [AtomicPtr<c_void>; 32],
    cmd_fd: c_int,
}

/// The start of the public `struct ibv_cq`.
#[repr(C)]
struct Cq {
    context: *const Context,
}

const REQ_NOTIFY_CQ: usize = 12;

/// Every simulated device in a process has the same provider.
static PROVIDER_NOTIFY: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// # Safety
/// `context` must point to a live `ibv_context`.
pub unsafe fn watch(context: *mut c_void) {
    // SAFETY: passed on from the caller.
    let slot = unsafe { &(*context.cast::<Context>()).operations[REQ_NOTIFY_CQ] };
    let (current, ours) = (slot.load(Acquire), notify as Notify as *mut c_void);
    if current != ours && !current.is_null() {
        PROVIDER_NOTIFY.store(current, Release);
        slot.store(ours, Release);
    }
}

unsafe extern "C" fn notify(cq: *mut Cq, solicited_only: c_int) -> c_int {
    // SAFETY: `watch` saved the provider's function before it installed this one, and the caller
    // passes a live CQ.
    let (result, descriptor) = unsafe {
        let provider = std::mem::transmute::<*mut c_void, Notify>(PROVIDER_NOTIFY.load(Acquire));
        (provider(cq, solicited_only), (*(*cq).context).cmd_fd)
    };
    if let Some(context) = context_of(descriptor).filter(|_| result == 0) {
        let _ = ask(Call::Armed, context, [cq as u64, 0]);
    }
    result
}
