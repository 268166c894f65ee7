// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Signals, taken from a descriptor so that none ends `efa-sim` before it has cleaned up.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::ExitCode;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::Signal::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{self, Resource, Rlimit};

/// The signals that ask us to end, and a descriptor that is readable while one of them waits.
static ENDING: OnceLock<(SigSet, SignalFd)> = OnceLock::new();
static ENDING_TAKEN: AtomicBool = AtomicBool::new(false);

/// Makes a signal ignored or gives it its default action. Returns whether it was ignored before.
fn set_ignored(signal: Signal, ignored: bool) -> bool {
    let action = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither action runs any of our code.
    matches!(unsafe { signal::signal(signal, action) }, Ok(SigHandler::SigIgn))
}

/// A signal that has arrived.
pub struct Caught {
    /// Which one it is.
    pub signal: process::Signal,
    /// Whether it asks us to end.
    pub is_ending: bool,
    /// Whether a terminal sent it, to our whole process group.
    pub from_terminal: bool,
}

/// A descriptor that is readable while a signal waits.
pub struct Signals {
    file: SignalFd,
    /// The mask that this process started with, which its command is to get.
    pub former_mask: SigSet,
}

impl Signals {
    /// Blocks the signals that concern us, and has them delivered here. Call it before starting a thread.
    pub fn catch() -> io::Result<Self> {
        let mut ending = SIGHUP | SIGINT | SIGQUIT | SIGTERM;
        let caught = ending | SIGUSR1 | SIGUSR2 | SIGALRM | SIGCHLD;
        // With SIGXFSZ blocked, a write past `ulimit -f` fails like any other.
        let former_mask = (caught | SIGXFSZ).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // Were SIGCHLD ignored, the command's status would be thrown away.
        set_ignored(SIGCHLD, false);
        if set_ignored(SIGHUP, false) {
            // We run under `nohup`.
            set_ignored(SIGHUP, true);
            ending.remove(SIGHUP);
        }
        let open = |set| SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK);
        let _ = ENDING.set((ending, open(ending)?));
        Ok(Self { file: open(caught)?, former_mask })
    }

    /// The next signal that waits, if any.
    pub fn next(&self) -> Option<Caught> {
        let info = self.file.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo as i32).ok()?;
        let is_ending = ENDING.get()?.0.contains(signal);
        ENDING_TAKEN.fetch_or(is_ending, Relaxed);
        let from_terminal = info.ssi_code == libc::SI_KERNEL && matches!(signal, SIGINT | SIGQUIT);
        Some(Caught { signal: process::Signal::from_named_raw(signal as i32)?, is_ending, from_terminal })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Whether a signal that asks us to end has arrived, whether or not it has been taken.
pub fn told_to_end() -> bool {
    let waits =
        |file| rustix::event::poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    ENDING_TAKEN.load(Relaxed) || ENDING.get().is_some_and(|(_, file)| waits(file))
}

/// Ends this process by the signal that ended the command.
pub fn die_of(number: i32) -> ExitCode {
    // The command's core dump is the one that matters.
    let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    if let Ok(signal) = Signal::try_from(number) {
        set_ignored(signal, false);
        let _ = SigSet::from(signal).thread_unblock();
    }
    // SAFETY: `raise` has no preconditions. nix's own takes no real-time signal.
    unsafe { libc::raise(number) };
    ExitCode::from(128 + number as u8)
}
