// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The record of the requests that a work queue has in flight, which its poster and its poller share.
//!
//! The poster counts the requests that it has posted, and the poller grants credit for one more as each completes.
//! With 64-bit ids that is all, because the device echoes the `wr_id`. A 16-bit id is the number of a slot that holds
//! the `wr_id`, with the queue's generation in the bits above.
//!
//! A ledger serves one incarnation of a queue. A move to RESET replaces it, so that a poller who is still at work on
//! the old requests cannot disturb the new ones.

use alloc::boxed::Box;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Side;
use crate::error::Result;
use crate::mem::sync::AtomicU64;
use crate::mem::{IdRing, IdRingView, Shared, try_slice};
use crate::rarely;
use crate::wire::cqe::{Head, Signature};

// Flags in `Ledger::signature`. No entry's signature has these bits, so either sends every entry to the slow form.
/// Entries of an earlier incarnation may still be waiting in the CQ.
const IN_DOUBT: u64 = 1 << 62;
/// The queue has been destroyed or reset.
const RETIRED: u64 = 1 << 63;

/// Keeps the words on either side of it in different cache lines.
type Gap = [u8; 56];

/// The requests of one work queue. Its fields are in three groups, on separate cache lines: those that the poller writes
/// for each request, those that hardly ever change, and the one that the poster writes.
#[repr(C)]
pub struct Ledger {
    /// How many requests may have been posted in all: the depth, plus those completed.
    granted: AtomicU64,
    /// With 64-bit ids, what `granted` will be once the requests that the poller knows of have completed.
    ceiling: AtomicU64,
    _after_the_pollers: Gap,

    /// The signature of a successful entry for slot 0, and the two flags.
    signature: AtomicU64,
    ids: IdRing,
    depth: u16,
    id64: bool,
    /// For each sub-CQ, the position that the device had reached when this incarnation began. It is empty if the
    /// poller was already past them all.
    horizon: Box<[u64]>,
    _before_the_posters: Gap,

    /// How many requests have been announced to the device.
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

impl Ledger {
    /// Allocates the ledger of a queue of `depth` requests, on a CQ of `sub_cqs` rings. `generation` tells it from
    /// the earlier queues that had the same QP number.
    pub fn try_new(depth: u16, id64: bool, generation: u16, sub_cqs: usize) -> Result<Shared<Self>> {
        Shared::try_new(Self {
            granted: AtomicU64::new(depth.into()),
            ceiling: AtomicU64::new(depth.into()),
            _after_the_pollers: [0; 56],
            signature: AtomicU64::new(IN_DOUBT),
            ids: IdRing::try_new(if id64 { 0 } else { depth }, generation)?,
            depth,
            id64,
            horizon: try_slice(sub_cqs, |_| 0)?,
            _before_the_posters: [0; 56],
            posted: AtomicU64::new(0),
        })
    }

    /// Gives the addresses of two 64-bit counts, for a reader in another process: the requests posted, and the
    /// requests completed plus the depth.
    pub fn counter_addresses(&self) -> [usize; 2] {
        [&self.posted, &self.granted].map(|count| ptr::from_ref(count).addr())
    }

    /// Names the queue. For each sub-CQ that could hold an earlier queue's entries, `backlogs` gives the position after
    /// its last entry and the poller's position.
    pub(super) fn assign(&mut self, qp_number: u16, side: Side, backlogs: impl Iterator<Item = (u64, u64)>) {
        let mut in_doubt = false;
        for (horizon, (end, position)) in self.horizon.iter_mut().zip(backlogs) {
            *horizon = end;
            in_doubt |= position < end;
        }
        if !in_doubt {
            self.horizon = Box::default();
        }
        let signature = Signature::of_success(qp_number, side == Side::Send, self.ids().first_id());
        self.signature = AtomicU64::new(signature.0 | if in_doubt { IN_DOUBT } else { 0 });
    }

    pub(super) fn qp_number(&self) -> u16 {
        Signature(self.signature.load(Relaxed)).qp_number()
    }

    /// Tells a poller that still has this ledger to look for the queue's next one.
    ///
    /// `Relaxed` is enough. An entry of the next incarnation follows a doorbell, which follows this and the poster's
    /// barrier, and the poller loads the signature only after the barrier that follows the entry's phase bit.
    pub(super) fn retire(&self) {
        self.signature.fetch_or(RETIRED, Relaxed);
    }

    pub(super) fn is_retired(&self) -> bool {
        self.signature.load(Relaxed) & RETIRED != 0
    }
}

/// The poster's side.
impl Ledger {
    /// Counts the requests that have been announced to the device, which is also the number of the next one.
    #[inline(always)]
    pub(super) fn posted(&self) -> u64 {
        self.posted.load(Relaxed)
    }

    /// Gives the count of posted requests at which the queue is full.
    #[inline(always)]
    pub(super) fn granted(&self) -> u64 {
        self.granted.load(Acquire)
    }

    /// Tells whether request `number` fits. `limit` is the poster's copy of [`Self::granted`]. It is renewed only when
    /// it is reached, which keeps the poster off the poller's cache line.
    #[inline(always)]
    pub(super) fn has_credit(&self, number: u64, limit: &mut u64) -> bool {
        if number >= *limit {
            rarely();
            *limit = self.granted();
        }
        number < *limit
    }

    /// Gives the pool from which a request that has credit takes its 16-bit id.
    #[inline(always)]
    pub(super) fn ids(&self) -> &IdRingView<'_> {
        self.ids.view()
    }

    /// Records that `count` requests have been posted in all. This comes before their doorbell.
    #[inline(always)]
    pub(super) fn set_posted(&self, count: u64) {
        self.posted.store(count, Release);
    }
}

/// The poller's side. `id64` reads the entry's 64-bit id.
impl Ledger {
    /// Claims an entry that is a success, and certainly this incarnation's. `ID64` is this ledger's id width.
    #[inline(always)]
    pub(super) fn claim_fast<const ID64: bool>(
        &self,
        head: Head,
        side: Side,
        id64: impl FnOnce() -> u64,
    ) -> Option<Claim> {
        // A difference in the status, the queue, the QP or the flags of `signature` lies above the 16 bits of the id.
        // With one in the generation as well, the slot number is out of range. So one comparison checks them all.
        let difference = head.signature().0 ^ self.signature.load(Relaxed);
        if ID64 {
            return (difference <= u16::MAX.into()).then(|| self.claim_id64(id64()));
        }
        let is_unsolicited = || side == Side::Receive && difference ^ Signature::UNSOLICITED <= u16::MAX.into();
        self.claim_slot(difference).or_else(|| is_unsolicited().then_some(Claim::Uncounted(0)))
    }

    /// Claims any entry that [`Self::owns`] has accepted, unless its 16-bit id is not in flight.
    pub(super) fn claim_slow(&self, head: Head, side: Side, id64: impl FnOnce() -> u64) -> Option<Claim> {
        if self.id64 {
            return Some(self.claim_id64(id64()));
        }
        if side == Side::Receive && head.flags().is_unsolicited() {
            return Some(Claim::Uncounted(0));
        }
        self.claim_slot((head.id() ^ self.ids().first_id()).into())
    }

    /// Tells whether the entry at the front of ring `sub_cq` can be this incarnation's. `positions` are the poller's,
    /// in all the rings.
    pub(super) fn owns(&self, head: Head, sub_cq: usize, positions: impl Iterator<Item = u64>) -> bool {
        let (mut is_old, mut any_old) = (false, false);
        for (index, (position, &horizon)) in positions.zip(&self.horizon).enumerate() {
            is_old |= position < horizon && index == sub_cq;
            any_old |= position < horizon;
        }
        if !any_old && self.signature.load(Relaxed) & IN_DOUBT != 0 {
            self.signature.fetch_and(!IN_DOUBT, Relaxed);
        }
        !is_old && self.qp_number() == head.qp_number()
    }

    /// Lets the poster post one more request. The device may then overwrite the entry that earned the credit.
    #[inline(always)]
    pub(super) fn grant(&self) {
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
