// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What Linux allows a process: its capabilities, and its limit on locked memory.

use std::rc::Rc;

use crate::process::Process;
use crate::{Errno, Result, maps};

/// The capabilities that verbs ask for, by their bit numbers.
#[derive(Clone, Copy)]
pub enum Capability {
    NetRaw = 13,
    IpcLock = 14,
}

/// The word after `label` in one of the process's files in `/proc`.
fn field(process: &Process, file: &str, label: &str) -> Option<String> {
    let text = maps::read_file(process.proc_path(file)).ok()?;
    let rest = String::from_utf8_lossy(&text);
    Some(rest.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.to_owned())
}

/// Whether the process has this capability now. One that it has only in a user namespace does not count.
pub fn has(process: &Process, capability: Capability) -> bool {
    let mask = field(process, "status", "CapEff:").and_then(|digits| u64::from_str_radix(&digits, 16).ok());
    // Only the first namespace maps every user id. A kernel without namespaces has no such file.
    let is_confined = |map: Vec<u8>| !map.trim_ascii_end().ends_with(b" 4294967295");
    mask.is_some_and(|mask| mask & (1 << capability as u32) != 0)
        && !maps::read_file(process.proc_path("uid_map")).is_ok_and(is_confined)
}

/// Pages that count against a process's `RLIMIT_MEMLOCK` for as long as this value lasts.
pub struct PinnedPages {
    process: Rc<Process>,
    bytes: u64,
}

impl PinnedPages {
    /// Counts `bytes` more, if the limit allows. A page counts again each time that it is pinned.
    pub fn charge(process: &Rc<Process>, bytes: u64) -> Result<Self> {
        let limit = field(process, "limits", "Max locked memory").and_then(|number| number.parse::<u64>().ok());
        let total = process.pinned.get() + bytes;
        if limit.is_some_and(|limit| total > limit) && !has(process, Capability::IpcLock) {
            return Err(if limit == Some(0) { Errno::PERM } else { Errno::NOMEM });
        }
        process.pinned.set(total);
        Ok(Self { process: Rc::clone(process), bytes })
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        self.process.pinned.set(self.process.pinned.get() - self.bytes);
    }
}
