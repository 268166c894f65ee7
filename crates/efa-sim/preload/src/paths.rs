// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Which paths belong to the simulated devices, and where they really are.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use efa_sim_kernel::identity::DeviceIndex;
use efa_sim_kernel::protocol::{Call, LONGEST_FOLDER};
use efa_sim_model::fabric::MAX_DEVICES;

use crate::client::ask;
use crate::settings::settings;

/// The paths that start with one of these have stand-ins. That also hides the machine's own RDMA devices.
const PREFIXES: [&[u8]; 4] =
    [b"/sys/class/infiniband", b"/dev/infiniband", b"/sys/bus/pci/devices/0efa:", b"/sys/devices/pci0efa:"];

/// The stand-in for this folder lists the machine's own devices too.
const PCI_DEVICES: &[u8] = b"/sys/bus/pci/devices";
const COUNTERS: &[u8] = b"hw_counters";
const ROOM: usize = LONGEST_FOLDER + 256;

fn has_stand_in(path: &[u8]) -> bool {
    PREFIXES.iter().any(|prefix| path.starts_with(prefix)) || matches!(path.strip_prefix(PCI_DEVICES), Some(b"" | b"/"))
}

/// A path built on the stack, since `open` may be called where `malloc` may not.
pub struct PathBuffer([MaybeUninit<u8>; ROOM]);

impl PathBuffer {
    /// Room for one path.
    pub fn new() -> Self {
        Self([MaybeUninit::uninit(); ROOM])
    }

    fn join(&mut self, parts: &[&[u8]]) -> Option<&CStr> {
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
        // The path may be relative to a device's folder. A needless update does no harm.
        if bytes.split(|&byte| byte == b'/').any(|part| part == COUNTERS) {
            let _ = ask(Call::ReadCounters, 0, [0; 2]);
        }
        if !has_stand_in(bytes) {
            return path;
        }
        let moved = settings().folder.and_then(|folder| self.join(&[folder.to_bytes(), bytes]));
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
    settings().folder?;
    std::str::from_utf8(index).ok()?.parse().ok().filter(|&index| index < MAX_DEVICES).map(DeviceIndex)
}

/// Takes the run's folder off the front of a resolved path, in place.
///
/// # Safety
/// `path` must be null or a writable C string.
pub unsafe fn hide_folder(path: *mut c_char) {
    let Some(folder) = settings().folder else {
        return;
    };
    // SAFETY: passed on from the caller.
    let rest = unsafe { bytes(path) }.strip_prefix(folder.to_bytes());
    if let Some(length) = rest.filter(|rest| has_stand_in(rest)).map(<[u8]>::len) {
        // SAFETY: the tail and its terminator move within the one string.
        unsafe { std::ptr::copy(path.add(folder.count_bytes()), path, length + 1) };
    }
}
