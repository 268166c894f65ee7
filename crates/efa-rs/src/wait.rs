// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Waiting for something that raises no event.

use std::thread;
use std::time::{Duration, Instant};

/// A sleep takes longer than a round trip, so a wait starts without any.
const SPIN: Duration = Duration::from_micros(200);
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Repeats `attempt` until it gives something or fails, or the time is up. It spins at first, and then naps for a
/// sixteenth of the time that it has waited, up to 2 ms.
///
/// The last attempt starts after the deadline, so a thread that was not scheduled misses nothing.
pub fn wait_for<T, E>(timeout: Duration, mut attempt: impl FnMut() -> Result<Option<T>, E>) -> Result<Option<T>, E> {
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        match attempt()? {
            None if waited < SPIN.min(timeout) => {}
            None if waited < timeout => thread::sleep((waited / 16).clamp(SHORTEST_NAP, LONGEST_NAP)),
            outcome => return Ok(outcome),
        }
    }
}
