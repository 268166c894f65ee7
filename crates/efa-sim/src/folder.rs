// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A cluster's private folder. It holds the control socket, and under `hosts` a folder for each host.

use std::ffi::CString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use efa_sim_kernel::protocol::{LONGEST_FOLDER, SOCKET_FILE, socket_address};
use rustix::fs::{FlockOperation, flock};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::control::CONTROL_FILE;

const TEMPORARY_PREFIX: &str = "efa-sim-run-";
const HOSTS: &str = "hosts";
const PRIVATE: u32 = 0o700;
/// The longest path of a cluster's folder that leaves room for any host's.
const LONGEST_ROOT: usize = LONGEST_FOLDER - 72;

/// The folder of a host of the cluster in `root`.
pub fn host_folder(root: &Path, host: &str) -> PathBuf {
    root.join(HOSTS).join(host)
}

/// A folder that this process serves a cluster in. Dropping it removes what was put there.
pub struct Folder {
    root: PathBuf,
    /// Whether the folder itself is ours to remove.
    is_new: bool,
    /// The socket of `ctl` and `run --join`.
    pub control: OwnedFd,
    /// Held while the cluster runs, which tells its folder from one that was left behind.
    _lock: File,
}

impl Folder {
    /// Makes a folder in `$TMPDIR`.
    pub fn temporary() -> Result<Self> {
        let parent = std::env::temp_dir().canonicalize().ok().filter(|path| path.as_os_str().len() < LONGEST_ROOT - 20);
        let parent = parent.unwrap_or_else(|| "/tmp".into());
        remove_stale(&parent);
        let mut builder = tempfile::Builder::new();
        let root = builder.prefix(TEMPORARY_PREFIX).permissions(Permissions::from_mode(PRIVATE)).tempdir_in(&parent);
        let root = root.with_context(|| format!("cannot make a folder in {}", parent.display()))?;
        let folder = Self::take(root.path(), true)?;
        let _ = root.keep();
        Ok(folder)
    }

    /// Makes the folder that a user has named, or takes over one of theirs that no cluster is using.
    pub fn claim(path: &Path) -> Result<Self> {
        let is_new = match DirBuilder::new().mode(PRIVATE).create(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
            result => result.map(|()| true).with_context(|| format!("cannot make {}", path.display()))?,
        };
        let folder = Self::take(path, is_new).inspect_err(|_| _ = is_new && fs::remove_dir(path).is_ok());
        folder.with_context(|| format!("cannot serve in {}", path.display()))
    }

    fn take(path: &Path, is_new: bool) -> Result<Self> {
        let root = path.canonicalize()?;
        ensure!(root.as_os_str().len() <= LONGEST_ROOT, "its path is longer than {LONGEST_ROOT} bytes");
        ensure!(root.is_dir(), "it is not a folder");
        let lock = File::open(&root)?;
        let status = lock.metadata()?;
        ensure!(is_ours(&status), "it belongs to another user");
        ensure!(try_lock(&lock), "a cluster is already running there");
        if status.mode() & 0o077 != 0 {
            let is_empty = fs::read_dir(&root)?.next().is_none();
            ensure!(is_empty, "it holds files, and other users can reach it; name a new folder, or `chmod 700` it");
            lock.set_permissions(Permissions::from_mode(PRIVATE))?;
        }
        if was_served(&root) {
            clear(&root);
        }
        for name in [HOSTS, CONTROL_FILE] {
            ensure!(root.join(name).symlink_metadata().is_err(), "it already has something called `{name}`");
        }
        let control = listen(&root, CONTROL_FILE, SocketType::STREAM).context("cannot make the control socket")?;
        Ok(Self { root, is_new, control, _lock: lock })
    }

    /// The folder's real path.
    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Makes a host's folder. Returns its path, and the socket that the host's programs connect to.
    pub fn add_host(&self, name: &str) -> io::Result<(PathBuf, OwnedFd)> {
        let folder = host_folder(&self.root, name);
        fs::create_dir_all(&folder)?;
        symlink(Path::new("../..").join(CONTROL_FILE), folder.join(CONTROL_FILE))?;
        let socket = listen(&folder, SOCKET_FILE, SocketType::SEQPACKET)?;
        Ok((folder, socket))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        clear(&self.root);
        if self.is_new {
            // This fails, and should, if the user has put files there.
            let _ = fs::remove_dir(&self.root);
        }
    }
}

fn listen(folder: &Path, name: &str, kind: SocketType) -> io::Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    let (address, _folder) = socket_address(&CString::new(folder.as_os_str().as_bytes())?, name)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 1024)?;
    Ok(socket)
}

fn is_ours(status: &fs::Metadata) -> bool {
    status.uid() == rustix::process::geteuid().as_raw()
}

fn try_lock(folder: &File) -> bool {
    flock(folder, FlockOperation::NonBlockingLockExclusive).is_ok()
}

/// The control socket is made first, once the lock is held, and is removed last.
fn was_served(root: &Path) -> bool {
    root.join(CONTROL_FILE).symlink_metadata().is_ok_and(|status| status.file_type().is_socket())
}

fn clear(root: &Path) {
    let _ = fs::remove_dir_all(root.join(HOSTS));
    let _ = fs::remove_file(root.join(CONTROL_FILE));
}

/// Removes this user's temporary folders whose runs were killed outright, and so could not.
fn remove_stale(parent: &Path) {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX)) {
        let path = entry.path();
        let ours = entry.metadata().is_ok_and(|status| status.is_dir() && is_ours(&status));
        if ours && was_served(&path) && File::open(&path).is_ok_and(|folder| try_lock(&folder)) {
            clear(&path);
            let _ = fs::remove_dir(&path);
        }
    }
}
