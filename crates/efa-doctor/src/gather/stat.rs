// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The state and the parent of a process, from `/proc`.

use std::fs;

/// What is needed of a process's `stat` file.
pub struct Stat {
    /// The letter that `ps` shows.
    state: char,
    /// The parent's id, or 0 if that is outside this PID namespace.
    pub parent: i32,
}

impl Stat {
    /// Reads that of a process or a thread, if it exists.
    pub fn read(id: i32) -> Option<Self> {
        let text = String::from_utf8_lossy(&fs::read(format!("/proc/{id}/stat")).ok()?).into_owned();
        // The state and the parent follow the program's name, which is in brackets and may hold anything.
        let mut fields = text.rsplit_once(") ")?.1.split(' ');
        Some(Self { state: fields.next()?.parse().ok()?, parent: fields.next()?.parse().ok()? })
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
