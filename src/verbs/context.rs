// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! An open device.

use efa_core::mem::Shared;
use efa_core::queue::Directory;

use super::limits::Limits;
use crate::error::{Error, Result};
use crate::ibverbs::{ContextStruct, Library, Object, Uverbs};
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
    /// The QPs, by which a poll finds the queue of each entry.
    pub(super) directory: Shared<Directory>,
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
        let directory = Directory::try_new(limits.qp_mask)?;
        Ok(Self { limits, queries_driver, attr, directory })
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
