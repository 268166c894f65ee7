//! The requests that a work queue has in flight.
//!
//! With 16-bit ids, an id is a slot number under the queue's generation, and the slot holds the `wr_id`. Free slots
//! travel from the poller to the poster through a single-producer ring, which `granted` publishes. With 64-bit ids
//! there is only the count.
//!
//! A ledger serves one life of a queue: a move to RESET replaces it.

use alloc::boxed::Box;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Side;
use crate::error::Result;
use crate::hw::Entry;
use crate::mem::{Listed, Shared, Slots, SlotsRef, try_slice};
use crate::rarely;
use crate::wire::cqe::{Head, Signature};

pub type SharedLedger = Shared<Listed<Ledger>>;

/// In `signature`: entries of an earlier queue may still lie before the horizon. No entry's signature has this bit.
const IN_DOUBT: u64 = Signature::SPARE_BIT;

/// What the poller changes comes first, a cache line away from what the poster does.
#[repr(C)]
pub struct Ledger {
    /// How many requests the poster may have issued: the depth, plus those completed.
    granted: AtomicU64,
    /// With 64-bit ids: what `granted` will be once the requests that the poller knows of have completed.
    ceiling: AtomicU64,
    /// That of a plain entry for slot 0, and perhaps `IN_DOUBT`.
    signature: AtomicU64,
    slots: Slots,
    /// With 64-bit ids: how many requests have gone to the device.
    issued: AtomicU64,
    /// For each sub-CQ, the position that the device had reached when this ledger was enrolled.
    horizon: Box<[u64]>,
    depth: u16,
    id64: bool,
}

impl Ledger {
    pub fn try_new(depth: u16, id64: bool, generation: u16, sub_cqs: usize) -> Result<SharedLedger> {
        let slot_bits = u32::from(depth).next_power_of_two().trailing_zeros();
        Listed::try_new(Self {
            granted: AtomicU64::new(depth.into()),
            ceiling: AtomicU64::new(depth.into()),
            signature: AtomicU64::new(IN_DOUBT),
            slots: Slots::try_new(if id64 { 0 } else { depth }, generation.wrapping_shl(slot_bits))?,
            issued: AtomicU64::new(0),
            horizon: try_slice(sub_cqs, |_| 0)?,
            depth,
            id64,
        })
    }

    /// Names the queue. `backlogs` gives, for each sub-CQ that could hold an earlier queue's entries, the position past
    /// its last entry and the poller's position.
    pub(super) fn assign(&mut self, qp_number: u16, side: Side, backlogs: impl Iterator<Item = (u64, u64)>) {
        let mut in_doubt = false;
        for (horizon, (end, position)) in self.horizon.iter_mut().zip(backlogs) {
            *horizon = end;
            in_doubt |= position < end;
        }
        *self.signature.get_mut() =
            Signature::of_plain_entry(qp_number, side == Side::Send, self.slots.view().prefix()).0;
        if in_doubt {
            *self.signature.get_mut() |= IN_DOUBT;
        } else {
            self.horizon = Box::default();
        }
    }

    pub(super) fn qp_number(&self) -> u16 {
        Signature(self.signature.load(Relaxed)).qp_number()
    }

    // The poster's side.

    /// How many requests may have been issued in all.
    #[inline(always)]
    pub(super) fn granted(&self) -> u64 {
        self.granted.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn id64(&self) -> bool {
        self.id64
    }

    /// With 16-bit ids: a request that has been granted fills the slot at its own number.
    #[inline(always)]
    pub(super) fn slots(&self) -> &SlotsRef<'_> {
        self.slots.view()
    }

    /// With 64-bit ids, before the doorbell: `issued` requests have gone to the device.
    #[inline(always)]
    pub(super) fn count_issued(&self, issued: u64) {
        self.issued.store(issued, Release);
    }

    // The poller's side.

    /// As [`Self::redeem`], but only for an entry that is plain, and certainly this queue's.
    #[inline(always)]
    pub(super) fn redeem_plain(&self, entry: Entry, head: Head, id64: bool) -> Option<u64> {
        // A difference in anything but the slot number puts this out of range, so one comparison checks the status,
        // the queue, the QP, the generation and the slot.
        let difference = head.signature().0 ^ self.signature.load(Relaxed);
        if id64 && difference > u16::MAX.into() {
            return None;
        }
        self.settle(entry, difference, id64)
    }

    /// Whether any entry is this queue's. `positions` are those of the sub-CQs, just after the entry was taken from
    /// number `sub_cq`.
    pub(super) fn owns(&self, qp_number: u16, sub_cq: usize, positions: impl Iterator<Item = u64>) -> bool {
        if self.qp_number() != qp_number {
            return false;
        }
        let (mut owns, mut all_passed) = (true, true);
        for (index, (position, &horizon)) in positions.zip(&self.horizon).enumerate() {
            owns &= index != sub_cq || position > horizon;
            all_passed &= position >= horizon;
        }
        if all_passed {
            self.signature.store(self.signature.load(Relaxed) & !IN_DOUBT, Relaxed);
        }
        owns
    }

    /// The `wr_id` of the request that an entry completes, if that is in flight. [`Self::grant`] must follow before
    /// the next.
    pub(super) fn redeem(&self, entry: Entry, head: Head) -> Option<u64> {
        // Another generation's bits put the number out of range.
        self.settle(entry, (head.id() ^ self.slots.view().prefix()).into(), self.id64)
    }

    #[inline(always)]
    fn settle(&self, entry: Entry, slot: u64, id64: bool) -> Option<u64> {
        if id64 {
            return self.awaits_completion().then(|| entry.copy().id64());
        }
        self.slots.empty(slot, || self.granted.load(Relaxed))
    }

    /// With 64-bit ids: whether anything is in flight.
    #[inline(always)]
    fn awaits_completion(&self) -> bool {
        let granted = self.granted.load(Relaxed);
        if granted == self.ceiling.load(Relaxed) {
            rarely();
            let ceiling = self.issued.load(Acquire) + u64::from(self.depth);
            self.ceiling.store(ceiling, Relaxed);
            if granted == ceiling {
                return false;
            }
        }
        true
    }

    /// Lets the poster issue one more request. The device may then overwrite the entry.
    #[inline(always)]
    pub(super) fn grant(&self) {
        self.granted.store(self.granted.load(Relaxed) + 1, Release);
    }
}
