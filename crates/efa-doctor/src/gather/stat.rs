// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The state, the parent and the counts of a process, from `/proc`.

use std::fs;

/// What is needed of a process's `stat` file.
pub struct Stat {
    /// The letter that `ps` shows.
    state: char,
    /// The parent's id, or 0 if that is outside this PID namespace.
    pub parent: i32,
    /// The kernel's `PF_` flags.
    flags: u32,
}

impl Stat {
    /// Reads that of a process or a thread, if it exists.
    pub fn read(id: i32) -> Option<Self> {
        let text = String::from_utf8_lossy(&fs::read(format!("/proc/{id}/stat")).ok()?).into_owned();
        // The fields follow the program's name, which is in brackets and may hold anything.
        let mut fields = text.rsplit_once(") ")?.1.split(' ');
        let (state, parent) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        Some(Self { state, parent, flags: fields.nth(4)?.parse().ok()? })
    }

    /// Whether it runs, or waits for a processor.
    pub fn is_runnable(&self) -> bool {
        self.state == 'R'
    }

    /// Whether it has not called `exec` since it was forked.
    pub fn is_bare_fork(&self) -> bool {
        self.flags & libc::PF_FORKNOEXEC as u32 != 0
    }

    /// Whether it has ended, and only its parent has yet to notice.
    pub fn has_ended(&self) -> bool {
        self.state == 'Z'
    }

    /// Whether a signal or a debugger has stopped it.
    pub fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't')
    }
}

/// How often a thread has given up its processor.
pub fn switches(id: i32) -> u64 {
    sum(id, "status", &["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"])
}

/// The bytes that a process has read and written.
pub fn file_bytes(pid: i32) -> u64 {
    sum(pid, "io", &["rchar", "wchar"])
}

/// Adds up some lines of a file whose lines are `name: number`. What the kernel does not count is 0.
fn sum(id: i32, file: &str, names: &[&str]) -> u64 {
    let text = String::from_utf8_lossy(&fs::read(format!("/proc/{id}/{file}")).unwrap_or_default()).into_owned();
    let lines = text.lines().filter_map(|line| line.split_once(':')).filter(|(name, _)| names.contains(name));
    lines.filter_map(|(_, number)| number.trim().parse().ok()).fold(0, u64::wrapping_add)
}

/// The ids in a folder of `/proc`: that of all processes, or that of one's threads.
pub fn ids(folder: &str) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The ids of a process's threads.
pub fn threads(pid: i32) -> impl Iterator<Item = i32> {
    ids(&format!("/proc/{pid}/task"))
}
