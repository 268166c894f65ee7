// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A completion queue: writing entries, arming, and noticing overruns.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use zerocopy::IntoBytes;

use super::doorbell::DoorbellSource;
use super::loan::Loan;
use super::reader::Reader;
use super::refusal::{self, Refusal, require};
use super::wire::{Completion, Violation};
use crate::fabric::NicId;
use crate::log::{Event, Log};
use crate::memory::Window;
use crate::owner::Owner;
use crate::profile::Profile;

// The doorbell's low half is the consumer index. Its sequence number counts, modulo 4, the events
// that software has received.
const RESERVED: u32 = 0x1fff_0000;
const SEQUENCE_SHIFT: u32 = 29;
const ARM: u32 = 1 << 31;

/// The geometry and features of a CQ.
#[derive(Clone, Copy, Debug)]
pub struct CqShape {
    /// The entries in each sub-CQ, a power of two.
    pub depth: u32,
    /// The bytes in an entry: 16 or 32.
    pub entry_size: u32,
    /// How many rings the CQ has, which must be the profile's number.
    pub sub_cqs: u16,
    /// Whether an entry gives the address of a sender for which there is no AH.
    pub with_sgid: bool,
    /// Whether entries may carry 64-bit request ids.
    pub id64: bool,
}

impl CqShape {
    /// The size of all the sub-CQs together.
    pub fn ring_bytes(&self) -> u64 {
        (u64::from(self.depth) * u64::from(self.entry_size)).saturating_mul(self.sub_cqs.into())
    }

    /// Whether a device of this profile can make such a CQ.
    pub fn is_valid(&self, profile: &Profile) -> bool {
        self.depth.is_power_of_two()
            && self.depth <= profile.max_cq_depth
            && (self.entry_size == 32 || (self.entry_size == 16 && !self.with_sgid))
            && self.sub_cqs == profile.sub_cqs
            && (profile.cq_sgid || !self.with_sgid)
            && (profile.request_id_64 || !self.id64)
    }
}

/// The arguments of [`Admin::create_cq`](crate::admin::Admin::create_cq).
pub struct CreateCq {
    /// Who is named when the CQ's doorbell breaks a rule.
    pub owner: Owner,
    /// Its geometry and features.
    pub shape: CqShape,
    /// Zeroed memory for the sub-CQs, one after another.
    pub ring: Window,
    /// How the device learns of stores to its doorbell, if it has one.
    pub doorbell: Option<DoorbellSource>,
    /// Whether it raises an event when it is armed and has an entry.
    pub interrupts: bool,
}

impl CreateCq {
    pub(crate) fn check(&self, profile: &Profile) -> refusal::Result {
        let fits = self.shape.is_valid(profile) && self.ring.length() >= self.shape.ring_bytes();
        require(fits, Refusal::IllegalParameter)?;
        require(profile.cq_notifications || !self.interrupts, Refusal::Unsupported)
    }
}

#[derive(Clone, Copy, Default)]
struct SubCq {
    written: u64,
    /// The pass that last wrote here, and how much had been written before that pass.
    burst: (u64, u64),
}

/// The device's side of a completion queue.
pub struct Cq {
    pub nic: NicId,
    pub number: u16,
    pub shape: CqShape,
    /// How many work queues complete here now.
    pub work_queues: u32,
    /// Whether software may arm the polled doorbell unseen.
    pub assumes_arming: bool,
    pub reader: Reader,
    /// How many entries it has had, in all its sub-CQs.
    pub written: u64,
    owner: Owner,
    nic_name: String,
    ring: Window,
    doorbell: Option<DoorbellSource>,
    interrupts: bool,
    sub_cqs: Vec<SubCq>,
    next_sub_cq: u16,
    /// The consumer index, as the doorbell last showed it.
    consumer_index: u16,
    armed: bool,
    events: u32,
    /// Whether it has broken a rule. One report is enough.
    broken: bool,
}

impl Cq {
    /// Makes an empty CQ, from a request that has been checked.
    pub fn new((nic, nic_name): (NicId, String), number: u16, request: CreateCq) -> Self {
        let CreateCq { owner, shape, ring, doorbell, interrupts } = request;
        Self {
            nic,
            number,
            shape,
            work_queues: 0,
            assumes_arming: false,
            reader: Reader::new(shape.sub_cqs == 1),
            owner,
            nic_name,
            ring,
            doorbell,
            interrupts,
            sub_cqs: vec![SubCq::default(); shape.sub_cqs.into()],
            next_sub_cq: 0,
            written: 0,
            consumer_index: 0,
            armed: false,
            events: 0,
            broken: false,
        }
    }

    /// Takes on a new work queue, and picks its sub-CQ.
    pub fn attach(&mut self) -> u16 {
        self.work_queues += 1;
        let next = (self.next_sub_cq + 1) % self.shape.sub_cqs;
        std::mem::replace(&mut self.next_sub_cq, next)
    }

    /// Writes an entry, even over one that was not read, as the hardware does.
    pub fn push(
        &mut self,
        sub_cq: u16,
        completion: &Completion,
        (pass, trust_index): (u64, bool),
        log: &mut Log,
    ) -> Result<(), Violation> {
        self.poll_doorbell(log);
        let overrun = !self.broken && self.would_overrun(sub_cq.into(), pass, trust_index);
        let depth = u64::from(self.shape.depth);
        let position = &mut self.sub_cqs[usize::from(sub_cq)].written;
        let words = completion.encode(*position / depth % 2 == 0, self.shape.with_sgid);
        let offset = (u64::from(sub_cq) * depth + *position % depth) * u64::from(self.shape.entry_size);
        *position += 1;
        self.written += 1;
        self.write_entry(offset, &words[..self.shape.entry_size as usize / 4]);
        if self.assumes_arming {
            // Software may have armed the CQ and found it empty just before the entry landed.
            fence(SeqCst);
            self.poll_doorbell(log);
        }
        if self.armed {
            self.notify(log);
        }
        if overrun {
            self.broken = true;
            return Err(format!(
                "CQ overrun: all {depth} entries of CQ {} are unread. EFA would lose completions, with no event",
                self.number
            ));
        }
        Ok(())
    }

    /// The phase bit is in the last byte of the first word, and must be the last thing to change.
    /// A ring that has gone away takes nothing, which is no error to the device.
    fn write_entry(&self, offset: u64, words: &[u32]) {
        let bytes = words.as_bytes();
        fence(Release);
        let _ = self.ring.write(offset + 4, &bytes[4..]);
        if let Some(first) = self.ring.word(offset) {
            return first.store(words[0], Release);
        }
        for part in [0..3, 3..4] {
            fence(Release);
            let _ = self.ring.write(offset + part.start as u64, &bytes[part]);
        }
    }

    /// The consumer index may be absent or late, so a ring that looks full is overrun only if the
    /// tally agrees. With no tally, it takes a burst larger than the ring, or a ring that was never read.
    fn would_overrun(&mut self, sub_cq: usize, pass: u64, trust_index: bool) -> bool {
        let depth = u64::from(self.shape.depth);
        let sub_cq = &mut self.sub_cqs[sub_cq];
        if sub_cq.burst.0 != pass {
            sub_cq.burst = (pass, sub_cq.written);
        }
        let SubCq { written, burst: (_, before_burst) } = *sub_cq;
        let unreported = u64::from(self.unreported());
        let index_counts = self.doorbell.is_some() && depth <= u16::MAX.into();
        if written < depth || (index_counts && unreported < depth) {
            return false;
        }
        // The index is a total, so the other sub-CQs may account for some of what is unread.
        let elsewhere = self.sub_cqs.iter().map(|other| other.written.min(depth)).sum::<u64>() - depth;
        let is_full = |cq: &Self| cq.written.saturating_sub(cq.reader.consumed()) >= depth + elsewhere;
        if elsewhere == 0 && !is_full(self) {
            return false;
        }
        if is_full(self) && self.reader.refresh() && (elsewhere == 0 || is_full(self)) {
            return is_full(self);
        }
        written - before_burst >= depth
            || (trust_index && index_counts && unreported >= depth + elsewhere)
            || (written == depth && self.ring.never_read())
    }

    /// Takes out the unpolled requests in whose loans `find` finds an address.
    pub fn take_unpolled(&mut self, find: impl Fn(&Loan) -> Option<u64>) -> Vec<(Loan, u64)> {
        self.reader.take_unpolled(find, || self.ring.never_read())
    }

    /// How many entries lie beyond the last consumer index.
    fn unreported(&self) -> u16 {
        (self.written as u16).wrapping_sub(self.consumer_index)
    }

    fn polled_word(&self) -> Option<&AtomicU32> {
        self.doorbell.as_ref()?.word()
    }

    /// Looks at the doorbell, if it is a polled one.
    pub fn poll_doorbell(&mut self, log: &mut Log) {
        let Some(word) = self.polled_word() else { return };
        let mut value = word.load(Acquire);
        if value & ARM != 0 {
            // Clearing the bit lets the same value arm the CQ again.
            value = word.fetch_and(!ARM, AcqRel);
            if value & ARM == 0 {
                // A poll has just overtaken the arming, so there was an entry beyond the armed index.
                self.notify(log);
            }
        } else if self.assumes_arming && (value >> SEQUENCE_SHIFT) == self.events % 4 {
            value |= ARM;
        }
        self.deliver_doorbell(value, log);
    }

    /// Acts on one store to the doorbell.
    pub fn deliver_doorbell(&mut self, value: u32, log: &mut Log) {
        self.consumer_index = value as u16;
        if value & ARM != 0 {
            self.armed = true;
            if self.unreported() != 0 {
                self.notify(log);
            }
        }
        if value & RESERVED != 0 && !std::mem::replace(&mut self.broken, true) {
            let Self { owner, nic_name, number, .. } = self;
            log.violation(*owner, format!("{owner} {nic_name}: a reserved bit is set in the doorbell of CQ {number}"));
        }
    }

    /// Software has just armed the polled doorbell. If the index has moved and no arm bit shows,
    /// another thread has consumed an entry beyond the armed index, so an event is due.
    pub fn expect_arming(&mut self, log: &mut Log) {
        let value = self.polled_word().map(|word| word.load(Acquire));
        if value.is_some_and(|value| value & ARM == 0 && value as u16 != self.consumer_index) {
            self.notify(log);
        }
        self.poll_doorbell(log);
    }

    fn notify(&mut self, log: &mut Log) {
        self.armed = false;
        if self.interrupts {
            self.events = self.events.wrapping_add(1);
            log.events.push_back(Event::Completion { nic: self.nic, cq: self.number });
        }
    }
}
