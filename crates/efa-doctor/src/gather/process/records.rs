// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Reads the records by which libefa-rs describes its objects, and the counts and rings that they point to.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use efa_abi::records::{self, List, MAGIC, Root, VERSION};
use efa_abi::verbs::IBV_QPT_UD;

use super::facts::{Counter, Cq, Look, Qp, QpState, Tally, WorkQueue};
use super::memory::{Memory, Plain};
use super::ring::{self, DESCRIPTOR_BYTES, ENTRY_BYTES, Queue, Ring};
use crate::gather::maps::Mapping;
use crate::verbs::Transport;

/// The provider's writable data is a few pages. Other libraries' larger ones are not searched.
const LARGEST_DATA: u64 = 256 << 10;
/// A QP number has 16 bits, and no other list is longer than that of the QPs could be.
const LONGEST_LIST: usize = 1 << 16;
/// Larger counts than these can only be damage.
const MOST_DEVICES: usize = 256;
const MOST_SUB_CQS: u32 = 64;
/// Larger than any ring that a NIC allows.
pub const LARGEST_RING: u64 = 32 << 20;
/// How often to walk a list that changes meanwhile.
const WALKS: usize = 5;
/// How many of each ring's completions are reported.
const RECENT: usize = 16;

/// A copy of libefa-rs in the process.
pub struct Provider<'a> {
    /// Its writable data, which holds the root.
    pub mapping: &'a Mapping,
    pub release: String,
    root: u64,
}

/// Finds each copy of libefa-rs by its root record, whatever its file is called.
pub fn find_providers<'a>(memory: &Memory, mappings: &'a [Mapping]) -> Result<Vec<Provider<'a>>> {
    let mut providers = Vec::new();
    for mapping in mappings.iter().filter(|mapping| mapping.permissions == "rw-p" && mapping.length <= LARGEST_DATA) {
        let data = memory.bytes(mapping.start, mapping.length).unwrap_or_default();
        let Some(offset) = (0..data.len()).step_by(align_of::<Root>()).find(|&at| data[at..].starts_with(&MAGIC))
        else {
            continue;
        };
        let address = mapping.start + offset as u64;
        let Some(root) = memory.value::<Root>(address) else { continue };
        let release = text(&root.release);
        if root.version != VERSION {
            bail!(
                "the process has libefa-rs {release:?}, whose records are of version {}, and this efa-doctor reads \
                 version {VERSION}. Use the efa-doctor that came with {:?}",
                root.version,
                mapping.path
            );
        }
        providers.push(Provider { mapping, release, root: address });
    }
    Ok(providers)
}

/// Adds a provider's objects to the look, and returns the names of the devices that it has open.
pub fn read(memory: &Memory, provider: &Provider, is_wanted: impl Fn(&str) -> bool, look: &mut Look) -> Vec<String> {
    let mut reader = Reader { memory, look };
    let mut contexts = Vec::new();
    let root = memory.value::<Root>(provider.root);
    reader.look.partial |= root.as_ref().is_none_or(|root| root.unlisted.load(Relaxed) != 0);
    let addresses = root.iter().flat_map(|root| &root.contexts).map(|address| address.load(Relaxed));
    for address in addresses.filter(|&address| address != 0) {
        match memory.value::<records::Context>(address).and_then(|context| memory.bytes(context.device_name, 64).ok()) {
            Some(name) => contexts.push((text(&name), address)),
            None => reader.look.partial = true,
        }
    }
    contexts.retain(|(device, _)| is_wanted(device));
    contexts.sort();
    if contexts.chunk_by(|a, b| a.0 == b.0).count() > MOST_DEVICES {
        contexts.clear();
        reader.look.partial = true;
    }
    contexts.iter().for_each(|(device, address)| reader.context(device, *address));
    contexts.into_iter().map(|(device, _)| device).collect()
}

/// Describes a CQ from its rings alone. `polled` has the number of entries polled from each, where that is known.
pub fn cq_from_rings(device: &str, address: u64, rings: &[Ring], polled: Option<&[u64]>) -> Cq {
    let (mut recent, mut tallies, mut total_unpolled) = (Vec::new(), BTreeMap::<_, Tally>::new(), Some(0));
    for (index, ring) in rings.iter().enumerate() {
        let unpolled = polled.and_then(|polled| ring.unpolled(*polled.get(index)?));
        total_unpolled = total_unpolled.zip(unpolled).map(|(total, more)| total + more);
        let ages = (0..ring.history().count()).rev();
        for (entry, age) in ring.history().zip(ages) {
            let completion = entry.completion(unpolled.map(|unpolled| age as u64 >= unpolled));
            if !entry.is_unsolicited() {
                let tally = tallies.entry((completion.qp, completion.queue)).or_default();
                tally.written += 1;
                tally.unpolled += u64::from(completion.polled == Some(false));
                tally.latest_status = completion.vendor_err;
            }
            recent.extend((age < RECENT).then_some(completion));
        }
    }
    let readable = !rings.is_empty();
    Cq {
        device: device.to_owned(),
        depth: None,
        direct: false,
        readable,
        polled: polled.map(|polled| polled.iter().sum()),
        unpolled: total_unpolled.filter(|_| readable),
        recent,
        address,
        positions: rings.iter().map(|ring| ring.position()).collect(),
        tallies,
        is_whole_history: readable && rings.iter().all(|ring| ring.is_on_first_lap()),
    }
}

fn text(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

struct Reader<'a> {
    memory: &'a Memory,
    look: &'a mut Look,
}

impl Reader<'_> {
    /// The records on the list at `head`, each with its address.
    fn list<T: Plain>(&mut self, head: u64) -> Vec<(u64, T)> {
        let mut records = Vec::new();
        for _ in 0..WALKS {
            let Some(before) = self.memory.value::<List>(head) else { break };
            records.clear();
            let is_whole = self.walk(before.first.load(Relaxed), &mut records).is_some();
            let changes = before.changes.load(Relaxed);
            let is_steady = self.memory.value::<List>(head).is_some_and(|after| after.changes.load(Relaxed) == changes);
            match (is_steady && changes % 2 == 0, is_whole) {
                (true, true) => return records,
                (true, false) => break,
                (false, _) => {}
            }
        }
        self.look.partial = true;
        records
    }

    /// Follows the links from `address`, and returns `None` if they do not come to a proper end.
    fn walk<T: Plain>(&self, mut address: u64, records: &mut Vec<(u64, T)>) -> Option<()> {
        let mut seen = HashSet::new();
        while address != 0 {
            (seen.len() < LONGEST_LIST && seen.insert(address)).then_some(())?;
            records.push((address, self.memory.value(address)?));
            // Each record starts with its link, and that with the next address.
            address = self.memory.value(address)?;
        }
        Some(())
    }

    fn context(&mut self, device: &str, address: u64) {
        let member = |offset: usize| address.wrapping_add(offset as u64);
        let mut cqs = self.list::<records::Cq>(member(offset_of!(records::Context, cqs)));
        cqs.sort_by_key(|(_, cq)| cq.handle);
        let mut cq_indexes = HashMap::new();
        for (address, record) in cqs {
            match self.cq(device, address, &record) {
                Some(cq) => {
                    cq_indexes.insert(record.handle, self.look.cqs.len());
                    self.look.cqs.push(cq);
                }
                None => self.look.partial = true,
            }
        }
        for (_, record) in self.list::<records::Qp>(member(offset_of!(records::Context, qps))) {
            let qp = self.qp(device, &record, &cq_indexes);
            self.look.qps.push(qp);
        }
        let mut counters = self.list::<records::Counter>(member(offset_of!(records::Context, counters)));
        counters.sort_by_key(|(_, counter)| counter.handle);
        self.look.counters.extend(counters.into_iter().map(|(_, record)| Counter {
            device: device.to_owned(),
            handle: record.handle,
            completions: self.memory.value(record.completions),
            errors: self.memory.value(record.errors),
        }));
    }

    fn cq(&self, device: &str, address: u64, record: &records::Cq) -> Option<Cq> {
        let ring_bytes = u64::from(record.depth) * ENTRY_BYTES;
        let is_sane = record.depth.is_power_of_two() && ring_bytes <= LARGEST_RING;
        (is_sane && (1..=MOST_SUB_CQS).contains(&record.sub_cq_count)).then_some(())?;
        let (mut polled, mut copies) = (Vec::new(), Vec::new());
        for index in 0..u64::from(record.sub_cq_count) {
            let at = record.sub_cqs.wrapping_add(index * size_of::<records::SubCq>() as u64);
            let sub_cq: records::SubCq = self.memory.value(at)?;
            // The count is read first, so that it cannot be ahead of the ring.
            polled.push(self.memory.value::<u64>(sub_cq.consumed)? / ENTRY_BYTES);
            copies.push(self.memory.bytes(sub_cq.ring, ring_bytes).ok());
        }
        // A sum that overflows is no count of real completions.
        polled.iter().try_fold(0_u64, |sum, &count| sum.checked_add(count))?;
        let rings: Option<Vec<_>> = copies.iter().map(|copy| copy.as_deref().map(Ring)).collect();
        let direct = record.handed_out.load(Relaxed) != 0 && polled.iter().all(|&count| count == 0);
        let cq = cq_from_rings(device, address, &rings.unwrap_or_default(), (!direct).then_some(&polled));
        Some(Cq { depth: Some(record.depth), direct, ..cq })
    }

    fn qp(&self, device: &str, record: &records::Qp, cq_indexes: &HashMap<u32, usize>) -> Qp {
        use QpState::*;
        let state = self.memory.value::<u32>(record.state);
        Qp {
            device: device.to_owned(),
            number: record.number,
            transport: if record.qp_type == IBV_QPT_UD { Transport::Ud } else { Transport::Srd },
            state: state.and_then(|state| [Reset, Init, Rtr, Rts, Sqd, Sqe, Err].get(state as usize).copied()),
            send: self.work_queue(record, Queue::Send, cq_indexes),
            receive: self.work_queue(record, Queue::Receive, cq_indexes),
        }
    }

    fn work_queue(&self, qp: &records::Qp, queue: Queue, cq_indexes: &HashMap<u32, usize>) -> WorkQueue {
        let record = if queue == Queue::Send { &qp.send } else { &qp.receive };
        let (depth, cq_index) = (record.depth, cq_indexes.get(&record.cq).copied());
        let cq = cq_index.and_then(|index| self.look.cqs.get(index));
        let tally = cq.and_then(|cq| cq.tallies.get(&(qp.number, queue))).cloned().unwrap_or_default();
        // Both counts only rise, so reading them in this order never shows more polled than posted.
        let polled = self.memory.value::<u64>(record.granted).and_then(|granted| granted.checked_sub(depth.into()));
        let posted = self.memory.value::<u64>(record.posted);

        if qp.handed_out.load(Relaxed) != 0 && posted == Some(0) {
            let posted = (queue == Queue::Receive).then(|| self.receives_in_ring(qp)).flatten();
            let is_countable = cq.is_some_and(|cq| cq.is_whole_history) || posted == Some(0);
            let in_device = posted.filter(|_| is_countable).and_then(|posted| posted.checked_sub(tally.written));
            return WorkQueue { depth, cq: cq_index, direct: true, posted, outstanding: in_device, in_device };
        }
        let outstanding = posted.zip(polled).map(|(posted, polled)| posted.saturating_sub(polled).min(depth.into()));
        let is_countable = cq.is_some_and(|cq| cq.unpolled.is_some()) || outstanding == Some(0);
        let in_device = outstanding.filter(|_| is_countable).map(|all| all.saturating_sub(tally.unpolled));
        WorkQueue { depth, cq: cq_index, direct: false, posted, outstanding, in_device }
    }

    fn receives_in_ring(&self, qp: &records::Qp) -> Option<u64> {
        let length =
            Some(u64::from(qp.receive_descriptors) * DESCRIPTOR_BYTES).filter(|&length| length <= LARGEST_RING)?;
        ring::receives_ever_posted(&self.memory.receive_ring(qp.receive_ring, length).ok()?)
    }
}
