//! Posting: the two list calls, and the `ibv_wr_*` interface.
//!
//! Whatever is rare is a function of its own that the entry point ends by jumping to, so the common path saves no
//! registers for it.

use core::ffi::{c_int, c_void};
use core::mem::ManuallyDrop;

use memoffset::offset_of;

use crate::ibverbs::{BadWr, Buffers, QpStruct, RecvWr, SendWr, address_number};
use crate::queue::Sender;
use crate::sys::efadv::WrFlags::EFADV_WR_EX_WITH_PROCESSING_HINTS;
use crate::sys::efadv::efadv_qp;
use crate::sys::efadv::efadv_wr_processing_hint::EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE;
use crate::sys::verbs::*;
use crate::verbs::limits::Limits;
use crate::verbs::post;
use crate::verbs::post_rules::Fault;
use crate::verbs::qp::Qp;
use crate::verbs::session::{Opening, Session};
use crate::wire::wqe::Operation;

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

pub(super) fn post_send_for(limits: &Limits) -> PostSend {
    if limits.id64() { post_send::<true> } else { post_send::<false> }
}

unsafe extern "C" fn post_send<const ID64: bool>(
    qp: *mut ibv_qp,
    list: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the contract.
    unsafe { SendWr::new(list).map_or(0, |first| post::send::<ID64>(Qp::from_c(qp), first, BadWr::new(bad))) }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    list: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the contract.
    unsafe { RecvWr::new(list).map_or(0, |first| post::receive(Qp::from_c(qp), first, BadWr::new(bad))) }
}

/// Fills in the functions of an extended QP. Those that were not asked for stay NULL.
///
/// # Safety
/// C does not have the QP yet.
pub(super) unsafe fn install(qp: &Qp, limits: &Limits, operations: u64, efa_setters: u64) {
    let install = match (limits.id64(), qp.shape.wqe128) {
        (false, false) => install_for::<false, 1>,
        (false, true) => install_for::<false, 2>,
        (true, false) => install_for::<true, 1>,
        (true, true) => install_for::<true, 2>,
    };
    // SAFETY: as required of the caller.
    install(unsafe { &mut *qp.c_struct() }, qp.send.state().is_real(), operations, efa_setters);
}

fn install_for<const ID64: bool, const BLOCKS: usize>(
    QpStruct { qp, efadv, .. }: &mut QpStruct,
    locked: bool,
    operations: u64,
    efa_setters: u64,
) {
    let wanted = |operation: u32| operations & u64::from(operation) != 0;
    qp.wr_start = Some(if locked { wr_start } else { wr_start_unlocked });
    qp.wr_complete = Some(if locked { wr_complete::<ID64, BLOCKS, true> } else { wr_complete::<ID64, BLOCKS, false> });
    qp.wr_abort = Some(wr_abort);
    qp.wr_send = wanted(IBV_QP_EX_WITH_SEND).then_some(wr_send::<BLOCKS>);
    qp.wr_send_imm = wanted(IBV_QP_EX_WITH_SEND_WITH_IMM).then_some(wr_send_imm::<BLOCKS>);
    qp.wr_rdma_read = wanted(IBV_QP_EX_WITH_RDMA_READ).then_some(wr_rdma_read::<BLOCKS>);
    qp.wr_rdma_write = wanted(IBV_QP_EX_WITH_RDMA_WRITE).then_some(wr_rdma_write::<BLOCKS>);
    qp.wr_rdma_write_imm = wanted(IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM).then_some(wr_rdma_write_imm::<BLOCKS>);
    qp.wr_set_ud_addr = Some(wr_set_ud_addr);
    qp.wr_set_sge = Some(wr_set_sge);
    qp.wr_set_sge_list = Some(wr_set_sge_list);
    qp.wr_set_inline_data = Some(wr_set_inline_data::<BLOCKS>);
    qp.wr_set_inline_data_list = Some(wr_set_inline_data_list);
    efadv.wr_set_processing_hints =
        (efa_setters & EFADV_WR_EX_WITH_PROCESSING_HINTS as u64 != 0).then_some(wr_set_processing_hints);
}

/// The open session. It ends when this is taken out of its `ManuallyDrop`.
///
/// # Safety
/// The contract.
#[inline(always)]
unsafe fn session<'a>(qp: *mut ibv_qp_ex) -> ManuallyDrop<Session<'a>> {
    // SAFETY: `wr_start` kept the lock, or it is elided.
    unsafe {
        let qp = Qp::from_c(qp);
        ManuallyDrop::new(Session { qp, queue: Sender(qp.send.state().resume()) })
    }
}

/// Runs a builder or a setter, whose fault dooms the session.
///
/// # Safety
/// The contract.
#[inline(always)]
unsafe fn set(qp: *mut ibv_qp_ex, setter: impl FnOnce(&mut Session) -> Result<(), Fault>) {
    // SAFETY: the contract.
    unsafe {
        if let Err(fault) = setter(&mut session(qp)) {
            fail_session(qp, fault);
        }
    }
}

#[cold]
#[inline(never)]
unsafe fn fail_session(qp: *mut ibv_qp_ex, fault: Fault) {
    // SAFETY: the contract.
    unsafe { session(qp) }.fail("an ibv_wr_* call", fault);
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
            unsafe extern "C" fn any(qp: *mut ibv_qp_ex $(, $argument: $type)*) {
                crate::on_general_path();
                // SAFETY: the contract.
                unsafe { set(qp, |session| session.begin(opening($($argument),*))) }
            }
            // SAFETY: the contract.
            unsafe {
                if !session(qp).begin_quickly::<BLOCKS>(opening($($argument),*)) {
                    any(qp $(, $argument)*);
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

unsafe extern "C" fn wr_set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, qp_number: u32, qkey: u32) {
    // SAFETY: the contract.
    unsafe { set(qp, |session| session.set_destination(address_number(ah), qp_number, qkey)) }
}

/// One buffer is allowed whatever the QP's `max_send_sge`, as with the C provider.
unsafe extern "C" fn wr_set_sge(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    // SAFETY: the contract.
    unsafe { session(qp) }.queue.draft_head().set_buffer(&ibv_sge { addr, length, lkey });
}

unsafe extern "C" fn wr_set_sge_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_sge) {
    // SAFETY: the contract.
    unsafe { set(qp, |session| session.set_buffers(&Buffers::new(list, count))) }
}

unsafe extern "C" fn wr_set_inline_data<const BLOCKS: usize>(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn any(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
        crate::on_general_path();
        // SAFETY: the contract.
        unsafe { wr_set_inline_data_list(qp, 1, &ibv_data_buf { addr, length }) }
    }
    // SAFETY: the contract.
    unsafe {
        if !session(qp).set_inline_quickly::<BLOCKS>(&Buffers::new(&ibv_data_buf { addr, length }, 1)) {
            any(qp, addr, length);
        }
    }
}

#[inline(never)]
unsafe extern "C" fn wr_set_inline_data_list(qp: *mut ibv_qp_ex, count: usize, list: *const ibv_data_buf) {
    // SAFETY: the contract.
    unsafe { set(qp, |session| session.set_inline(&Buffers::new(list, count))) }
}

unsafe extern "C" fn wr_set_processing_hints(setters: *mut efadv_qp, hints: u32) {
    let burst = hints & EFADV_WR_PROCESSING_HINT_BURST_PPS_SENSITIVE as u32 != 0;
    // SAFETY: the contract; and the setters are a member of the C struct.
    unsafe { session(setters.byte_sub(offset_of!(QpStruct, efadv)).cast()) }.queue.draft_head().set_burst_hint(burst);
}

unsafe extern "C" fn wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: the contract.
    unsafe { Qp::from_c(qp) }.send.state().lock_unelided().keep();
}

/// In a thread domain there is no lock to take.
unsafe extern "C" fn wr_start_unlocked(_: *mut ibv_qp_ex) {}

unsafe extern "C" fn wr_complete<const ID64: bool, const BLOCKS: usize, const LOCKED: bool>(
    qp: *mut ibv_qp_ex,
) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let mut session = session(qp);
        if session.qp.send.was_reset() {
            return wr_complete_any(qp);
        }
        if !session.queue.commit_one::<ID64, BLOCKS, LOCKED>() {
            return wr_complete_run::<ID64, BLOCKS>(qp);
        }
        drop(ManuallyDrop::into_inner(session));
    }
    0
}

#[inline(never)]
unsafe extern "C" fn wr_complete_run<const ID64: bool, const BLOCKS: usize>(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let mut session = session(qp);
        if !session.queue.commit_run::<ID64, BLOCKS>() {
            return wr_complete_any(qp);
        }
        drop(ManuallyDrop::into_inner(session));
    }
    0
}

#[cold]
#[inline(never)]
unsafe extern "C" fn wr_complete_any(qp: *mut ibv_qp_ex) -> c_int {
    crate::on_general_path();
    // SAFETY: the contract.
    ManuallyDrop::into_inner(unsafe { session(qp) }).complete()
}

unsafe extern "C" fn wr_abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the contract.
    ManuallyDrop::into_inner(unsafe { session(qp) }).queue.discard();
}
