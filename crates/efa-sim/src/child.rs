// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The command: starting it, passing signals on to it, and ending as it ended.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use rustix::process::{self, Pid, Signal, WaitOptions};

use crate::signals::Signals;

/// The running command.
pub struct Child {
    pid: Pid,
    signals: Signals,
}

impl Child {
    /// Starts the command, with the signal mask that this process started with.
    pub fn spawn(mut command: Command, signals: Signals) -> io::Result<Self> {
        // Orphans stay our descendants, whose memory Yama lets us reach. Emulators may refuse.
        let _ = process::set_child_subreaper(Some(process::getpid()));
        let restore_mask = signals.restorer();
        let prepare = move || {
            restore_mask();
            Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: `prepare` only makes system calls, so it is safe between `fork` and `exec`.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok(Self { pid: Pid::from_child(&child), signals })
    }

    /// Readable when `handle_signals` has work.
    pub fn events(&self) -> &Signals {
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

    pub fn kill(&self) {
        let _ = process::kill_process(self.pid, Signal::KILL);
    }
}
