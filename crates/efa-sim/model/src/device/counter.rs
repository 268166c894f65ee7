// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Counters of completions: the device holds each value, and copies it to software's memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::Shared;
use super::refusal::{Refusal, Result};
use crate::memory::Window;

/// A change to a counter's value.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// The value becomes this.
    Set(u64),
    /// The value grows by this, and wraps at the device's maximum.
    Add(u64),
}

/// One value of a completion counter, and the word of software's memory that shows it.
pub struct Counter {
    word: Window,
    value: u64,
    max_value: u64,
    /// The serial number of the change that memory shows.
    published: u64,
}

impl Counter {
    /// Makes a counter that starts at zero, unless `word` cannot be written.
    pub fn new(word: Window, max_value: u64) -> Result<Self> {
        word.write(0, &[0; 8]).map_err(|_| Refusal::IllegalParameter)?;
        Ok(Self { word, value: 0, max_value, published: 0 })
    }

    /// A change that was held back longer than a later one is dropped.
    fn publish(&mut self, serial: u64, value: u64) {
        if serial > self.published {
            self.published = serial;
            // Software may have unmapped the word, or died.
            let _ = self.word.write(0, &value.to_ne_bytes());
        }
    }
}

/// A value that has yet to reach memory.
struct Delayed {
    counter: Weak<RefCell<Counter>>,
    value: u64,
}

/// Applies changes to counters, and holds them back from memory for as long as they are to lag.
#[derive(Default)]
pub struct Publisher {
    changes: u64,
    /// Values by the time when they are due, and by their serial numbers.
    delayed: BTreeMap<(Instant, u64), Delayed>,
}

impl Publisher {
    /// Changes the value now, and memory after `lag`.
    pub fn change(&mut self, shared: &Shared<Counter>, change: Change, lag: Duration) {
        let mut counter = shared.borrow_mut();
        let value = match change {
            Change::Set(value) => value,
            Change::Add(amount) => {
                ((u128::from(counter.value) + u128::from(amount)) % (u128::from(counter.max_value) + 1)) as u64
            }
        };
        counter.value = value;
        self.changes += 1;
        if lag.is_zero() {
            counter.publish(self.changes, value);
        } else {
            self.delayed
                .insert((Instant::now() + lag, self.changes), Delayed { counter: Rc::downgrade(shared), value });
        }
    }

    /// Writes the values that are due. Returns whether any is still held back.
    pub fn publish_due(&mut self, now: Instant) -> bool {
        while let Some(first) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            let ((_, serial), Delayed { counter, value }) = first.remove_entry();
            if let Some(counter) = counter.upgrade() {
                counter.borrow_mut().publish(serial, value);
            }
        }
        !self.delayed.is_empty()
    }
}
