// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How often a post or a poll waits for the device to look at the program's buffers.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use efa_sim_model::Allowance;

/// The first `RUN` calls of each `PERIOD` are all checked, however slow the machine. The period is a
/// prime, so the runs reach every part of a program's loop. An allowance alone would always go on the
/// start of a burst.
const RUN: u64 = 512;
const PERIOD: u64 = 131_071;
/// The share of the time that each kind of call gets between the runs.
const PERCENT: u64 = 2;

/// Posts and polls are counted together, so that a run has both ends of its requests.
static CALLS: AtomicU64 = AtomicU64::new(0);

/// Picks the calls of one kind that are checked.
pub struct Sampler(OnceLock<Allowance>);

impl Sampler {
    /// A sampler that has seen no call.
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// Does what a signal handler could not. Until then nothing is checked.
    pub fn prepare(&self) {
        self.0.get_or_init(|| Allowance::new(Duration::from_millis(2), PERCENT));
    }

    /// Runs `check` if this call is one of the sample.
    pub fn sample(&self, check: impl FnOnce()) {
        let Some(allowance) = self.0.get() else { return };
        if CALLS.fetch_add(1, Relaxed) % PERIOD < RUN {
            check();
        } else if allowance.remains() {
            allowance.spend(check);
        }
    }
}
