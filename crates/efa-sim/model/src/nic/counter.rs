//! Completion counters: the device holds the values, and copies them to the program's memory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use crate::Result;
use crate::device::Shared;
use crate::memory::Window;
use crate::pool::Ticket;

#[derive(Clone, Copy, Debug)]
pub enum Entry {
    Completions,
    Errors,
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    Set(u64),
    Add(u64),
}

pub struct Counter {
    _ticket: Ticket,
    words: [Window; 2],
    values: [u64; 2],
    max_value: u64,
}

impl Counter {
    pub fn new(ticket: Ticket, words: [Window; 2], max_value: u64) -> Result<Self> {
        words.iter().try_for_each(|word| word.write(0, &[0; 8]))?;
        Ok(Self { _ticket: ticket, words, values: [0; 2], max_value })
    }

    fn publish(&self, entry: Entry, value: u64) {
        // The program may have unmapped the word, or died.
        let _ = self.words[entry as usize].write(0, &value.to_ne_bytes());
    }
}

/// Applies changes, and holds them back from memory for as long as counters are to lag.
pub struct Publisher {
    lag: Duration,
    delayed: VecDeque<(Instant, Weak<RefCell<Counter>>, Entry, u64)>,
}

impl Publisher {
    pub fn new(lag: Duration) -> Self {
        Self { lag, delayed: VecDeque::new() }
    }

    pub fn change(&mut self, shared: &Shared<Counter>, entry: Entry, change: Change) {
        let mut counter = shared.borrow_mut();
        let value = match change {
            Change::Set(value) => value,
            Change::Add(amount) => {
                let sum = u128::from(counter.values[entry as usize]) + u128::from(amount);
                (sum % (u128::from(counter.max_value) + 1)) as u64
            }
        };
        counter.values[entry as usize] = value;
        if self.lag.is_zero() {
            counter.publish(entry, value);
        } else {
            self.delayed.push_back((Instant::now() + self.lag, Rc::downgrade(shared), entry, value));
        }
    }

    /// Returns whether any value is still held back.
    pub fn publish_due(&mut self, now: Instant) -> bool {
        while let Some((_, counter, entry, value)) = self.delayed.front().filter(|(due, ..)| *due <= now) {
            if let Some(counter) = counter.upgrade() {
                counter.borrow().publish(*entry, *value);
            }
            self.delayed.pop_front();
        }
        !self.delayed.is_empty()
    }
}
