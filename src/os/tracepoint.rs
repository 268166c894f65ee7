// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The USDT probe sites. A site is a `nop` and an ELF note that says where its arguments are.

use core::ffi::c_char;

#[cfg(feature = "usdt")]
use probe::probe;

#[cfg(not(feature = "usdt"))]
macro_rules! probe {
    ($provider:ident, $name:ident, $($argument:expr),*) => {
        let _unused = ($($argument),*);
    };
}

/// Fires for each receive request that is posted.
#[inline(always)]
pub fn post_recv(device: *const c_char, wr_id: u64, qp: u32, num_sge: usize) {
    probe!(rdma_core_efa, post_recv, device, wr_id, qp, num_sge);
}

/// Fires for each send request that is given its destination.
#[inline(always)]
pub fn post_send(device: *const c_char, wr_id: u64, operation: u8, (from, to): (u32, u32), ah: u16, length: u32) {
    probe!(rdma_core_efa, post_send, device, wr_id, operation, from, to, ah, length);
}

/// Fires for each completion that is delivered.
#[inline(always)]
pub fn process_completion(
    device: *const c_char,
    wr_id: u64,
    (status, opcode): (u32, u32),
    (from, to): (u32, u32),
    ah: u16,
    length: u32,
) {
    probe!(rdma_core_efa, process_completion, device, wr_id, status, opcode, from, to, ah, length);
}
