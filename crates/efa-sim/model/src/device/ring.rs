// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The ring of a send or receive queue, and its doorbell.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use zerocopy::IntoBytes;

use super::Shared;
use super::cq::Cq;
use super::doorbell::DoorbellSource;
use super::wire::Violation;
use crate::memory::Window;

/// The entries that software has posted to one work queue, and how far the device has taken them.
pub struct Ring {
    entries: Window,
    pub doorbell: DoorbellSource,
    /// The last value that was delivered to the doorbell.
    delivered: u16,
    /// How many entries the ring holds.
    pub depth: u32,
    pub cq: Shared<Cq>,
    pub sub_cq: u16,
    /// How many entries the device has taken.
    pub taken: u16,
    /// Once a ring has broken a rule, nothing more in it can be believed.
    pub halted: bool,
    /// How many entries the CQ had after this ring's latest, or 0 if there is none since the reset.
    pub last_entry: u64,
}

impl Ring {
    /// Makes an empty ring over `entries`, and attaches it to `cq`.
    pub fn new(entries: Window, entry_size: u32, doorbell: DoorbellSource, cq: Shared<Cq>) -> Self {
        let depth = (entries.length() / u64::from(entry_size)) as u32;
        let sub_cq = cq.borrow_mut().attach();
        Self { entries, doorbell, delivered: 0, depth, cq, sub_cq, taken: 0, halted: false, last_entry: 0 }
    }

    /// Takes one store to the doorbell, and returns how many entries it adds.
    pub fn deliver(&mut self, value: u32) -> u32 {
        let before = std::mem::replace(&mut self.delivered, value as u16);
        self.delivered.wrapping_sub(before).into()
    }

    /// How many entries the doorbell announces, while `in_flight` earlier ones hold their slots.
    pub fn announced(&self, name: &str, in_flight: u32) -> Result<u32, Violation> {
        if self.halted {
            return Ok(0);
        }
        let rung = self.doorbell.word().map_or(self.delivered, |word| word.load(Acquire) as u16);
        let announced = u32::from(rung.wrapping_sub(self.taken));
        let (outstanding, depth) = (announced + in_flight, self.depth);
        if outstanding > depth {
            return Err(format!(
                "{name} ring overrun: doorbell {rung} puts {outstanding} entries in a ring of {depth}"
            ));
        }
        Ok(announced)
    }

    /// Copies the announced entry that lies `ahead` of the next one to take.
    pub fn copy(&self, ahead: u32, words: &mut [u32]) {
        let slot = (u32::from(self.taken) + ahead) % self.depth;
        if self.entries.read(u64::from(slot) * size_of_val(words) as u64, words.as_mut_bytes()).is_err() {
            words.fill(0);
        }
    }

    /// The phase bit that the next entry must carry.
    pub fn phase(&self) -> bool {
        u32::from(self.taken) & self.depth != 0
    }

    /// Tells the CQ that a provider may no longer hand out this ring's unread completions.
    fn orphan_completions(&mut self) {
        let cq = &mut *self.cq.borrow_mut();
        cq.reader.orphan(std::mem::take(&mut self.last_entry), cq.written);
    }

    /// Goes back to the first entry, as a move to RESET does.
    pub fn reset(&mut self) {
        self.orphan_completions();
        (self.taken, self.delivered, self.halted) = (0, 0, false);
        if let Some(word) = self.doorbell.word() {
            word.store(0, Relaxed);
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.orphan_completions();
        self.cq.borrow_mut().work_queues -= 1;
    }
}
