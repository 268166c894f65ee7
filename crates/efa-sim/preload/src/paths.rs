// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Which paths belong to the simulated devices, and where they really are.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use efa_sim_kernel::identity::DeviceIndex;
use efa_sim_model::fabric::MAX_DEVICES;

use crate::client;

/// The host's own RDMA devices are hidden along with these.
const PREFIXES: [&[u8]; 4] =
    [b"/sys/class/infiniband", b"/dev/infiniband", b"/sys/bus/pci/devices/0efa:", b"/sys/devices/pci0efa:"];

/// A path built on the stack, since `open` may be called where `malloc` may not.
pub struct PathBuffer([MaybeUninit<u8>; 512]);

impl PathBuffer {
    pub fn new() -> Self {
        Self([MaybeUninit::uninit(); 512])
    }

    pub fn join(&mut self, parts: &[&[u8]]) -> Option<&CStr> {
        let mut slots = self.0.iter_mut();
        for &byte in parts.iter().copied().flatten().chain(&[0]) {
            slots.next()?.write(byte);
        }
        // SAFETY: the buffer is initialised up to and including a zero byte.
        Some(unsafe { CStr::from_ptr(self.0.as_ptr().cast()) })
    }

    /// Returns the stand-in for `path`, or `path` if it has none.
    ///
    /// # Safety
    /// `path` must be null or a C string.
    pub unsafe fn redirect(&mut self, path: *const c_char) -> *const c_char {
        // SAFETY: passed on from the caller.
        let bytes = unsafe { bytes(path) };
        if !PREFIXES.iter().any(|prefix| bytes.starts_with(prefix)) {
            return path;
        }
        let moved = client::settings().folder.and_then(|folder| self.join(&[folder.to_bytes(), bytes]));
        moved.map_or(path, CStr::as_ptr)
    }
}

/// # Safety
/// `path` must be null or a C string that outlives the result.
unsafe fn bytes<'a>(path: *const c_char) -> &'a [u8] {
    if path.is_null() {
        return &[];
    }
    // SAFETY: passed on from the caller.
    unsafe { CStr::from_ptr(path) }.to_bytes()
}

/// The device whose node is at `path`.
///
/// # Safety
/// `path` must be null or a C string.
pub unsafe fn device_node(path: *const c_char) -> Option<DeviceIndex> {
    // SAFETY: passed on from the caller.
    let index = unsafe { bytes(path) }.strip_prefix(b"/dev/infiniband/uverbs")?;
    client::settings().folder?;
    std::str::from_utf8(index).ok()?.parse().ok().filter(|&index| index < MAX_DEVICES).map(DeviceIndex)
}

/// Takes the run's folder off the front of a resolved path, in place.
///
/// # Safety
/// `path` must be null or a writable C string.
pub unsafe fn hide_folder(path: *mut c_char) {
    let Some(folder) = client::settings().folder else {
        return;
    };
    // SAFETY: passed on from the caller.
    let rest = unsafe { bytes(path) }.strip_prefix(folder.to_bytes());
    if let Some(length) = rest.filter(|rest| PREFIXES.iter().any(|prefix| rest.starts_with(prefix))).map(<[u8]>::len) {
        // SAFETY: the tail and its terminator move within the one string.
        unsafe { std::ptr::copy(path.add(folder.count_bytes()), path, length + 1) };
    }
}
