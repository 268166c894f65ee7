// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How often a post or a poll waits for the device to look at the program's buffers.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use efa_sim_model::Allowance;

/// This many calls are all checked, however slow the machine. Later ones get `PERCENT` of the time.
const FIRST_CALLS: u32 = 256;
const PERCENT: u64 = 2;

/// Picks the calls of one kind that are checked.
pub struct Sampler {
    calls: AtomicU32,
    allowance: OnceLock<Allowance>,
}

impl Sampler {
    /// A sampler that has seen no call.
    pub const fn new() -> Self {
        Self { calls: AtomicU32::new(0), allowance: OnceLock::new() }
    }

    /// Does what a signal handler could not. Until then nothing is checked.
    pub fn prepare(&self) {
        self.allowance.get_or_init(|| Allowance::new(Duration::from_millis(2), PERCENT));
    }

    /// Runs `check` if this call is one of the sample.
    pub fn sample(&self, check: impl FnOnce()) {
        let Some(allowance) = self.allowance.get() else { return };
        if self.calls.load(Relaxed) < FIRST_CALLS {
            self.calls.fetch_add(1, Relaxed);
            check();
        } else if allowance.remains() {
            allowance.spend(check);
        }
    }
}
