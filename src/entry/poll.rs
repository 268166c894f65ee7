//! Polling: `ibv_poll_cq`, and the sessions and readers of an extended CQ.
//!
//! Whatever is rare is a function of its own that the entry point ends by jumping to, so the common path saves no
//! registers for it. Finding work counts as rare: most polls find none.

use core::ffi::{c_int, c_uint};

use memoffset::offset_of;

use super::Call;
use crate::error::{Error, reserved};
use crate::ibverbs::CqStruct;
use crate::queue::{Completion, Halt, Miss, Poller};
use crate::rarely;
use crate::sys::efadv::WcFlags::*;
use crate::sys::efadv::efadv_cq;
use crate::sys::verbs::*;
use crate::verbs::cq::Cq;
use crate::verbs::limits::Limits;
use crate::verbs::{diagnostics, trace, work_completion};
use crate::wire::cqe::Cqe;

/// The instances of the polling functions for one kind of device.
pub(super) struct Functions {
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    start: unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int,
    next: unsafe extern "C" fn(*mut ibv_cq_ex) -> c_int,
    end: unsafe extern "C" fn(*mut ibv_cq_ex),
}

impl Functions {
    pub fn for_device(limits: &Limits) -> Self {
        match (limits.sub_cqs == 1, limits.id64()) {
            (true, true) => Self::of::<true, true>(),
            (true, false) => Self::of::<true, false>(),
            (false, true) => Self::of::<false, true>(),
            (false, false) => Self::of::<false, false>(),
        }
    }

    fn of<const ONE_RING: bool, const ID64: bool>() -> Self {
        Self {
            poll_cq: poll_cq::<ONE_RING, ID64>,
            start: start_poll::<ONE_RING, ID64>,
            next: next_poll::<ONE_RING, ID64>,
            end: end_poll::<ONE_RING>,
        }
    }
}

/// Fills in the functions of an extended CQ. The readers that were not asked for stay NULL.
///
/// # Safety
/// C does not have the CQ yet.
pub(super) unsafe fn install(c_struct: *mut CqStruct, limits: &Limits, readers: u64, efa_readers: u64) {
    // SAFETY: as required of the caller.
    let CqStruct { cq, efadv, .. } = unsafe { &mut *c_struct };
    let wanted = |reader: u32| readers & u64::from(reader) != 0;
    let Functions { start, next, end, .. } = Functions::for_device(limits);
    (cq.start_poll, cq.next_poll, cq.end_poll) = (Some(start), Some(next), Some(end));
    cq.read_opcode = Some(read_opcode);
    cq.read_vendor_err = Some(read_vendor_err);
    cq.read_wc_flags = Some(read_wc_flags);
    cq.read_byte_len = wanted(IBV_WC_EX_WITH_BYTE_LEN).then_some(read_byte_len);
    cq.read_imm_data = wanted(IBV_WC_EX_WITH_IMM).then_some(read_imm_data);
    cq.read_qp_num = wanted(IBV_WC_EX_WITH_QP_NUM).then_some(read_qp_num);
    cq.read_src_qp = wanted(IBV_WC_EX_WITH_SRC_QP).then_some(read_src_qp);
    cq.read_slid = wanted(IBV_WC_EX_WITH_SLID).then_some(read_slid);
    cq.read_sl = wanted(IBV_WC_EX_WITH_SL).then_some(read_zero);
    cq.read_dlid_path_bits = wanted(IBV_WC_EX_WITH_DLID_PATH_BITS).then_some(read_zero);
    efadv.wc_read_sgid = (efa_readers & EFADV_WC_EX_WITH_SGID as u64 != 0).then_some(read_sgid);
    efadv.wc_is_unsolicited = (efa_readers & EFADV_WC_EX_WITH_IS_UNSOLICITED as u64 != 0).then_some(is_unsolicited);
}

/// The errno for a poll that gave no completion.
fn missed(cq: &Cq, miss: Miss) -> c_int {
    match miss {
        Miss::Empty => libc::ENOENT,
        Miss::Stale { qp_number } => {
            diagnostics::stale_completion(cq.uverbs(), qp_number);
            libc::EINVAL
        }
        Miss::Unmapped => {
            let error = Error::unsupported("the CQ is in a dmabuf that was given without a CPU pointer");
            // SAFETY: the CQ is live.
            unsafe { Call::on(cq.c_struct(), "polling") }.refuse(&error)
        }
    }
}

/// The verbs status of any completion.
fn status(cq: &Cq, completion: &Completion) -> c_uint {
    let cqe = completion.entry.copy();
    let status = work_completion::status(cqe.status());
    if status != IBV_WC_SUCCESS {
        diagnostics::failed_completion(cq.uverbs(), completion.wr_id, &cqe);
    }
    status
}

unsafe extern "C" fn poll_cq<const ONE_RING: bool, const ID64: bool>(
    cq: *mut ibv_cq,
    room: c_int,
    out: *mut ibv_wc,
) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let cq = Cq::from_c(cq);
        if cq.queue.is_empty::<ONE_RING>() {
            return 0;
        }
        rarely();
        match room {
            1 if ONE_RING => drain::<ONE_RING, ID64, true>(cq, room, out),
            _ => drain::<ONE_RING, ID64, false>(cq, room, out),
        }
    }
}

/// `JUST_ONE` says that `room` is 1, and spares that common case the set-up of a loop.
///
/// # Safety
/// `wc` has `room` elements.
#[inline(never)]
unsafe fn drain<const ONE_RING: bool, const ID64: bool, const JUST_ONE: bool>(
    cq: &Cq,
    room: c_int,
    mut wc: *mut ibv_wc,
) -> c_int {
    let room = if JUST_ONE { 1 } else { room };
    if room <= 0 {
        return 0;
    }
    let poller = cq.queue.lock();
    let mut left = room;
    // SAFETY: `wc` has `left` elements.
    unsafe {
        let outcome = poller.take_plain::<ONE_RING, ID64>(
            #[inline(always)]
            |completion| {
                write_wc(cq, completion, (IBV_WC_SUCCESS, 0), wc);
                (wc, left) = (wc.add(1), left - 1);
                !JUST_ONE && left != 0
            },
        );
        match outcome {
            Ok(()) => {}
            Err(Halt::Empty) if left != room => {}
            Err(_) => {
                poller.keep();
                return drain_any(cq, room, wc, left);
            }
        }
    }
    poller.acknowledge::<ONE_RING>();
    room - left
}

/// A stale entry ends the batch, and is an error only if it comes first.
///
/// # Safety
/// `wc` has `left` elements, and the caller has kept the lock.
#[cold]
#[inline(never)]
unsafe fn drain_any(cq: &Cq, room: c_int, mut wc: *mut ibv_wc, mut left: c_int) -> c_int {
    crate::on_general_path();
    // SAFETY: as required of the caller.
    let poller = unsafe { resume(cq) };
    while left != 0 {
        let taken = poller.take(|completion| {
            // SAFETY: as required of the caller.
            unsafe { write_wc(cq, completion, (status(cq, completion), completion.entry.copy().status().into()), wc) }
        });
        match taken.map_err(|miss| missed(cq, miss)) {
            Ok(()) => (wc, left) = (wc.wrapping_add(1), left - 1),
            Err(_) if left != room => break,
            Err(libc::ENOENT) => return 0,
            Err(errno) => return -errno,
        }
    }
    poller.acknowledge::<false>();
    room - left
}

/// Writes the fields that apply, and leaves the others as they are.
///
/// # Safety
/// `wc` is writable.
#[inline(always)]
unsafe fn write_wc(cq: &Cq, completion: &Completion, (status, vendor_err): (c_uint, u32), wc: *mut ibv_wc) {
    trace::completion(cq, completion);
    // SAFETY: as required of the caller.
    unsafe {
        // The number of stores is what limits this, so neighbours share one.
        let put_both = |first: *mut u32, low: u32, high: u32| {
            first.cast::<u64>().write_unaligned(u64::from(low) | (u64::from(high) << 32));
        };
        // A fresh copy for each field, so that it is loaded where it is stored, and needs no register of its own.
        let cqe = || completion.entry.copy();
        (*wc).wr_id = completion.wr_id;
        (*wc).wc_flags = 0;
        if completion.is_send {
            put_both(&raw mut (*wc).status, status, work_completion::opcode(&cqe()));
            ((*wc).vendor_err, (*wc).qp_num) = (vendor_err, cqe().qp_number().into());
            return;
        }
        put_both(&raw mut (*wc).qp_num, cqe().qp_number().into(), cqe().source_qp().into());
        ((*wc).slid, (*wc).sl) = (cqe().source_ah(), 0);
        put_both(&raw mut (*wc).status, status, IBV_WC_RECV);
        put_both(&raw mut (*wc).vendor_err, vendor_err, cqe().short_length().into());
        if cqe().flags().is_bare_message() {
            return;
        }
        rarely();
        (*wc).opcode = work_completion::opcode(&cqe());
        (*wc).byte_len = cqe().length();
        if cqe().flags().has_immediate() {
            ((*wc).imm_data, (*wc).wc_flags) = (cqe().immediate().to_be(), IBV_WC_WITH_IMM);
        }
    }
}

unsafe extern "C" fn start_poll<const ONE_RING: bool, const ID64: bool>(
    cq: *mut ibv_cq_ex,
    attr: *mut ibv_poll_cq_attr,
) -> c_int {
    #[cold]
    #[inline(never)]
    fn bad_mask(cq: &Cq, comp_mask: u32) -> c_int {
        // SAFETY: the CQ is live.
        unsafe { Call::on(cq.c_struct(), "ibv_start_poll") }.status(|| reserved("comp_mask", comp_mask))
    }
    // SAFETY: the contract.
    let (cq, comp_mask) = unsafe { (Cq::from_c(cq), (*attr).comp_mask) };
    if comp_mask != 0 {
        return bad_mask(cq, comp_mask);
    }
    if cq.queue.is_idle::<ONE_RING>() { libc::ENOENT } else { start::<ONE_RING, ID64>(cq) }
}

/// The session stays open, and the CQ locked, only if its first step succeeds.
#[inline(never)]
fn start<const ONE_RING: bool, const ID64: bool>(cq: &Cq) -> c_int {
    let poller = cq.queue.lock();
    if poller.step_plain::<ONE_RING, ID64>(presenter(cq)).is_err() {
        poller.keep();
        // SAFETY: kept just now.
        return unsafe { start_any(cq) };
    }
    poller.keep();
    0
}

#[inline(always)]
fn presenter(cq: &Cq) -> impl FnMut(&Completion) {
    #[inline(always)]
    |completion| _ = present(cq, completion, IBV_WC_SUCCESS)
}

/// # Safety
/// The caller has kept the lock.
#[cold]
#[inline(never)]
unsafe fn start_any(cq: &Cq) -> c_int {
    crate::on_general_path();
    // SAFETY: as required of the caller.
    let poller = unsafe { resume(cq) };
    match poller.step() {
        Ok(completion) => {
            poller.pause(true);
            present(cq, &completion, status(cq, &completion))
        }
        Err(miss) => missed(cq, miss),
    }
}

/// # Safety
/// The lock was kept, as it is in a session; or the result is only used to find that none is open, and then kept.
#[inline(always)]
unsafe fn resume(cq: &Cq) -> Poller<'_> {
    // SAFETY: as required of the caller.
    cq.queue.poller(unsafe { cq.queue.ledgers().resume() })
}

unsafe extern "C" fn next_poll<const ONE_RING: bool, const ID64: bool>(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the contract. Only an open session has a completion to release.
    unsafe {
        let cq = Cq::from_c(cq);
        let poller = resume(cq);
        let step = poller.next_plain::<ONE_RING, ID64>(presenter(cq));
        poller.keep();
        match step {
            Ok(()) => 0,
            Err(Halt::Empty) => libc::ENOENT,
            Err(Halt::NotPlain) => next_any(cq),
        }
    }
}

/// # Safety
/// The contract, except that applications go on after a start that failed.
#[cold]
#[inline(never)]
unsafe fn next_any(cq: &Cq) -> c_int {
    crate::on_general_path();
    if !cq.queue.in_session() {
        return libc::ENOENT;
    }
    // SAFETY: a session is open.
    let poller = unsafe { resume(cq) };
    let step = poller.step();
    poller.pause(!matches!(step, Err(Miss::Empty)));
    step.map_or_else(|miss| missed(cq, miss), |completion| present(cq, &completion, status(cq, &completion)))
}

/// Applications also end a session that failed to start.
unsafe extern "C" fn end_poll<const ONE_RING: bool>(cq: *mut ibv_cq_ex) {
    // SAFETY: the contract.
    unsafe { resume(Cq::from_c(cq)) }.end::<ONE_RING>();
}

/// Shows the application a session's completion.
#[inline(always)]
fn present(cq: &Cq, completion: &Completion, status: c_uint) -> c_int {
    trace::completion(cq, completion);
    // SAFETY: the session's holder owns these fields.
    unsafe {
        let c_struct = cq.c_struct();
        ((*c_struct).cq.wr_id, (*c_struct).cq.status) = (completion.wr_id, status);
        (*c_struct).current = completion.entry.copy();
    }
    0
}

/// # Safety
/// The contract, under which no other session runs while the entry is read.
#[inline(always)]
unsafe fn current<'a>(c_struct: *mut CqStruct) -> &'a Cqe {
    // SAFETY: as required of the caller.
    unsafe { &(*c_struct).current }
}

/// Declares a reader of the session's entry.
macro_rules! reader {
    ($name:ident -> $type:ty, |$cqe:ident| $value:expr) => {
        unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the contract.
            let $cqe = unsafe { current(cq.cast()) };
            $value
        }
    };
}

reader!(read_opcode -> c_uint, |cqe| work_completion::opcode(cqe));
reader!(read_vendor_err -> u32, |cqe| cqe.status().into());
reader!(read_wc_flags -> c_uint, |cqe| work_completion::flags(cqe));
reader!(read_byte_len -> u32, |cqe| work_completion::byte_len(cqe));
reader!(read_imm_data -> u32, |cqe| cqe.immediate().to_be());
reader!(read_qp_num -> u32, |cqe| cqe.qp_number().into());
reader!(read_src_qp -> u32, |cqe| cqe.source_qp().into());
reader!(read_slid -> u32, |cqe| cqe.source_ah().into());

/// EFA's completions have no service level and no path bits.
unsafe extern "C" fn read_zero(_: *mut ibv_cq_ex) -> u8 {
    0
}

fn c_struct_of(readers: *mut efadv_cq) -> *mut CqStruct {
    readers.wrapping_byte_sub(offset_of!(CqStruct, efadv)).cast()
}

unsafe extern "C" fn read_sgid(readers: *mut efadv_cq, gid: *mut ibv_gid) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let Some(raw) = current(c_struct_of(readers)).source_gid() else { return -libc::ENOENT };
        gid.cast::<[u8; 16]>().write(raw);
    }
    0
}

unsafe extern "C" fn is_unsolicited(readers: *mut efadv_cq) -> bool {
    // SAFETY: the contract.
    unsafe { current(c_struct_of(readers)) }.flags().is_unsolicited()
}
