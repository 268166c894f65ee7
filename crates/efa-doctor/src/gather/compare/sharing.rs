// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! One end's part in a case whose threads share a QP and its CQ, so that only the provider's locks keep them apart.
//!
//! The completions are checked as the provider reports them, field by field.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{iter, thread};

use efa_rs::study::{Entry, SharedQueues};
use efa_rs::{Options, PeerId, Region, Way, wait_for};

use super::cases::{Case, THREADS, Twist};
use super::link::{self, Link};
use super::trouble::{Kind, Result, Trouble};
use crate::failure::Failure;
use crate::gather::device::Limits;
use crate::gather::transfer::{BATCH, Destination, Operation, Plan, describe};

/// The requests of each end in one turn, which is the depth of its queues.
pub const REQUESTS: usize = THREADS * BATCH;

// Each request has a slot of memory: its source, the place where data lands, and the first buffer of a receive.
const LONGEST: usize = 256;
const LANDING: usize = LONGEST;
const HEADER: usize = 3 * LONGEST;
const HEADER_BYTES: usize = 24;
const SLOT: usize = 4 * LONGEST;

/// Whether a device has room for the queues. Each receive has two buffers.
pub fn fits(limits: &Limits) -> bool {
    let depth = limits.send_depth.min(limits.receive_depth / 2).min(limits.cq_depth / 2);
    limits.receive_sges > 1 && depth >= REQUESTS as u32
}

/// Does the turns, in which both ends post at once. It lists the opcodes and flags that this end saw.
pub fn run(link: &mut Link, case: Case, plan: Plan, turns: Range<usize>) -> Result<String> {
    let has_inline_writes = case.twist == Some(Twist::SharedQpInline);
    let inline_bytes = if has_inline_writes || case.operation == Operation::Send { plan.inline_bytes() } else { 0 };
    let options =
        Options { inline_bytes: Some(inline_bytes), way: Way::Verbs(case.verbs()), ..link::options(REQUESTS as u32) };
    let region = Region::new(link.domain(), REQUESTS * SLOT, case.access())?;
    // As in the self-test, the queues are destroyed only after a success.
    let queues = ManuallyDrop::new(SharedQueues::new(link.domain(), &options, region, has_inline_writes)?);
    let (peer, buffer) = link.introduce(queues.address(), queues.region().remote())?;
    let (target, mut seen) = (Destination { peer, buffer }, BTreeSet::new());
    for number in turns {
        let (inline_bytes, longest) = (inline_bytes as usize, plan.longest().min(LONGEST));
        let turn = Turn { queues: &queues, target: &target, operation: case.operation, number, inline_bytes, longest };
        turn.prepare(link.leads)?;
        link.meet()?;
        let mut awaited = BTreeSet::from_iter(turn.ids());
        let mut immediates = turn.ids().take(REQUESTS).map(|id| id as u32).collect();
        for entry in turn.exchange(link.leads, link.timeout)? {
            if !awaited.remove(&entry.id) {
                return Err(efa_rs::Error::UnknownCompletion(entry.id).into());
            }
            seen.extend(turn.check(&entry, link.leads, &mut immediates)?);
        }
        // The other end may still be reading this turn's bytes.
        link.meet()?;
    }
    drop(ManuallyDrop::into_inner(queues));
    Ok(Vec::from_iter(seen).join("; "))
}

/// Runs `work` in each thread, with the numbers of its requests. They start together, so that their calls overlap.
fn at_once<T: Send>(work: impl Fn(Range<usize>) -> Result<T> + Sync) -> Result<Vec<T>> {
    let ready = AtomicUsize::new(0);
    let run = |index: usize| {
        ready.fetch_add(1, Relaxed);
        while ready.load(Relaxed) < THREADS {
            thread::yield_now();
        }
        work(index * BATCH..(index + 1) * BATCH)
    };
    let results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|index| scope.spawn(move || run(index))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a panic ends the process")).collect()
    });
    // The threads beside one that fails only time out.
    let worst = results.iter().filter_map(|result| result.as_ref().err()).max_by_key(|trouble| trouble.kind);
    worst.cloned().map_or_else(|| results.into_iter().collect(), Err)
}

struct Turn<'a> {
    queues: &'a SharedQueues,
    target: &'a Destination,
    operation: Operation,
    number: usize,
    inline_bytes: usize,
    longest: usize,
}

impl Turn<'_> {
    /// The ids of the requests, and then those of the receives. A provider must keep all 64 bits.
    fn ids(&self) -> Range<u64> {
        let first = (0xefad << 48) | (self.number * 2 * REQUESTS) as u64;
        first..first + if self.operation == Operation::Read { REQUESTS } else { 2 * REQUESTS } as u64
    }

    fn is_inline(&self, index: usize) -> bool {
        self.inline_bytes != 0 && (self.number + index) % 2 == 0
    }

    /// The bytes of a request of the end that `leads`, or of the other. None is zero.
    fn bytes(&self, index: usize, leads: bool) -> Vec<u8> {
        let serial = (self.number * REQUESTS + index) * 2 + usize::from(leads);
        let random = |salt: usize| (((serial << 9) + salt) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let most = if self.is_inline(index) { self.inline_bytes.min(self.longest) } else { self.longest };
        (0..=random(LONGEST) as usize % most).map(|offset| ((random(offset) >> 16) as u8).max(1)).collect()
    }

    fn prepare(&self, leads: bool) -> Result<()> {
        let region = self.queues.region();
        region.write(0, &[0; REQUESTS * SLOT]);
        (0..REQUESTS).for_each(|index| region.write(index * SLOT, &self.bytes(index, leads)));
        let receive = |index: usize| {
            let part = |offset, length| region.part(index * SLOT + offset..index * SLOT + offset + length);
            let id = self.ids().start + (REQUESTS + index) as u64;
            self.queues.receive(id, [part(HEADER, HEADER_BYTES), part(LANDING, LONGEST)])
        };
        if self.operation != Operation::Read {
            at_once(|mut mine| Ok(mine.try_for_each(receive)?))?;
        }
        Ok(())
    }

    /// Has every thread post its requests, and then poll for anybody's completions until all have come.
    fn exchange(&self, leads: bool, timeout: Duration) -> Result<Vec<Entry>> {
        let is_read = self.operation == Operation::Read;
        let lengths: Vec<_> = (0..REQUESTS).map(|index| self.bytes(index, leads != is_read).len()).collect();
        let (count, all) = (AtomicUsize::new(0), self.ids().count());
        let polled = at_once(|mine| {
            for index in mine {
                let (local, remote) = if is_read { (LANDING, 0) } else { (0, LANDING) };
                let local = self.queues.region().part(index * SLOT + local..index * SLOT + local + lengths[index]);
                let id = self.ids().start + index as u64;
                let request = self.target.request(self.operation, local, index * SLOT + remote).id(id);
                self.queues
                    .post(if is_read { request } else { request.immediate(id as u32) }, self.is_inline(index))?;
            }
            let mut entries = Vec::new();
            let finished = wait_for(timeout, || {
                while count.load(Relaxed) < all {
                    let Some(entry) = self.queues.poll()? else { return Ok(None) };
                    entries.push(entry);
                    count.fetch_add(1, Relaxed);
                }
                Result::Ok(Some(()))
            });
            Ok(finished?.map(|()| entries).ok_or(efa_rs::Error::TimedOut(timeout))?)
        })?;
        Ok(polled.concat())
    }

    /// Checks a completion and the bytes that it brings. It gives what the other provider must report too.
    fn check(&self, entry: &Entry, leads: bool, immediates: &mut BTreeSet<u32>) -> Result<Option<String>> {
        let place = (entry.id - self.ids().start) as usize;
        let (slot, is_receive) = (place % REQUESTS, place >= REQUESTS);
        let what = if is_receive { "a receive" } else { describe(self.operation) };
        let wrong = |field: &str| Trouble::new(Kind::Fault, format!("the completion of {what} has the wrong {field}"));
        if (entry.status, entry.vendor_err) != (0, 0) {
            return Err(Failure::Status { what: what.to_owned(), status: entry.vendor_err }.into());
        }
        if entry.qp != u32::from(self.queues.address().qp) {
            return Err(wrong("QP"));
        }
        let seen = format!("{what}: opcode {}, flags {:#x}", entry.opcode, entry.flags);
        if !is_receive {
            if self.operation == Operation::Read {
                self.check_bytes(slot, &self.bytes(slot, !leads), 0)?;
            }
            return Ok(Some(seen));
        }

        // SRD keeps no order, so the immediate data says which request took the receive.
        let immediate = entry.immediate.filter(|it| immediates.remove(it)).ok_or_else(|| wrong("immediate data"))?;
        let index = immediate as usize % REQUESTS;
        let (bytes, sender) = (self.bytes(index, !leads), self.target.peer.id());
        if entry.length as usize != bytes.len() {
            return Err(wrong("length"));
        }
        match self.operation {
            Operation::Send => self.check_bytes(slot, &bytes, HEADER_BYTES)?,
            _ => self.check_bytes(index, &bytes, 0)?,
        }
        // A device may not know a new sender at first. A provider that never does will lack this line.
        match entry.source {
            source if source == sender => Ok(Some(seen)),
            PeerId { device: PeerId::UNKNOWN_DEVICE, qp } if qp == sender.qp => Ok(None),
            _ => Err(wrong("sender")),
        }
    }

    /// Apart from its source, a slot must hold only `bytes`, of which the first `header_bytes` are at [`HEADER`].
    fn check_bytes(&self, slot: usize, bytes: &[u8], header_bytes: usize) -> Result<()> {
        let mut found = [0; SLOT];
        self.queues.region().read(slot * SLOT, &mut found);
        let (body, header) = found[LANDING..].split_at(HEADER - LANDING);
        let found = header[..header_bytes].iter().chain(body).chain(&header[header_bytes..]);
        match found.zip(bytes.iter().chain(iter::repeat(&0))).position(|(found, expected)| found != expected) {
            Some(offset) => Err(Failure::Data { length: bytes.len(), offset }.into()),
            None => Ok(()),
        }
    }
}
