// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Reads the records by which libefa-rs describes its objects, and the counts and rings that they point to.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use efa_abi::records::{self, EFA_RS_FILE, List, MAGIC, Root, VERSION};
use efa_abi::verbs::IBV_QPT_UD;

use super::facts::{Counter, Cq, Look, Qp, QpState, Tally, WorkQueue};
use super::libfabric::{self, Counts, Queues};
use super::memory::{Memory, Plain};
use super::ring::{self, DESCRIPTOR_BYTES, ENTRY_BYTES, Queue, Ring};
use crate::gather::maps::Mapping;
use crate::gather::transfer::Transport;

/// The provider's writable data is a few pages. Other libraries' larger ones are not searched.
pub const LARGEST_DATA: u64 = 256 << 10;
/// A QP number has 16 bits, and no other list is longer than that of the QPs could be.
const LONGEST_LIST: usize = 1 << 16;
/// Larger counts than these can only be damage.
const MOST_DEVICES: usize = 256;
const MOST_SUB_CQS: u16 = 64;
/// Larger than any ring that a NIC allows.
pub const LARGEST_RING: u64 = 32 << 20;
/// How often to walk a list that changes meanwhile.
const WALKS: usize = 5;
/// How many of each ring's completions are reported.
const RECENT: u64 = 16;

/// A copy of libefa-rs in the process.
pub struct Provider<'a> {
    /// Its writable data, which holds the root.
    pub mapping: &'a Mapping,
    pub release: String,
    root: u64,
    /// Whether `unlisted` in the root counts objects that no other root describes.
    is_last_word: bool,
}

impl Provider<'_> {
    /// Whether it is no provider, but a program's `efa-rs`, which describes the rings that it drives by itself.
    fn is_efa_rs(&self) -> bool {
        self.mapping.path.as_os_str().as_encoded_bytes().strip_prefix(b"/memfd:") == Some(EFA_RS_FILE.to_bytes())
    }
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
        providers.push(Provider { mapping, release, root: address, is_last_word: true });
    }
    // `efa-rs` comes first, because it knows more of its queues than the provider does. Its others go through the verbs.
    providers.sort_by_key(|provider| !provider.is_efa_rs());
    let has_provider = providers.last().is_some_and(|last| !last.is_efa_rs());
    providers.iter_mut().filter(|it| it.is_efa_rs()).for_each(|efa_rs| efa_rs.is_last_word = !has_provider);
    Ok(providers)
}

/// Adds a provider's objects to the look, and returns the names of the devices that it has open.
pub fn read(memory: &Memory, provider: &Provider, is_wanted: impl Fn(&str) -> bool, look: &mut Look) -> Vec<String> {
    let mut reader = Reader { memory, look };
    let mut contexts = Vec::new();
    let root = memory.value::<Root>(provider.root);
    // A root with no context leaves the devices undescribed, which the report says by itself.
    let omits = |root: &Root| root.unlisted.load(Relaxed) != 0 && root.contexts.iter().any(|it| it.load(Relaxed) != 0);
    reader.look.partial |= root.as_ref().is_none_or(|root| provider.is_last_word && omits(root));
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
pub fn cq_from_rings(device: &str, serial: u64, rings: &[Ring], polled: Option<&[u64]>) -> Cq {
    let (mut recent, mut tallies, mut total_unpolled) = (Vec::new(), BTreeMap::<_, Tally>::new(), Some(0));
    let mut progress = None::<u64>;
    for (index, ring) in rings.iter().enumerate() {
        let polled = polled.and_then(|polled| polled.get(index).copied());
        let unpolled = polled.and_then(|polled| ring.unpolled(polled));
        total_unpolled = total_unpolled.zip(unpolled).map(|(total, more)| total + more);
        let mut mark = None;
        for (entry, position, age) in ring.history() {
            let completion = entry.completion(unpolled.map(|unpolled| age >= unpolled));
            let success = (completion.vendor_err == 0).then_some(position);
            if success.is_some() {
                // The count of polls is the better mark, unless it also rises with failures after this entry.
                mark = polled.filter(|_| age == 0).or(success);
            }
            if !entry.is_unsolicited() {
                let tally = tallies.entry((completion.qp, completion.queue)).or_default();
                tally.written += 1;
                tally.unpolled += u64::from(completion.polled == Some(false));
                tally.latest_status = completion.vendor_err;
                tally.is_rdma = completion.operation != Some("send");
                tally.latest_success = success.or(tally.latest_success);
            }
            recent.extend((age < RECENT).then_some(completion));
        }
        progress = mark.map(|mark| mark.wrapping_add(progress.unwrap_or(0))).or(progress);
    }
    let (readable, cursor) = (!rings.is_empty(), polled.map(|polled| polled.iter().sum()));
    // Nothing can have been polled from rings that are empty, or wait in them.
    let unpolled = total_unpolled.or(recent.is_empty().then_some(0)).filter(|_| readable);
    Cq {
        device: device.to_owned(),
        depth: None,
        direct: false,
        readable,
        polled: cursor,
        unpolled,
        recent,
        overrun: readable && polled.is_some() && unpolled.is_none(),
        serial,
        cursor,
        progress: if readable { progress } else { cursor },
        tallies,
        is_whole_history: readable && polled.is_none() && rings.iter().all(|ring| ring.is_on_first_lap),
    }
}

fn text(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// What libfabric has counted in one context.
#[derive(Default)]
struct DirectCounts {
    /// By QP number.
    queues: HashMap<u32, Queues>,
    /// By CQ handle.
    polled: HashMap<u32, u64>,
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
        let qps = self.list::<records::Qp>(member(offset_of!(records::Context, qps)));
        // Rings that were handed out to `efa-rs` have been described by it. Each of its QPs has a CQ of its own.
        let known: HashSet<_> = self.look.qps.iter().filter(|qp| qp.device == device).map(|qp| qp.number).collect();
        let (described, qps): (Vec<_>, Vec<_>) =
            qps.into_iter().partition(|(_, qp)| qp.handed_out.load(Relaxed) != 0 && known.contains(&qp.number));
        let described: HashSet<_> = described.iter().map(|(_, qp)| qp.send.cq).collect();
        cqs.retain(|(_, cq)| !described.contains(&cq.handle));
        let direct = self.libfabric(&qps, &cqs);
        let mut cq_indexes = HashMap::new();
        for (_, record) in cqs {
            match self.cq(device, &record, direct.polled.get(&record.handle).copied()) {
                Some(cq) => {
                    cq_indexes.insert(record.handle, self.look.cqs.len());
                    self.look.cqs.push(cq);
                }
                None => self.look.partial = true,
            }
        }
        for (_, record) in qps {
            let qp = self.qp(device, &record, &cq_indexes, direct.queues.get(&record.number));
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

    /// Reads libfabric's counts for the QPs whose rings were handed out, and for their CQs.
    fn libfabric(&self, qps: &[(u64, records::Qp)], cqs: &[(u64, records::Cq)]) -> DirectCounts {
        let mut found = DirectCounts::default();
        for (_, qp) in qps.iter().filter(|(_, qp)| qp.handed_out.load(Relaxed) != 0) {
            let Some(endpoint) = libfabric::Endpoint::read(self.memory, qp) else { continue };
            found.queues.extend(endpoint.queues(qp).map(|queues| (qp.number, queues)));
            let polled = |handle| {
                let (_, cq) = &cqs[cqs.binary_search_by_key(&handle, |(_, cq)| cq.handle).ok()?];
                let only_ring: records::SubCq = self.memory.value(cq.sub_cqs).filter(|_| cq.sub_cq_count == 1)?;
                Some((handle, endpoint.polled(only_ring.ring, cq.depth)?))
            };
            found.polled.extend([qp.send.cq, qp.receive.cq].into_iter().filter_map(polled));
        }
        found
    }

    fn cq(&self, device: &str, record: &records::Cq, by_libfabric: Option<u64>) -> Option<Cq> {
        let depth = u64::from(record.depth);
        let is_sane = depth.is_power_of_two() && depth * ENTRY_BYTES <= LARGEST_RING;
        (is_sane && (1..=MOST_SUB_CQS).contains(&record.sub_cq_count)).then_some(())?;
        // The counts are read first, so that they cannot be ahead of the rings.
        let (mut addresses, mut by_verbs) = (Vec::new(), Vec::new());
        for index in 0..u64::from(record.sub_cq_count) {
            let at = record.sub_cqs.wrapping_add(index * size_of::<records::SubCq>() as u64);
            let sub_cq = if record.sub_cqs == 0 { records::SubCq::default() } else { self.memory.value(at)? };
            by_verbs.push(sub_cq.consumed / ENTRY_BYTES);
            addresses.push(sub_cq.ring);
        }
        // A sum that overflows is no count of real completions.
        by_verbs.iter().try_fold(0_u64, |sum, &count| sum.checked_add(count))?;
        let direct = record.handed_out.load(Relaxed) != 0 && by_verbs.iter().all(|&count| count == 0);
        let polled = if direct { by_libfabric.map(|count| vec![count]) } else { Some(by_verbs) };
        let read = |(index, address): (usize, &u64)| {
            let fetch = |start, length| self.memory.bytes(address.checked_add(start)?, length).ok();
            Ring::read(depth, polled.as_ref().map(|polled| polled[index]), fetch)
        };
        let rings = addresses.iter().enumerate().map(read).collect::<Option<Vec<_>>>().unwrap_or_default();
        let mut cq = Cq {
            depth: Some(record.depth),
            direct,
            ..cq_from_rings(device, record.serial.into(), &rings, polled.as_deref())
        };
        if direct {
            cq.polled = None;
        } else if rings.iter().zip(polled.iter().flatten()).any(|(ring, &polled)| ring.has_hidden_laps(polled)) {
            (cq.overrun, cq.unpolled) = (true, None);
        }
        Some(cq)
    }

    fn qp(&self, device: &str, record: &records::Qp, cq_indexes: &HashMap<u32, usize>, direct: Option<&Queues>) -> Qp {
        use QpState::*;
        let state = self.memory.value::<u32>(record.state);
        let send = self.work_queue(record, Queue::Send, cq_indexes, direct.map(|queues| queues.send));
        Qp {
            device: device.to_owned(),
            number: record.number,
            transport: if u32::from(record.qp_type) == IBV_QPT_UD { Transport::Ud } else { Transport::Srd },
            state: state.and_then(|state| [Reset, Init, Rtr, Rts, Sqd, Sqe, Err].get(state as usize).copied()),
            unposted: if send.direct { direct.map(|queues| queues.unposted) } else { self.drafts(record) },
            send,
            receive: self.work_queue(record, Queue::Receive, cq_indexes, direct.map(|queues| queues.receive)),
            serial: record.serial.into(),
        }
    }

    /// Counts the requests in a QP's open `ibv_wr_*` session.
    fn drafts(&self, qp: &records::Qp) -> Option<u64> {
        if qp.drafts == 0 {
            return Some(0);
        }
        let bound = |offset| self.memory.value::<u64>(qp.drafts.checked_add(offset)?);
        bound(8)?.checked_sub(bound(0)?)?.checked_div(qp.draft_bytes.into())
    }

    fn work_queue(
        &self,
        qp: &records::Qp,
        queue: Queue,
        cq_indexes: &HashMap<u32, usize>,
        by_libfabric: Option<Counts>,
    ) -> WorkQueue {
        let record = if queue == Queue::Send { &qp.send } else { &qp.receive };
        let (depth, cq_index) = (record.depth, cq_indexes.get(&record.cq).copied());
        let cq = cq_index.and_then(|index| self.look.cqs.get(index));
        let tally = cq.and_then(|cq| cq.tallies.get(&(qp.number, queue))).cloned().unwrap_or_default();
        // Both counts only rise, so reading them in this order never shows more polled than posted.
        let polled = self.memory.value::<u64>(record.granted).and_then(|granted| granted.checked_sub(depth.into()));
        let posted = self.memory.value::<u64>(record.posted);

        let direct = qp.handed_out.load(Relaxed) != 0 && posted == Some(0);
        let (posted, outstanding) = match (direct, by_libfabric) {
            (false, _) => {
                (posted, posted.zip(polled).map(|(posted, polled)| posted.saturating_sub(polled).min(depth.into())))
            }
            (true, Some(counts)) => (Some(counts.posted), Some(counts.outstanding)),
            (true, None) => {
                let posted = (queue == Queue::Receive).then(|| self.receives_in_ring(qp)).flatten();
                let is_countable = cq.is_some_and(|cq| cq.is_whole_history) || posted == Some(0);
                let in_device = posted.filter(|_| is_countable).and_then(|posted| posted.checked_sub(tally.written));
                return WorkQueue { depth, cq: cq_index, direct, posted, outstanding: in_device, in_device };
            }
        };
        let is_countable = cq.is_some_and(|cq| cq.unpolled.is_some()) || outstanding == Some(0);
        let in_device = outstanding.filter(|_| is_countable).map(|all| all.saturating_sub(tally.unpolled));
        WorkQueue { depth, cq: cq_index, direct, posted, outstanding, in_device }
    }

    fn receives_in_ring(&self, qp: &records::Qp) -> Option<u64> {
        let length =
            Some(u64::from(qp.receive_descriptors) * DESCRIPTOR_BYTES).filter(|&length| length <= LARGEST_RING)?;
        ring::receives_ever_posted(&self.memory.receive_ring(qp.receive_ring, length).ok()?)
    }
}
