//! A completion queue: writing entries, arming, and noticing overruns.

use std::rc::Rc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use zerocopy::IntoBytes;

use super::Channel;
use super::wire::{Completion, Violation};
use crate::arena::Region;
use crate::maps;
use crate::memory::Window;
use crate::pool::Ticket;

const ARM: u32 = 1 << 31;
const RESERVED: u32 = 0x1fff_0000;

#[derive(Clone, Copy)]
pub struct CqShape {
    /// Of each sub-CQ.
    pub depth: u32,
    pub entry_size: u32,
    pub sub_cqs: u16,
    pub with_sgid: bool,
    pub wide_ids: bool,
}

impl CqShape {
    pub fn ring_bytes(&self) -> u64 {
        u64::from(self.depth) * u64::from(self.entry_size) * u64::from(self.sub_cqs)
    }
}

pub enum CqRing {
    Mapped(Region),
    External(Window),
}

#[derive(Clone, Copy, Default)]
struct SubCq {
    written: u64,
    /// The NIC's pass that last wrote here, and how much had been written before it.
    burst: (u64, u64),
}

pub struct Cq {
    ticket: Ticket,
    pub pid: i32,
    pub shape: CqShape,
    pub user_handle: u64,
    ring: CqRing,
    doorbell: Option<Region>,
    channel: Option<Rc<Channel>>,
    sub_cqs: Vec<SubCq>,
    queues_attached: u64,
    written: u64,
    /// From the doorbell as last seen.
    consumer_index: u16,
    armed: bool,
    events: u32,
    /// One report is enough.
    broken: bool,
}

impl Cq {
    pub fn new(
        ticket: Ticket,
        pid: i32,
        shape: CqShape,
        ring: CqRing,
        doorbell: Option<Region>,
        channel: Option<Rc<Channel>>,
        user_handle: u64,
    ) -> Self {
        Self {
            ticket,
            pid,
            shape,
            user_handle,
            ring,
            doorbell,
            channel,
            sub_cqs: vec![SubCq::default(); shape.sub_cqs.into()],
            queues_attached: 0,
            written: 0,
            consumer_index: 0,
            armed: false,
            events: 0,
            broken: false,
        }
    }

    /// Picks the sub-CQ for a new work queue.
    pub fn attach(&mut self) -> u16 {
        self.queues_attached += 1;
        ((self.queues_attached - 1) % u64::from(self.shape.sub_cqs)) as u16
    }

    /// Writes an entry, even over one that was not read, as the hardware does.
    pub fn push(
        &mut self,
        sub_cq: u16,
        completion: &Completion,
        pass: u64,
        trust_index: bool,
    ) -> Result<(), Violation> {
        let doorbell_read = self.read_doorbell();
        let overrun = !self.broken && self.would_overrun(sub_cq.into(), pass, trust_index);
        let depth = u64::from(self.shape.depth);
        let position = &mut self.sub_cqs[usize::from(sub_cq)].written;
        let words = completion.encode(*position / depth % 2 == 0, self.shape.with_sgid);
        let words = &words[..self.shape.entry_size as usize / 4];
        let offset = (u64::from(sub_cq) * depth + *position % depth) * u64::from(self.shape.entry_size);
        *position += 1;
        self.written += 1;
        // The phase bit is in the first word's last byte, and must be the last thing to change.
        match &self.ring {
            CqRing::Mapped(ring) => {
                let slot = &ring.words()[offset as usize / 4..];
                slot.iter().zip(words).skip(1).for_each(|(to, &word)| to.store(word, Relaxed));
                slot[0].store(words[0], Release);
            }
            CqRing::External(window) => {
                for part in [4..size_of_val(words), 0..3, 3..4] {
                    std::sync::atomic::fence(Release);
                    let _ = window.write(offset + part.start as u64, &words.as_bytes()[part]);
                }
            }
        }
        if self.armed {
            self.notify();
        }
        if overrun {
            self.broken = true;
            let number = self.ticket.number();
            return Err(format!("CQ overrun: all {depth} entries of CQ {number} are unread"));
        }
        doorbell_read
    }

    /// The consumer index may be absent or late, so a ring that looks full is overrun only on
    /// further evidence.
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
        let never_read = |ring: &Region| maps::never_touched(self.pid, ring.inode(), ring.key);
        written - before_burst >= depth
            || (trust_index && index_counts && unreported >= depth + elsewhere)
            || (written == depth && matches!(&self.ring, CqRing::Mapped(ring) if never_read(ring)))
    }

    /// How many entries lie beyond the last consumer index.
    fn unreported(&self) -> u16 {
        (self.written as u16).wrapping_sub(self.consumer_index)
    }

    fn doorbell(&self) -> Option<&AtomicU32> {
        self.doorbell.as_ref()?.words().first()
    }

    pub fn read_doorbell(&mut self) -> Result<(), Violation> {
        let Some(doorbell) = self.doorbell() else {
            return Ok(());
        };
        let mut value = doorbell.load(Acquire);
        let arming = value & ARM != 0;
        let mut overtaken = false;
        if arming {
            // Clearing the bit lets the same value arm the CQ again.
            value = doorbell.fetch_and(!ARM, AcqRel);
            overtaken = value & ARM == 0;
        }
        self.consumer_index = value as u16;
        self.armed |= arming;
        if overtaken || (arming && self.unreported() != 0) {
            self.notify();
        }
        if value & RESERVED != 0 && !std::mem::replace(&mut self.broken, true) {
            return Err(format!("a reserved bit is set in the doorbell of CQ {}", self.ticket.number()));
        }
        Ok(())
    }

    /// The program says that it has just armed the CQ. If the index has moved and no arm bit
    /// shows, another thread has consumed an entry beyond the armed index, so an event is due.
    pub fn expect_arming(&mut self) {
        let value = self.doorbell().map(|word| word.load(Acquire));
        if value.is_some_and(|value| value & ARM == 0 && value as u16 != self.consumer_index) {
            self.notify();
        }
    }

    fn notify(&mut self) {
        self.armed = false;
        if self.channel.as_ref().is_some_and(|channel| channel.post(&self.user_handle.to_ne_bytes())) {
            self.events = self.events.wrapping_add(1);
        }
    }

    /// Returns how many events the program has read, and so must acknowledge.
    pub fn withdraw_unread_events(&mut self) -> u32 {
        let unread = self.channel.as_ref().map_or(0, |channel| channel.withdraw(self.user_handle));
        self.events = self.events.wrapping_sub(unread);
        self.events
    }
}
