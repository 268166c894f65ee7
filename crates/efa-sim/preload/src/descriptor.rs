// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Recognising the descriptor of an open device.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use efa_sim_kernel::identity::DeviceIndex;

/// The device that a file with this status is a context of, if it is one.
pub fn identify(mode: u32, unlinked: bool, size: i64) -> Option<DeviceIndex> {
    DeviceIndex::from_context_file_size(size as u64).filter(|_| unlinked && mode & libc::S_IFMT == libc::S_IFREG)
}

/// The number by which the kernel knows the open device behind a descriptor, if that is what it is.
pub fn context_of(descriptor: c_int) -> Option<u64> {
    if descriptor < 0 {
        return None;
    }
    // SAFETY: the descriptor is only passed to the kernel, which checks it.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(descriptor) }).ok()?;
    identify(status.st_mode, status.st_nlink == 0, status.st_size).map(|_| status.st_ino)
}
