// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The public structures of libibverbs, as far as this library reaches into them.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicPtr;

use efa_sim_kernel::protocol::Call;

use crate::client::ask;
use crate::descriptor::context_of;

/// A function pointer of the provider's, which the program may be calling through at any time.
pub type Operation = AtomicPtr<c_void>;

// Places in `Context::operations`.
pub const POLL_CQ: usize = 11;
pub const REQ_NOTIFY_CQ: usize = 12;
pub const POST_SEND: usize = 25;
pub const POST_RECV: usize = 26;

/// The start of `struct ibv_context`.
#[repr(C)]
pub struct Context {
    device: *mut c_void,
    pub operations: [Operation; 32],
    cmd_fd: c_int,
}

impl Context {
    /// Tells the kernel of something that the program has done on this context.
    pub fn tell(&self, call: Call, arguments: [u64; 2]) {
        if let Some(context) = context_of(self.cmd_fd) {
            let _ = ask(call, context, arguments);
        }
    }
}

/// The start of `struct ibv_cq_ex`. libibverbs gives every CQ room for it, and a plain one has no operations.
#[repr(C)]
pub struct Cq {
    pub context: *const Context,
    pub channel: *const c_void,
    cq_context: *mut c_void,
    handle_and_depth: [u32; 2],
    mutex: libc::pthread_mutex_t,
    condition: libc::pthread_cond_t,
    events_mask_and_status: [u32; 4],
    wr_id: u64,
    /// `start_poll`, `next_poll` and `end_poll`.
    pub polling: [Operation; 3],
}

/// The start of `struct ibv_qp_ex`, of which the same holds.
#[repr(C)]
pub struct Qp {
    pub context: *const Context,
    qp_context_and_pd: [*mut c_void; 2],
    pub cqs: [*mut Cq; 2],
    srq: *mut c_void,
    handle: u32,
    pub number: u32,
    state_and_type: [u32; 2],
    mutex: libc::pthread_mutex_t,
    condition: libc::pthread_cond_t,
    events_completed: u32,
    mask_and_wr_id: [u64; 2],
    wr_flags: u32,
    builders: [*mut c_void; 18],
    pub wr_complete: Operation,
}
