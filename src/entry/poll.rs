//! Polling: `ibv_poll_cq`, and the sessions and readers of an extended CQ.
//!
//! Whatever is rare is a function of its own that the entry point ends by jumping to, so the common path saves no
//! registers for it. Finding work counts as rare: most polls find none.

use core::ffi::{c_int, c_uint};

use memoffset::offset_of;

use super::Call;
use crate::error::{Error, reserved};
use crate::ibverbs::CqFace;
use crate::queue::{Completion, Miss, Poller};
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
        match (limits.sub_cqs == 1, limits.wide_ids()) {
            (true, true) => Self::of::<true, true>(),
            (true, false) => Self::of::<true, false>(),
            (false, true) => Self::of::<false, true>(),
            (false, false) => Self::of::<false, false>(),
        }
    }

    fn of<const ONE_RING: bool, const WIDE_IDS: bool>() -> Self {
        Self {
            poll_cq: poll_cq::<ONE_RING, WIDE_IDS>,
            start: start_poll::<ONE_RING, WIDE_IDS>,
            next: next_poll::<ONE_RING, WIDE_IDS>,
            end: end_poll::<ONE_RING>,
        }
    }
}

/// Fills in the functions of an extended CQ. The readers that were not asked for stay NULL.
///
/// # Safety
/// C does not have the CQ yet.
pub(super) unsafe fn install(face: *mut CqFace, limits: &Limits, readers: u64, efa_readers: u64) {
    // SAFETY: as required of the caller.
    let CqFace { cq, efadv } = unsafe { &mut *face };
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
#[inline(always)]
fn missed(cq: &Cq, miss: Miss) -> c_int {
    #[cold]
    #[inline(never)]
    fn stale(cq: &Cq, qp_number: u16) -> c_int {
        diagnostics::stale_completion(cq.uverbs(), qp_number);
        libc::EINVAL
    }
    #[cold]
    #[inline(never)]
    fn unmapped(cq: &Cq) -> c_int {
        let error = Error::unsupported("the CQ is in a dmabuf that was given without a CPU pointer");
        // SAFETY: the CQ is live.
        unsafe { Call::on(cq.face(), "polling") }.refuse(&error)
    }
    match miss {
        Miss::Empty => libc::ENOENT,
        Miss::Stale { qp_number } => stale(cq, qp_number),
        Miss::Unmapped => unmapped(cq),
    }
}

/// The verbs status of a completion that did not succeed.
#[cold]
#[inline(never)]
fn failed(cq: &Cq, wr_id: u64, cqe: Cqe) -> c_uint {
    diagnostics::failed_completion(cq.uverbs(), wr_id, cqe);
    work_completion::status(cqe.status())
}

unsafe extern "C" fn poll_cq<const ONE_RING: bool, const WIDE_IDS: bool>(
    cq: *mut ibv_cq,
    room: c_int,
    out: *mut ibv_wc,
) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let cq = Cq::from_c(cq);
        if cq.queue.is_empty::<ONE_RING>() { 0 } else { drain::<ONE_RING, WIDE_IDS>(cq, room, out) }
    }
}

/// A stale entry ends the batch, and is an error only if it comes first.
///
/// # Safety
/// `out` has `room` elements.
#[inline(never)]
unsafe fn drain<const ONE_RING: bool, const WIDE_IDS: bool>(cq: &Cq, room: c_int, out: *mut ibv_wc) -> c_int {
    let poller = cq.queue.lock();
    // A single-threaded CQ can get here from inside a session.
    poller.release_current();
    let mut count = 0;
    while count < room {
        match poller.take::<ONE_RING, WIDE_IDS>() {
            // SAFETY: `count` is below `room`.
            Ok(completion) => unsafe { write_wc(cq, &completion, out.add(count as usize)) },
            Err(Miss::Empty) => break,
            Err(miss) => match (missed(cq, miss), count) {
                (errno, 0) => return -errno,
                _ => break,
            },
        }
        count += 1;
    }
    if count != 0 {
        poller.acknowledge::<ONE_RING>();
    }
    count
}

/// Writes the fields that apply, and leaves the others as they are.
///
/// # Safety
/// `wc` is writable.
#[inline(always)]
unsafe fn write_wc(cq: &Cq, completion: &Completion, wc: *mut ibv_wc) {
    let (wr_id, cqe) = (completion.wr_id, completion.cqe);
    trace::completion(cq, completion);
    // SAFETY: as required of the caller.
    unsafe {
        (*wc).wr_id = wr_id;
        ((*wc).status, (*wc).vendor_err, (*wc).wc_flags) = (IBV_WC_SUCCESS, 0, 0);
        (*wc).opcode = work_completion::opcode(cqe);
        (*wc).qp_num = cqe.qp_number().into();
        if !cqe.is_send() {
            (*wc).byte_len = cqe.length(|| completion.tail());
            ((*wc).src_qp, (*wc).slid, (*wc).sl) = (cqe.source_qp().into(), cqe.source_ah(), 0);
            if cqe.has_immediate() {
                ((*wc).imm_data, (*wc).wc_flags) = (cqe.immediate().to_be(), IBV_WC_WITH_IMM);
            }
        }
        if cqe.status() != 0 {
            ((*wc).status, (*wc).vendor_err) = (failed(cq, wr_id, cqe), cqe.status().into());
        }
    }
}

unsafe extern "C" fn start_poll<const ONE_RING: bool, const WIDE_IDS: bool>(
    cq: *mut ibv_cq_ex,
    attr: *mut ibv_poll_cq_attr,
) -> c_int {
    #[inline(never)]
    fn start<const ONE_RING: bool, const WIDE_IDS: bool>(cq: &Cq) -> c_int {
        present(cq, cq.queue.lock().start::<ONE_RING, WIDE_IDS>())
    }
    #[cold]
    #[inline(never)]
    fn bad_mask(cq: &Cq, comp_mask: u32) -> c_int {
        // SAFETY: the CQ is live.
        unsafe { Call::on(cq.face(), "ibv_start_poll") }.status(|| reserved("comp_mask", comp_mask))
    }
    // SAFETY: the contract.
    let (cq, comp_mask) = unsafe { (Cq::from_c(cq), (*attr).comp_mask) };
    if comp_mask != 0 {
        return bad_mask(cq, comp_mask);
    }
    if cq.queue.is_idle::<ONE_RING>() { libc::ENOENT } else { start::<ONE_RING, WIDE_IDS>(cq) }
}

/// The open session, if there is one: applications go on after a start that failed.
///
/// # Safety
/// The contract.
#[inline(always)]
unsafe fn session(cq: &Cq) -> Option<Poller<'_>> {
    // SAFETY: an open session has kept the lock.
    cq.queue.in_session().then(|| cq.queue.poller(unsafe { cq.queue.ledgers().resume() }))
}

unsafe extern "C" fn next_poll<const ONE_RING: bool, const WIDE_IDS: bool>(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let cq = Cq::from_c(cq);
        session(cq).map_or(libc::ENOENT, |poller| present(cq, poller.next::<ONE_RING, WIDE_IDS>()))
    }
}

unsafe extern "C" fn end_poll<const ONE_RING: bool>(cq: *mut ibv_cq_ex) {
    // SAFETY: the contract.
    if let Some(poller) = unsafe { session(Cq::from_c(cq)) } {
        poller.end::<ONE_RING>();
    }
}

/// Shows the application the outcome of a session's step.
#[inline(always)]
fn present(cq: &Cq, step: Result<Completion, Miss>) -> c_int {
    #[cold]
    #[inline(never)]
    fn present_failure(cq: &Cq, wr_id: u64) -> c_int {
        // SAFETY: the session's holder owns this field.
        unsafe { (*cq.face()).cq.status = failed(cq, wr_id, cq.queue.current()) };
        0
    }
    let completion = match step {
        Ok(completion) => completion,
        Err(miss) => return missed(cq, miss),
    };
    trace::completion(cq, &completion);
    // SAFETY: the session's holder owns these fields.
    unsafe { ((*cq.face()).cq.wr_id, (*cq.face()).cq.status) = (completion.wr_id, IBV_WC_SUCCESS) };
    if completion.cqe.status() == 0 { 0 } else { present_failure(cq, completion.wr_id) }
}

/// Declares a reader of the session's entry.
macro_rules! reader {
    ($name:ident -> $type:ty, |$cqe:ident $(, $queue:ident)?| $value:expr) => {
        unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the contract.
            let queue = &unsafe { Cq::from_c(cq) }.queue;
            let $cqe = queue.current();
            $(let $queue = queue;)?
            $value
        }
    };
}

reader!(read_opcode -> c_uint, |cqe| work_completion::opcode(cqe));
reader!(read_vendor_err -> u32, |cqe| cqe.status().into());
reader!(read_wc_flags -> c_uint, |cqe| work_completion::flags(cqe));
reader!(read_byte_len -> u32, |cqe, queue| work_completion::byte_len(cqe, || queue.current_tail()));
reader!(read_imm_data -> u32, |cqe| cqe.immediate().to_be());
reader!(read_qp_num -> u32, |cqe| cqe.qp_number().into());
reader!(read_src_qp -> u32, |cqe| cqe.source_qp().into());
reader!(read_slid -> u32, |cqe| cqe.source_ah().into());

/// EFA's completions have no service level and no path bits.
unsafe extern "C" fn read_zero(_: *mut ibv_cq_ex) -> u8 {
    0
}

/// # Safety
/// The contract.
unsafe fn cq_of<'a>(readers: *mut efadv_cq) -> &'a Cq {
    // SAFETY: the readers are a member of the face.
    unsafe { Cq::from_c(readers.byte_sub(offset_of!(CqFace, efadv))) }
}

unsafe extern "C" fn read_sgid(readers: *mut efadv_cq, gid: *mut ibv_gid) -> c_int {
    // SAFETY: the contract.
    unsafe {
        let queue = &cq_of(readers).queue;
        let Some(raw) = queue.current().source_gid(queue.current_tail()) else { return -libc::ENOENT };
        gid.cast::<[u8; 16]>().write(raw);
    }
    0
}

unsafe extern "C" fn is_unsolicited(readers: *mut efadv_cq) -> bool {
    // SAFETY: the contract.
    unsafe { cq_of(readers) }.queue.current().is_unsolicited()
}
