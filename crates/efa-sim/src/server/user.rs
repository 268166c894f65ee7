// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A process that has used a device.

use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;

use efa_sim_kernel::maps::{self, Mapping};
use efa_sim_kernel::{Errno, Process};
use efa_sim_model::fabric::HostId;
use rustix::pipe::{self, PipeFlags};
use rustix::process::{self, Pid, PidfdFlags, Signal};

/// The server's hold on such a process.
pub struct User {
    pub process: Rc<Process>,
    pub host: HostId,
    pub job: u64,
    /// Readable once the process has ended.
    pub pidfd: OwnedFd,
    /// The files that it had mapped when it last introduced itself, if its addresses are the ones
    /// that we see. Under an emulator they need not be.
    pub mappings: Option<Vec<Mapping>>,
    _lifeline: [OwnedFd; 2],
}

impl User {
    /// Takes charge of a process, which is killed if it outlives this.
    pub fn new(pid: Pid, host: HostId, job: u64) -> Result<Self, Errno> {
        let pidfd = process::pidfd_open(pid, PidfdFlags::empty())?;
        let number = pid.as_raw_nonzero().get();
        let process = Process::new(number, format!("/proc/{}", number_in_proc(&pidfd).unwrap_or(number)));
        Ok(Self { process, host, job, pidfd, mappings: None, _lifeline: lifeline(number)? })
    }

    /// Sends it SIGKILL, which cannot hit another process that has taken its pid.
    pub fn kill(&self) {
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }
}

/// The number under which `/proc` shows a process. It is not the pid if `/proc` belongs to an outer
/// PID namespace, as after `unshare --pid --fork`.
fn number_in_proc(pidfd: &OwnedFd) -> Option<i32> {
    let text = maps::read_file(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
    std::str::from_utf8(&text).ok()?.lines().find_map(|line| line.strip_prefix("Pid:")?.trim().parse().ok())
}

/// A pipe whose closing kills a process, even when the closing is that of our own death by SIGKILL.
/// Without it the process would poll a dead device for ever. Whichever end closes first, Linux
/// signals the owner of the other.
fn lifeline(pid: i32) -> Result<[OwnedFd; 2], Errno> {
    const F_SETSIG: libc::c_int = 10;
    let ends: [OwnedFd; 2] = pipe::pipe_with(PipeFlags::CLOEXEC)?.into();
    for end in &ends {
        for (command, argument) in [(libc::F_SETOWN, pid), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)] {
            // SAFETY: the descriptor is open, and each of these commands takes an integer.
            unsafe { libc::fcntl(end.as_raw_fd(), command, argument) };
        }
    }
    Ok(ends)
}
