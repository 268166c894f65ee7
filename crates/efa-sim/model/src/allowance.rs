// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Keeping costly checks to a share of the time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Time that may go on something optional. A short run gets all that it asks for, and a busy one a sample.
pub struct Allowance {
    /// Each nanosecond that is spent takes this many to earn back.
    price: u64,
    /// How many nanoseconds of earning may be owed.
    credit: u64,
    origin: Instant,
    /// When the debt will have been earned back, in nanoseconds from `origin`.
    paid_at: AtomicU64,
}

impl Allowance {
    /// An allowance of `burst` at once, and of `percent` of the time from then on.
    pub fn new(burst: Duration, percent: u64) -> Self {
        let price = 100 / percent;
        Self { price, credit: burst.as_nanos() as u64 * price, origin: Instant::now(), paid_at: AtomicU64::new(0) }
    }

    fn now(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    /// Whether any of it is left.
    pub fn remains(&self) -> bool {
        self.paid_at.load(Relaxed) <= self.now() + self.credit
    }

    /// Does `work`, and charges the time that it takes.
    pub fn spend(&self, work: impl FnOnce()) {
        let start = Instant::now();
        work();
        self.charge(start.elapsed());
    }

    /// Takes `time` from it.
    pub fn charge(&self, time: Duration) {
        self.paid_at.fetch_max(self.now(), Relaxed);
        self.paid_at.fetch_add(time.as_nanos() as u64 * self.price, Relaxed);
    }
}
