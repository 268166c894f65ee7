//! Memory regions: kernel objects to which the provider adds only a hold on their domain.

use core::ffi::c_int;

use super::context::Context;
use super::domain::{ParentHold, PdHandle};
use super::limits::Limits;
use crate::error::{Error, Result, at_most, supported_bits};
use crate::ibverbs::{Object, Pending};
use crate::mem::Shared;
use crate::sys::driver::verbs_mr;
use crate::sys::efadv::MrValidity::*;
use crate::sys::efadv::efadv_mr_attr;
use crate::sys::kernel::*;
use crate::sys::verbs::*;

pub type Mr = Object<verbs_mr, ParentHold>;

/// `command` registers `length` bytes with these access rights.
pub fn register(
    context: &Context,
    pd: &PdHandle,
    (length, access): (usize, c_int),
    command: impl FnOnce() -> Result<Pending<verbs_mr, ParentHold>>,
) -> Result<Shared<Mr>> {
    let explain = |error: Error| {
        error.explained_by(kernels_rules(&context.limits, context.max_mr_size, length as u64, access as u32))
    };
    Ok(command().map_err(explain)?.finish(ParentHold::on(pd)))
}

fn kernels_rules(limits: &Limits, max_mr_size: u64, length: u64, access: u32) -> Result<()> {
    let rights = IBV_ACCESS_LOCAL_WRITE
        + limits.bits_if(EFA_QUERY_DEVICE_CAPS_RDMA_READ, IBV_ACCESS_REMOTE_READ)
        + limits.bits_if(EFA_QUERY_DEVICE_CAPS_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE);
    if access & (IBV_ACCESS_REMOTE_WRITE + IBV_ACCESS_LOCAL_WRITE) == IBV_ACCESS_REMOTE_WRITE {
        return Err(Error::invalid("access: IBV_ACCESS_REMOTE_WRITE needs IBV_ACCESS_LOCAL_WRITE"));
    }
    supported_bits("access", access & !IBV_ACCESS_OPTIONAL_RANGE, rights)?;
    if length == 0 {
        return Err(Error::invalid("length must not be 0"));
    }
    at_most("length", length, max_mr_size)
}

pub fn query_mr(mr: &Mr) -> Result<efadv_mr_attr> {
    mr.query_interconnects().map(valid_interconnects)
}

/// The kernel numbers the validity bits as `efadv.h` does.
fn valid_interconnects([validity, recv, rdma_read, rdma_recv]: [u16; 4]) -> efadv_mr_attr {
    let mut ic_id_validity = 0;
    let mut if_valid = |bit, id| {
        let valid = validity & bit as u16;
        ic_id_validity += valid;
        if valid == 0 { 0 } else { id }
    };
    let recv_ic_id = if_valid(EFADV_MR_ATTR_VALIDITY_RECV_IC_ID, recv);
    let rdma_read_ic_id = if_valid(EFADV_MR_ATTR_VALIDITY_RDMA_READ_IC_ID, rdma_read);
    let rdma_recv_ic_id = if_valid(EFADV_MR_ATTR_VALIDITY_RDMA_RECV_IC_ID, rdma_recv);
    efadv_mr_attr { comp_mask: 0, ic_id_validity, recv_ic_id, rdma_read_ic_id, rdma_recv_ic_id }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_put_down_to_the_rule_that_it_broke() {
        let limits = Limits { caps: EFA_QUERY_DEVICE_CAPS_RDMA_READ, ..Limits::example() };
        let why = |length, access| kernels_rules(&limits, 100, length, access).map_err(|error| error.to_string());
        assert_eq!(why(100, 0b101 | (1 << 20)), Ok(()));
        assert_eq!(why(100, 0b011), Err("access: asked 0x3, supported 0x5".into()));
        assert!(why(100, 0b010).unwrap_err().contains("needs IBV_ACCESS_LOCAL_WRITE"));
        assert_eq!(why(0, 0), Err("length must not be 0".into()));
        assert_eq!(why(101, 0), Err("length: asked 101, the device allows 100".into()));
        let limits = Limits::example();
        assert_eq!(kernels_rules(&limits, 100, 1, 0b111), Ok(()));
    }

    #[test]
    fn only_known_and_valid_ids_get_through() {
        let attr = valid_interconnects([0b1101, 7, 8, 9]);
        assert_eq!(
            attr,
            efadv_mr_attr {
                comp_mask: 0,
                ic_id_validity: 0b101,
                recv_ic_id: 7,
                rdma_read_ic_id: 0,
                rdma_recv_ic_id: 9
            }
        );
    }
}
