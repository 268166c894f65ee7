//! An open device.

use alloc::boxed::Box;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::limits::Limits;
use crate::error::{Error, Result};
use crate::ibverbs::library::library;
use crate::ibverbs::release::{Op, Release};
use crate::ibverbs::{Object, Uverbs};
use crate::mem::try_slice;
use crate::sys::kernel::*;
use crate::sys::verbs::{IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES, ibv_context};

pub type Context = Object<ibv_context, ContextBody>;

pub struct ContextBody {
    pub limits: Limits,
    /// Whether the kernel's device query has a driver part.
    pub queries_driver: bool,
    /// The kernel enforces these two. They are kept to explain its refusals.
    pub max_cqe: u32,
    pub max_mr_size: u64,
    /// For each QP number, in the bits that are unique: how many lives its queues have had.
    generations: Box<[AtomicU32]>,
}

impl ContextBody {
    pub fn open(kernel: &Uverbs, greeting: &efa_alloc_ucontext_resp) -> Result<Self> {
        if greeting.cmds_supp_udata_mask & EFA_USER_CMDS_SUPP_UDATA_CREATE_AH == 0 {
            return Err(Error::unsupported("this kernel's EFA driver is too old to give address handle numbers"));
        }
        let queries_driver = greeting.cmds_supp_udata_mask & EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE != 0;
        let (attr, device) = kernel.query_device(queries_driver)?;
        let mut limits = Limits::new(greeting, &device, attr.max_qp, attr.max_sge_rd)?;

        let library = library()?;
        limits.caps = carried_caps(limits.caps, library.release, library.understands_ordering_caps);
        let generations = try_slice(usize::from(limits.qp_mask) + 1, |_| AtomicU32::new(0))?;
        Ok(Self { limits, queries_driver, max_cqe: attr.max_cqe as u32, max_mr_size: attr.max_mr_size, generations })
    }

    /// 1 for the first life of a QP number, and one more for each reuse or reset.
    pub fn next_generation(&self, qp_number: u16) -> u32 {
        let lives = self.generations.get(usize::from(qp_number & self.limits.qp_mask));
        lives.map_or(0, |lives| lives.fetch_add(1, Relaxed).wrapping_add(1))
    }

    pub fn data_in_order_caps(&self) -> i32 {
        if self.limits.has(EFA_QUERY_DEVICE_CAPS_DATA_POLLING_128) {
            IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES
        } else {
            0
        }
    }
}

/// Nothing is advertised that this libibverbs cannot carry.
fn carried_caps(mut caps: u32, release: &Release, understands_ordering_caps: bool) -> u32 {
    for (cap, carried) in [
        (EFA_QUERY_DEVICE_CAPS_COMP_CNTR, release.has(Op::CreateCompCntr)),
        (EFA_QUERY_DEVICE_CAPS_CQ_WITH_EXT_MEM, release.cq_takes_memory()),
        (EFA_QUERY_DEVICE_CAPS_DATA_POLLING_128, understands_ordering_caps),
    ] {
        if !carried {
            caps &= !cap;
        }
    }
    caps
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ibverbs::release::RELEASES;

    #[test]
    fn old_releases_lose_what_they_cannot_carry() {
        let caps = RELEASES.each_ref().map(|release| carried_caps(0x3ff, release, release.number >= 45));
        assert_eq!(caps, [0x26f, 0x26f, 0x27f, 0x27f, 0x2ff, 0x2ff, 0x2ff, 0x3ff]);
    }
}
