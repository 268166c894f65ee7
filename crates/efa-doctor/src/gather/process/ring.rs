// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Decodes copies of CQ rings and receive rings.
//!
//! The device fills a CQ ring in order, with a phase bit that is 1 on the first lap and flips on each lap after it.
//! Polling erases nothing. So a ring holds its latest completions, and the newest is just before the phase changes.

use efa_abi::status;
use serde::Serialize;

/// The size of an entry of a CQ ring.
pub const ENTRY_BYTES: u64 = 32;
/// The size of a descriptor of a receive ring.
pub const DESCRIPTOR_BYTES: u64 = 16;

/// The most rings to look for in one CQ's memory. No known part has as many.
const MOST_SUB_CQS: usize = 8;

/// The two queues of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Queue {
    Send,
    Receive,
}

/// One completion, explained.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Completion {
    pub qp: u32,
    pub queue: Queue,
    /// `send`, `rdma-read` or `rdma-write`.
    pub operation: Option<&'static str>,
    /// The low 16 bits of the id that the device was given. It need not be the program's `wr_id`.
    pub request_id: u16,
    /// The device's status.
    pub vendor_err: u8,
    /// The status's name.
    pub status: Option<&'static str>,
    /// The status's usual cause.
    pub cause: Option<&'static str>,
    /// The bytes received, for a receive that succeeded.
    pub length: Option<u32>,
    /// The sender's QP, for a receive that succeeded.
    pub source_qp: Option<u32>,
    /// Whether the program has polled it.
    pub polled: Option<bool>,
}

/// An entry of a CQ ring. Any bytes are possible.
#[derive(Clone, Copy)]
pub struct Entry<'a>(&'a [u8]);

impl Entry<'_> {
    fn flags(self) -> u8 {
        self.0[3]
    }

    fn half_word(self, at: usize) -> u16 {
        u16::from_le_bytes([self.0[at], self.0[at + 1]])
    }

    fn phase(self) -> bool {
        self.flags() & 1 != 0
    }

    /// The device names a queue in every entry, and a new ring is all zeros.
    fn is_written(self) -> bool {
        self.flags() & 0b110 != 0
    }

    /// Whether it reports an RDMA write that used no posted receive.
    pub fn is_unsolicited(self) -> bool {
        self.flags() & 0x80 != 0
    }

    /// Decodes the entry.
    pub fn completion(self, polled: Option<bool>) -> Completion {
        let queue = if self.flags() & 0b110 == 0b010 { Queue::Send } else { Queue::Receive };
        let operation = usize::from((self.flags() >> 4) & 0b111);
        let (vendor_err, is_write) = (self.0[2], operation == 2);
        let has_data = queue == Queue::Receive && vendor_err == 0;
        let upper_length = if is_write { u32::from(self.half_word(16)) << 16 } else { 0 };
        let (status, cause) = status::describe(vendor_err).unzip();
        Completion {
            qp: self.half_word(4).into(),
            queue,
            operation: ["send", "rdma-read", "rdma-write"].get(operation).copied(),
            request_id: self.half_word(0),
            vendor_err,
            status,
            cause,
            length: has_data.then(|| upper_length | u32::from(self.half_word(6))),
            source_qp: has_data.then(|| self.half_word(10).into()),
            polled,
        }
    }
}

/// A copy of one ring of a CQ.
#[derive(Clone, Copy)]
pub struct Ring<'a>(pub &'a [u8]);

impl<'a> Ring<'a> {
    /// Cuts all of a CQ's memory into its rings, when nothing says how many there are. It halves the memory until each
    /// part could be one ring.
    pub fn find_all(memory: &'a [u8]) -> Vec<Self> {
        let entries = (memory.len() / ENTRY_BYTES as usize).max(1);
        let cut = |count: usize| memory.chunks(entries.div_ceil(count) * ENTRY_BYTES as usize).map(Self);
        let counts = (0..=MOST_SUB_CQS.ilog2()).map(|power| 1 << power);
        // A ring that the device was writing while it was copied may fit no count.
        cut(counts.into_iter().find(|&count| cut(count).all(Self::is_plausible)).unwrap_or(1)).collect()
    }

    fn depth(self) -> u64 {
        self.0.len() as u64 / ENTRY_BYTES
    }

    fn entries(self) -> impl Iterator<Item = Entry<'a>> + Clone {
        self.0.chunks_exact(ENTRY_BYTES as usize).map(Entry)
    }

    /// Whether the written entries come first, with at most one change of phase among them.
    fn is_plausible(self) -> bool {
        let written = self.entries().take_while(|entry| entry.is_written());
        let changes = written.clone().zip(written.clone().skip(1)).filter(|(a, b)| a.phase() != b.phase()).count();
        changes <= 1 && !self.entries().skip(written.count()).any(Entry::is_written)
    }

    /// How many entries the device has written in the lap that the first entry belongs to.
    fn lap_length(self) -> usize {
        let phase = self.entries().next().is_some_and(Entry::phase);
        self.entries().take_while(|entry| entry.is_written() && entry.phase() == phase).count()
    }

    /// The written entries, the oldest first.
    pub fn history(self) -> impl Iterator<Item = Entry<'a>> + Clone {
        let lap = self.lap_length();
        self.entries().skip(lap).filter(|entry| entry.is_written()).chain(self.entries().take(lap))
    }

    /// Whether the device has yet to fill the ring for the first time.
    pub fn is_on_first_lap(self) -> bool {
        !self.entries().all(Entry::is_written)
    }

    /// How many entries the device has written. The phase tells that only up to a multiple of two laps.
    pub fn position(self) -> u64 {
        let is_odd_lap = self.entries().next().is_some_and(|first| first.is_written() && !first.phase());
        self.lap_length() as u64 + if is_odd_lap { self.depth() } else { 0 }
    }

    /// How many entries lie beyond the `polled` ones. It is `None` if the ring was overrun, or moved on meanwhile.
    pub fn unpolled(self, polled: u64) -> Option<u64> {
        let (position, depth) = (self.position(), self.depth());
        Some((position + 2 * depth - polled.checked_rem(2 * depth)?) % (2 * depth))
            .filter(|&unpolled| unpolled <= depth)
    }
}

/// Counts the requests in a receive ring. Descriptors have no phase, so it is `None` once the ring has been filled.
pub fn receives_ever_posted(ring: &[u8]) -> Option<u64> {
    let descriptors = ring.chunks_exact(DESCRIPTOR_BYTES as usize);
    let is_unused = descriptors.clone().next_back()?.iter().all(|&byte| byte == 0);
    let ends_request = |descriptor: &&[u8]| descriptor[15] & 0x80 != 0;
    is_unused.then(|| descriptors.filter(ends_request).count() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ring after the device has written `count` completions, whose ids count from 0.
    fn ring_after(depth: u64, count: u64) -> Vec<u8> {
        let mut ring = vec![0; (depth * ENTRY_BYTES) as usize];
        for id in 0..count {
            let entry = &mut ring[(id % depth * ENTRY_BYTES) as usize..];
            (entry[0], entry[3]) = (id as u8, 0b010 | u8::from(id / depth % 2 == 0));
        }
        ring
    }

    fn ids(ring: Ring) -> Vec<u64> {
        ring.history().map(|entry| entry.completion(None).request_id.into()).collect()
    }

    #[test]
    fn every_position_is_read_rightly() {
        for (depth, count) in [1, 2, 8].into_iter().flat_map(|depth| (0..5 * depth).map(move |count| (depth, count))) {
            let bytes = ring_after(depth, count);
            let (ring, oldest) = (Ring(&bytes), count.saturating_sub(depth));
            assert_eq!(ids(ring), Vec::from_iter(oldest..count));
            assert_eq!(ring.is_on_first_lap(), count < depth);
            for polled in oldest..=count {
                assert_eq!(ring.unpolled(polled), Some(count - polled), "{polled} of {count} in {depth}");
            }
        }
        assert_eq!(Ring(&ring_after(8, 9)).unpolled(0), None);
    }

    #[test]
    fn rings_are_found_without_their_number() {
        let found = |memory: &[Vec<u8>]| Ring::find_all(&memory.concat()).into_iter().map(ids).collect::<Vec<_>>();
        assert_eq!(found(&[ring_after(4, 6), ring_after(124, 0)]), [[2, 3, 4, 5]]);
        assert_eq!(found(&[ring_after(4, 1), ring_after(4, 2)]), [vec![0], vec![0, 1]]);
        assert_eq!(found(&[ring_after(2, 3), ring_after(2, 3)]), [[1, 2], [1, 2]]);
    }
}
