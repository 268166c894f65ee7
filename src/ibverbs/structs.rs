// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The C structs of CQs and QPs, and the members that the data path reads.

use core::ffi::c_uint;
use core::sync::atomic::AtomicU32;

use efa_abi::records;

use super::Object;
use crate::loader::release::QP_TAIL_WORDS;
use crate::sys::efadv::{efadv_cq, efadv_qp};
use crate::sys::verbs::{ibv_cq_ex, ibv_qp_ex};
use efa_core::wire::cqe::Cqe;

/// The C struct of a completion queue.
#[repr(C)]
pub struct CqStruct {
    /// What the verbs know of the CQ.
    pub cq: ibv_cq_ex,
    /// What `efadv_cq_from_ibv_cq_ex` gives.
    pub efadv: efadv_cq,
    /// A copy of a poll session's entry, for the readers. Applications also call them after the session.
    pub current: Cqe,
    /// What `efa-doctor inspect` reads.
    pub(super) record: records::Cq,
}

/// The C struct of a queue pair.
#[repr(C)]
pub struct QpStruct {
    /// What the verbs know of the QP.
    pub qp: ibv_qp_ex,
    /// The rest of `ibv_qp_ex` and of `verbs_qp`, whose layout depends on the release.
    pub(super) rest: [u64; QP_TAIL_WORDS],
    /// What `efadv_qp_from_ibv_qp_ex` gives.
    pub efadv: efadv_qp,
    /// The operations that have a counter attached.
    pub(super) counted_ops: AtomicU32,
    /// What `efa-doctor inspect` reads.
    pub(super) record: records::Qp,
}

impl<T> Object<QpStruct, T> {
    /// The `ibv_qp_state`. Never cache it: `ibv_modify_qp` and `ibv_query_qp` both write it.
    #[inline(always)]
    pub fn state(&self) -> c_uint {
        // SAFETY: the C struct is live, and the member is an aligned integer.
        unsafe { (&raw const (*self.c_struct()).qp.qp_base.state).read_volatile() }
    }

    /// The QP number.
    #[inline(always)]
    pub fn number(&self) -> u32 {
        // SAFETY: the create command set the number, which never changes.
        unsafe { (*self.c_struct()).qp.qp_base.qp_num }
    }

    /// The id that the application has stored for the next `ibv_wr_*` builder.
    #[inline(always)]
    pub fn next_wr_id(&self) -> u64 {
        // SAFETY: the member is zeroed at creation, and written only by the thread that has the session.
        unsafe { (*self.c_struct()).qp.wr_id }
    }

    /// The send flags that the application has stored for the next `ibv_wr_*` builder.
    #[inline(always)]
    pub fn next_wr_flags(&self) -> c_uint {
        // SAFETY: the member is zeroed at creation, and written only by the thread that has the session.
        unsafe { (*self.c_struct()).qp.wr_flags }
    }
}
