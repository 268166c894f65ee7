//! The limit on locked memory, which every registered region counts against.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

use crate::finding::{Finding, Id};
use crate::render::Bytes;

/// The kernel's own default. Below it, hardly an application gets as far as its first message.
const WORKABLE: u64 = 8 << 20;

pub const RAISE_IT: &str = "Raise the limit on locked memory: `ulimit -l unlimited` in a shell, \
    `* - memlock unlimited` in /etc/security/limits.conf, `LimitMEMLOCK=infinity` in a systemd \
    unit, or `--ulimit memlock=-1` for Docker.";

#[derive(Serialize)]
pub struct Memlock {
    /// In bytes; `None` is unlimited.
    pub soft: Option<u64>,
    pub hard: Option<u64>,
    /// Whether `CAP_IPC_LOCK` lifts the limit for this process.
    pub exempt: bool,
}

impl Memlock {
    pub fn read() -> Self {
        let limit = getrlimit(Resource::Memlock);
        let capable = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        Self { soft: limit.current, hard: limit.maximum, exempt: capable && in_first_user_namespace() }
    }

    pub fn finding(&self) -> Option<Finding> {
        let limit = self.soft?;
        let (id, effect) = if self.exempt {
            (Id::MemlockLimited, "this process is exempt, but an unprivileged one is not")
        } else if limit < WORKABLE {
            (Id::MemlockLow, "too little for an application's buffers")
        } else {
            (Id::MemlockLimited, "an application that registers more gets ENOMEM")
        };
        let summary = format!("locked memory is limited to {}: {effect}", Bytes(limit));
        Some(Finding::new(id, summary, RAISE_IT))
    }
}

/// The capabilities of a rootless container do not lift the limit.
fn in_first_user_namespace() -> bool {
    fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_small_limit_that_applies_is_a_problem() {
        let id = |soft, exempt| Memlock { soft, hard: None, exempt }.finding().map(|found| found.id);
        assert_eq!(id(None, false), None);
        assert_eq!(id(Some(8 << 20), false), Some(Id::MemlockLimited));
        assert_eq!(id(Some((8 << 20) - 1), false), Some(Id::MemlockLow));
        assert_eq!(id(Some(0), true), Some(Id::MemlockLimited));
    }
}
