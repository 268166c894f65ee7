//! Completion counters.

use super::abi::verbs::*;
use super::abi::*;
use super::api::CounterVerbs;
use super::{Device, Qp, check, created, offered};
use crate::failure::Result;

#[derive(Clone, Copy)]
pub struct Counter<'d> {
    verbs: &'d CounterVerbs,
    raw: *mut ibv_comp_cntr,
}

impl Device {
    pub fn counter_caps(&self) -> Result<ibv_comp_cntr_caps> {
        const VERB: &str = "ibv_query_comp_cntr_caps";
        let query = offered(VERB, self.counter_verbs.as_ref())?._ibv_query_comp_cntr_caps;
        // SAFETY: the struct holds only integers, and is the one that the verb fills.
        unsafe { Self::query(VERB, |caps| query(self.context, caps, size_of::<ibv_comp_cntr_caps>())) }
    }

    /// A counter must be older than the QPs that it is attached to, which alone can detach it.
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
    pub fn attach(self, qp: Qp, op_mask: u32) -> Result<()> {
        let mut attr = ibv_qp_attach_comp_cntr_attr { comp_mask: 0, op_mask };
        // SAFETY: both are live while their device is borrowed.
        let code = unsafe { (self.verbs.ibv_qp_attach_comp_cntr)(qp.raw, self.raw, &mut attr) };
        check("ibv_qp_attach_comp_cntr", code)
    }

    pub fn set(self, value: u64) -> Result<()> {
        // SAFETY: the counter is live.
        check("ibv_set_comp_cntr", unsafe { (self.verbs.ibv_set_comp_cntr)(self.raw, value) })
    }

    pub fn add(self, amount: u64) -> Result<()> {
        // SAFETY: the counter is live.
        check("ibv_inc_comp_cntr", unsafe { (self.verbs.ibv_inc_comp_cntr)(self.raw, amount) })
    }

    pub fn completions(self) -> Result<u64> {
        // SAFETY: the counter is live, and the verb fills an integer.
        unsafe { Device::query("ibv_read_comp_cntr", |value| (self.verbs.ibv_read_comp_cntr)(self.raw, value)) }
    }

    pub fn errors(self) -> Result<u64> {
        // SAFETY: as in `completions`.
        unsafe { Device::query("ibv_read_err_comp_cntr", |value| (self.verbs.ibv_read_err_comp_cntr)(self.raw, value)) }
    }
}
