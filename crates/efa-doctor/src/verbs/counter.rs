// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Completion counters.

use efa_abi::attr::*;
use efa_abi::verbs::*;

use super::api::CounterVerbs;
use super::call::{check, created, offered};
use super::device::Device;
use super::qp::Qp;
use crate::failure::Result;

/// A completion counter.
#[derive(Clone, Copy)]
pub struct Counter<'d> {
    verbs: &'d CounterVerbs,
    raw: *mut ibv_comp_cntr,
}

impl Device {
    /// What the device's completion counters can do.
    pub fn counter_caps(&self) -> Result<ibv_comp_cntr_caps> {
        const VERB: &str = "ibv_query_comp_cntr_caps";
        let query = offered(VERB, self.counter_verbs.as_ref())?._ibv_query_comp_cntr_caps;
        // SAFETY: the struct holds only integers, and is the one that the verb fills.
        unsafe { Self::query(VERB, |caps| query(self.context, caps, size_of::<ibv_comp_cntr_caps>())) }
    }

    /// Creates a counter. Create it before the QPs that it will count, since only destroying a QP detaches it.
    pub fn create_counter(&self) -> Result<Counter<'_>> {
        const VERB: &str = "ibv_create_comp_cntr";
        let verbs = offered(VERB, self.counter_verbs.as_ref())?;
        let mut attr = ibv_comp_cntr_init_attr { comp_mask: 0, type_: IBV_COMP_CNTR_TYPE_WRS, flags: 0 };
        // SAFETY: the context is open. Destroying a counter that is in use only fails.
        unsafe {
            let raw = created(VERB, (verbs.ibv_create_comp_cntr)(self.context, &mut attr))?;
            self.own(raw, "ibv_destroy_comp_cntr", verbs.ibv_destroy_comp_cntr);
            Ok(Counter { verbs, raw })
        }
    }
}

impl Counter<'_> {
    /// Has the counter count those operations of the QP whose bits are in the mask.
    pub fn attach(self, qp: Qp, op_mask: u32) -> Result<()> {
        let mut attr = ibv_qp_attach_comp_cntr_attr { comp_mask: 0, op_mask };
        // SAFETY: both are live while their device is borrowed.
        let code = unsafe { (self.verbs.ibv_qp_attach_comp_cntr)(qp.raw, self.raw, &mut attr) };
        check("ibv_qp_attach_comp_cntr", code)
    }

    /// Sets the count of completions.
    pub fn set(self, value: u64) -> Result<()> {
        // SAFETY: the counter is live.
        check("ibv_set_comp_cntr", unsafe { (self.verbs.ibv_set_comp_cntr)(self.raw, value) })
    }

    /// Adds to the count of completions.
    pub fn add(self, amount: u64) -> Result<()> {
        // SAFETY: the counter is live.
        check("ibv_inc_comp_cntr", unsafe { (self.verbs.ibv_inc_comp_cntr)(self.raw, amount) })
    }

    /// Reads the count of completions.
    pub fn completions(self) -> Result<u64> {
        // SAFETY: the counter is live, and the verb fills an integer.
        unsafe { Device::query("ibv_read_comp_cntr", |value| (self.verbs.ibv_read_comp_cntr)(self.raw, value)) }
    }

    /// Reads the count of errors.
    pub fn errors(self) -> Result<u64> {
        // SAFETY: the counter is live, and the verb fills an integer.
        unsafe { Device::query("ibv_read_err_comp_cntr", |value| (self.verbs.ibv_read_err_comp_cntr)(self.raw, value)) }
    }
}
