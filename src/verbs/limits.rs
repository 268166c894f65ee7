// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What the device can do. The kernel's numbers are checked here, once, and trusted from then on.

use crate::error::{Error, Result};
use crate::sys::efadv::DeviceCaps::*;
use crate::sys::efadv::efadv_device_attr;
use crate::sys::kernel::*;
use efa_core::wire::wqe::{SEND_BUFFERS, WQE64_INLINE_BYTES, WQE128_INLINE_BYTES};

/// The most entries in any ring. A doorbell counts in 16 bits, so it could not tell a full ring of twice as many from
/// an empty one.
pub const MAX_RING_ENTRIES: u32 = 1 << 15;

/// The limits that the provider needs in order to size and drive the queues.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The `EFA_QUERY_DEVICE_CAPS_*` that the device has and libibverbs can carry.
    pub caps: u32,
    /// QP numbers are unique in these bits.
    pub qp_mask: u16,
    /// How many rings make up one CQ.
    pub sub_cqs: u16,
    /// The most bytes in a send ring.
    pub send_ring_bytes: u32,
    /// Where this is not 0, a send queue is at least this deep, and cannot take a whole ring in one doorbell.
    pub min_send_depth: u32,
    /// The most 64-byte blocks between two doorbells, or 0 for no limit.
    pub batch_blocks: u32,
    /// The most requests in a send queue.
    pub max_send_depth: u32,
    /// The most descriptors in a receive ring. Each SGE takes one.
    pub max_receive_descriptors: u32,
    /// The most SGEs in a send.
    pub max_send_sge: u32,
    /// The most SGEs in a receive.
    pub max_receive_sge: u32,
    /// The most SGEs in an RDMA read or write.
    pub max_rdma_sge: u32,
    /// The most bytes in an RDMA read or write.
    pub max_rdma_size: u32,
    /// The most inline bytes in a 64-byte WQE.
    pub wqe64_inline_bytes: u32,
    /// The most inline bytes in any WQE.
    pub max_inline_bytes: u32,
}

impl Limits {
    /// Checks the kernel's replies. `max_qp` and `max_rdma_sge` come from the core's part of the device query.
    pub fn new(
        context: &efa_alloc_ucontext_resp,
        device: &efa_query_device_resp,
        max_qp: i32,
        max_rdma_sge: i32,
    ) -> Result<Self> {
        if context.sub_cqs_per_cq == 0 {
            return Err(Error::bad_reply("the device must have at least one sub-CQ", 0));
        }
        if max_qp <= 0 {
            return Err(Error::bad_reply("the device must allow at least one QP", max_qp.into()));
        }
        let min_send_depth = match u32::from(context.min_sq_wr) {
            // A queue of depth 1 that cannot take a whole ring could take nothing.
            1 => 2,
            depth if depth > MAX_RING_ENTRIES => {
                return Err(Error::bad_reply("the device's smallest send queue is too deep to drive", depth.into()));
            }
            depth => depth,
        };
        let batch_blocks = u32::from(context.max_tx_batch);
        // A 128-byte WQE is two blocks.
        let room_for_inline = if batch_blocks == 1 { WQE64_INLINE_BYTES } else { WQE128_INLINE_BYTES };
        let wqe64_inline_bytes = u32::from(context.inline_buf_size).min(room_for_inline);
        Ok(Self {
            caps: device.device_caps,
            qp_mask: ((max_qp as u32).min(1 << u16::BITS).next_power_of_two() - 1) as u16,
            sub_cqs: context.sub_cqs_per_cq,
            send_ring_bytes: context.max_llq_size,
            min_send_depth,
            batch_blocks,
            max_send_depth: device.max_sq_wr,
            max_receive_descriptors: device.max_rq_wr,
            max_send_sge: u32::from(device.max_sq_sge).min(SEND_BUFFERS),
            max_receive_sge: device.max_rq_sge.into(),
            max_rdma_sge: (max_rdma_sge as u16).into(),
            max_rdma_size: device.max_rdma_size,
            wqe64_inline_bytes,
            max_inline_bytes: match context.inline_buf_size_ex {
                0 => wqe64_inline_bytes,
                bytes => u32::from(bytes).min(room_for_inline),
            },
        })
    }

    /// Whether the device has this `EFA_QUERY_DEVICE_CAPS_*`.
    pub fn has(&self, cap: u32) -> bool {
        self.caps & cap != 0
    }

    /// `bits` if the device has `cap`, otherwise 0.
    pub fn bits_if(&self, cap: u32, bits: u32) -> u32 {
        if self.has(cap) { bits } else { 0 }
    }

    /// Whether send completions carry all 64 bits of a request id.
    pub fn id64(&self) -> bool {
        self.has(EFA_QUERY_DEVICE_CAPS_SQ_64_BIT_REQ_ID)
    }

    /// The answer to `efadv_query_device`.
    ///
    /// The RDMA bits are of no use without `max_rdma_size`, so a caller whose struct ends before it gets neither.
    pub fn describe(&self, with_rdma: bool) -> efadv_device_attr {
        let rdma = [
            (EFA_QUERY_DEVICE_CAPS_RDMA_READ, EFADV_DEVICE_ATTR_CAPS_RDMA_READ),
            (EFA_QUERY_DEVICE_CAPS_RDMA_WRITE, EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE),
        ];
        let others = [
            (EFA_QUERY_DEVICE_CAPS_RNR_RETRY, EFADV_DEVICE_ATTR_CAPS_RNR_RETRY),
            (EFA_QUERY_DEVICE_CAPS_CQ_WITH_SGID, EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID),
            (EFA_QUERY_DEVICE_CAPS_UNSOLICITED_WRITE_RECV, EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV),
            (EFA_QUERY_DEVICE_CAPS_CQ_WITH_EXT_MEM, EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF),
            (EFA_QUERY_DEVICE_CAPS_COMP_CNTR, EFADV_DEVICE_ATTR_CAPS_COMP_CNTR),
        ];
        let caps = others.into_iter().chain(rdma.into_iter().filter(|_| with_rdma));
        efadv_device_attr {
            comp_mask: 0,
            max_sq_wr: self.max_send_depth,
            max_rq_wr: self.max_receive_descriptors,
            max_sq_sge: self.max_send_sge as u16,
            max_rq_sge: self.max_receive_sge as u16,
            inline_buf_size: self.wqe64_inline_bytes as u16,
            inline_buf_size_ex: self.max_inline_bytes as u16,
            device_caps: caps.map(|(cap, bit)| self.bits_if(cap, bit as u32)).sum(),
            max_rdma_size: self.max_rdma_size,
        }
    }
}

#[cfg(test)]
impl Limits {
    /// An 0xefa1 with every capability.
    pub fn example() -> Self {
        let (context, device) = tests::replies();
        Self::new(&context, &device, 256, 1).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel's description of a typical device, for tests to vary.
    pub fn replies() -> (efa_alloc_ucontext_resp, efa_query_device_resp) {
        let context = efa_alloc_ucontext_resp {
            sub_cqs_per_cq: 1,
            inline_buf_size: 32,
            inline_buf_size_ex: 80,
            max_llq_size: 4096 * 64,
            ..Default::default()
        };
        let device = efa_query_device_resp {
            max_sq_wr: 4096,
            max_rq_wr: 32768,
            max_sq_sge: 2,
            max_rq_sge: 3,
            device_caps: 0x3ff,
            ..Default::default()
        };
        (context, device)
    }

    fn with(change: impl FnOnce(&mut efa_alloc_ucontext_resp)) -> Result<Limits> {
        let (mut context, device) = replies();
        change(&mut context);
        Limits::new(&context, &device, 256, 1)
    }

    #[test]
    fn the_qp_mask_covers_every_qp_and_fits_a_qp_number() {
        let (context, device) = replies();
        let mask = |max_qp| Limits::new(&context, &device, max_qp, 1).map(|limits| limits.qp_mask).ok();
        assert_eq!([-1, 0, 1, 256, 257, i32::MAX].map(mask), [None, None, Some(0), Some(255), Some(511), Some(0xffff)]);
    }

    #[test]
    fn limits_that_cannot_work_are_refused() {
        assert!(with(|context| context.sub_cqs_per_cq = 0).is_err());
        assert!(with(|context| context.min_sq_wr = 32769).is_err());
        assert_eq!(with(|context| context.min_sq_wr = 32768).unwrap().min_send_depth, 32768);
        assert_eq!(with(|context| context.min_sq_wr = 1).unwrap().min_send_depth, 2);
    }

    #[test]
    fn no_more_inline_data_is_offered_than_a_wqe_can_take() {
        assert_eq!(with(|context| context.inline_buf_size_ex = 999).unwrap().max_inline_bytes, 80);
        assert_eq!(with(|context| context.inline_buf_size_ex = 0).unwrap().max_inline_bytes, 32);
        assert_eq!(with(|context| context.max_tx_batch = 1).unwrap().max_inline_bytes, 32);
    }

    #[test]
    fn each_capability_has_its_own_bit() {
        let described =
            |bit: u32, with_rdma| Limits { caps: 1 << bit, ..Limits::example() }.describe(with_rdma).device_caps;
        assert_eq!(core::array::from_fn(|bit| described(bit as u32, true)), [1, 2, 0, 4, 0, 8, 16, 32, 64, 0]);
        assert_eq!(core::array::from_fn(|bit| described(bit as u32, false)), [0, 2, 0, 4, 0, 0, 16, 32, 64, 0]);
    }
}
