// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The ranges that a process has registered, and which of their pages it has lost since.
//!
//! Linux would pin the pages. Here the device reaches them by address, so it must know when an address
//! no longer leads to them.

use std::collections::BTreeMap;
use std::ops::Range;

/// A registration's first address, and its serial number.
pub type PinId = (u64, u64);

/// Which shared file is mapped, as its inode and the offset that address 0 would have in it.
pub type Backing = (u64, u64);

struct Pin {
    end: u64,
    shared: Option<Backing>,
    lost: Vec<Range<u64>>,
}

/// The registrations of one process.
#[derive(Default)]
pub struct Pins {
    pins: BTreeMap<PinId, Pin>,
    serial: u64,
    /// The longest that there has been, which bounds the search for those that overlap a range.
    longest: u64,
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Pins {
    /// Adds a registration.
    pub fn add(&mut self, addresses: Range<u64>, shared: Option<Backing>) -> PinId {
        self.serial += 1;
        self.longest = self.longest.max(addresses.end - addresses.start);
        let id = (addresses.start, self.serial);
        self.pins.insert(id, Pin { end: addresses.end, shared, lost: Vec::new() });
        id
    }

    /// Forgets a registration.
    pub fn remove(&mut self, id: PinId) {
        self.pins.remove(&id);
    }

    /// Notes that the registrations up to number `serial` have lost these pages. A mapping that
    /// `stays` keeps its shared ones.
    pub fn lose(&mut self, pages: Range<u64>, serial: u64, stays: bool) {
        let candidates = self.pins.range_mut((pages.start.saturating_sub(self.longest), 0)..);
        for (&(start, number), pin) in candidates.take_while(|((start, _), _)| *start < pages.end) {
            let is_known = pin.lost.iter().any(|lost| lost.start <= pages.start && pages.end <= lost.end);
            if number <= serial && overlap(&(start..pin.end), &pages) && !is_known && !(stays && pin.shared.is_some()) {
                pin.lost.push(pages.clone());
            }
        }
    }

    /// Whether a registration still has its pages in all of `ranges`. It has if the same part of a shared
    /// file is there again, as `backing_at` tells.
    pub fn is_intact(&self, id: PinId, ranges: &[Range<u64>], backing_at: impl Fn(u64) -> Option<Backing>) -> bool {
        let Some(Pin { shared, lost, .. }) = self.pins.get(&id) else { return false };
        let is_back = |address| shared.is_some() && backing_at(address) == *shared;
        let touched = |lost| ranges.iter().filter(move |range| overlap(range, lost)).map(move |range| (range, lost));
        lost.iter().flat_map(touched).all(|(range, lost)| is_back(range.start.max(lost.start)))
    }
}
