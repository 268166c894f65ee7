// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Objects by number.

use std::collections::BTreeSet;

/// Numbers its entries with the lowest free number, so the same calls always get the same numbers.
pub struct Table<T> {
    limit: usize,
    entries: Vec<Option<T>>,
    /// The gaps in `entries`.
    free: BTreeSet<u32>,
}

impl<T> Table<T> {
    /// An empty table with room for `limit` entries.
    pub fn new(limit: u32) -> Self {
        Self { limit: limit as usize, entries: Vec::new(), free: BTreeSet::new() }
    }

    /// Whether every number is taken.
    pub fn is_full(&self) -> bool {
        self.free.is_empty() && self.entries.len() == self.limit
    }

    /// Adds the entry that `make` builds from its number. Returns the number, unless the table is full.
    pub fn insert(&mut self, make: impl FnOnce(u32) -> T) -> Option<u32> {
        if self.is_full() {
            return None;
        }
        let number = self.free.pop_first().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() as u32 - 1
        });
        self.entries[number as usize] = Some(make(number));
        Some(number)
    }

    /// The entry with this number.
    pub fn get(&self, number: u32) -> Option<&T> {
        self.entries.get(number as usize)?.as_ref()
    }

    /// The entry with this number, to change.
    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.entries.get_mut(number as usize)?.as_mut()
    }

    /// Takes an entry out, and frees its number.
    pub fn remove(&mut self, number: u32) -> Option<T> {
        let entry = self.entries.get_mut(number as usize)?.take()?;
        self.free.insert(number);
        Some(entry)
    }

    /// Every entry with its number, in the order of the numbers.
    pub fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.entries).filter_map(|(number, entry)| Some((number, entry.as_ref()?)))
    }
}
