//! How deep a QP's queues may be, and how deep they become.

use core::num::NonZeroU16;

use super::limits::{Limits, MAX_RING_ENTRIES};
use crate::error::{Error, Result, at_most, reserved};
use crate::sys::efadv::SqDepthFlags::EFADV_SQ_DEPTH_ATTR_INLINE_WRITE;
use crate::sys::efadv::{efadv_rq_depth_attr, efadv_sq_depth_attr};
use crate::sys::verbs::ibv_qp_cap;
use crate::wire::receive::DESCRIPTOR_BYTES;
use crate::wire::wqe::{BLOCK_BYTES, NARROW_INLINE_BYTES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// A power of two.
    pub send_depth: NonZeroU16,
    pub wide_wqes: bool,
    /// The most WQEs between two doorbells.
    pub max_batch: NonZeroU16,
    pub receive_depth: NonZeroU16,
    /// A power of two, with room for `receive_depth` requests of `receive_sge` buffers.
    pub receive_descriptors: NonZeroU16,
    pub receive_sge: NonZeroU16,
}

impl Shape {
    pub fn new(limits: &Limits, cap: &ibv_qp_cap, inline_write: bool) -> Result<Self> {
        let wide_wqes = needs_wide_wqes(cap.max_inline_data, inline_write);
        at_most("max_send_sge", cap.max_send_sge, limits.max_send_sge)?;
        at_most("max_recv_sge", cap.max_recv_sge, limits.max_receive_sge)?;
        at_most("max_send_wr", cap.max_send_wr, max_send_depth(limits, wide_wqes))?;
        at_most("max_recv_wr", cap.max_recv_wr, max_receive_depth(limits, cap.max_recv_sge))?;
        at_most("max_inline_data", cap.max_inline_data, limits.max_inline_bytes)?;

        let send_depth = cap.max_send_wr.max(limits.min_send_depth).next_power_of_two();
        let mut max_batch = match limits.batch_blocks {
            0 => u16::MAX.into(),
            blocks => blocks >> u32::from(wide_wqes),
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
            wide_wqes,
            max_batch: fitting(max_batch)?,
            receive_depth: fitting(descriptors / receive_sge)?,
            receive_descriptors: fitting(descriptors)?,
            receive_sge: fitting(receive_sge)?,
        })
    }

    /// What the caller gets back. Applications use the depths as their credits.
    pub fn granted(&self, asked: &ibv_qp_cap) -> ibv_qp_cap {
        ibv_qp_cap {
            max_send_wr: self.send_depth.get().into(),
            max_recv_wr: self.receive_depth.get().into(),
            max_recv_sge: self.receive_sge.get().into(),
            ..*asked
        }
    }

    pub fn wqe_bytes(&self) -> u32 {
        wqe_bytes(self.wide_wqes)
    }

    pub fn send_ring_bytes(&self) -> u32 {
        u32::from(self.send_depth.get()) * self.wqe_bytes()
    }

    pub fn receive_ring_bytes(&self) -> u32 {
        u32::from(self.receive_descriptors.get()) * DESCRIPTOR_BYTES
    }
}

pub fn query_send_depth(limits: &Limits, attr: &efadv_sq_depth_attr) -> Result<u32> {
    reserved("comp_mask", attr.comp_mask)?;
    at_most("max_send_sge", attr.max_send_sge, limits.max_send_sge)?;
    at_most("max_rdma_sge", attr.max_rdma_sge, limits.max_rdma_sge)?;
    at_most("max_inline_data", attr.max_inline_data, limits.max_inline_bytes)?;
    let inline_write = attr.flags & EFADV_SQ_DEPTH_ATTR_INLINE_WRITE as u32 != 0;
    Ok(max_send_depth(limits, needs_wide_wqes(attr.max_inline_data, inline_write)))
}

pub fn query_receive_depth(limits: &Limits, attr: &efadv_rq_depth_attr) -> Result<u32> {
    reserved("comp_mask", attr.comp_mask)?;
    at_most("max_recv_sge", attr.max_recv_sge, limits.max_receive_sge)?;
    Ok(max_receive_depth(limits, attr.max_recv_sge))
}

/// The kernel's `max_qp_wr` ignores the size of the send ring.
pub fn max_qp_wr(limits: &Limits, kernels: i32) -> i32 {
    kernels.min((limits.send_ring_bytes / wqe_bytes(false)) as i32)
}

fn needs_wide_wqes(max_inline_data: u32, inline_write: bool) -> bool {
    inline_write || max_inline_data > NARROW_INLINE_BYTES
}

fn wqe_bytes(wide: bool) -> u32 {
    (BLOCK_BYTES as u32) << u32::from(wide)
}

fn max_send_depth(limits: &Limits, wide_wqes: bool) -> u32 {
    let fit = (limits.send_ring_bytes / wqe_bytes(wide_wqes)).min(MAX_RING_ENTRIES);
    fit.checked_ilog2().map_or(0, |bits| 1 << bits)
}

fn max_receive_depth(limits: &Limits, sge: u32) -> u32 {
    limits.max_receive_descriptors.min(MAX_RING_ENTRIES) / sge.max(1)
}
