// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Ends all that the user's command has started, when a signal such as Ctrl-C's ends the test.
//!
//! The signal alone would not: `kill` reaches only this process, and a shell's background jobs ignore Ctrl-C.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, waitpid};

use crate::gather::child;

/// The signal that has arrived, or 0.
static CAUGHT: AtomicI32 = AtomicI32::new(0);
/// The children that came with this process through `exec`, such as the `tee` of `> >(tee log)`.
static INHERITED: OnceLock<Vec<Pid>> = OnceLock::new();

extern "C" fn note(signal: c_int) {
    CAUGHT.store(signal, Relaxed);
}

/// Gives a signal one of the two built-in actions or [`note`], and returns the action that it had.
fn set_action(signal: c_int, action: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: the only handler that is installed stores to an atomic, and does nothing else.
    unsafe { libc::signal(signal, action) }
}

/// Runs `work`, during which a signal that would end the process waits for the next [`die_if_signalled`].
pub fn deferred<T>(work: impl FnOnce() -> T) -> T {
    // Orphans stay our descendants, so that they can be found.
    let _ = set_child_subreaper(Some(getpid()));
    INHERITED.get_or_init(child::children);
    let signals = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM];
    let former = signals.map(|signal| (signal, set_action(signal, note as extern "C" fn(c_int) as libc::sighandler_t)));
    // A signal that was ignored, as under `nohup`, stays so.
    for &(signal, action) in former.iter().filter(|&&(_, action)| action == libc::SIG_IGN) {
        set_action(signal, action);
    }
    let result = work();
    for (signal, action) in former {
        set_action(signal, action);
    }
    die_if_signalled();
    result
}

/// If a signal has arrived, ends every process that this one has started, and then this one by that signal.
pub fn die_if_signalled() {
    let signal = CAUGHT.load(Relaxed);
    if signal != 0 {
        end_all_started();
        set_action(signal, libc::SIG_DFL);
        // SAFETY: `raise` has no preconditions.
        unsafe { libc::raise(signal) };
        // The first process of a container is immune to its own signals.
        std::process::exit(128 + signal);
    }
}

/// A process that is forked or orphaned during one round is missed, but is our child by the next.
fn end_all_started() {
    /// The rounds are limited, since a process may be impossible to kill.
    const MOST_ROUNDS: usize = 5;
    let is_ours = |pid: &Pid| INHERITED.get().is_some_and(|inherited| !inherited.contains(pid));
    for _ in 0..MOST_ROUNDS {
        let children: Vec<_> = child::children().into_iter().filter(is_ours).collect();
        if children.is_empty() {
            return;
        }
        child::end_with_descendants(children.clone());
        // A child that has ended stays listed until it is reaped.
        children.into_iter().for_each(|pid| _ = waitpid(Some(pid), WaitOptions::NOHANG));
    }
}
