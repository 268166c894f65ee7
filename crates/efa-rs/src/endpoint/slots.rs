// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The memory of the requests in flight.
//!
//! The device knows a request only by the number of its slot. No pointer ever comes back from it, so a wrong or repeated
//! number cannot free anything twice.

#![forbid(unsafe_code)]

use std::mem;

use efa_core::rarely;

use crate::completion::{Completion, Outcome};
use crate::memory::Buffer;
use crate::region::Hold;
use crate::request::{Memory, Message};

/// The `next_free` of a slot that is in flight.
const BUSY: u32 = u32::MAX;

/// All that an endpoint has in flight.
pub struct InFlight {
    pub sends: Slots,
    pub receives: Slots,
    /// How far into its memory each message starts.
    pub prefix: u8,
}

/// The slots of one queue. There are as many as its depth, so a free slot is also the credit to post.
pub struct Slots {
    slots: Box<[Slot]>,
    /// The head of the list of free slots, which ends at `slots.len()`.
    first_free: u32,
}

/// A free slot holds nothing.
#[derive(Default)]
struct Slot {
    id: u64,
    buffer: Option<Buffer>,
    header: Option<Buffer>,
    region: Option<Hold>,
    next_free: u32,
}

/// A free slot, which stays free unless it is filled.
pub struct Vacancy<'a> {
    slot: &'a mut Slot,
    first_free: &'a mut u32,
}

impl Slots {
    pub fn new(depth: u16) -> Self {
        Self {
            slots: (1..=depth.into()).map(|next_free| Slot { next_free, ..Slot::default() }).collect(),
            first_free: 0,
        }
    }

    #[inline(always)]
    pub fn vacancy(&mut self) -> Option<Vacancy<'_>> {
        Some(Vacancy { slot: self.slots.get_mut(self.first_free as usize)?, first_free: &mut self.first_free })
    }

    /// Ends the request in this slot, if there is one.
    #[inline(always)]
    pub fn release(&mut self, number: u16, outcome: Outcome) -> Option<Completion> {
        let Some(slot) = self.slots.get_mut(usize::from(number)).filter(|slot| slot.next_free == BUSY) else {
            rarely();
            return None;
        };
        slot.next_free = mem::replace(&mut self.first_free, number.into());
        if slot.region.is_some() {
            // The atomic instruction costs far more than the jump.
            rarely();
            slot.region = None;
        }
        Some(Completion { id: slot.id, buffer: slot.buffer.take(), header: slot.header.take(), outcome })
    }
}

impl Vacancy<'_> {
    /// Keeps the memory of a request, and gives the slot's number.
    #[inline(always)]
    pub fn fill(self, id: u64, data: Message) -> u16 {
        let Self { slot, first_free } = self;
        slot.id = id;
        match data {
            Message::Registered(Memory::Buffer(buffer)) => put(&mut slot.buffer, buffer),
            Message::Registered(Memory::Part(part)) => put(&mut slot.region, part.hold.clone()),
            Message::WithHeader(header, buffer) => {
                put(&mut slot.header, header);
                put(&mut slot.buffer, buffer);
            }
            Message::Inline(..) => {}
        }
        mem::replace(first_free, mem::replace(&mut slot.next_free, BUSY)) as u16
    }
}

/// Fills a place that is known to be empty, without the code to drop what it held.
#[inline(always)]
fn put<T>(place: &mut Option<T>, value: T) {
    mem::forget(place.replace(value));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;

    #[test]
    fn only_a_slot_in_flight_completes_and_only_once() {
        let mut slots = Slots::new(3);
        let post = |slots: &mut Slots, id| slots.vacancy().map(|it| it.fill(id, Message::Inline(&[], &[])));
        let end = |slots: &mut Slots, number| slots.release(number, Outcome::bare(Kind::Request, 0)).map(|it| it.id);
        assert_eq!([10, 11, 12, 13].map(|id| post(&mut slots, id)), [Some(0), Some(1), Some(2), None]);
        assert_eq!(
            [1, 1, 3, u16::MAX, 0].map(|number| end(&mut slots, number)),
            [Some(11), None, None, None, Some(10)]
        );
        assert_eq!([14, 15, 16].map(|id| post(&mut slots, id)), [Some(0), Some(1), None]);
    }
}
