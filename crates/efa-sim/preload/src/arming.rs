// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Making sure that the device sees each arming of a CQ.
//!
//! Hardware sees every store to a doorbell; the model sees only the latest. A poll straight after
//! `ibv_req_notify_cq` would overwrite the arm bit and lose the event. So once a context has a CQ
//! with a channel, that one operation waits, after the provider's own, for the device to look.
//!
//! A program that has the doorbell's address from `efadv_query_cq` arms the CQ with no call at all.
//! The device is told of those CQs, and guesses.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use efa_sim_kernel::protocol::Call;

use crate::polling;
use crate::verbs::{Context, Cq, POST_RECV, REQ_NOTIFY_CQ};

type Notify = unsafe extern "C" fn(*mut Cq, c_int) -> c_int;

type Query = unsafe extern "C" fn(*mut Cq, *mut c_void, u32) -> c_int;

/// Every simulated device in a process has the same provider.
static PROVIDER_NOTIFY: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// Wraps the context's `ibv_req_notify_cq`.
pub fn watch(context: &Context) {
    let slot = &context.operations[REQ_NOTIFY_CQ];
    let (current, ours) = (slot.load(Acquire), notify as Notify as *mut c_void);
    if current != ours && !current.is_null() {
        PROVIDER_NOTIFY.store(current, Release);
        slot.store(ours, Release);
    }
}

unsafe extern "C" fn notify(cq: *mut Cq, solicited_only: c_int) -> c_int {
    // SAFETY: `watch` saved the provider's function before it installed this one, and the caller
    // passes a live CQ.
    unsafe {
        let provider = std::mem::transmute::<*mut c_void, Notify>(PROVIDER_NOTIFY.load(Acquire));
        let result = provider(cq, solicited_only);
        if result == 0 {
            (*(*cq).context).tell(Call::Armed, [cq as u64, 0]);
        }
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn efadv_query_cq(cq: *mut Cq, attributes: *mut c_void, length: u32) -> c_int {
    // SAFETY: the caller passes a live CQ, and the arguments go to the function that it meant.
    unsafe {
        let Some(query) = providers_query(cq) else { return libc::EOPNOTSUPP };
        let result = query(cq, attributes, length);
        if result == 0 {
            polling::stop_counting(cq);
            if !(*cq).channel.is_null() {
                (*(*cq).context).tell(Call::DoorbellHandedOut, [cq as u64, 0]);
            }
        }
        result
    }
}

/// The `efadv_query_cq` that the caller would have reached. A provider that was loaded for a
/// plug-in is outside the global scope, and is found through one of its operations.
///
/// # Safety
/// `cq` must point to a live `ibv_cq`.
unsafe fn providers_query(cq: *const Cq) -> Option<Query> {
    let name = c"efadv_query_cq".as_ptr();
    // SAFETY: the names are terminated, the caller vouches for `cq`, and a symbol of this name has
    // this type. The CQ keeps its provider loaded once our handle is closed.
    unsafe {
        let mut found = libc::dlsym(libc::RTLD_NEXT, name);
        let mut provider: libc::Dl_info = std::mem::zeroed();
        if found.is_null() && libc::dladdr((*(*cq).context).operations[POST_RECV].load(Acquire), &mut provider) != 0 {
            let handle = libc::dlopen(provider.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !handle.is_null() {
                found = libc::dlsym(handle, name);
                libc::dlclose(handle);
            }
        }
        std::mem::transmute::<*mut c_void, Option<Query>>(found)
    }
}
