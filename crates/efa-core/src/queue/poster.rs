// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The poster's side of a work queue: how much it has posted, its credit, and its way to the free ids.

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ledger::Ledger;
use crate::mem::IdRingView;
use crate::mem::sync::{AtomicPtr, AtomicU32, AtomicU64};
use crate::rarely;

/// Ids come into use this many at a time, when the others are all in flight. Free ids are reused in turn, so a deep queue
/// under a light load would otherwise touch the memory, and the cache lines, of them all.
const ID_STEP: u64 = 64;

/// What a work queue's poster counts. It lies beside the queue's lock, but not behind it: a reset cannot wait for that
/// lock, so it writes these fields directly. A post that overlaps a reset can lose requests, but is safe.
///
/// # Invariants
/// `ledger` and `ids` each belong to a ledger that outlives this, and whose ids have so many `slots`.
#[repr(C)]
pub(super) struct Poster {
    ledger: AtomicPtr<Ledger>,
    /// A post goes straight to the ids, so that with nothing in the cache it waits for one miss fewer.
    ids: AtomicPtr<AtomicU64>,
    /// How many requests have been announced to the device.
    posted: AtomicU64,
    /// The count of requests up to which they are known to fit. It is renewed from the ledger only when it is reached,
    /// which keeps the poster off the poller's cache line.
    limit: AtomicU64,
    /// How many ids have not come into use yet. Request `n` takes the id at position `n + withheld` of the ring.
    withheld: AtomicU32,
    slots: u32,
    /// How many descriptors a receive queue has announced to the device. It may wrap.
    pub descriptors: AtomicU32,
    /// The id of slot 0, which is the generation's bits alone.
    first_id: AtomicU32,
}

impl Poster {
    /// Makes the poster of a new queue, which needs a [`Self::restart`].
    ///
    /// # Safety
    /// `ledger` outlives the result.
    pub unsafe fn new(ledger: &Ledger) -> Self {
        let (ids, slots) = ledger.ids().into_parts();
        Self {
            ledger: AtomicPtr::new(ptr::from_ref(ledger).cast_mut()),
            ids: AtomicPtr::new(ids),
            slots: slots as u32,
            posted: AtomicU64::new(0),
            limit: AtomicU64::new(0),
            withheld: AtomicU32::new(ledger.id_count() as u32),
            descriptors: AtomicU32::new(0),
            first_id: AtomicU32::new(0),
        }
    }

    /// Goes back to where a new queue starts, on `ledger`, and returns the id of slot 0. As many ids stay in use as
    /// before, because an open send session may be counting on them.
    ///
    /// # Safety
    /// `ledger` outlives `self`, and is the first one or its twin.
    pub unsafe fn restart(&self, ledger: &Ledger, generation: u16) -> u16 {
        let withheld = self.withheld();
        (withheld..ledger.id_count()).for_each(|position| ledger.ids().offer(position - withheld, position));
        let first_id = generation.wrapping_mul(self.slots as u16);
        self.ledger.store(ptr::from_ref(ledger).cast_mut(), Release);
        self.ids.store(ledger.ids().into_parts().0, Release);
        self.posted.store(0, Relaxed);
        self.limit.store(0, Relaxed);
        self.descriptors.store(0, Relaxed);
        self.first_id.store(first_id.into(), Relaxed);
        first_id
    }

    #[inline(always)]
    pub fn ledger(&self) -> &Ledger {
        // SAFETY: by the invariant, the ledger is live.
        unsafe { &*self.ledger.load(Acquire) }
    }

    /// Gives the addresses of `posted` and of the ledger's `granted`, for a reader in another process.
    pub fn count_addresses(&self) -> [usize; 2] {
        [ptr::from_ref(&self.posted).addr(), self.ledger().granted_address()]
    }

    #[inline(always)]
    fn withheld(&self) -> u64 {
        self.withheld.load(Relaxed).into()
    }

    /// Starts counting the requests of one call.
    #[inline(always)]
    pub fn tally(&self) -> Tally<'_> {
        // SAFETY: by the invariant, these are the parts of a live ring.
        let ids = unsafe { IdRingView::from_parts(self.ids.load(Acquire), self.slots.into()) };
        Tally { poster: self, ids, count: self.posted.load(Relaxed) }
    }
}

/// A [`Poster`] at work. It has its own copy of what a loop should keep in registers.
#[derive(Clone, Copy)]
pub(super) struct Tally<'a> {
    pub poster: &'a Poster,
    ids: IdRingView<'a>,
    /// How many requests the queue has had, announced or not. It is also the number of the next one.
    pub count: u64,
}

impl Tally<'_> {
    /// Tells whether the next request fits, and an id is in use for it.
    #[inline(always)]
    pub fn has_credit_fast(&self) -> bool {
        if self.count < self.poster.limit.load(Relaxed) {
            return true;
        }
        rarely();
        self.count < self.renew_limit()
    }

    /// Tells whether the next request fits.
    #[inline(always)]
    pub fn has_credit(&self) -> bool {
        self.has_credit_fast() || self.make_room(1) != 0
    }

    /// Counts the requests that fit, after bringing more ids into use if there are fewer than `wanted`.
    #[inline(always)]
    pub fn make_room(&self, wanted: u64) -> u64 {
        #[cold]
        #[inline(never)]
        fn make_room(poster: &Poster, count: u64, wanted: u64) -> u64 {
            let tally = Tally { count, ..poster.tally() };
            if tally.renew_limit() < count + wanted {
                let withheld = poster.withheld();
                let (in_use, more) = (poster.ledger().id_count() - withheld, withheld.min(ID_STEP));
                // The positions just before the poster's have been read, and the poller cannot come round to them yet.
                (0..more).for_each(|index| tally.ids.offer(in_use + index, count + withheld - more + index));
                poster.withheld.store((withheld - more) as u32, Relaxed);
            }
            tally.renew_limit().saturating_sub(count)
        }
        make_room(self.poster, self.count, wanted)
    }

    /// Gives the next request, which has credit, a 16-bit id. `post` writes the request with that id.
    #[inline(always)]
    pub fn take_id(&self, wr_id: u64, post: impl FnOnce(u64)) {
        let position = (self.count as u32).wrapping_add(self.poster.withheld.load(Relaxed));
        self.ids.take(
            position.into(),
            wr_id,
            #[inline(always)]
            |slot| post(slot | u64::from(self.poster.first_id.load(Relaxed))),
        );
    }

    /// Tells whether every request has been announced.
    #[inline(always)]
    pub fn is_announced(&self) -> bool {
        self.count == self.poster.posted.load(Relaxed)
    }

    /// Records that every request is being announced. This comes before their doorbell.
    #[inline(always)]
    pub fn announce(&self, id64: bool) {
        self.poster.posted.store(self.count, Relaxed);
        if id64 {
            self.poster.ledger().set_posted(self.count);
        }
    }

    #[inline(always)]
    fn renew_limit(&self) -> u64 {
        let limit = self.poster.ledger().granted().saturating_sub(self.poster.withheld());
        self.poster.limit.store(limit, Relaxed);
        limit
    }
}
