// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The running command: passing signals on to it, and ending it.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use crate::signals::Signals;

/// The running command.
pub struct Child {
    pid: Pid,
    signals: Signals,
    /// Children that came with this process through `exec`, and are not the command's.
    inherited: Vec<Pid>,
}

impl Child {
    /// Starts the command, with the signal mask that this process started with.
    pub fn spawn(mut command: Command, signals: Signals) -> io::Result<Self> {
        // Orphans stay our descendants, whose memory Yama lets us reach. Emulators may refuse.
        let _ = process::set_child_subreaper(Some(process::getpid()));
        let inherited = children();
        let mask = signals.former_mask;
        let prepare = move || {
            mask.thread_set_mask()?;
            Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: `prepare` only makes system calls, so it is safe between `fork` and `exec`.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok(Self { pid: Pid::from_child(&child), signals, inherited })
    }

    /// Readable when `handle_signals` has work.
    pub fn signals(&self) -> &Signals {
        &self.signals
    }

    /// Passes signals on to the command, and returns its status once it has ended.
    pub fn handle_signals(&self) -> Option<ExitStatus> {
        while let Some(caught) = self.signals.next() {
            // A terminal signals the whole process group, so the command has those already.
            if caught.signal != Signal::CHILD && !caught.from_terminal {
                let _ = process::kill_process(self.pid, caught.signal);
            }
        }
        let mut outcome = None;
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if pid == self.pid {
                outcome = Some(ExitStatus::from_raw(status.as_raw()));
            }
        }
        outcome
    }

    /// Kills the command itself.
    fn kill(&self) {
        let _ = process::kill_process(self.pid, Signal::KILL);
    }

    /// Kills the command and all its descendants, waits for them, and returns the command's status.
    pub fn kill_all(&self) -> ExitStatus {
        let mut doomed = vec![self.pid];
        // The children of each one that dies become ours. Until we wait for them, their pids are theirs.
        while !doomed.is_empty() {
            doomed.retain(|&pid| process::kill_process(pid, Signal::KILL).is_ok());
            let waited = doomed.iter().filter(|&&pid| process::waitpid(Some(pid), WaitOptions::empty()).is_ok());
            doomed = if waited.count() == 0 { Vec::new() } else { children() };
            doomed.retain(|pid| !self.inherited.contains(pid));
        }
        ExitStatus::from_raw(libc::SIGKILL)
    }
}

/// The children of this process, as far as `/proc` shows them under the pids that we know them by.
fn children() -> Vec<Pid> {
    let is_child =
        |id| process::waitid(id, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT).is_ok();
    if !is_child(WaitId::All) {
        return Vec::new();
    }
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    pids.filter(|&pid| is_child(WaitId::Pid(pid))).collect()
}

/// The time that a command gets to end on its own once it has broken a rule. It cannot have for
/// ever, since it may be waiting for what it lost.
#[derive(Default)]
pub struct Grace {
    end: Option<Instant>,
}

impl Grace {
    /// Starts the time once the run is `failing`, and kills the command when it is up. Returns what is left.
    pub fn left(&mut self, failing: bool, child: &Child) -> Option<Duration> {
        const LENGTH: Duration = Duration::from_secs(2);
        let end = failing.then(|| *self.end.get_or_insert_with(|| Instant::now() + LENGTH))?;
        let left = end.checked_duration_since(Instant::now());
        if left.is_none() {
            child.kill();
        }
        left
    }
}
