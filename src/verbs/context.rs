// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! An open device.

use alloc::boxed::Box;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::limits::Limits;
use crate::error::{Error, Result};
use crate::ibverbs::{ContextStruct, Library, Object, Uverbs};
use crate::mem::try_slice;
use crate::sys::kernel::*;
use crate::sys::verbs::{IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES, ibv_device_attr};

/// An open device.
pub type Context = Object<ContextStruct, ContextBody>;

/// What the provider knows of an open device.
pub struct ContextBody {
    /// The limits that the provider enforces.
    pub limits: Limits,
    /// Whether the kernel's device query has a driver part.
    pub queries_driver: bool,
    /// The limits that the kernel enforces. They are kept to explain its refusals.
    pub(super) attr: ibv_device_attr,
    /// How many times each QP number has been created or reset, indexed by the number's unique bits.
    generations: Box<[AtomicU32]>,
}

impl ContextBody {
    /// Queries the device, given the reply to the get-context command.
    pub fn open(kernel: &Uverbs, greeting: &efa_alloc_ucontext_resp) -> Result<Self> {
        if greeting.cmds_supp_udata_mask & EFA_USER_CMDS_SUPP_UDATA_CREATE_AH == 0 {
            return Err(Error::unsupported("this kernel's EFA driver is too old to give address handle numbers"));
        }
        let queries_driver = greeting.cmds_supp_udata_mask & EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE != 0;
        let (attr, device) = kernel.query_device(queries_driver)?;
        let mut limits = Limits::new(greeting, &device, attr.max_qp, attr.max_sge_rd)?;

        limits.caps &= !uncarried_caps(kernel.library());
        let generations = try_slice(usize::from(limits.qp_mask) + 1, |_| AtomicU32::new(0))?;
        Ok(Self { limits, queries_driver, attr, generations })
    }

    /// Counts a creation or reset of a QP: gives 1 for the first use of its number, and one more each time after.
    pub fn next_generation(&self, qp_number: u16) -> u32 {
        let lives = self.generations.get(usize::from(qp_number & self.limits.qp_mask));
        lives.map_or(0, |lives| lives.fetch_add(1, Relaxed).wrapping_add(1))
    }

    /// The answer to `ibv_query_qp_data_in_order`, which is the same for every QP.
    pub fn data_in_order_caps(&self) -> i32 {
        if self.limits.has(EFA_QUERY_DEVICE_CAPS_DATA_POLLING_128) {
            IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES
        } else {
            0
        }
    }
}

/// The capabilities that this libibverbs cannot carry, and that are therefore not advertised.
fn uncarried_caps(library: &Library) -> u32 {
    let caps = [
        (EFA_QUERY_DEVICE_CAPS_COMP_CNTR, library.has_counters()),
        (EFA_QUERY_DEVICE_CAPS_CQ_WITH_EXT_MEM, library.has_dmabuf_cqs()),
        (EFA_QUERY_DEVICE_CAPS_DATA_POLLING_128, library.understands_ordering_caps()),
    ];
    caps.into_iter().filter_map(|(cap, carried)| (!carried).then_some(cap)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ibverbs::fake;

    #[test]
    fn old_releases_lose_what_they_cannot_carry() {
        let caps = fake::releases().map(|library| 0x3ff & !uncarried_caps(&library));
        assert_eq!(caps, [0x26f, 0x26f, 0x27f, 0x27f, 0x2ff, 0x2ff, 0x2ff, 0x3ff]);
    }
}
