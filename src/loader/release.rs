// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What differs between the releases of libibverbs.
//!
//! `docs/libibverbs.md` says how to add one.

use core::ptr;

use efa_abi::private_abi::{PrivateAbi, SUPPORTED};

/// Declares [`Op`], and counts its members.
macro_rules! operations {
    ($($op:ident,)*) => {
        /// The members of `verbs_context_ops` in the newest release, in order.
        #[allow(dead_code, reason = "the members that EFA lacks still take up a slot")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd)]
        pub enum Op {
            $($op,)*
        }

        /// The number of members in the newest release.
        pub const MAX_SLOTS: usize = [$(Op::$op),*].len();
    };
}

operations! {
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

/// A run of upstream releases with one private layout. The ABI number alone does not name it: layouts changed within
/// 34 and within 59.
pub struct Release {
    /// The first release of the run.
    pub number: u8,
    /// The number of its private ABI.
    abi: u32,
    /// The number of members in `verbs_context_ops`.
    pub slots: usize,
    /// The bytes of `verbs_context` before its `ibv_context`.
    pub context_front: usize,
    /// The members that `ibv_qp_ex` has after `wr_abort`. `verbs_qp.comp_mask` follows them.
    pub later_qp_ops: usize,
    /// The members that `verbs_context_ops` gained.
    added_ops: &'static [Op],
}

/// Every layout that the provider knows, oldest first. `cmake/versions.cmake` reads the numbers from these lines.
#[rustfmt::skip]
pub const RELEASES: [Release; 8] = [
    Release { number: 36, abi: 34, slots: 76, context_front: 320, later_qp_ops: 0, added_ops: &[] },
    Release { number: 44, abi: 34, slots: 76, context_front: 320, later_qp_ops: 1, added_ops: &[] },
    Release { number: 45, abi: 34, slots: 76, context_front: 320, later_qp_ops: 2, added_ops: &[] },
    Release { number: 57, abi: 57, slots: 76, context_front: 320, later_qp_ops: 2, added_ops: &[] },
    Release { number: 59, abi: 59, slots: 79, context_front: 344, later_qp_ops: 2,
              added_ops: &[Op::AllocDmah, Op::DeallocDmah, Op::RegMrEx] },
    Release { number: 62, abi: 59, slots: 81, context_front: 352, later_qp_ops: 2,
              added_ops: &[Op::DmExportDmabufFd, Op::QueryPortSpeed] },
    Release { number: 64, abi: 64, slots: 83, context_front: 368, later_qp_ops: 2,
              added_ops: &[Op::AllocBuf, Op::FreeBuf] },
    Release { number: 65, abi: 65, slots: 93, context_front: 368, later_qp_ops: 2,
              added_ops: &[Op::CreateCompCntr, Op::DestroyCompCntr, Op::IncCompCntr, Op::IncErrCompCntr,
                           Op::QpAttachCompCntr, Op::QueryCompCntrCaps, Op::ReadCompCntr,
                           Op::ReadErrCompCntr, Op::SetCompCntr, Op::SetErrCompCntr] },
];

/// The newest layout.
pub const NEWEST: &Release = {
    let [.., newest] = &RELEASES;
    newest
};

/// The words that a QP keeps after `wr_abort`, for the later members of `ibv_qp_ex` and the two of `verbs_qp`.
pub const QP_TAIL_WORDS: usize = 4;

const _: () = {
    assert!(NEWEST.slots == MAX_SLOTS, "Op must list every member of the newest verbs_context_ops");
    let mut releases = RELEASES.as_slice();
    while let [release, later @ ..] = releases {
        assert!(release.later_qp_ops + 2 <= QP_TAIL_WORDS, "verbs_qp has outgrown QP_TAIL_WORDS");
        if let [next, ..] = later {
            assert!(release.slots + next.added_ops.len() == next.slots, "added_ops must list every new member");
        }
        releases = later;
    }
};

impl Release {
    /// Whether some known release has this ABI's number. Upstream changes the number when something breaks, even a
    /// signature alone, so no measurement can vouch for an unknown one.
    pub fn knows(abi: PrivateAbi) -> bool {
        SUPPORTED.contains(&abi.number())
    }

    /// The release that a libibverbs with a known ABI is, given a test of its measured layout.
    ///
    /// Vendors backport, so a vendor's build may have the layout of any release. Where two releases have the same
    /// layout, the nearer in number tells the signatures.
    pub fn find(abi: PrivateAbi, has_layout_of: impl Fn(&Self) -> bool) -> Option<&'static Self> {
        let (distance, release) = RELEASES
            .iter()
            .filter(|release| has_layout_of(release))
            .map(|release| (release.abi.abs_diff(abi.number()), release))
            .min_by_key(|&(distance, _)| distance)?;
        (distance == 0 || abi.is_vendors()).then_some(release)
    }

    /// The index of an operation in this release's `verbs_context_ops`, if it has one.
    pub fn slot(&self, op: Op) -> Option<usize> {
        let missing_ops = RELEASES.iter().filter(|later| later.number > self.number).flat_map(|later| later.added_ops);
        missing_ops
            .copied()
            .try_fold(op as usize, |slot, missing| (missing != op).then(|| slot - usize::from(missing < op)))
    }

    /// This release's `verbs_context_ops`, with those of `functions` that it has a slot for, and NULL elsewhere.
    pub fn table_of(&self, functions: &[(Op, *const ())]) -> [*const (); MAX_SLOTS] {
        let mut table = [ptr::null(); MAX_SLOTS];
        for &(op, function) in functions {
            if let Some(slot) = self.slot(op).and_then(|slot| table.get_mut(slot)) {
                *slot = function;
            }
        }
        table
    }

    /// Whether `ibv_cmd_get_context` takes an array of descriptors as its fourth argument.
    pub fn context_takes_fds(&self) -> bool {
        self.number >= 57
    }

    /// Whether `ibv_cmd_create_cq_ex` takes the ring's memory as its third argument.
    pub fn cq_takes_memory(&self) -> bool {
        self.number >= 59
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_supported_abi_has_a_release() {
        let mut abis = RELEASES.each_ref().map(|release| release.abi).to_vec();
        abis.dedup();
        assert_eq!(abis, SUPPORTED);
    }

    #[test]
    fn slots_are_those_of_the_headers() {
        let slots = |op| RELEASES.each_ref().map(|release| release.slot(op));
        assert_eq!(slots(Op::PostSend), [55, 55, 55, 55, 57, 58, 60, 64].map(Some));
        assert_eq!(slots(Op::ReqNotifyCq), [69, 69, 69, 69, 72, 74, 76, 84].map(Some));
        assert_eq!(slots(Op::QueryPortSpeed), [None, None, None, None, None, Some(64), Some(66), Some(72)]);
    }

    #[test]
    fn only_a_vendors_build_may_have_another_abis_layout() {
        let find = |version, slots| {
            let abi = PrivateAbi::from_version(version).unwrap();
            let found = Release::find(abi, |release| (release.slots, release.later_qp_ops) == (slots, 2));
            found.filter(|_| Release::knows(abi)).map(|release| release.number)
        };
        assert_eq!(find(c"IBVERBS_PRIVATE_64", 83), Some(64));
        assert_eq!(find(c"IBVERBS_PRIVATE_64", 93), None);
        assert_eq!(find(c"IBVERBS_PRIVATE_64amzn0", 93), Some(65));
        assert_eq!(find(c"IBVERBS_PRIVATE_64amzn0", 94), None);
        assert_eq!(find(c"IBVERBS_PRIVATE_66amzn0", 93), None);
        assert_eq!([c"IBVERBS_PRIVATE_34x", c"IBVERBS_PRIVATE_57x"].map(|abi| find(abi, 76)), [Some(45), Some(57)]);
    }

    #[test]
    fn an_abi_is_read_from_its_version_and_its_function_together() {
        let strings = b"\0IBVERBS_PRIVATE_65\0IBVERBS_PRIVATE_x\0IBVERBS_PRIVATE_6/\0verbs_register_driver_6/\0\
            verbs_register_driver_x\0verbs_register_driver_64amzn0\0IBVERBS_PRIVATE_64amzn0\0";
        let [abi] = PrivateAbi::all_in(strings).collect::<Vec<_>>()[..] else { panic!("not one ABI") };
        assert_eq!((abi.name(), abi.number(), abi.is_vendors()), ("64amzn0", 64, true));
        assert_eq!(abi.plugin_name().to_string(), "libefa-rdmav64amzn0.so");
    }
}
