//! What differs between the releases of libibverbs.
//!
//! To support a new release, add its row to [`RELEASES`], and any new members of `verbs_context_ops` to [`Op`].

use core::ffi::CStr;

/// The members of `verbs_context_ops` in the newest release, in order.
#[allow(dead_code, reason = "the members that EFA lacks still take up a slot")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
#[rustfmt::skip]
pub enum Op {
    AdviseMr, AllocBuf, AllocDm, AllocDmah, AllocMw, AllocNullMr, AllocParentDomain, AllocPd, AllocTd, AsyncEvent,
    AttachCountersPointFlow, AttachMcast, BindMw, CloseXrcd, CqEvent, CreateAh, CreateCompCntr, CreateCounters,
    CreateCq, CreateCqEx, CreateFlow, CreateFlowActionEsp, CreateQp, CreateQpEx, CreateRwqIndTable, CreateSrq,
    CreateSrqEx, CreateWq, DeallocDmah, DeallocMw, DeallocPd, DeallocTd, DeregMr, DestroyAh, DestroyCompCntr,
    DestroyCounters, DestroyCq, DestroyFlow, DestroyFlowAction, DestroyQp, DestroyRwqIndTable, DestroySrq,
    DestroyWq, DetachMcast, DmExportDmabufFd, FreeBuf, FreeContext, FreeDm, GetSrqNum, ImportDm, ImportMr, ImportPd,
    IncCompCntr, IncErrCompCntr, ModifyCq, ModifyFlowActionEsp, ModifyQp, ModifyQpRateLimit, ModifySrq, ModifyWq,
    OpenQp, OpenXrcd, PollCq, PostRecv, PostSend, PostSrqOps, PostSrqRecv, QpAttachCompCntr, QueryCompCntrCaps,
    QueryDeviceEx, QueryEce, QueryPort, QueryPortSpeed, QueryQp, QueryQpDataInOrder, QueryRtValues, QuerySrq,
    ReadCompCntr, ReadCounters, ReadErrCompCntr, RegDmMr, RegDmabufMr, RegMr, RegMrEx, ReqNotifyCq, ReregMr,
    ResizeCq, SetCompCntr, SetEce, SetErrCompCntr, UnimportDm, UnimportMr, UnimportPd,
}

/// The number of members in the newest release.
pub const MAX_SLOTS: usize = Op::UnimportPd as usize + 1;

/// A run of releases with one private layout. The ABI number alone does not name it: layouts changed within 34 and
/// within 59.
pub struct Release {
    /// The first release of the run.
    pub number: u8,
    pub abi: &'static CStr,
    /// The bytes of `verbs_context` before its `ibv_context`.
    pub context_front: usize,
    /// The members that `ibv_qp_ex` has after `wr_abort`. `verbs_qp.comp_mask` follows them.
    pub later_qp_ops: usize,
    /// The members that `verbs_context_ops` gained.
    added_ops: &'static [Op],
}

#[rustfmt::skip]
pub const RELEASES: [Release; 8] = [
    Release { number: 36, abi: c"IBVERBS_PRIVATE_34", context_front: 320, later_qp_ops: 0, added_ops: &[] },
    Release { number: 44, abi: c"IBVERBS_PRIVATE_34", context_front: 320, later_qp_ops: 1, added_ops: &[] },
    Release { number: 45, abi: c"IBVERBS_PRIVATE_34", context_front: 320, later_qp_ops: 2, added_ops: &[] },
    Release { number: 57, abi: c"IBVERBS_PRIVATE_57", context_front: 320, later_qp_ops: 2, added_ops: &[] },
    Release { number: 59, abi: c"IBVERBS_PRIVATE_59", context_front: 344, later_qp_ops: 2,
              added_ops: &[Op::AllocDmah, Op::DeallocDmah, Op::RegMrEx] },
    Release { number: 62, abi: c"IBVERBS_PRIVATE_59", context_front: 352, later_qp_ops: 2,
              added_ops: &[Op::DmExportDmabufFd, Op::QueryPortSpeed] },
    Release { number: 64, abi: c"IBVERBS_PRIVATE_64", context_front: 368, later_qp_ops: 2,
              added_ops: &[Op::AllocBuf, Op::FreeBuf] },
    Release { number: 65, abi: c"IBVERBS_PRIVATE_65", context_front: 368, later_qp_ops: 2,
              added_ops: &[Op::CreateCompCntr, Op::DestroyCompCntr, Op::IncCompCntr, Op::IncErrCompCntr,
                           Op::QpAttachCompCntr, Op::QueryCompCntrCaps, Op::ReadCompCntr,
                           Op::ReadErrCompCntr, Op::SetCompCntr, Op::SetErrCompCntr] },
];

impl Release {
    fn missing_ops(&self) -> impl Iterator<Item = Op> {
        let number = self.number;
        RELEASES.iter().filter(move |later| later.number > number).flat_map(|later| later.added_ops).copied()
    }

    pub fn slots(&self) -> usize {
        MAX_SLOTS - self.missing_ops().count()
    }

    pub fn slot(&self, op: Op) -> Option<usize> {
        self.missing_ops()
            .try_fold(op as usize, |slot, missing| (missing != op).then(|| slot - usize::from(missing < op)))
    }

    pub fn has(&self, op: Op) -> bool {
        self.slot(op).is_some()
    }

    /// `ibv_cmd_get_context` takes an array of descriptors as its fourth argument.
    pub fn context_takes_fds(&self) -> bool {
        self.number >= 57
    }

    /// `ibv_cmd_create_cq_ex` takes the ring's memory as its third argument.
    pub fn cq_takes_memory(&self) -> bool {
        self.number >= 59
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_those_of_the_headers() {
        assert_eq!(RELEASES.each_ref().map(Release::slots), [76, 76, 76, 76, 79, 81, 83, 93]);
        let slots = |op| RELEASES.each_ref().map(|release| release.slot(op));
        assert_eq!(slots(Op::PostSend), [55, 55, 55, 55, 57, 58, 60, 64].map(Some));
        assert_eq!(slots(Op::ReqNotifyCq), [69, 69, 69, 69, 72, 74, 76, 84].map(Some));
        assert_eq!(slots(Op::QueryPortSpeed), [None, None, None, None, None, Some(64), Some(66), Some(72)]);
    }
}
