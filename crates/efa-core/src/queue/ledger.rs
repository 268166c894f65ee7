// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The record of the requests that a work queue has in flight, which its poster and its poller share.
//!
//! The poster counts the requests that it has posted, and the poller grants credit for one more as each completes.
//! With 64-bit ids that is all, because the device echoes the `wr_id`. A 16-bit id is the number of a slot that holds
//! the `wr_id`, with the queue's generation in the bits above.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::{iter, ptr};

use crate::mem::sync::AtomicU64;
use crate::mem::{IdRing, IdRingView, Link, Linked, Shared, try_slice};
use crate::wire::cqe::{Head, Signature};
use crate::{Result, rarely};

/// One of the two work queues of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The send queue.
    Send,
    /// The receive queue.
    Receive,
}

impl Side {
    /// Chooses between a send queue's item and a receive queue's.
    #[inline(always)]
    pub(super) fn of<T>(self, [send, receive]: &[T; 2]) -> &T {
        if self == Self::Send { send } else { receive }
    }
}

/// The requests of one work queue. `posted`, which the poster writes, comes last, to keep it off the cache line of
/// `granted` and `ceiling`.
#[repr(C)]
pub(super) struct Ledger {
    /// How many requests may have been posted in all: the depth, plus those completed. It is also the position in `ids`
    /// at which the next id is given back.
    granted: AtomicU64,
    /// With 64-bit ids, what `granted` will be once the requests that the poller knows of have completed.
    ceiling: AtomicU64,
    ids: IdRing,

    /// For each sub-CQ, the position that the device had reached when this incarnation of the queue began.
    first_horizon: AtomicU64,
    later_horizons: Box<[AtomicU64]>,
    link: Link<Self>,
    depth: u16,
    id64: bool,
    /// The sub-CQ that the device has chosen for the queue.
    pub sub_cq: u16,

    /// With 64-bit ids, how many requests have been announced to the device.
    posted: AtomicU64,
}

/// A ledger's verdict on an entry that is to be delivered. Each has the `wr_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Claim {
    /// The entry ends a request that was counted, so [`Ledger::grant`] must follow before the next claim.
    Counted(u64),
    /// The entry earns no credit.
    Uncounted(u64),
}

impl Linked for Ledger {
    fn link(&self) -> &Link<Self> {
        &self.link
    }
}

impl Ledger {
    /// Allocates the ledger of a queue of `depth` requests, on one of `sub_cqs` rings. It needs a [`Self::restart`].
    pub fn try_new(depth: u16, id64: bool, sub_cq: u16, sub_cqs: usize) -> Result<Shared<Self>> {
        Shared::try_new(Self {
            granted: AtomicU64::new(0),
            ceiling: AtomicU64::new(0),
            first_horizon: AtomicU64::new(0),
            later_horizons: try_slice(sub_cqs.saturating_sub(1), |_| AtomicU64::new(0))?,
            link: Link::empty(),
            depth,
            id64,
            sub_cq,
            ids: IdRing::try_new(if id64 { 0 } else { depth })?,
            posted: AtomicU64::new(0),
        })
    }

    /// Allocates another ledger for the same queue.
    pub fn try_twin(&self) -> Result<Shared<Self>> {
        Self::try_new(self.depth, self.id64, self.sub_cq, 1 + self.later_horizons.len())
    }

    /// Forgets all requests. No poller may be using the ledger.
    pub fn restart(&self, horizon: impl Iterator<Item = u64>) {
        self.horizons().zip(horizon).for_each(|(place, end)| place.store(end, Relaxed));
        self.granted.store(self.depth.into(), Relaxed);
        self.ceiling.store(self.depth.into(), Relaxed);
        self.posted.store(0, Relaxed);
    }

    fn horizons(&self) -> impl Iterator<Item = &AtomicU64> {
        iter::once(&self.first_horizon).chain(&self.later_horizons)
    }

    /// Gives the address of `granted`, for a reader in another process.
    pub fn granted_address(&self) -> usize {
        ptr::from_ref(&self.granted).addr()
    }

    /// Gives the pool of 16-bit ids.
    #[inline(always)]
    pub fn ids(&self) -> IdRingView<'_> {
        self.ids.view()
    }

    /// Counts the 16-bit ids that the queue may need.
    pub fn id_count(&self) -> u64 {
        if self.id64 { 0 } else { self.depth.into() }
    }

    /// Gives the poster the count of posted requests at which the queue is full.
    #[inline(always)]
    pub fn granted(&self) -> u64 {
        self.granted.load(Acquire)
    }

    /// Tells the poller that `count` requests with 64-bit ids have been posted in all.
    #[inline(always)]
    pub fn set_posted(&self, count: u64) {
        self.posted.store(count, Release);
    }
}

/// The poller's side. `expected` is the signature of a success in slot 0, and `id64` reads the entry's 64-bit id.
impl Ledger {
    /// Claims an entry that is a success. It must lie past the horizon. `ID64` is this ledger's id width.
    #[inline(always)]
    pub fn claim_fast<const ID64: bool>(
        &self,
        (head, expected): (Head, Signature),
        side: Side,
        id64: impl FnOnce() -> u64,
    ) -> Option<Claim> {
        // If the QP, the queue, the status and the generation are all as expected, only the slot's bits differ:
        //
        //   | QP number | flags | status | generation | slot |
        //   |     0     |   0   |   0    |     0      | slot |
        //
        // Any other difference makes a number above the last slot, so the check of the slot's range checks them all.
        let difference = head.signature().0 ^ expected.0;
        if ID64 {
            return (difference <= u16::MAX.into()).then(|| self.claim_id64(id64()));
        }
        let is_unsolicited = || side == Side::Receive && difference ^ Signature::UNSOLICITED <= u16::MAX.into();
        self.claim_slot(difference).or_else(|| is_unsolicited().then_some(Claim::Uncounted(0)))
    }

    /// Claims any entry of this queue that lies past the horizon, unless its 16-bit id is not in flight.
    pub fn claim_slow(
        &self,
        (head, expected): (Head, Signature),
        side: Side,
        id64: impl FnOnce() -> u64,
    ) -> Option<Claim> {
        let expected = Head(expected.0);
        if head.qp_number() != expected.qp_number() {
            return None;
        }
        if self.id64 {
            return Some(self.claim_id64(id64()));
        }
        if side == Side::Receive && head.flags().is_unsolicited() {
            return Some(Claim::Uncounted(0));
        }
        self.claim_slot((head.id() ^ expected.id()).into())
    }

    /// Tells whether the entry at `position` of ring `sub_cq` was written before this incarnation began.
    pub fn is_before_horizon(&self, sub_cq: usize, position: u64) -> bool {
        self.horizons().nth(sub_cq).is_some_and(|horizon| position < horizon.load(Relaxed))
    }

    /// Lets the poster post one more request. The device may then overwrite the entry that earned the credit.
    #[inline(always)]
    pub fn grant(&self) {
        self.granted.store(self.granted.load(Relaxed) + 1, Release);
    }

    #[inline(always)]
    fn claim_slot(&self, slot: u64) -> Option<Claim> {
        self.ids().give_back(slot, || self.granted.load(Relaxed)).map(Claim::Counted)
    }

    /// A 64-bit id cannot be checked. Its entry may be a late one of an earlier queue, or answer a WQE that the
    /// application wrote by itself. So it is always delivered, but earns credit only while some request is in flight.
    #[inline(always)]
    fn claim_id64(&self, wr_id: u64) -> Claim {
        let granted = self.granted.load(Relaxed);
        if granted == self.ceiling.load(Relaxed) {
            rarely();
            let ceiling = self.posted.load(Acquire) + u64::from(self.depth);
            self.ceiling.store(ceiling, Relaxed);
            if granted == ceiling {
                return Claim::Uncounted(wr_id);
            }
        }
        Claim::Counted(wr_id)
    }
}
