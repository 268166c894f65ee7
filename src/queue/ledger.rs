//! The requests that a work queue has in flight.
//!
//! With 16-bit ids, an id is a slot number under the queue's generation, and the slot holds the `wr_id`. Free slots
//! travel from the poller to the poster through a single-producer ring, which `granted` publishes. With 64-bit ids
//! there is only the count.
//!
//! A ledger serves one life of a queue: a move to RESET replaces it.

use alloc::boxed::Box;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::error::Result;
use crate::hw::Entry;
use crate::mem::{Listed, Shared, Slots, SlotsRef, try_slice};
use crate::wire::cqe::Signature;

pub type SharedLedger = Shared<Listed<Ledger>>;

/// In `signature`: entries of an earlier queue may still lie before the horizon. No entry's signature has this bit.
const IN_DOUBT: u32 = Signature::SPARE_BIT;

/// The poller's fields come first, a cache line away from those that the poster uses.
#[repr(C)]
pub struct Ledger {
    /// How many requests the poster may have issued: the depth, plus those completed. It wraps.
    granted: AtomicU32,
    /// The poller's last sight of `ceiling`.
    ceiling_seen: AtomicU32,
    /// That of this queue's plain entries, so that one comparison admits one, unless `IN_DOUBT` is set.
    signature: AtomicU32,
    /// For each sub-CQ, the position that the device had reached when this ledger was enrolled.
    horizon: Box<[u64]>,
    _apart: [u8; 32],
    slots: Slots,
    /// The bits of a 16-bit id above the slot number.
    generation: u16,
    wide_ids: bool,
    /// With 64-bit ids: what `granted` will be once everything issued has completed.
    ceiling: AtomicU32,
    depth: u32,
}

impl Ledger {
    pub fn try_new(depth: u16, wide_ids: bool, generation: u16, sub_cqs: usize) -> Result<SharedLedger> {
        let slot_bits = u32::from(depth).next_power_of_two().trailing_zeros();
        Listed::try_new(Self {
            granted: AtomicU32::new(depth.into()),
            ceiling_seen: AtomicU32::new(depth.into()),
            signature: AtomicU32::new(IN_DOUBT),
            horizon: try_slice(sub_cqs, |_| 0)?,
            _apart: [0; 32],
            slots: Slots::try_new(if wide_ids { 0 } else { depth })?,
            generation: generation.wrapping_shl(slot_bits),
            wide_ids,
            ceiling: AtomicU32::new(depth.into()),
            depth: depth.into(),
        })
    }

    /// Names the queue. `backlogs` gives, for each sub-CQ that could hold an earlier queue's entries, the position past
    /// its last entry and the poller's position.
    pub(super) fn assign(&mut self, signature: Signature, backlogs: impl Iterator<Item = (u64, u64)>) {
        let mut in_doubt = false;
        for (horizon, (end, position)) in self.horizon.iter_mut().zip(backlogs) {
            *horizon = end;
            in_doubt |= position < end;
        }
        *self.signature.get_mut() = signature.0;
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

    /// How many requests may have been issued in all. It wraps.
    #[inline(always)]
    pub(super) fn granted(&self) -> u32 {
        self.granted.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn wide_ids(&self) -> bool {
        self.wide_ids
    }

    #[inline(always)]
    pub(super) fn issuer(&self) -> Issuer<'_> {
        Issuer { slots: self.slots.view(), generation: self.generation }
    }

    /// With 64-bit ids, before the doorbell: `issued` requests have gone to the device.
    #[inline(always)]
    pub(super) fn count_issued(&self, issued: u32) {
        self.ceiling.store(issued.wrapping_add(self.depth), Release);
    }

    // The poller's side.

    /// Whether an entry is plain, and certainly this queue's.
    #[inline(always)]
    pub(super) fn expects(&self, signature: Signature) -> bool {
        self.signature.load(Relaxed) == signature.0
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
    #[inline(always)]
    pub(super) fn redeem(&self, entry: Entry, id: u16, wide_id: bool) -> Option<u64> {
        if wide_id {
            return self.awaits_completion().then(|| entry.copy().wide_id());
        }
        // Another generation's bits put the number out of range.
        self.slots.empty(id ^ self.generation, || self.granted.load(Relaxed))
    }

    /// With 64-bit ids: whether anything is in flight.
    #[inline(always)]
    fn awaits_completion(&self) -> bool {
        let granted = self.granted.load(Relaxed);
        if granted != self.ceiling_seen.load(Relaxed) {
            return true;
        }
        let ceiling = self.ceiling.load(Acquire);
        self.ceiling_seen.store(ceiling, Relaxed);
        granted != ceiling
    }

    /// Lets the poster issue one more request.
    #[inline(always)]
    pub(super) fn grant(&self) {
        self.granted.store(self.granted.load(Relaxed).wrapping_add(1), Release);
    }
}

/// What the poster needs of a ledger to give out 16-bit ids.
pub(super) struct Issuer<'a> {
    slots: SlotsRef<'a>,
    generation: u16,
}

impl Issuer<'_> {
    /// The id for the request after the `issued` so far, which must have been granted.
    #[inline(always)]
    pub fn issue(&self, issued: u32, wr_id: u64) -> u16 {
        self.slots.fill(issued, wr_id) | self.generation
    }
}
