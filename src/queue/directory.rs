// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How a CQ's poller finds the ledger that an entry belongs to.
//!
//! QPs come and go while the CQ is polled, and the thread that destroys one cannot wait for the poller: a session
//! holds the CQ's lock for as long as the application likes, and a single-threaded CQ has no lock at all.
//!
//! So there are two tables. The [`Directory`] is the truth, behind a lock that is only ever held for a moment. The
//! poller looks in a [`Cache`] of its own, which has counted references, and goes to the directory when the ledger
//! there is missing or retired. No ledger can be freed under a poller, and a CQ that is never polled holds on to none.

use core::mem;

use super::{Ledger, Side};
use crate::error::Result;
use crate::mem::{Lock, Shared, Table};

/// The place of a work queue in both tables. QPs whose numbers agree in the bits that are unique share their places.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub(super) u32);

impl Key {
    /// Every key has this bit, which tells it from the other states of a poll session. The tables mask it off.
    pub(super) const MARK: u32 = 1 << 31;

    /// Gives the place of one side of a QP.
    #[inline(always)]
    pub(super) fn new(qp_number: u16, side: Side) -> Self {
        Self(2 * u32::from(qp_number) + (Self::MARK + side as u32))
    }
}

type Ledgers = Table<Option<Shared<Ledger>>>;

fn ledgers(qp_mask: u16) -> Result<Ledgers> {
    Table::try_new(2 * (u32::from(qp_mask) + 1))
}

/// The present ledger of each work queue that uses a CQ.
pub(super) struct Directory(Lock<Listing>);

struct Listing {
    ledgers: Ledgers,
    /// The cache may have a retired ledger that nobody was able to evict.
    needs_sweep: bool,
}

impl Directory {
    /// Makes an empty directory for QP numbers that are unique in the bits of `qp_mask`.
    pub fn try_new(qp_mask: u16) -> Result<Self> {
        Ok(Self(Lock::new(Listing { ledgers: ledgers(qp_mask)?, needs_sweep: false })))
    }

    /// Lists `ledger`, and retires the one that had its place. Returns whether there was one.
    ///
    /// That one is either the same queue's, before a reset, or belongs to a QP whose number the kernel has already
    /// given away while another thread is still destroying it.
    pub fn insert(&self, key: Key, ledger: Shared<Ledger>) -> bool {
        let mut listing = self.0.lock();
        let displaced = listing.ledgers.at_mut(key.0).replace(ledger).inspect(|displaced| displaced.retire());
        drop(listing);
        displaced.is_some()
    }

    /// Retires `ledger`, and removes it unless a newer one has already taken its place.
    pub fn remove(&self, key: Key, ledger: &Shared<Ledger>) {
        let mut listing = self.0.lock();
        ledger.retire();
        listing.ledgers.at_mut(key.0).take_if(|listed| Shared::as_ptr(listed) == Shared::as_ptr(ledger));
    }

    /// Leaves it to the poller to evict the retired ledgers from its cache, when it next comes to the directory.
    pub fn ask_for_sweep(&self) {
        self.0.lock().needs_sweep = true;
    }
}

/// The ledgers that a CQ's poller has met so far.
pub(super) struct Cache {
    ledgers: Ledgers,
    /// No place from this one on has ever been filled.
    unused: u32,
}

impl Cache {
    /// Makes an empty cache for QP numbers that are unique in the bits of `qp_mask`.
    pub fn try_new(qp_mask: u16) -> Result<Self> {
        Ok(Self { ledgers: ledgers(qp_mask)?, unused: 0 })
    }

    /// Gives the ledger at `key`, which may be a retired one.
    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<&Ledger> {
        self.ledgers.at(key.0).as_deref()
    }

    /// Gives the present ledger at `key`, from `directory` if need be.
    pub fn get_current(&mut self, key: Key, directory: &Directory) -> Option<&Ledger> {
        if self.get(key).is_none_or(Ledger::is_retired) {
            let mut listing = directory.0.lock();
            let (ledger, needs_sweep) = (listing.ledgers.at(key.0).clone(), mem::take(&mut listing.needs_sweep));
            drop(listing);
            if needs_sweep {
                (0..self.unused).for_each(|place| self.evict_if_retired(Key(place)));
            }
            *self.ledgers.at_mut(key.0) = ledger;
            self.unused = self.unused.max(self.ledgers.wrap(key.0) + 1);
        }
        self.get(key)
    }

    /// Lets go of the ledger at `key`, if it is retired.
    pub fn evict_if_retired(&mut self, key: Key) {
        self.ledgers.at_mut(key.0).take_if(|ledger| ledger.is_retired());
    }
}
