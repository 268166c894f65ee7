// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The order that the device's memory must be used in. It is that of AWS's own drivers, the only one
//! known to work on the hardware.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Result, ensure};

const DESCRIPTOR_BYTES: u64 = 16;
const CQE_BYTES: u64 = 32;
const PHASE_BYTE: u64 = 3;

/// What an instruction does that bears on ordering. Accesses have an address and a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Load(u64, u64),
    Store(u64, u64),
    /// An atomic update. It took a lock if a plain store to the same address follows.
    Atomic(u64),
    /// `sfence` or `dsb st`.
    WriteFence,
    /// `dmb oshst`.
    DescriptorFence,
    /// `lfence` or `dmb oshld`.
    ReadFence,
}

/// A QP and its CQ.
#[derive(Clone, Debug)]
pub struct Queue {
    pub locked: bool,
    wqe_bytes: u64,
    max_batch: u64,
    pub send_ring: Range<u64>,
    receive_ring: Range<u64>,
    completion_ring: Range<u64>,
    pub send_doorbell: u64,
    pub receive_doorbell: u64,
    completion_doorbell: u64,
    cq_in_dmabuf: bool,
}

impl Queue {
    /// Reads the numbers of a `queue` line, in which a ring is its start and its length.
    pub fn new(words: [u64; 13]) -> Self {
        let ring = |at: usize| words[at]..words[at] + words[at + 1];
        Self {
            locked: words[0] != 0,
            wqe_bytes: words[1],
            max_batch: words[2],
            send_ring: ring(3),
            receive_ring: ring(5),
            completion_ring: ring(7),
            send_doorbell: words[9],
            receive_doorbell: words[10],
            completion_doorbell: words[11],
            cq_in_dmabuf: words[12] != 0,
        }
    }

    fn doorbell_in(&self, at: u64, size: u64) -> Option<u64> {
        [self.send_doorbell, self.receive_doorbell, self.completion_doorbell]
            .into_iter()
            .filter(|&doorbell| doorbell != 0)
            .find(|&doorbell| overlaps(&(doorbell..doorbell + 4), at, size))
    }
}

fn overlaps(range: &Range<u64>, at: u64, size: u64) -> bool {
    at < range.end && range.start < at.saturating_add(size)
}

/// A call, with how much it should post and poll, and what it did.
#[derive(Clone)]
pub struct Call {
    pub text: String,
    pub queue: Queue,
    pub wqes: u64,
    pub descriptors: u64,
    pub completions: u64,
    pub events: Vec<Event>,
}

/// What differs between the architectures.
pub struct Rules {
    /// The size of each store to the send ring, in bytes.
    pub store_bytes: u64,
    /// Whether a lock's atomic instruction may stand in for the fence before a batch.
    pub atomic_opens_batch: bool,
    pub descriptors_need_fence: bool,
    /// Whether reading a phase bit first is enough for a ring that the kernel allocated. Those are ordinary cached pages,
    /// from which x86-64 does not reorder loads, and AWS's kernel driver polls them with a compiler barrier alone
    /// (`dma_rmb()` in `cq_next_sub_cqe_get`). A dmabuf may be write-combining memory, and always needs the fence.
    pub cached_loads_stay_in_order: bool,
}

impl Rules {
    pub fn check(&self, call: &Call) -> Result<()> {
        let mut state = State::default();
        for &event in &call.events {
            state.follow(self, &call.queue, event)?;
        }
        ensure!(state.locks_over_doorbell.is_none(), "a doorbell outside the lock");
        let did = [state.announced_bytes, state.announced_descriptor_bytes, state.entries_read.len() as u64];
        let due = [call.wqes * call.queue.wqe_bytes, call.descriptors * DESCRIPTOR_BYTES, call.completions];
        ensure!(did == due, "send bytes, receive bytes and completions are {did:?}, not {due:?}");
        ensure!(state.batch_bytes + state.descriptor_bytes == 0, "stores that no doorbell followed");
        Ok(())
    }
}

#[derive(Default)]
struct State {
    /// The addresses of atomic updates that no plain store has followed. Not all are locks: a reference count is not.
    possible_locks: BTreeSet<u64>,
    /// The possible locks that were held at each doorbell so far. Releasing one of them shows that it was a lock.
    locks_over_doorbell: Option<BTreeSet<u64>>,
    /// A fence has come since the call began, and since the last send doorbell.
    batch_open: bool,
    batch_fenced: bool,
    batch_bytes: u64,
    announced_bytes: u64,
    next_store: Option<u64>,
    descriptors_fenced: bool,
    descriptor_bytes: u64,
    announced_descriptor_bytes: u64,
    /// Completion entries, by their index.
    phases_read: BTreeSet<u64>,
    phases_fenced: BTreeSet<u64>,
    entries_read: BTreeSet<u64>,
}

impl State {
    fn follow(&mut self, rules: &Rules, queue: &Queue, event: Event) -> Result<()> {
        match event {
            Event::Load(at, size) => self.load(rules, queue, at, size)?,
            Event::Store(at, size) => self.store(rules, queue, at, size)?,
            Event::Atomic(at) => {
                self.load(rules, queue, at, 1)?;
                self.possible_locks.insert(at);
                self.batch_open |= rules.atomic_opens_batch;
            }
            Event::WriteFence => (self.batch_open, self.batch_fenced) = (true, true),
            Event::DescriptorFence => self.descriptors_fenced = true,
            Event::ReadFence => self.phases_fenced.append(&mut self.phases_read),
        }
        Ok(())
    }

    fn load(&mut self, rules: &Rules, queue: &Queue, at: u64, size: u64) -> Result<()> {
        ensure!(!overlaps(&queue.send_ring, at, size), "a load from the send ring");
        ensure!(queue.doorbell_in(at, size).is_none(), "a load from a doorbell");
        if !queue.completion_ring.contains(&at) {
            return Ok(());
        }
        let offset = at - queue.completion_ring.start;
        let entry = offset / CQE_BYTES;
        if (offset % CQE_BYTES, size) == (PHASE_BYTE, 1) {
            let needs_fence = queue.cq_in_dmabuf || !rules.cached_loads_stay_in_order;
            if needs_fence { &mut self.phases_read } else { &mut self.phases_fenced }.insert(entry);
            return Ok(());
        }
        ensure!(
            self.phases_fenced.contains(&entry),
            "a completion was read before its phase bit, or before a read barrier that it needs"
        );
        self.entries_read.insert(entry);
        Ok(())
    }

    fn store(&mut self, rules: &Rules, queue: &Queue, at: u64, size: u64) -> Result<()> {
        if let Some(doorbell) = queue.doorbell_in(at, size) {
            ensure!((at, size) == (doorbell, 4), "a doorbell needs one 32-bit store");
            return self.ring(rules, queue, doorbell);
        }
        if overlaps(&queue.send_ring, at, size) {
            return self.store_wqe(rules, queue, at, size);
        }
        if queue.receive_ring.contains(&at) {
            self.descriptor_bytes += size;
            self.descriptors_fenced = false;
        }
        self.possible_locks.remove(&at);
        self.locks_over_doorbell.take_if(|locks| locks.contains(&at));
        Ok(())
    }

    fn store_wqe(&mut self, rules: &Rules, queue: &Queue, at: u64, size: u64) -> Result<()> {
        let ring = &queue.send_ring;
        ensure!(size == rules.store_bytes && at % size == 0, "a ring store of the wrong size or alignment");
        let starts_wqe = at.wrapping_sub(ring.start) % queue.wqe_bytes == 0;
        ensure!(self.next_store.map_or(starts_wqe, |next| next == at), "the ring stores are not ascending");
        ensure!(self.batch_open, "no fence before the batch's first store");
        self.next_store = Some(if at + size == ring.end { ring.start } else { at + size });
        self.batch_bytes += size;
        self.batch_fenced = false;
        Ok(())
    }

    fn ring(&mut self, rules: &Rules, queue: &Queue, doorbell: u64) -> Result<()> {
        if doorbell == queue.completion_doorbell {
            return Ok(());
        }
        if queue.locked {
            let held = &self.possible_locks;
            self.locks_over_doorbell.get_or_insert_with(|| held.clone()).retain(|lock| held.contains(lock));
        }
        if doorbell == queue.receive_doorbell {
            let fenced = self.descriptors_fenced || !rules.descriptors_need_fence;
            ensure!(fenced, "no fence between the descriptors and their doorbell");
            self.announced_descriptor_bytes += std::mem::take(&mut self.descriptor_bytes);
            return Ok(());
        }
        ensure!(self.batch_fenced, "no fence between the ring and its doorbell");
        ensure!(self.batch_bytes % queue.wqe_bytes == 0, "a doorbell inside a WQE");
        ensure!(self.batch_bytes <= queue.max_batch * queue.wqe_bytes, "a batch above the device's limit");
        self.announced_bytes += std::mem::take(&mut self.batch_bytes);
        self.batch_open = false;
        Ok(())
    }
}
