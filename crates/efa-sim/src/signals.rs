// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Signals, taken from a descriptor so that none ends `efa-sim` before it has cleaned up.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::c_int;
use rustix::process::{self, Resource, Rlimit, Signal};

/// The signals by which a user asks a program to end.
const ENDING: [c_int; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
/// The others that are caught: those that a command may have a use for, and news of children.
const OTHERS: [c_int; 4] = [libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM, libc::SIGCHLD];

static ENDING_SEEN: AtomicBool = AtomicBool::new(false);

fn signal_set(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

/// Changes this thread's mask as `sigprocmask` does, and returns the one before.
fn change_mask(how: c_int, set: &libc::sigset_t) -> libc::sigset_t {
    let mut former = signal_set([]);
    // SAFETY: both sets are initialised.
    unsafe { libc::sigprocmask(how, set, &mut former) };
    former
}

/// Whether a signal asks us to end. A SIGHUP that was ignored when we started, as under `nohup`, does not.
fn is_ending(signal: c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only reads the present one.
    let is_ignored = || unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    };
    ENDING.contains(&signal) && !(signal == libc::SIGHUP && is_ignored())
}

/// A signal that has arrived.
pub struct Caught {
    /// Which one it is.
    pub signal: Signal,
    /// Whether it asks us to end.
    pub is_ending: bool,
    /// Whether a terminal sent it, to our whole process group.
    pub from_terminal: bool,
}

/// A descriptor that is readable while a signal waits.
pub struct Signals {
    file: OwnedFd,
    former_mask: libc::sigset_t,
}

impl Signals {
    /// Blocks the signals that concern us, and has them delivered here. Call it before starting a thread.
    pub fn catch() -> io::Result<Self> {
        let set = signal_set(ENDING.into_iter().chain(OTHERS));
        let former_mask = change_mask(libc::SIG_BLOCK, &set);
        // With this one blocked, a write past `ulimit -f` fails like any other.
        change_mask(libc::SIG_BLOCK, &signal_set([libc::SIGXFSZ]));
        // SAFETY: no handler is replaced, the set is initialised, and a new descriptor is ours to own.
        unsafe {
            // Were it ignored, the command's status would be thrown away.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self { file: OwnedFd::from_raw_fd(descriptor), former_mask }),
            }
        }
    }

    /// The next signal that waits, if any.
    pub fn next(&self) -> Option<Caught> {
        let mut info = MaybeUninit::<libc::signalfd_siginfo>::uninit();
        // SAFETY: the buffer has the size given, and a successful read fills it.
        let info = unsafe {
            (libc::read(self.file.as_raw_fd(), info.as_mut_ptr().cast(), size_of_val(&info)) > 0)
                .then(|| info.assume_init())?
        };
        let number = info.ssi_signo as c_int;
        let is_ending = is_ending(number);
        ENDING_SEEN.fetch_or(is_ending, Relaxed);
        let from_terminal = info.ssi_code == libc::SI_KERNEL && matches!(number, libc::SIGINT | libc::SIGQUIT);
        Some(Caught { signal: Signal::from_named_raw(number)?, is_ending, from_terminal })
    }

    /// A function that gives a child the mask that this process started with. It makes one system call.
    pub fn restorer(&self) -> impl Fn() + Send + Sync + use<> {
        let mask = self.former_mask;
        move || _ = change_mask(libc::SIG_SETMASK, &mask)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Whether a signal that asks us to end has arrived, whether or not it has been taken.
pub fn told_to_end() -> bool {
    let mut pending = signal_set([]);
    // SAFETY: the set is initialised.
    let waits = unsafe {
        libc::sigpending(&mut pending) == 0
            && ENDING.iter().any(|&signal| libc::sigismember(&pending, signal) == 1 && is_ending(signal))
    };
    waits || ENDING_SEEN.load(Relaxed)
}

/// Ends this process by the signal that ended the command.
pub fn die_of(signal: c_int) -> ExitCode {
    // The command's core dump is the one that matters.
    let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
    change_mask(libc::SIG_UNBLOCK, &signal_set([signal]));
    // SAFETY: `raise` has no preconditions.
    unsafe { libc::raise(signal) };
    ExitCode::from(128 + signal as u8)
}
