// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Judges the limit on locked memory.

use super::advice::RAISE_MEMLOCK;
use super::finding::{Finding, Id};
use crate::gather::memlock::Memlock;
use crate::words::Bytes;

/// The kernel's own default. Below it, hardly an application gets as far as its first message.
const WORKABLE: u64 = 8 << 20;

/// Whether the limit applies, and is so low that even efa-doctor's small buffers may reach it.
pub fn is_low(memlock: &Memlock) -> bool {
    memlock.enforced().is_some_and(|limit| limit < WORKABLE)
}

/// The finding for a finite limit.
pub fn judge(memlock: &Memlock) -> Option<Finding> {
    let limit = Bytes(memlock.soft?);
    let summary = |effect| format!("locked memory is limited to {limit}: {effect}");
    if is_low(memlock) {
        let summary = summary("too little for an application's buffers");
        return Some(Finding::problem(Id::MemlockLow, summary, RAISE_MEMLOCK));
    }
    let effect = match memlock.exempt {
        true => "this process is exempt, but an unprivileged one is not",
        false => "an application that registers more gets ENOMEM",
    };
    Some(Finding::warning(Id::MemlockLimited, summary(effect), RAISE_MEMLOCK))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_small_limit_that_applies_is_a_problem() {
        let id = |soft, exempt| judge(&Memlock { soft, hard: None, exempt }).map(|found| found.id);
        assert_eq!(id(None, false), None);
        assert_eq!(id(Some(8 << 20), false), Some(Id::MemlockLimited));
        assert_eq!(id(Some((8 << 20) - 1), false), Some(Id::MemlockLow));
        assert_eq!(id(Some(0), true), Some(Id::MemlockLimited));
    }
}
