// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One host's namespaces: making them, going into them, and killing what runs there.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags, Stat, fstat, statat};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{self, Signal};
use rustix::thread::{self, CapabilitySet, UnshareFlags};

/// The names of the kinds in `/proc/PID/ns`. The user namespace owns the others, and is the same for every host.
const KINDS: [&str; 5] = ["user", "net", "uts", "ipc", "mnt"];

/// What it takes to move from one host to another.
const TO_MOVE: CapabilitySet = CapabilitySet::SYS_ADMIN.union(CapabilitySet::SYS_CHROOT);

/// A namespace of each of the `KINDS`.
pub struct Namespaces([OwnedFd; KINDS.len()]);

impl Namespaces {
    /// Gives this process the right to make namespaces. Unless it is the machine's administrator, it
    /// moves to a new user namespace, in which it keeps its user id.
    pub fn gain_rights() -> io::Result<()> {
        let (user, group) = (process::geteuid(), process::getegid());
        if user.is_root() && thread::capabilities(None)?.effective.contains(TO_MOVE | CapabilitySet::NET_ADMIN) {
            return Ok(());
        }
        unshare(UnshareFlags::NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{0} {0} 1", user.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("{0} {0} 1", group.as_raw()))
    }

    /// Moves this process to new namespaces.
    pub fn create() -> io::Result<Self> {
        unshare(UnshareFlags::NEWNET | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC | UnshareFlags::NEWNS)?;
        // Without this, the machine would get our mounts too.
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        let files = KINDS.iter().map(|kind| Ok(File::open(format!("/proc/self/ns/{kind}"))?.into()));
        Ok(Self::from_descriptors(files.collect::<io::Result<_>>()?).expect("there is one of each kind"))
    }

    /// What to send to a process that is to `enter`.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.0.iter().map(AsFd::as_fd).collect()
    }

    /// The namespaces that these `descriptors` stand for, if they have all come.
    pub fn from_descriptors(descriptors: Vec<OwnedFd>) -> Option<Self> {
        descriptors.try_into().ok().map(Self)
    }

    /// The network namespace.
    pub fn network(&self) -> BorrowedFd<'_> {
        self.0[1].as_fd()
    }

    /// Moves this process there. What it starts can move on to another host, as `efa-sim ssh` must.
    pub fn enter(&self) -> Result<()> {
        let path = std::env::current_dir();
        let folder = rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        for (kind, namespace) in KINDS.iter().zip(&self.0) {
            if !is_same(&rustix::fs::stat(format!("/proc/self/ns/{kind}"))?, namespace) {
                thread::move_into_link_name_space(namespace.as_fd(), None)
                    .with_context(|| format!("cannot enter the host's {kind} namespace"))?;
            }
        }
        // Linux has moved us to `/`. A folder that has no path here, as in `/dev/shm`, can still be worked in.
        if path.and_then(std::env::set_current_dir).is_err() {
            let _ = folder.and_then(process::fchdir);
        }
        if !process::geteuid().is_root() {
            let mut sets = thread::capabilities(None)?;
            sets.inheritable |= TO_MOVE;
            thread::set_capabilities(None, sets)?;
            TO_MOVE.iter().try_for_each(|capability| thread::configure_capability_in_ambient_set(capability, true))?;
        }
        Ok(())
    }

    /// Takes this process out of the reach of `kill_processes`, so that it can report how its command ended.
    pub fn step_aside() {
        // If this fails, the command still runs, and a dying host only takes us with it.
        let _ = unshare(UnshareFlags::NEWUTS);
    }

    /// Sends SIGKILL to every process that has this host's name, whoever started it.
    pub fn kill_processes(&self) {
        let mut killed = BTreeSet::new();
        // A process may fork while we read the list, but not once it has been killed.
        loop {
            let before = killed.len();
            for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
                // The folder's descriptor serves as a pidfd, so the signal cannot hit another process.
                let Ok(folder) = rustix::fs::open(entry.path(), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
                else {
                    continue;
                };
                let is_here = statat(&folder, "ns/uts", AtFlags::empty()).is_ok_and(|its| is_same(&its, &self.0[2]));
                if is_here && process::pidfd_send_signal(&folder, Signal::KILL).is_ok() {
                    killed.insert(entry.file_name());
                }
            }
            if killed.len() == before {
                break;
            }
        }
    }
}

fn is_same(one: &Stat, other: &OwnedFd) -> bool {
    fstat(other).is_ok_and(|other| (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino))
}

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only `UnshareFlags::FILES` can invalidate a descriptor, and no caller passes it.
    Ok(unsafe { thread::unshare_unsafe(flags) }?)
}
