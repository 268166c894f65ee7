//! Memory regions: kernel objects to which the provider adds only a hold on their domain.

use super::domain::ParentHold;
use crate::error::Result;
use crate::ibverbs::Object;
use crate::sys::driver::verbs_mr;
use crate::sys::efadv::MrValidity::*;
use crate::sys::efadv::efadv_mr_attr;

pub type Mr = Object<verbs_mr, ParentHold>;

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
