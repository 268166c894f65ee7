//! The command: starting it, passing signals on to it, and ending as it ended.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use libc::c_int;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};

const PASSED_ON: [c_int; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM];

fn signal_set(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

pub struct Signals {
    file: OwnedFd,
    /// What the command is to start with.
    former_mask: libc::sigset_t,
}

/// Turns the signals that concern us into events on a descriptor.
pub fn catch_signals() -> io::Result<Signals> {
    let set = signal_set(PASSED_ON.into_iter().chain([libc::SIGCHLD]));
    let mut former_mask = signal_set([]);
    // SAFETY: the sets are initialised, and a new descriptor is ours to own.
    unsafe {
        // Were it ignored, the command's status would be thrown away.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_BLOCK, &set, &mut former_mask);
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(Signals { file: OwnedFd::from_raw_fd(descriptor), former_mask }),
        }
    }
}

pub struct Child {
    pid: Pid,
    signals: OwnedFd,
}

impl Child {
    pub fn spawn(mut command: Command, Signals { file, former_mask }: Signals) -> io::Result<Self> {
        // Orphans stay our descendants, whose memory Yama lets us reach. Emulators may refuse.
        let _ = process::set_child_subreaper(Some(process::getpid()));
        let prepare = move || {
            // SAFETY: the set is initialised.
            unsafe { libc::sigprocmask(libc::SIG_SETMASK, &former_mask, std::ptr::null_mut()) };
            Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: `prepare` only makes system calls.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok(Self { pid: Pid::from_child(&child), signals: file })
    }

    /// Readable when `handle_signals` has work.
    pub fn events(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }

    /// Returns the command's status once it has ended.
    pub fn handle_signals(&self) -> Option<ExitStatus> {
        while let Some(signal) = self.next_signal() {
            let number = signal.ssi_signo as c_int;
            // A terminal signals the whole process group, so the command has those already.
            let from_terminal = signal.ssi_code == libc::SI_KERNEL && matches!(number, libc::SIGINT | libc::SIGQUIT);
            if let Some(signal) = Signal::from_named_raw(number).filter(|_| number != libc::SIGCHLD && !from_terminal) {
                let _ = process::kill_process(self.pid, signal);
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

    fn next_signal(&self) -> Option<libc::signalfd_siginfo> {
        let mut signal = MaybeUninit::<libc::signalfd_siginfo>::uninit();
        // SAFETY: the buffer has the size given, and a successful read fills it.
        unsafe {
            (libc::read(self.signals.as_raw_fd(), signal.as_mut_ptr().cast(), size_of_val(&signal)) > 0)
                .then(|| signal.assume_init())
        }
    }

    pub fn kill(&self) {
        let _ = process::kill_process(self.pid, Signal::KILL);
    }
}

/// Ends this process by the signal that ended the command.
pub fn die_of(signal: c_int) -> ExitCode {
    // The command's core dump is the one that matters.
    let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    // SAFETY: the set is initialised, and no handler is installed.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &signal_set([signal]), std::ptr::null_mut());
        libc::raise(signal);
    }
    ExitCode::from(128 + signal as u8)
}
