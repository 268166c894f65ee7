// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Ends all that the user's command has started, when SIGINT, SIGTERM or SIGHUP ends efa-doctor.
//!
//! The signal alone would not: `kill` reaches only this process, and a shell's background jobs ignore Ctrl-C.

use std::sync::{Arc, Mutex};
use std::{fs, process, thread};

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, getpid, set_child_subreaper};

use crate::gather::child;

/// Runs `work` while another thread waits for the signals. Call it before any other thread is started.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    // Orphans stay our descendants, so that they can be found.
    set_child_subreaper(Some(getpid()))?;
    let signals: SigSet =
        [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM].into_iter().filter(|&signal| !is_ignored(signal)).collect();
    signals.thread_block()?;
    let pending = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let guard = Arc::new(Guard { pending, inherited: Mutex::new(child::children()) });
    let waiter = Arc::clone(&guard);
    thread::spawn(move || {
        loop {
            let _ = poll(&mut [PollFd::new(&waiter.pending, PollFlags::IN)], None);
            waiter.die_if_signalled();
        }
    });
    let result = work();
    // Ctrl-C also reaches the agents, so `work` may have returned because of it.
    guard.die_if_signalled();
    result
}

/// Whether the signal was ignored when this program started, as SIGHUP is under `nohup`.
fn is_ignored(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal as i32 - 1)) != 0)
}

struct Guard {
    pending: SignalFd,
    /// The children to spare: those that came through `exec`, such as the `tee` of `> >(tee log)`.
    inherited: Mutex<Vec<Pid>>,
}

impl Guard {
    fn die_if_signalled(&self) {
        // The thread that takes a signal keeps this lock until the process ends, which holds the other thread back.
        let Ok(inherited) = self.inherited.lock() else { return };
        let Ok(Some(Ok(signal))) =
            self.pending.read_signal().map(|info| info.map(|info| Signal::try_from(info.ssi_signo as i32)))
        else {
            return;
        };
        child::end_all_but(&inherited);
        let _ = SigSet::from(signal).thread_unblock().and_then(|()| raise(signal));
        // The first process of a container is immune to its own signals.
        process::exit(128 + signal as i32);
    }
}
