// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Posting: the two list calls, and the `ibv_wr_*` interface.
//!
//! Whatever is rare is a function of its own that the entry point ends by jumping to, so the common path saves no
//! registers for it.

use core::ffi::{c_int, c_void};
use core::mem::ManuallyDrop;

use memoffset::offset_of;

use super::starts_a_cache_line;
use crate::ibverbs::{BadWr, Buffers, InlineData, QpStruct, RecvWr, SendWr, address_number};
use crate::sys::efadv::WrFlags::EFADV_WR_EX_WITH_PROCESSING_HINTS;
use crate::sys::efadv::efadv_qp;
use crate::sys::efadv::efadv_wr_processing_hint::EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE;
use crate::sys::verbs::*;
use crate::verbs::limits::Limits;
use crate::verbs::post;
use crate::verbs::post_rules::Violation;
use crate::verbs::qp::Qp;
use crate::verbs::session::{self, Opening, SendSession};
use efa_core::queue::SendGuard;
use efa_core::rarely;
use efa_core::wire::Buffer;
use efa_core::wire::wqe::Operation;

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

/// Chooses the instance of `ibv_post_send` for a device.
pub(super) fn post_send_for(limits: &Limits) -> PostSend {
    if limits.id64() { post_send::<true, 1> } else { post_send::<false, 1> }
}

/// One function serves all the QPs of a context, so the instance for 64-byte WQEs passes the others on.
#[inline(never)]
unsafe extern "C" fn post_send<const ID64: bool, const BLOCKS: usize>(
    qp: *mut ibv_qp,
    list: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    starts_a_cache_line();
    // SAFETY: these are the arguments of `ibv_post_send`, so the QP is live and ours. This is the call's only guard.
    unsafe {
        let (Some(first), this) = (SendWr::new(list), Qp::from_c(qp)) else { return 0 };
        if BLOCKS == 1 && this.shape.wqe128 {
            rarely();
            return post_send::<ID64, 2>(qp, list, bad);
        }
        let elided = this.queues.send().state().is_elided();
        post::send::<ID64, BLOCKS>(
            this,
            first,
            BadWr::new(bad),
            (this.queues.send().state().lock_unless_elided(), elided),
        )
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    list: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    starts_a_cache_line();
    // SAFETY: these are the arguments of `ibv_post_recv`, so the QP is live and ours. This is the call's only guard.
    unsafe {
        let (Some(first), qp) = (RecvWr::new(list), Qp::from_c(qp)) else { return 0 };
        post::receive(qp, first, BadWr::new(bad), qp.queues.receive().state().lock_unless_elided())
    }
}

/// Fills in the functions of an extended QP. Those that were not asked for stay NULL.
///
/// # Safety
/// The application does not have the QP yet.
pub(super) unsafe fn install(qp: &Qp, limits: &Limits, operations: u64, efa_setters: u64) {
    let install = match (limits.id64(), qp.shape.wqe128) {
        (false, false) => install_for::<false, 1>,
        (false, true) => install_for::<false, 2>,
        (true, false) => install_for::<true, 1>,
        (true, true) => install_for::<true, 2>,
    };
    // SAFETY: nothing else can reach the C struct until the application has the QP.
    install(unsafe { &mut *qp.c_struct() }, qp.queues.send().state().is_elided(), operations, efa_setters);
}

fn install_for<const ID64: bool, const BLOCKS: usize>(
    QpStruct { qp, efadv, .. }: &mut QpStruct,
    elided: bool,
    operations: u64,
    efa_setters: u64,
) {
    let wanted = |operation: u32| operations & u64::from(operation) != 0;
    qp.wr_start = Some(if elided { wr_start_elided } else { wr_start });
    qp.wr_complete = Some(if elided { wr_complete::<ID64, BLOCKS, true> } else { wr_complete::<ID64, BLOCKS, false> });
    qp.wr_abort = Some(wr_abort);
    qp.wr_send = wanted(IBV_QP_EX_WITH_SEND).then_some(wr_send::<BLOCKS>);
    qp.wr_send_imm = wanted(IBV_QP_EX_WITH_SEND_WITH_IMM).then_some(wr_send_imm::<BLOCKS>);
    qp.wr_rdma_read = wanted(IBV_QP_EX_WITH_RDMA_READ).then_some(wr_rdma_read::<BLOCKS>);
    qp.wr_rdma_write = wanted(IBV_QP_EX_WITH_RDMA_WRITE).then_some(wr_rdma_write::<BLOCKS>);
    qp.wr_rdma_write_imm = wanted(IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM).then_some(wr_rdma_write_imm::<BLOCKS>);
    qp.wr_set_ud_addr = Some(wr_set_ud_addr::<BLOCKS>);
    qp.wr_set_sge = Some(wr_set_sge::<BLOCKS>);
    qp.wr_set_sge_list = Some(wr_set_sge_list::<BLOCKS>);
    qp.wr_set_inline_data = Some(wr_set_inline_data::<BLOCKS>);
    qp.wr_set_inline_data_list = Some(wr_set_inline_data_list::<BLOCKS>);
    efadv.wr_set_processing_hints =
        (efa_setters & EFADV_WR_EX_WITH_PROCESSING_HINTS as u64 != 0).then_some(wr_set_processing_hints::<BLOCKS>);
}

unsafe extern "C" fn wr_start(qp: *mut ibv_qp_ex) {
    starts_a_cache_line();
    // SAFETY: only a QP of ours has this function, and this is the call's only guard.
    unsafe { Qp::from_c(qp).queues.send().state().lock_unless_elided() }.keep_locked();
}

/// In a thread domain there is no lock to take.
unsafe extern "C" fn wr_start_elided(_: *mut ibv_qp_ex) {}

/// Takes up the open session. It ends when the guard is dropped.
///
/// # Safety
/// The application has passed `qp` to an `ibv_wr_*` call, which the verbs API allows only inside a session. No other
/// result of this function is in use.
#[inline(always)]
unsafe fn resume<'a>(qp: *mut ibv_qp_ex) -> (&'a Qp, SendGuard<'a>) {
    // SAFETY: only a QP of ours has these functions, and `wr_start` has kept the lock unless it is elided.
    unsafe {
        let qp = Qp::from_c(qp);
        (qp, qp.queues.send().state().resume())
    }
}

/// Runs a builder or a setter, and leaves the session open.
///
/// # Safety
/// As for [`resume`].
#[inline(always)]
unsafe fn step<const BLOCKS: usize, R>(qp: *mut ibv_qp_ex, body: impl FnOnce(&mut SendSession<BLOCKS>) -> R) -> R {
    // SAFETY: the caller is an `ibv_wr_*` call, and this result is gone before it can ask for another.
    let (qp, queue) = unsafe { resume(qp) };
    body(&mut SendSession::new(qp, &mut ManuallyDrop::new(queue)))
}

/// Runs a builder or a setter whose violation makes the session fail.
///
/// # Safety
/// As for [`resume`].
#[inline(always)]
unsafe fn checked_step<const BLOCKS: usize>(
    qp: *mut ibv_qp_ex,
    body: impl FnOnce(&mut SendSession<BLOCKS>) -> Result<(), Violation>,
) {
    #[cold]
    #[inline(never)]
    unsafe fn fail_session<const BLOCKS: usize>(qp: *mut ibv_qp_ex, violation: Violation) {
        // SAFETY: the caller is an `ibv_wr_*` call whose own step is over.
        unsafe { step::<BLOCKS, _>(qp, |session| session.fail("an ibv_wr_* call", violation)) }
    }
    // SAFETY: the caller is an `ibv_wr_*` call, and the two steps do not overlap.
    unsafe { step(qp, body).unwrap_or_else(|violation| fail_session::<BLOCKS>(qp, violation)) }
}

/// Declares a builder, which starts a request.
macro_rules! builder {
    ($name:ident($($argument:ident: $type:ty),*), $operation:ident, $immediate:expr, $remote:expr) => {
        unsafe extern "C" fn $name<const BLOCKS: usize>(qp: *mut ibv_qp_ex $(, $argument: $type)*) {
            #[inline(always)]
            fn opening($($argument: $type),*) -> Opening {
                Opening { operation: Operation::$operation, immediate: $immediate, remote: $remote }
            }
            #[cold]
            #[inline(never)]
            unsafe extern "C" fn slow<const BLOCKS: usize>(qp: *mut ibv_qp_ex $(, $argument: $type)*) {
                // SAFETY: this continues an `ibv_wr_*` call whose first step is over.
                unsafe { checked_step::<BLOCKS>(qp, |session| session.begin_slow(opening($($argument),*))) }
            }
            starts_a_cache_line();
            // SAFETY: this is an `ibv_wr_*` call, and the two steps do not overlap.
            unsafe {
                if !step::<BLOCKS, _>(qp, |session| session.begin_fast(opening($($argument),*))) {
                    slow::<BLOCKS>(qp $(, $argument)*);
                }
            }
        }
    };
}

builder!(wr_send(), Send, None, None);
builder!(wr_send_imm(immediate: u32), Send, Some(immediate), None);
builder!(wr_rdma_read(rkey: u32, address: u64), RdmaRead, None, Some((rkey, address)));
builder!(wr_rdma_write(rkey: u32, address: u64), RdmaWrite, None, Some((rkey, address)));
builder!(wr_rdma_write_imm(rkey: u32, address: u64, immediate: u32), RdmaWrite, Some(immediate), Some((rkey, address)));

unsafe extern "C" fn wr_set_ud_addr<const BLOCKS: usize>(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, number: u32, qkey: u32) {
    starts_a_cache_line();
    // SAFETY: this is an `ibv_wr_*` call, whose address handle is of the QP's device.
    unsafe { checked_step::<BLOCKS>(qp, |session| session.set_destination(address_number(ah), number, qkey)) }
}

unsafe extern "C" fn wr_set_sge<const BLOCKS: usize>(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    starts_a_cache_line();
    // SAFETY: this is an `ibv_wr_*` call.
    unsafe { step::<BLOCKS, _>(qp, |session| session.set_buffer(&Buffer { addr, length, lkey })) }
}

unsafe extern "C" fn wr_set_sge_list<const BLOCKS: usize>(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_sge) {
    starts_a_cache_line();
    // SAFETY: this is an `ibv_wr_*` call, and these are its array and that array's length.
    unsafe { checked_step::<BLOCKS>(qp, |session| session.set_buffers(&Buffers::new(list.cast(), count))) }
}

unsafe extern "C" fn wr_set_inline_data<const BLOCKS: usize>(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
    starts_a_cache_line();
    let piece = ibv_data_buf { addr, length };
    // SAFETY: this is an `ibv_wr_*` call, and the piece is its inline data.
    unsafe { checked_step::<BLOCKS>(qp, |session| session.set_inline::<true>(&InlineData::new(&piece, 1))) }
}

unsafe extern "C" fn wr_set_inline_data_list<const BLOCKS: usize>(
    qp: *mut ibv_qp_ex,
    count: usize,
    list: *const ibv_data_buf,
) {
    #[inline(never)]
    unsafe fn with_loop<const BLOCKS: usize>(qp: *mut ibv_qp_ex, data: InlineData<ibv_data_buf>) {
        // SAFETY: this continues an `ibv_wr_*` call that has taken no step yet.
        unsafe { checked_step::<BLOCKS>(qp, |session| session.set_inline::<false>(&data)) }
    }
    starts_a_cache_line();
    // SAFETY: this is an `ibv_wr_*` call, and the pieces are its inline data.
    unsafe {
        let data = InlineData::new(list, count);
        if !data.has_few_pieces() {
            return with_loop::<BLOCKS>(qp, data);
        }
        checked_step::<BLOCKS>(qp, |session| session.set_inline::<true>(&data));
    }
}

unsafe extern "C" fn wr_set_processing_hints<const BLOCKS: usize>(setters: *mut efadv_qp, hints: u32) {
    let qp = setters.wrapping_byte_sub(offset_of!(QpStruct, efadv)).cast();
    let burst = hints & EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE as u32 != 0;
    // SAFETY: this is a setter, as the `ibv_wr_*` calls are, and its argument is that member of the QP's C struct.
    unsafe { step::<BLOCKS, _>(qp, |session| session.set_burst_hint(burst)) }
}

unsafe extern "C" fn wr_complete<const ID64: bool, const BLOCKS: usize, const ELIDED: bool>(
    qp: *mut ibv_qp_ex,
) -> c_int {
    starts_a_cache_line();
    // SAFETY: this is an `ibv_wr_*` call.
    let (qp, queue) = unsafe { resume(qp) };
    session::complete::<ID64, BLOCKS, ELIDED>(qp, queue)
}

unsafe extern "C" fn wr_abort(qp: *mut ibv_qp_ex) {
    // SAFETY: this is an `ibv_wr_*` call.
    unsafe { resume(qp) }.1.discard_session();
}
