// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The rings of a CQ, which a poller visits in turn so that none starves.

use alloc::boxed::Box;
use core::slice;

use crate::error::Result;
use crate::hw::{CompletionRing, Cursor, Entry, Front, Polling};
use crate::mem::try_slice;

/// The rings of one CQ. Most devices have exactly one, which is kept where it takes no indirection to reach.
pub(super) struct SubCqs {
    only: CompletionRing,
    /// This is empty if there is exactly one.
    several: Box<[CompletionRing]>,
}

/// The poller's cursors, arranged as the rings are.
pub(super) struct Cursors {
    only: Cursor,
    several: Box<[Cursor]>,
    /// The sub-CQ to look at first.
    turn: usize,
}

/// The entry whose turn it is.
pub(super) struct Next<'a> {
    front: Front<'a>,
    pub sub_cq: usize,
    /// Where there are several sub-CQs: the turn, and its value once this entry is consumed.
    turn: Option<(&'a mut usize, usize)>,
}

impl SubCqs {
    /// Arranges `rings`, and gives the cursors that go with them.
    pub fn try_new(rings: Box<[CompletionRing]>) -> Result<(Self, Cursors)> {
        let (mut only, mut several) = match Box::<[CompletionRing; 1]>::try_from(rings).map(|only| *only) {
            Ok([only]) => (only, Box::default()),
            Err(several) => (CompletionRing::absent(), several),
        };
        let count = several.len();
        let cursor = |sub_cq| several.get_mut(sub_cq).unwrap_or(&mut only).cursor();
        let cursors = Cursors { several: try_slice(count, cursor)?, only: only.cursor(), turn: 0 };
        Ok((Self { only, several }, cursors))
    }

    /// Gives the rings. `ONE_RING` only spares a test, and may be false for any CQ.
    #[inline(always)]
    pub fn rings<const ONE_RING: bool>(&self) -> &[CompletionRing] {
        if ONE_RING || self.several.is_empty() { slice::from_ref(&self.only) } else { &self.several }
    }

    /// Tells whether no ring has an entry. It needs no lock.
    #[inline(always)]
    pub fn is_empty<const ONE_RING: bool>(&self, polling: Polling) -> bool {
        if ONE_RING { self.only.is_empty(polling) } else { self.several.iter().all(|ring| ring.is_empty(polling)) }
    }

    /// Finds the next entry.
    #[inline(always)]
    pub fn next<'a, const ONE_RING: bool>(
        &'a self,
        cursors: &'a mut Cursors,
        polling: Polling<'a>,
    ) -> Option<Next<'a>> {
        if ONE_RING {
            return Some(Next { front: self.only.front(&mut cursors.only, polling)?, sub_cq: 0, turn: None });
        }
        let after = |sub_cq: usize| if sub_cq + 1 < self.several.len() { sub_cq + 1 } else { 0 };
        let mut sub_cq = cursors.turn;
        while !self.several.get(sub_cq)?.has_entry(cursors.several.get(sub_cq)?, polling) {
            sub_cq = after(sub_cq);
            if sub_cq == cursors.turn {
                return None;
            }
        }
        let front = self.several.get(sub_cq)?.front(cursors.several.get_mut(sub_cq)?, polling)?;
        Some(Next { front, sub_cq, turn: Some((&mut cursors.turn, after(sub_cq))) })
    }
}

impl<'a> Next<'a> {
    /// Gives the entry, for reading.
    #[inline(always)]
    pub fn entry(&self) -> Entry<'a> {
        self.front.entry()
    }

    /// Moves past the entry, and passes the turn to the next sub-CQ.
    #[inline(always)]
    pub fn consume(self) {
        self.front.consume();
        if let Some((turn, next)) = self.turn {
            *turn = next;
        }
    }
}
