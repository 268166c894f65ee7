// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The limit on locked memory, which every registered region counts against.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::{Deserialize, Serialize};

/// A process's `RLIMIT_MEMLOCK`.
#[derive(Serialize, Deserialize)]
pub struct Memlock {
    /// In bytes; `None` is unlimited.
    pub soft: Option<u64>,
    pub hard: Option<u64>,
    /// Whether `CAP_IPC_LOCK` lifts the limit for this process.
    pub exempt: bool,
}

impl Memlock {
    /// Reads this process's limit.
    pub fn read() -> Self {
        let limit = getrlimit(Resource::Memlock);
        let capable = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        Self { soft: limit.current, hard: limit.maximum, exempt: capable && in_first_user_namespace() }
    }

    /// The limit that the kernel holds the process to, if there is one.
    pub fn enforced(&self) -> Option<u64> {
        self.soft.filter(|_| !self.exempt)
    }
}

/// The capabilities of a rootless container do not lift the limit.
fn in_first_user_namespace() -> bool {
    fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}
