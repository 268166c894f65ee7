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

#[inline(always)]
pub fn post_recv(device: *const c_char, wr_id: u64, qp: u32, num_sge: usize) {
    probe!(rdma_core_efa, post_recv, device, wr_id, qp, num_sge);
}

#[inline(always)]
pub fn post_send(device: *const c_char, wr_id: u64, operation: u8, (from, to): (u32, u32), ah: u16, length: u32) {
    probe!(rdma_core_efa, post_send, device, wr_id, operation, from, to, ah, length);
}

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
