// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How large a QP's queues and requests may be, and how large they become.

use core::ffi::c_uint;
use core::num::NonZeroU16;

use super::limits::{Limits, MAX_RING_ENTRIES};
use crate::error::{Error, Result, at_most, reserved};
use crate::sys::efadv::SqDepthFlags::EFADV_SQ_DEPTH_ATTR_INLINE_WRITE;
use crate::sys::efadv::{efadv_rq_depth_attr, efadv_sq_depth_attr};
use crate::sys::verbs::{IBV_SEND_INLINE, IBV_SEND_SIGNALED, ibv_qp_cap};
use efa_core::wire::DESCRIPTOR_BYTES;
use efa_core::wire::wqe::{BLOCK_BYTES, RDMA_BUFFERS, WQE64_INLINE_BYTES};

/// The sizes of a QP's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The most send requests in flight, which is a power of two.
    pub send_depth: NonZeroU16,
    /// The WQEs have 128 bytes rather than 64.
    pub wqe128: bool,
    /// The most WQEs between two doorbells.
    pub max_batch: NonZeroU16,
    /// The most receive requests in flight.
    pub receive_depth: NonZeroU16,
    /// The size of the receive ring: a power of two, with room for `receive_depth` requests of `receive_sge` buffers.
    pub receive_descriptors: NonZeroU16,
    /// The most buffers in a receive request.
    pub receive_sge: NonZeroU16,
}

impl Shape {
    /// Checks what the application has asked for against the device, and rounds it up as the C provider does.
    pub fn new(limits: &Limits, cap: &ibv_qp_cap, inline_write: bool) -> Result<Self> {
        let wqe128 = needs_wqe128(cap.max_inline_data, inline_write);
        at_most("max_send_sge", cap.max_send_sge, limits.max_send_sge)?;
        at_most("max_recv_sge", cap.max_recv_sge, limits.max_receive_sge)?;
        at_most("max_send_wr", cap.max_send_wr, max_send_depth(limits, wqe128))?;
        at_most("max_recv_wr", cap.max_recv_wr, max_receive_depth(limits, cap.max_recv_sge))?;
        at_most("max_inline_data", cap.max_inline_data, limits.max_inline_bytes)?;

        let send_depth = cap.max_send_wr.max(limits.min_send_depth).next_power_of_two();
        let mut max_batch = match limits.batch_blocks {
            0 => u16::MAX.into(),
            blocks => blocks >> u32::from(wqe128),
        };
        if limits.min_send_depth != 0 {
            max_batch = max_batch.min(send_depth - 1);
        }

        let receive_sge = cap.max_recv_sge.max(1);
        let descriptors = (receive_sge * cap.max_recv_wr.max(1)).next_power_of_two();

        let fitting = |count: u32| {
            let count = u16::try_from(count).ok().and_then(NonZeroU16::new);
            count.ok_or(Error::invalid("the device's limits leave no room for such a QP"))
        };
        Ok(Self {
            send_depth: fitting(send_depth)?,
            wqe128,
            max_batch: fitting(max_batch)?,
            receive_depth: fitting(descriptors / receive_sge)?,
            receive_descriptors: fitting(descriptors)?,
            receive_sge: fitting(receive_sge)?,
        })
    }

    /// Gives the capacities to report back. Applications use the depths as their credits.
    pub fn granted(&self, asked: &ibv_qp_cap) -> ibv_qp_cap {
        ibv_qp_cap {
            max_send_wr: self.send_depth.get().into(),
            max_recv_wr: self.receive_depth.get().into(),
            max_recv_sge: self.receive_sge.get().into(),
            ..*asked
        }
    }

    /// Gives the size of one WQE.
    pub fn wqe_bytes(&self) -> u32 {
        wqe_bytes(self.wqe128)
    }

    /// Gives the size of the send ring.
    pub fn send_ring_bytes(&self) -> u32 {
        u32::from(self.send_depth.get()) * self.wqe_bytes()
    }

    /// Gives the size of the receive ring.
    pub fn receive_ring_bytes(&self) -> u32 {
        u32::from(self.receive_descriptors.get()) * DESCRIPTOR_BYTES
    }
}

/// What a QP's send requests may ask for.
pub struct PostLimits {
    /// The flags that a request may have or lack: inline, and signalled if the QP signals everything.
    pub(super) optional_flags: c_uint,
    pub(super) max_inline_bytes: u8,
    pub(super) max_send_sge: u16,
    pub(super) max_rdma_sge: u16,
    /// RDMA writes may have inline data.
    pub(super) inline_write: bool,
}

impl PostLimits {
    /// Derives the limits from what the QP was granted. `cap` is within `limits`, and so within what a WQE holds.
    pub fn new(limits: &Limits, cap: &ibv_qp_cap, signal_all: bool, inline_write: bool) -> Self {
        Self {
            optional_flags: IBV_SEND_INLINE + if signal_all { IBV_SEND_SIGNALED } else { 0 },
            max_inline_bytes: cap.max_inline_data as u8,
            max_send_sge: cap.max_send_sge as u16,
            max_rdma_sge: limits.max_rdma_sge.min(RDMA_BUFFERS) as u16,
            inline_write,
        }
    }
}

/// Finds the largest `max_send_wr` of a QP like `attr`.
pub fn query_send_depth(limits: &Limits, attr: &efadv_sq_depth_attr) -> Result<u32> {
    reserved("comp_mask", attr.comp_mask)?;
    at_most("max_send_sge", attr.max_send_sge, limits.max_send_sge)?;
    at_most("max_rdma_sge", attr.max_rdma_sge, limits.max_rdma_sge)?;
    at_most("max_inline_data", attr.max_inline_data, limits.max_inline_bytes)?;
    let inline_write = attr.flags & EFADV_SQ_DEPTH_ATTR_INLINE_WRITE as u32 != 0;
    Ok(max_send_depth(limits, needs_wqe128(attr.max_inline_data, inline_write)))
}

/// Finds the largest `max_recv_wr` of a QP like `attr`.
pub fn query_receive_depth(limits: &Limits, attr: &efadv_rq_depth_attr) -> Result<u32> {
    reserved("comp_mask", attr.comp_mask)?;
    at_most("max_recv_sge", attr.max_recv_sge, limits.max_receive_sge)?;
    Ok(max_receive_depth(limits, attr.max_recv_sge))
}

/// Corrects the kernel's `max_qp_wr`, which ignores the size of the send ring.
pub fn max_qp_wr(limits: &Limits, kernels: i32) -> i32 {
    kernels.min((limits.send_ring_bytes / wqe_bytes(false)) as i32)
}

fn needs_wqe128(max_inline_data: u32, inline_write: bool) -> bool {
    inline_write || max_inline_data > WQE64_INLINE_BYTES
}

fn wqe_bytes(wqe128: bool) -> u32 {
    (BLOCK_BYTES as u32) << u32::from(wqe128)
}

fn max_send_depth(limits: &Limits, wqe128: bool) -> u32 {
    let fit = (limits.send_ring_bytes / wqe_bytes(wqe128)).min(MAX_RING_ENTRIES);
    fit.checked_ilog2().map_or(0, |bits| 1 << bits)
}

fn max_receive_depth(limits: &Limits, sge: u32) -> u32 {
    limits.max_receive_descriptors.min(MAX_RING_ENTRIES) / sge.max(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::sys::kernel::{efa_alloc_ucontext_resp, efa_query_device_resp};

    fn cap([max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data]: [u32; 5]) -> ibv_qp_cap {
        ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    }

    #[test]
    fn depths_are_rounded_as_the_c_provider_rounds_them() {
        for (asked, granted, ring_bytes) in [
            ([100, 100, 2, 3, 32], [128, 170, 2, 3, 32], (8192, 8192)),
            ([4096, 10922, 1, 3, 0], [4096, 10922, 1, 3, 0], (262144, 524288)),
            ([2048, 32768, 0, 1, 33], [2048, 32768, 0, 1, 33], (262144, 524288)),
            ([0, 0, 0, 0, 0], [1, 1, 0, 1, 0], (64, 16)),
            ([0, 0, 0, 2, 0], [1, 1, 0, 2, 0], (64, 32)),
        ] {
            let shape = Shape::new(&Limits::example(), &cap(asked), false).unwrap();
            assert_eq!(shape.granted(&cap(asked)), cap(granted));
            assert_eq!((shape.send_ring_bytes(), shape.receive_ring_bytes()), ring_bytes);
        }
    }

    #[test]
    fn a_batch_is_limited_in_bytes_and_by_the_depth() {
        let batch = |batch_blocks, min_send_depth, wqe128| {
            let limits = Limits { batch_blocks, min_send_depth, ..Limits::example() };
            Shape::new(&limits, &cap([32, 1, 1, 1, 0]), wqe128).map(|shape| shape.max_batch.get()).ok()
        };
        assert_eq!([batch(0, 0, false), batch(16, 0, false), batch(17, 0, true)], [Some(65535), Some(16), Some(8)]);
        assert_eq!([batch(0, 16, false), batch(64, 64, false), batch(1, 0, true)], [Some(31), Some(63), None]);
    }

    #[test]
    fn the_send_ring_caps_max_qp_wr() {
        assert_eq!([100, 5000].map(|kernels| max_qp_wr(&Limits::example(), kernels)), [100, 4096]);
    }

    /// Small, near a power of two, or anything.
    fn number() -> impl Strategy<Value = u32> {
        prop_oneof![3 => 0..5_u32, 2 => (0..20_u32, 0..3_u32).prop_map(|(bits, more)| (1 << bits) + more - 1), 1 => any::<u32>()]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0xefa), failure_persistence: None, ..ProptestConfig::with_cases(1500) })]

        #[test]
        fn whatever_the_limits_a_granted_qp_is_usable(
            device in proptest::array::uniform7(number()),
            asked in proptest::array::uniform5(number()),
            inline_write: bool,
        ) {
            let [llq, batch, min_sq, inline, rq, sq_sge, rq_sge] = device;
            let context = efa_alloc_ucontext_resp {
                sub_cqs_per_cq: 1, max_llq_size: llq, max_tx_batch: batch as u16, min_sq_wr: min_sq as u16,
                inline_buf_size_ex: inline as u16, ..Default::default()
            };
            let device = efa_query_device_resp { max_rq_wr: rq, max_sq_sge: sq_sge as u16, max_rq_sge: rq_sge as u16, ..Default::default() };
            let Ok(limits) = Limits::new(&context, &device, 1, 1) else { return Ok(()) };
            let Ok(shape) = Shape::new(&limits, &cap(asked), inline_write) else { return Ok(()) };

            let granted = shape.granted(&cap(asked));
            prop_assert!(granted.max_send_wr >= asked[0].max(min_sq & 0xffff) && granted.max_recv_wr >= asked[1]);
            prop_assert!(shape.send_depth.is_power_of_two() && shape.receive_descriptors.is_power_of_two());
            prop_assert!(granted.max_recv_wr * granted.max_recv_sge <= shape.receive_descriptors.get().into());
            prop_assert!(granted.max_send_sge <= 2 && granted.max_inline_data <= shape.wqe_bytes() - 32);
            prop_assert!(batch as u16 == 0 || u32::from(shape.max_batch.get()) * shape.wqe_bytes() <= (batch & 0xffff) * 64);
        }
    }
}
