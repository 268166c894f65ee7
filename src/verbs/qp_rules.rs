//! Which QPs the device can have.

use super::limits::Limits;
use crate::error::{Error, Result, supported_bits};
use crate::sys::efadv::DriverQpType::EFADV_QP_DRIVER_TYPE_SRD;
use crate::sys::efadv::QpFlags::*;
use crate::sys::efadv::WrFlags::EFADV_WR_EX_WITH_PROCESSING_HINTS;
use crate::sys::efadv::efadv_qp_init_attr;
use crate::sys::kernel::*;
use crate::sys::verbs::*;

/// The entry point has checked that the type is UD or the driver's.
pub fn check(limits: &Limits, attr: &ibv_qp_init_attr_ex, efa: &efadv_qp_init_attr) -> Result<()> {
    let srd = attr.qp_type == IBV_QPT_DRIVER;
    if efa.driver_qp_type != EFADV_QP_DRIVER_TYPE_SRD as u32 {
        return Err(Error::unsupported("driver_qp_type must be SRD").got(efa.driver_qp_type.into()));
    }
    let flags = limits.bits_if(EFA_QUERY_DEVICE_CAPS_RDMA_WRITE, EFADV_QP_FLAGS_INLINE_WRITE as u32)
        + limits.bits_if(EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV, EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV as u32);
    supported_bits("the EFA flags", efa.flags, flags)?;
    supported_bits("comp_mask", attr.comp_mask, IBV_QP_INIT_ATTR_PD + IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)?;
    if attr.pd.is_null() {
        return Err(NO_PD);
    }

    let mut operations = IBV_QP_EX_WITH_SEND + IBV_QP_EX_WITH_SEND_WITH_IMM;
    if srd {
        operations += limits.bits_if(EFA_QUERY_DEVICE_CAPS_RDMA_READ, IBV_QP_EX_WITH_RDMA_READ)
            + limits.bits_if(
                EFA_QUERY_DEVICE_CAPS_RDMA_WRITE,
                IBV_QP_EX_WITH_RDMA_WRITE + IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
            );
    }
    supported_bits("send_ops_flags", attr.send_ops_flags, operations)?;
    supported_bits("the EFA wr_flags", efa.wr_flags, EFADV_WR_EX_WITH_PROCESSING_HINTS as u32)?;
    if !attr.srq.is_null() {
        return Err(Error::invalid("srq: EFA has no shared receive queues"));
    }
    Ok(())
}

pub const NO_PD: Error = Error::invalid("a QP needs a PD, and IBV_QP_INIT_ATTR_PD in comp_mask");
