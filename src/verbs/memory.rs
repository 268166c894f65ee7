// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Memory regions and address handles: kernel objects to which the provider adds little.

use super::domain::Pd;
use crate::ibverbs::{AhStruct, Kept, Lent, Object};
use crate::sys::driver::verbs_mr;
use crate::sys::efadv::MrValidity::*;
use crate::sys::efadv::efadv_mr_attr;

/// A memory region.
pub type Mr = Object<verbs_mr, ParentMemory>;
/// An address handle.
pub type Ah = Object<AhStruct, ParentMemory>;

/// Keeps the memory of a parent domain. The application may free that domain before its MRs and AHs, whose `pd`
/// members must not dangle.
pub struct ParentMemory {
    _domain: Option<Kept<Pd>>,
}

impl ParentMemory {
    /// For an object in `pd`. The kernel itself refuses to free a plain protection domain first.
    pub fn of(pd: Lent<Pd>) -> Self {
        Self { _domain: pd.is_parent().then(|| pd.keep()) }
    }
}

/// The answer to `efadv_query_mr`, from the kernel's reply. Both number the validity bits alike.
pub fn describe([validity, recv, rdma_read, rdma_recv]: [u16; 4]) -> efadv_mr_attr {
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
        assert_eq!(
            describe([0b1101, 7, 8, 9]),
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
