// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How far software has read a CQ, and the buffers of the completions that it has yet to poll.
//!
//! The doorbell cannot tell: with `ibv_start_poll`, providers report the consumer index late or never.
//! So a front end may lend the device a [`tally`], which it keeps beside the program.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::loan::Loan;
use crate::memory::Window;

/// A CQ's tally is two 64-bit words: how many entries the program has been given, and these bits.
/// An entry is counted just before the program gets it.
pub mod tally {
    /// The program has polled in a way that is counted. Until then, it may be reading the ring itself.
    pub const IN_USE: u64 = 1 << 0;
    /// Two threads have polled at once, so entries may have been counted out of order.
    pub const OVERLAPPED: u64 = 1 << 1;
}

/// How many of a CQ's latest completions are remembered.
const MOST_LOANS: usize = 256;

struct Completed {
    /// How many entries the CQ had before this request's.
    entry: u64,
    /// The tally, as last seen before the entry was written.
    polled_before: u64,
    loan: Loan,
}

/// What the device knows of the software that polls one CQ.
pub struct Reader {
    tally: Option<Window>,
    /// The tally's words, as last seen.
    polled: u64,
    bits: u64,
    has_one_ring: bool,
    /// How many entries may have been consumed uncounted: providers swallow those of a destroyed QP.
    uncounted: u64,
    completed: VecDeque<Completed>,
}

impl Reader {
    /// The reader of a new CQ, which has no tally yet.
    pub fn new(has_one_ring: bool) -> Self {
        Self { tally: None, polled: 0, bits: 0, has_one_ring, uncounted: 0, completed: VecDeque::new() }
    }

    /// Starts or stops using a tally.
    pub fn set_tally(&mut self, tally: Option<Window>) {
        self.tally = tally;
        self.completed.clear();
    }

    /// Reads the tally, and forgets the requests that may have been polled. Returns whether it can be believed.
    pub fn refresh(&mut self) -> bool {
        let mut words = [0_u64; 2];
        if self.tally.as_ref().is_none_or(|tally| tally.read(0, words.as_mut_bytes()).is_err()) {
            self.completed.clear();
            return false;
        }
        [self.polled, self.bits] = words;
        let (polled, consumed, in_order) = (self.polled, self.consumed(), self.is_in_order());
        self.completed.retain(|request| request.polled_before == polled || (in_order && request.entry >= consumed));
        self.bits & tally::IN_USE != 0
    }

    fn is_in_order(&self) -> bool {
        self.has_one_ring && self.bits & tally::OVERLAPPED == 0
    }

    /// The most entries that had been consumed at the last `refresh`.
    pub fn consumed(&self) -> u64 {
        self.polled.saturating_add(self.uncounted)
    }

    /// Remembers the buffers of the request whose completion is about to become entry number `entry`.
    pub fn lend(&mut self, entry: u64, loan: Loan) {
        if self.tally.is_some() {
            // Where the count does not say which entries were polled, only an unchanged one shows that none was.
            if loan.sample.is_some() && (!self.is_in_order() || self.uncounted != 0) {
                self.refresh();
            }
            if self.completed.len() == MOST_LOANS {
                self.completed.pop_front();
            }
            self.completed.push_back(Completed { entry, polled_before: self.polled, loan });
        }
    }

    /// Forgets the requests of a QP that has been stopped, after which its buffers are the program's again.
    pub fn forget(&mut self, qp: u16) {
        self.completed.retain(|request| request.loan.subject.qp != qp);
    }

    /// Allows for the unread entries of a QP that is being reset or destroyed. Its last came before
    /// entry number `end`, and the CQ has had `written`.
    pub fn orphan(&mut self, end: u64, written: u64) {
        if end != 0 {
            self.refresh();
            self.uncounted += if self.is_in_order() { end } else { written }.saturating_sub(self.consumed());
        }
    }

    /// Takes out the loans in which `find` finds an address, and returns those whose completions were
    /// certainly unpolled when it did. `is_untouched` says whether software has never looked at the ring.
    pub fn take_unpolled(
        &mut self,
        find: impl Fn(&Loan) -> Option<u64>,
        is_untouched: impl FnOnce() -> bool,
    ) -> Vec<(Loan, u64)> {
        let found: Vec<_> = self.completed.iter().filter_map(|some| Some((some.entry, find(&some.loan)?))).collect();
        // The tally is read after the search, since the program may be polling meanwhile.
        if !found.is_empty() && !self.refresh() && (self.completed.is_empty() || !is_untouched()) {
            self.completed.clear();
        }
        let take = |(entry, address)| {
            let place = self.completed.iter().position(|request| request.entry == entry)?;
            Some((self.completed.remove(place)?.loan, address))
        };
        found.into_iter().filter_map(take).collect()
    }
}
