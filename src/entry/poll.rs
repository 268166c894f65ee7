// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Polling: `ibv_poll_cq`, and the sessions and readers of an extended CQ.
//!
//! Most polls find nothing. They take no lock, and what follows a find is a function of its own, so that they save no
//! registers either.

use core::ffi::{c_int, c_uint};

use memoffset::offset_of;

use super::starts_a_cache_line;
use crate::error::reserved;
use crate::ibverbs::{CqStruct, CurrentCompletion, WcArray};
use crate::sys::efadv::WcFlags::*;
use crate::sys::efadv::efadv_cq;
use crate::sys::verbs::*;
use crate::verbs::cq::Cq;
use crate::verbs::limits::Limits;
use crate::verbs::{poll, work_completion};
use efa_core::queue::Poller;
use efa_core::rarely;
use efa_core::wire::cqe::Cqe;

/// The instances of the polling functions for one kind of CQ.
pub(super) struct Functions {
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    start: unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int,
    next: unsafe extern "C" fn(*mut ibv_cq_ex) -> c_int,
    end: unsafe extern "C" fn(*mut ibv_cq_ex),
}

impl Functions {
    /// Chooses the instances with these constants.
    pub fn new(one_ring: bool, id64: bool) -> Self {
        match (one_ring, id64) {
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
/// The application does not have the CQ yet.
pub(super) unsafe fn install(this: &Cq, limits: &Limits, readers: u64, efa_readers: u64) {
    // SAFETY: nothing else can reach the C struct until the application has the CQ.
    let CqStruct { cq, efadv, .. } = unsafe { &mut *this.c_struct() };
    let wanted = |reader: u32| readers & u64::from(reader) != 0;
    let Functions { start, next, end, .. } = Functions::new(this.queue.rings().is_one_ring(), limits.id64());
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

/// One function serves all the CQs of a context, so the instance for one ring passes a CQ in a dmabuf on.
#[inline(never)]
unsafe extern "C" fn poll_cq<const ONE_RING: bool, const ID64: bool>(
    cq: *mut ibv_cq,
    room: c_int,
    out: *mut ibv_wc,
) -> c_int {
    /// `JUST_ONE` is a copy with no loop in it, for the common poll that wants or finds only one completion. It passes the
    /// others on.
    #[inline(never)]
    unsafe fn found<const ONE_RING: bool, const ID64: bool, const JUST_ONE: bool>(
        cq: &Cq,
        room: c_int,
        out: *mut ibv_wc,
    ) -> c_int {
        starts_a_cache_line();
        // SAFETY: these are the arguments of `ibv_poll_cq`, and this is the call's only poller. The C provider locks
        // here even on a single-threaded CQ, so programs that call it from two threads work there, and must here.
        unsafe {
            if JUST_ONE && !cq.queue.rings().is_one_ring() {
                rarely();
                return poll_cq::<false, ID64>(cq.c_struct().cast(), room, out);
            }
            if JUST_ONE && room != 1 && (room < 1 || cq.queue.rings().has_several()) {
                rarely();
                return found::<ONE_RING, ID64, false>(cq, room, out);
            }
            if ONE_RING && !JUST_ONE {
                cq.queue.rings().prefetch::<16>();
            }
            let Some(array) = WcArray::new(out, if JUST_ONE { 1 } else { room }) else { return 0 };
            let Some(poller) = Poller::try_lock(&cq.queue) else { return wait::<ONE_RING, ID64>(cq, array) };
            poll::poll_cq::<ONE_RING, ID64>(cq, poller, array)
        }
    }
    #[cold]
    #[inline(never)]
    unsafe fn wait<const ONE_RING: bool, const ID64: bool>(cq: &Cq, out: WcArray) -> c_int {
        let room = out.room();
        // SAFETY: this continues an `ibv_poll_cq` call that has no poller yet.
        unsafe { Poller::with_lock(&cq.queue, |poller| poll::poll_cq_slow::<ONE_RING, ID64>(cq, poller, out, room)) }
    }
    starts_a_cache_line();
    // SAFETY: libibverbs calls this only to poll a live CQ of ours, with the arguments of `ibv_poll_cq`.
    unsafe {
        let cq = Cq::from_c(cq);
        if cq.queue.is_empty::<ONE_RING>() {
            return 0;
        }
        rarely();
        found::<ONE_RING, ID64, ONE_RING>(cq, room, out)
    }
}

unsafe extern "C" fn start_poll<const ONE_RING: bool, const ID64: bool>(
    cq: *mut ibv_cq_ex,
    attr: *mut ibv_poll_cq_attr,
) -> c_int {
    #[cold]
    #[inline(never)]
    fn refuse_mask(cq: &Cq, comp_mask: u32) -> c_int {
        reserved("comp_mask", comp_mask).map_or_else(|error| poll::refuse(cq, "ibv_start_poll", error), |()| 0)
    }
    #[inline(never)]
    unsafe fn found<const ONE_RING: bool, const ID64: bool>(cq: &Cq) -> c_int {
        starts_a_cache_line();
        cq.queue.rings().prefetch::<1>();
        // SAFETY: this is the only poller of an `ibv_start_poll` call, and the lock makes the step this thread's.
        unsafe { poll::start::<ONE_RING, ID64>(cq, Poller::start(&cq.queue), CurrentCompletion::of(cq.c_struct())) }
    }
    starts_a_cache_line();
    // SAFETY: only a CQ of ours has this function, and `ibv_start_poll` requires its attributes.
    let (cq, comp_mask) = unsafe { (Cq::from_c(cq), (*attr).comp_mask) };
    if comp_mask != 0 {
        return refuse_mask(cq, comp_mask);
    }
    // SAFETY: this is an `ibv_start_poll` call.
    unsafe { if cq.queue.is_idle::<ONE_RING>() { libc::ENOENT } else { found::<ONE_RING, ID64>(cq) } }
}

// The application calls the next two only on a session of its own, or when none is open: ending another thread's session
// corrupts the C provider too.

unsafe extern "C" fn next_poll<const ONE_RING: bool, const ID64: bool>(cq: *mut ibv_cq_ex) -> c_int {
    starts_a_cache_line();
    // SAFETY: only a CQ of ours has this function. An open session is the caller's, and this takes a step of it.
    unsafe {
        let cq = Cq::from_c(cq);
        let Some(poller) = Poller::resume(&cq.queue) else { return libc::ENOENT };
        poll::next::<ONE_RING, ID64>(cq, poller, CurrentCompletion::of(cq.c_struct()))
    }
}

unsafe extern "C" fn end_poll<const ONE_RING: bool>(cq: *mut ibv_cq_ex) {
    starts_a_cache_line();
    // SAFETY: only a CQ of ours has this function, and an open session is the caller's.
    unsafe { Poller::end::<ONE_RING>(&Cq::from_c(cq).queue) }
}

/// Gives the copy of the entry that the CQ's last session step delivered.
///
/// # Safety
/// The application has passed this CQ to a reader, so no step runs until that returns.
#[inline(always)]
unsafe fn current<'a>(cq: *mut CqStruct) -> &'a Cqe {
    // SAFETY: only a CQ of ours has these readers, and only a step writes the member.
    unsafe { &(*cq).current }
}

/// Declares a reader of the session's entry.
macro_rules! reader {
    ($name:ident -> $type:ty, |$cqe:ident| $value:expr) => {
        unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $type {
            starts_a_cache_line();
            // SAFETY: this is a reader.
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
    // SAFETY: this is a reader, whose `gid` the application has given for the answer.
    unsafe {
        let Some(raw) = current(c_struct_of(readers)).source_gid() else { return -libc::ENOENT };
        gid.cast::<[u8; 16]>().write(raw);
    }
    0
}

unsafe extern "C" fn is_unsolicited(readers: *mut efadv_cq) -> bool {
    // SAFETY: this is a reader.
    unsafe { current(c_struct_of(readers)) }.flags().is_unsolicited()
}
