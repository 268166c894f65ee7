// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Decodes CQ rings and receive rings.
//!
//! The device fills a CQ ring in order, with a phase bit that is 1 on the first lap and flips on each lap after it.
//! Polling erases nothing. So a ring holds its latest completions, and the newest is just before the phase changes.

use efa_abi::status;
use serde::Serialize;

/// The size of an entry of a CQ ring.
pub const ENTRY_BYTES: u64 = 32;
/// The size of a descriptor of a receive ring.
pub const DESCRIPTOR_BYTES: u64 = 16;

/// How many of a ring's latest entries are read, even if they have been polled.
const HISTORY: u64 = 256;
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

/// Where the device is in one ring of a CQ, and the latest entries before that.
pub struct Ring {
    depth: u64,
    /// How many entries the device has written. The phase tells that only up to a multiple of two laps.
    position: u64,
    /// Whether the device has yet to fill the ring for the first time.
    pub is_on_first_lap: bool,
    /// The oldest first.
    latest: Vec<u8>,
}

impl Ring {
    /// Reads a ring through `fetch`, which copies a range of its bytes. A ring can take megabytes, so this copies only
    /// the latest entries and those beyond the `polled` ones, or all of the first lap if that count is unknown.
    pub fn read(depth: u64, polled: Option<u64>, fetch: impl Fn(u64, u64) -> Option<Vec<u8>>) -> Option<Self> {
        let entries = |first: u64, count: u64| fetch(first * ENTRY_BYTES, count * ENTRY_BYTES);
        // An entry's phase, or `None` inside if it has never been written.
        let phase = |index| {
            entries(index, 1).map(|bytes| Some(Entry(&bytes)).filter(|entry| entry.is_written()).map(Entry::phase))
        };
        let (first, is_on_first_lap) = (phase(0)?, phase(depth.checked_sub(1)?)?.is_none());
        let (mut lap_length, mut end) = (0, if first.is_some() { depth } else { 0 });
        while lap_length < end {
            let middle = lap_length + (end - lap_length) / 2;
            if phase(middle)? == first { lap_length = middle + 1 } else { end = middle }
        }
        let position = lap_length + if first == Some(false) { depth } else { 0 };
        let ring = Self { depth, position, is_on_first_lap, latest: Vec::new() };
        let wanted = match polled {
            Some(polled) => ring.unpolled(polled).unwrap_or(0),
            None if is_on_first_lap => depth,
            None => 0,
        };
        let count = wanted.max(HISTORY).min(if is_on_first_lap { lap_length } else { depth });
        let (new, old) = (count.min(lap_length), count.saturating_sub(lap_length));
        Some(Self { latest: [entries(depth - old, old)?, entries(lap_length - new, new)?].concat(), ..ring })
    }

    /// Cuts a copy of all of a CQ's memory into its rings, when nothing says how many there are. It halves the memory
    /// until each part could be one ring.
    pub fn find_all(memory: &[u8]) -> Vec<Self> {
        let entries = (memory.len() / ENTRY_BYTES as usize).max(1);
        let cut = |count: usize| memory.chunks(entries.div_ceil(count) * ENTRY_BYTES as usize);
        let counts = (0..=MOST_SUB_CQS.ilog2()).map(|power| 1 << power);
        // A ring that the device was writing while it was copied may fit no count.
        let parts = cut(counts.into_iter().find(|&count| cut(count).all(could_be_one_ring)).unwrap_or(1));
        // The memory is padded to a page, so a ring may end where its written entries do.
        let written = |part: &[u8]| self::entries(part).take_while(|entry| entry.is_written()).count().max(1);
        parts.filter_map(|part| Self::in_copy(part.get(..written(part) * ENTRY_BYTES as usize)?, None)).collect()
    }

    fn in_copy(bytes: &[u8], polled: Option<u64>) -> Option<Self> {
        let fetch = |start, length| Some(bytes.get(start as usize..(start + length) as usize)?.to_vec());
        Self::read(bytes.len() as u64 / ENTRY_BYTES, polled, fetch)
    }

    /// The latest entries, the oldest first. Each comes with its position and the number of entries after it.
    pub fn history(&self) -> impl Iterator<Item = (Entry<'_>, u64, u64)> {
        let ages = (0..self.latest.len() as u64 / ENTRY_BYTES).rev();
        let position = |age| (self.position + 2 * self.depth - age) % (2 * self.depth);
        entries(&self.latest)
            .zip(ages)
            .filter(|(entry, _)| entry.is_written())
            .map(move |(entry, age)| (entry, position(age), age))
    }

    /// How many entries lie beyond the `polled` ones. It is `None` if the ring was overrun, or moved on meanwhile.
    pub fn unpolled(&self, polled: u64) -> Option<u64> {
        let laps = 2 * self.depth;
        Some((self.position + laps - polled % laps) % laps).filter(|&unpolled| unpolled <= self.depth)
    }

    /// Whether the ring is full of entries, though `polled` and the unpolled ones together would not fill it. That
    /// shows an overrun by two whole laps, which the phase hides.
    pub fn has_hidden_laps(&self, polled: u64) -> bool {
        !self.is_on_first_lap
            && self.unpolled(polled).is_some_and(|unpolled| polled.saturating_add(unpolled) < self.depth)
    }
}

fn entries(bytes: &[u8]) -> impl Iterator<Item = Entry<'_>> + Clone {
    bytes.chunks_exact(ENTRY_BYTES as usize).map(Entry)
}

/// Whether the written entries come first, with at most one change of phase among them.
fn could_be_one_ring(bytes: &[u8]) -> bool {
    let written = entries(bytes).take_while(|entry| entry.is_written());
    let changes = written.clone().zip(written.clone().skip(1)).filter(|(a, b)| a.phase() != b.phase()).count();
    changes <= 1 && !entries(bytes).skip(written.count()).any(Entry::is_written)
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
        ring.history().map(|(entry, ..)| entry.completion(None).request_id.into()).collect()
    }

    #[test]
    fn every_position_is_read_rightly() {
        for (depth, count) in [1, 2, 8].into_iter().flat_map(|depth| (0..5 * depth).map(move |count| (depth, count))) {
            let ring = Ring::in_copy(&ring_after(depth, count), None).unwrap();
            let oldest = count.saturating_sub(depth);
            assert_eq!(ring.is_on_first_lap, count < depth);
            for polled in oldest..=count {
                assert_eq!(ring.unpolled(polled), Some(count - polled), "{polled} of {count} in {depth}");
                assert!(!ring.has_hidden_laps(polled));
            }
            assert_eq!(ids(ring), Vec::from_iter(oldest..count));
        }
    }

    #[test]
    fn an_overrun_shows() {
        let ring = |count| Ring::in_copy(&ring_after(16, count), Some(1)).unwrap();
        assert_eq!(ring(18).unpolled(1), None);
        assert!(ring(41).has_hidden_laps(1));
    }

    #[test]
    fn every_unpolled_entry_of_a_large_ring_is_read_and_few_others() {
        let length = |polled| Ring::in_copy(&ring_after(4096, 5000), Some(polled)).unwrap().history().count() as u64;
        assert_eq!([length(5000), length(2000)], [HISTORY, 3000]);
    }

    #[test]
    fn rings_are_found_without_their_number() {
        let found = |memory: &[Vec<u8>]| Ring::find_all(&memory.concat()).into_iter().map(ids).collect::<Vec<_>>();
        assert_eq!(found(&[ring_after(4, 6), ring_after(124, 0)]), [[2, 3, 4, 5]]);
        assert_eq!(found(&[ring_after(4, 1), ring_after(4, 2)]), [vec![0], vec![0, 1]]);
        assert_eq!(found(&[ring_after(2, 3), ring_after(2, 3)]), [[1, 2], [1, 2]]);
    }
}
