// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Where `efa-doctor inspect` finds the devices whose rings this crate drives, since no provider sees that traffic.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use efa_abi::records::{EFA_RS_FILE, Root};
use efa_abi::registry::Registry;

/// A reader searches only small mappings, which a program's own data may not be. So the root has one of its own, with a
/// name. If that cannot be made, the program works all the same, unseen.
fn root() -> Option<&'static Root> {
    static ROOT: OnceLock<Option<&Root>> = OnceLock::new();
    // SAFETY: the descriptor is new. So is the mapping, which is aligned, has room for a root, and is never removed.
    *ROOT.get_or_init(|| unsafe {
        let fd = libc::memfd_create(EFA_RS_FILE.as_ptr(), libc::MFD_CLOEXEC);
        let file = (fd >= 0).then(|| File::from_raw_fd(fd))?;
        file.set_len(size_of::<Root>() as u64).ok()?;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let start = libc::mmap(ptr::null_mut(), size_of::<Root>(), protection, libc::MAP_PRIVATE, file.as_raw_fd(), 0);
        let root = (start != libc::MAP_FAILED).then_some(start.cast::<Root>())?;
        root.write(Root::new(env!("CARGO_PKG_VERSION")));
        Some(&*root)
    })
}

/// A device's lists, which are shown while this lives.
pub struct Listing(pub Box<Registry>);

impl Listing {
    /// `device_name` is the address of the name in the `ibv_device`.
    pub fn new(device_name: usize) -> Self {
        let registry = Box::new(Registry::new(device_name as u64));
        root().inspect(|root| registry.show(root));
        Self(registry)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        root().inspect(|root| self.0.hide(root));
    }
}

/// Counts an endpoint that is on no list, so that a reader does not take the lists for all that the process has.
pub struct Unlisted(());

impl Unlisted {
    pub fn new() -> Self {
        root().map(|root| root.unlisted.fetch_add(1, SeqCst));
        Self(())
    }
}

impl Drop for Unlisted {
    fn drop(&mut self) {
        root().map(|root| root.unlisted.fetch_sub(1, SeqCst));
    }
}
