// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Which QPs the device can have.

use super::limits::Limits;
use crate::error::{Error, Result, names, supported_bits, supported_flags};
use crate::sys::efadv::DriverQpType::EFADV_QP_DRIVER_TYPE_SRD;
use crate::sys::efadv::QpFlags::*;
use crate::sys::efadv::WrFlags::EFADV_WR_EX_WITH_PROCESSING_HINTS;
use crate::sys::efadv::efadv_qp_init_attr;
use crate::sys::kernel::*;
use crate::sys::verbs::*;

/// Refuses attributes that the device or the transport lacks. The entry point has checked
/// that the type is UD or the driver's.
pub fn check(limits: &Limits, attr: &ibv_qp_init_attr_ex, efa: &efadv_qp_init_attr) -> Result<()> {
    if efa.driver_qp_type != EFADV_QP_DRIVER_TYPE_SRD as u32 {
        return Err(Error::unsupported("driver_qp_type must be SRD").got(efa.driver_qp_type.into()));
    }
    let flags = limits.bits_if(EFA_QUERY_DEVICE_CAPS_RDMA_WRITE, EFADV_QP_FLAGS_INLINE_WRITE as u32)
        + limits.bits_if(EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV, EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV as u32);
    supported_flags(names::EFA_QP_FLAGS, efa.flags, flags)?;
    supported_flags(names::QP_INIT_MASK, attr.comp_mask, IBV_QP_INIT_ATTR_PD + IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)?;
    if attr.pd.is_null() {
        return Err(NO_PD);
    }

    let sends = IBV_QP_EX_WITH_SEND + IBV_QP_EX_WITH_SEND_WITH_IMM;
    let writes = IBV_QP_EX_WITH_RDMA_WRITE + IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    let rdma = limits.bits_if(EFA_QUERY_DEVICE_CAPS_RDMA_READ, IBV_QP_EX_WITH_RDMA_READ)
        + limits.bits_if(EFA_QUERY_DEVICE_CAPS_RDMA_WRITE, writes);
    supported_flags(names::SEND_OPS, attr.send_ops_flags, sends + rdma)?;
    let asked_rdma = attr.send_ops_flags & u64::from(rdma);
    if attr.qp_type != IBV_QPT_DRIVER && asked_rdma != 0 {
        return Err(Error::unsupported("needs an SRD QP").of_flags(names::SEND_OPS, asked_rdma));
    }
    supported_bits("the EFA wr_flags", efa.wr_flags, EFADV_WR_EX_WITH_PROCESSING_HINTS as u32)?;
    if !attr.srq.is_null() {
        return Err(Error::invalid("srq: EFA has no shared receive queues"));
    }
    Ok(())
}

/// The refusal of a QP that names no PD.
pub const NO_PD: Error = Error::invalid("a QP needs a PD, and IBV_QP_INIT_ATTR_PD in comp_mask");
