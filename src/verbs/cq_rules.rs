// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Which CQs the device can have.

use super::limits::Limits;
use crate::error::{Error, Result, names, reserved, supported_bits, supported_flags};
use crate::sys::efadv::WcFlags::*;
use crate::sys::efadv::efadv_cq_init_attr;
use crate::sys::kernel::*;
use crate::sys::verbs::*;

/// Refuses EFA attributes that the device lacks. They are checked before the others are even read.
pub fn check_efa(limits: &Limits, efa: &efadv_cq_init_attr) -> Result<()> {
    reserved("the EFA comp_mask", efa.comp_mask)?;
    let readers = limits.bits_if(EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID, EFADV_WC_EX_WITH_SGID as u32)
        + limits.bits_if(EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV, EFADV_WC_EX_WITH_IS_UNSOLICITED as u32);
    supported_flags(names::EFA_WC_FLAGS, efa.wc_flags, readers)
}

/// Refuses attributes of the verbs API that the device lacks.
pub fn check(limits: &Limits, attr: &ibv_cq_init_attr_ex) -> Result<()> {
    supported_bits("comp_mask", attr.comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS + IBV_CQ_INIT_ATTR_MASK_PD)?;
    supported_flags(names::WC_FLAGS, attr.wc_flags, IBV_WC_STANDARD_FLAGS)?;
    supported_flags(names::CQ_FLAGS, attr.flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED)?;
    if !attr.channel.is_null() && !limits.has(EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS) {
        return Err(Error::unsupported("channel: the device has no completion events"));
    }
    Ok(())
}
