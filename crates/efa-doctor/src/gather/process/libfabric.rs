// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Reads the counts that libfabric keeps when it drives a QP's rings itself, on its direct data path.
//!
//! ```text
//! ibv_qp.qp_context ──> efa_base_ep ──> efa_qp    efa_data_path_direct_wq, for each of the two queues
//!                                   └─> efa_cq    efa_data_path_direct_cq
//! ```
//!
//! The offsets of those pointers depend on how libfabric was built, so every pointer in the endpoint is tried. A struct
//! is believed only if it holds the addresses and sizes that the provider handed out, and its counts agree with each
//! other. The layouts are those of `efa_data_path_direct_structs.h` in libfabric 2.3 to 2.6.

use std::collections::BTreeSet;
use std::mem::offset_of;

use efa_abi::records;
use efa_abi::verbs::ibv_qp;

use super::memory::{Memory, words};
use super::ring::{DESCRIPTOR_BYTES, ENTRY_BYTES};

/// How much of each struct is read. What is needed lies well within it.
const STRUCT_BYTES: u64 = 1024;
/// The offset of `qp_context` in `ibv_qp`.
const QP_CONTEXT: u64 = 8;
/// The offset of the send queue in `efa_qp`.
const SEND_QUEUE: usize = 40;
/// The sizes of `efa_data_path_direct_wq` and of `efa_data_path_direct_sq`, in 2.4 to 2.6, in 2.3.1 and in 2.3.0.
const LAYOUTS: [(usize, usize); 3] = [(72, 88), (72, 152), (64, 144)];

/// libfabric's counts for one work queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counts {
    /// It wraps at 32 bits.
    pub posted: u64,
    pub outstanding: u64,
}

/// libfabric's counts for one QP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Queues {
    /// Those that the device has been told of.
    pub send: Counts,
    pub receive: Counts,
    /// The sends that were posted with `FI_MORE`, and wait for a doorbell.
    pub unposted: u64,
}

/// Copies of all that the endpoint of a QP points to.
pub struct Endpoint {
    ibv_qp: u64,
    structs: Vec<Fields>,
}

impl Endpoint {
    /// Follows the `qp_context` of a QP, whatever that is.
    pub fn read(memory: &Memory, qp: &records::Qp) -> Option<Self> {
        let ibv_qp = qp.state.checked_sub(offset_of!(ibv_qp, state) as u64)?;
        let endpoint = memory.up_to(memory.value(ibv_qp + QP_CONTEXT)?, STRUCT_BYTES).ok()?;
        let pointers: BTreeSet<_> = words(&endpoint).filter(|&word| word != 0 && word % 8 == 0).collect();
        let structs = pointers.into_iter().filter_map(|address| memory.up_to(address, STRUCT_BYTES).ok()).map(Fields);
        Some(Self { ibv_qp, structs: structs.collect() })
    }

    /// The counts of the QP, unless the layout is unknown.
    pub fn queues(&self, qp: &records::Qp) -> Option<Queues> {
        let efa_qp = self
            .structs
            .iter()
            .find(|fields| fields.u64(0) == Some(self.ibv_qp) && fields.u32(24) == Some(qp.number))?;
        LAYOUTS.into_iter().find_map(|(queue_bytes, send_bytes)| {
            let receive_queue = SEND_QUEUE + send_bytes;
            (efa_qp.u64(receive_queue + queue_bytes)? == qp.receive_ring).then_some(())?;
            let all = efa_qp.counts(SEND_QUEUE, qp.send.depth, &[64, 128])?;
            let receive = efa_qp.counts(receive_queue, qp.receive_descriptors.into(), &[DESCRIPTOR_BYTES as u32])?;
            let unposted = efa_qp.u32(SEND_QUEUE + queue_bytes + 8)?;
            let posted = (all.posted as u32).wrapping_sub(unposted).into();
            let send = Counts { posted, outstanding: all.outstanding.checked_sub(unposted.into())? };
            Some(Queues { send, receive, unposted: unposted.into() })
        })
    }

    /// The low 16 bits of the number of entries polled from the CQ with this ring, unless the layout is unknown.
    pub fn polled(&self, ring: u64, depth: u32) -> Option<u64> {
        self.structs.iter().find_map(|cq| {
            let at = 8 * words(&cq.0).position(|word| word == ring && ring != 0)?;
            let (entry_size, num_entries, phase, qmask) =
                (cq.u32(at + 8)?, cq.u32(at + 12)?, cq.u32(at + 40)?, cq.u32(at + 44)?);
            let consumed_cnt = u32::from(cq.u16(at + 48)?);
            let expected = (ENTRY_BYTES as u32, depth, 1 - consumed_cnt.checked_div(depth)? % 2, depth - 1);
            // The position in a ring takes two laps to repeat, and must fit the 16 bits.
            (depth <= 1 << 15 && (entry_size, num_entries, phase, qmask) == expected).then_some(consumed_cnt.into())
        })
    }
}

/// A copy of the start of a struct.
struct Fields(Vec<u8>);

impl Fields {
    fn bytes<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        self.0.get(at..)?.first_chunk().copied()
    }

    fn u16(&self, at: usize) -> Option<u16> {
        self.bytes(at).map(u16::from_ne_bytes)
    }

    fn u32(&self, at: usize) -> Option<u32> {
        self.bytes(at).map(u32::from_ne_bytes)
    }

    fn u64(&self, at: usize) -> Option<u64> {
        self.bytes(at).map(u64::from_ne_bytes)
    }

    /// Reads the `efa_data_path_direct_wq` at `at`, whose ring must have so many `entries` of one of these `sizes`.
    fn counts(&self, at: usize, entries: u32, sizes: &[u32]) -> Option<Counts> {
        let (wqe_cnt, wqe_size, desc_mask) = (self.u32(at + 16)?, self.u32(at + 20)?, self.u16(at + 34)?);
        let (wqe_posted, wqe_completed) = (self.u32(at + 24)?, self.u32(at + 28)?);
        let outstanding = wqe_posted.wrapping_sub(wqe_completed);
        let is_known = wqe_cnt == entries && u32::from(desc_mask) + 1 == entries && sizes.contains(&wqe_size);
        (is_known && outstanding <= entries)
            .then_some(Counts { posted: wqe_posted.into(), outstanding: outstanding.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The counts in an `efa_qp` whose receive queue is at this offset, and whose queues have `queue_bytes`.
    fn read(queue_bytes: usize, receive_queue: usize, send_depth: u32) -> Option<Queues> {
        let mut bytes = vec![0; 512];
        let mut put = |at: usize, values: &[u32]| {
            (at..)
                .step_by(4)
                .zip(values)
                .for_each(|(at, value)| bytes[at..at + 4].copy_from_slice(&value.to_ne_bytes()));
        };
        put(0, &[0x1000]);
        put(24, &[7]);
        put(56, &[send_depth, 64, 2, u32::MAX - 2, (send_depth - 1) << 16]);
        put(48 + queue_bytes, &[1]);
        put(receive_queue + 16, &[32, 16, 30, 10, 31 << 16]);
        put(receive_queue + queue_bytes, &[0x2000]);
        let send = records::WorkQueue { depth: 16, ..Default::default() };
        let qp = records::Qp { number: 7, send, receive_ring: 0x2000, receive_descriptors: 32, ..Default::default() };
        Endpoint { ibv_qp: 0x1000, structs: vec![Fields(bytes)] }.queues(&qp)
    }

    #[test]
    fn the_known_layouts_are_read_and_others_are_refused() {
        let (send, receive) = (Counts { posted: 1, outstanding: 4 }, Counts { posted: 30, outstanding: 20 });
        for (queue_bytes, receive_queue) in [(72, 128), (72, 192), (64, 184)] {
            assert_eq!(read(queue_bytes, receive_queue, 16), Some(Queues { send, receive, unposted: 1 }));
        }
        assert_eq!([read(80, 136, 16), read(72, 136, 16), read(72, 128, 32)], [None; 3]);
    }
}
