// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Views of the places in which the application gets its completions.

use core::ffi::{c_int, c_uint};
use core::marker::PhantomData;
use core::mem::offset_of;

use super::CqStruct;
use crate::sys::verbs::{IBV_WC_WITH_IMM, ibv_wc};
use efa_core::wire::cqe::Cqe;

/// The part of `ibv_poll_cq`'s array that is still to be filled.
///
/// # Invariants
/// `room` is not negative, and that many elements are writable at `next` during `'a`. They may be uninitialised.
pub struct WcArray<'a> {
    next: *mut ibv_wc,
    room: c_int,
    application: PhantomData<&'a mut [ibv_wc]>,
}

impl<'a> WcArray<'a> {
    /// Wraps the arguments of a call. An array with no room gives `None`.
    ///
    /// # Safety
    /// The application has passed this array, with this length, to a call that lasts for `'a`.
    #[inline(always)]
    pub unsafe fn new(first: *mut ibv_wc, room: c_int) -> Option<Self> {
        (room > 0).then_some(Self { next: first, room, application: PhantomData })
    }

    /// Counts the elements that are left.
    #[inline(always)]
    pub fn room(&self) -> c_int {
        self.room
    }

    /// Offers the next element, if there is one. It is used up only if it is filled.
    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<VacantWc<'_, 'a>> {
        (self.room != 0).then_some(VacantWc(self))
    }
}

/// The next element of a [`WcArray`].
///
/// # Invariants
/// The array has room.
pub struct VacantWc<'v, 'a>(&'v mut WcArray<'a>);

impl<'a> VacantWc<'_, 'a> {
    /// Uses the element up, for a completion of the request `wr_id`.
    #[inline(always)]
    pub fn occupy(self, wr_id: u64) -> Wc<'a> {
        let wc = self.0.next;
        (self.0.next, self.0.room) = (wc.wrapping_add(1), self.0.room - 1);
        // SAFETY: by both invariants, the element is writable.
        unsafe { ((*wc).wr_id, (*wc).wc_flags) = (wr_id, 0) };
        Wc(wc, PhantomData)
    }
}

/// An element of a [`WcArray`] that is being filled. The members that are not set stay as they were, as with C.
///
/// The number of stores is what limits a poll, so neighbouring members are set together.
///
/// # Invariants
/// The element is writable during `'a`.
pub struct Wc<'a>(*mut ibv_wc, PhantomData<&'a mut ibv_wc>);

/// Sets two neighbouring 32-bit members of a [`Wc`] with one store.
macro_rules! set_pair {
    ($wc:expr, $low:ident, $high:ident) => {{
        const { assert!(offset_of!(ibv_wc, $high) == offset_of!(ibv_wc, $low) + 4) };
        let pair = u64::from($low) | (u64::from($high) << 32);
        // SAFETY: by the invariant the element is writable, and the assertion shows that both members are covered.
        unsafe { $wc.0.byte_add(offset_of!(ibv_wc, $low)).cast::<u64>().write_unaligned(pair) }
    }};
}

impl Wc<'_> {
    /// Sets what happened, and to what kind of request.
    #[inline(always)]
    pub fn set_outcome(&mut self, status: c_uint, opcode: c_uint) {
        set_pair!(self, status, opcode);
    }

    /// Sets the remaining members of a send's completion.
    #[inline(always)]
    pub fn set_sent(&mut self, vendor_err: u32, qp_num: u32) {
        // SAFETY: by the invariant, the element is writable.
        unsafe { ((*self.0).vendor_err, (*self.0).qp_num) = (vendor_err, qp_num) }
    }

    /// Sets the device's status and the length of a receive.
    #[inline(always)]
    pub fn set_received(&mut self, vendor_err: u32, byte_len: u32) {
        set_pair!(self, vendor_err, byte_len);
    }

    /// Sets the two ends of a receive.
    #[inline(always)]
    pub fn set_ends(&mut self, qp_num: u32, src_qp: u32, slid: u16) {
        set_pair!(self, qp_num, src_qp);
        // SAFETY: by the invariant, the element is writable.
        unsafe { ((*self.0).slid, (*self.0).sl) = (slid, 0) }
    }

    /// Sets the immediate data of a receive, in network order, and the flag that says that it has any.
    #[inline(always)]
    pub fn set_immediate(&mut self, imm_data: u32) {
        // SAFETY: by the invariant, the element is writable.
        unsafe { ((*self.0).imm_data, (*self.0).wc_flags) = (imm_data, IBV_WC_WITH_IMM) }
    }
}

/// The members of an extended CQ through which a poll session shows the application its completion.
///
/// # Invariants
/// The CQ is live, during `'a`, and this thread is taking a step of its poll session, which gives it those members.
#[derive(Clone, Copy)]
pub struct CurrentCompletion<'a>(*mut CqStruct, PhantomData<&'a CqStruct>);

impl CurrentCompletion<'_> {
    /// Names the members of `cq`.
    ///
    /// # Safety
    /// The CQ is live and ours, and the caller is taking a step of its poll session for as long as the result lives.
    #[inline(always)]
    pub unsafe fn of(cq: *mut CqStruct) -> Self {
        Self(cq, PhantomData)
    }

    /// Shows a completion.
    #[inline(always)]
    pub fn set(self, wr_id: u64, status: c_uint, entry: Cqe) {
        self.set_entry(entry);
        // SAFETY: by the invariant, the members are this thread's to write.
        unsafe { ((*self.0).cq.wr_id, (*self.0).cq.status) = (wr_id, status) }
    }

    /// Sets the entry from which the readers take their answers.
    #[inline(always)]
    pub fn set_entry(self, entry: Cqe) {
        // SAFETY: by the invariant, the member is this thread's to write.
        unsafe { (*self.0).current = entry }
    }
}
