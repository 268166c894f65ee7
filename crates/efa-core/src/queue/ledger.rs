// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The record of the requests that a work queue has in flight, which its poster and its poller share.
//!
//! The poster counts the requests that it has posted, and the poller grants credit for one more as each completes.
//! With 64-bit ids that is all, because the device echoes the `wr_id`. A 16-bit id is the number of a slot that holds
//! the `wr_id`, with the queue's generation in the bits above.

use alloc::boxed::Box;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::mem::sync::{AtomicU16, AtomicU32, AtomicU64};
use crate::mem::{IdRing, IdRingView, Link, Linked, Shared, try_slice};
use crate::wire::cqe::{Head, Signature};
use crate::{Result, rarely};

/// Ids come into use this many at a time, when the others are all in flight. Free ids are reused in turn, so a deep queue
/// under a light load would otherwise touch the memory, and the cache lines, of them all.
const ID_STEP: u64 = 64;

/// One of the two work queues of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The send queue.
    Send,
    /// The receive queue.
    Receive,
}

/// The requests of one work queue. The fields that the poller writes, `ids`, and the fields that the poster writes are
/// at least 56 bytes apart, and so on different cache lines.
#[repr(C)]
pub(super) struct Ledger {
    /// How many requests may have been posted in all: the depth, plus those completed. It is also the position in `ids`
    /// at which the next id is given back.
    granted: AtomicU64,
    /// With 64-bit ids, what `granted` will be once the requests that the poller knows of have completed.
    ceiling: AtomicU64,

    /// For each sub-CQ, the position that the device had reached when this incarnation of the queue began.
    horizon: Box<[AtomicU64]>,
    link: Link<Self>,
    depth: u16,
    id64: bool,
    _gap_to_ids: [u8; 21],
    ids: IdRing,
    _gap_to_posted: [u8; 56],

    /// How many requests have been announced to the device.
    posted: AtomicU64,
    /// The count of requests up to which they are known to fit. It is renewed from `granted` only when it is reached,
    /// which keeps the poster off the poller's cache line.
    limit: AtomicU64,
    /// How many ids have not come into use yet. Request `n` takes the id at position `n + withheld` of `ids`.
    withheld: AtomicU64,
    /// How many descriptors a receive queue has announced to the device. It may wrap.
    pub descriptors: AtomicU32,
    /// The id of slot 0, which is the generation's bits alone.
    first_id: AtomicU16,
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
    /// Allocates the ledger of a queue of `depth` requests, on a CQ of `sub_cqs` rings. It needs a [`Self::restart`].
    pub fn try_new(depth: u16, id64: bool, sub_cqs: usize) -> Result<Shared<Self>> {
        Shared::try_new(Self {
            granted: AtomicU64::new(0),
            ceiling: AtomicU64::new(0),
            horizon: try_slice(sub_cqs, |_| AtomicU64::new(0))?,
            link: Link::new(None),
            depth,
            id64,
            _gap_to_ids: [0; 21],
            ids: IdRing::try_new(if id64 { 0 } else { depth })?,
            _gap_to_posted: [0; 56],
            posted: AtomicU64::new(0),
            limit: AtomicU64::new(0),
            withheld: AtomicU64::new(if id64 { 0 } else { depth.into() }),
            descriptors: AtomicU32::new(0),
            first_id: AtomicU16::new(0),
        })
    }

    /// Allocates another ledger for the same queue.
    pub fn try_twin(&self) -> Result<Shared<Self>> {
        Self::try_new(self.depth, self.id64, self.horizon.len())
    }

    /// Forgets all requests, and returns the id of slot 0. No poller may be using the ledger.
    ///
    /// As many ids stay in use as `last` had, because an open send session may be counting on them.
    pub fn restart(&self, last: &Self, generation: u16, horizon: impl Iterator<Item = u64>) -> u16 {
        let (depth, withheld) = (u64::from(self.depth), last.withheld.load(Relaxed));
        self.horizon.iter().zip(horizon).for_each(|(place, end)| place.store(end, Relaxed));
        if !self.id64 {
            (withheld..depth).for_each(|position| self.ids().offer(position - withheld, position));
        }
        for (count, value) in [(&self.granted, depth), (&self.ceiling, depth), (&self.posted, 0), (&self.limit, 0)] {
            count.store(value, Relaxed);
        }
        self.withheld.store(withheld, Relaxed);
        self.descriptors.store(0, Relaxed);
        let first_id = generation.wrapping_mul(self.ids().slots() as u16);
        self.first_id.store(first_id, Relaxed);
        first_id
    }

    /// Gives the addresses of `posted` and `granted`, for a reader in another process.
    pub fn count_addresses(&self) -> [usize; 2] {
        [&self.posted, &self.granted].map(|count| ptr::from_ref(count).addr())
    }

    #[inline(always)]
    fn ids(&self) -> &IdRingView<'_> {
        self.ids.view()
    }
}

/// The poster's side. `count` is how many requests have been posted in all, which is also the number of the next one.
impl Ledger {
    /// Counts the requests that have been announced to the device.
    #[inline(always)]
    pub fn posted(&self) -> u64 {
        self.posted.load(Relaxed)
    }

    /// Records that `count` requests have been posted in all. This comes before their doorbell.
    #[inline(always)]
    pub fn set_posted(&self, count: u64) {
        self.posted.store(count, Release);
    }

    /// Tells whether the next request fits, and an id is in use for it.
    #[inline(always)]
    pub fn has_credit(&self, count: u64) -> bool {
        count < self.limit.load(Relaxed) || {
            rarely();
            count < self.renew_limit()
        }
    }

    /// Counts the requests that fit, after bringing more ids into use if there are fewer than `wanted`.
    #[cold]
    pub fn make_room(&self, count: u64, wanted: u64) -> u64 {
        if self.renew_limit() < count + wanted {
            let withheld = self.withheld.load(Relaxed);
            let (in_use, more) = (u64::from(self.depth) - withheld, withheld.min(ID_STEP));
            // The positions just before the poster's have been read, and the poller cannot come round to them yet.
            (0..more).for_each(|index| self.ids().offer(in_use + index, count + withheld - more + index));
            self.withheld.store(withheld - more, Relaxed);
        }
        self.renew_limit().saturating_sub(count)
    }

    /// Gives the 16-bit id of the next request, which has credit.
    #[inline(always)]
    pub fn take_id(&self, count: u64, wr_id: u64) -> u16 {
        self.ids().take(count + self.withheld.load(Relaxed), wr_id) | self.first_id.load(Relaxed)
    }

    #[inline(always)]
    fn renew_limit(&self) -> u64 {
        let limit = self.granted.load(Acquire).saturating_sub(self.withheld.load(Relaxed));
        self.limit.store(limit, Relaxed);
        limit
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
        self.horizon.get(sub_cq).is_some_and(|horizon| position < horizon.load(Relaxed))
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
