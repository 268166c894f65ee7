// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Which paths belong to the simulated devices, and where they really are.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use efa_sim_kernel::Errno;
use efa_sim_kernel::identity::DeviceIndex;
use efa_sim_kernel::protocol::{ALLOWED_NODES_FILE, Call, LONGEST_FOLDER};
use efa_sim_model::fabric::MAX_DEVICES;

use crate::client::ask;
use crate::explain::{self, Obstacle};
use crate::settings::settings;

/// The paths that start with one of these have stand-ins. That also hides the machine's own RDMA devices.
const PREFIXES: [&[u8]; 4] =
    [b"/sys/class/infiniband", b"/dev/infiniband", b"/sys/bus/pci/devices/0efa:", b"/sys/devices/pci0efa:"];

/// The stand-in for this folder lists the machine's own devices too.
const PCI_DEVICES: &[u8] = b"/sys/bus/pci/devices";

/// The paths that start with one of these have stand-ins only on an instance type. Beside each is a
/// folder that the host has if they do.
const INSTANCE_PREFIXES: [(&[u8], &[u8]); 7] = [
    (b"/sys/bus/pci/", DMI),
    (b"/sys/class/pci_bus", DMI),
    (b"/sys/devices/pci", DMI),
    (b"/sys/class/dmi", DMI),
    (DMI, DMI),
    (b"/sys/bus/node", NODES),
    (NODES, NODES),
];
const DMI: &[u8] = b"/sys/devices/virtual/dmi";
const NODES: &[u8] = b"/sys/devices/system/node";

const COUNTERS: &[u8] = b"hw_counters";
const ROOM: usize = LONGEST_FOLDER + 256;

fn has_stand_in(path: &[u8]) -> bool {
    PREFIXES.iter().any(|prefix| path.starts_with(prefix))
        || matches!(path.strip_prefix(PCI_DEVICES), Some(b"" | b"/"))
        || INSTANCE_PREFIXES.iter().any(|&(prefix, sign)| path.starts_with(prefix) && host_has(sign))
}

/// Whether this is a cgroup's list of NUMA nodes, and the nodes are made up. hwloc drops those that the list lacks.
fn lists_made_up_nodes(path: &[u8]) -> bool {
    let is_list = path.ends_with(b"/cpuset.mems") || path.ends_with(b"/cpuset.mems.effective");
    is_list && path.starts_with(b"/sys/fs/cgroup/") && host_has(NODES)
}

/// Whether a path exists in the host's folder. It is kept out of line so that only its own callers pay for the buffer.
#[inline(never)]
fn host_has(path: &[u8]) -> bool {
    let mut buffer = PathBuffer::new();
    let path = settings().folder.and_then(|folder| buffer.join(&[folder.to_bytes(), path]));
    path.is_some_and(|path| rustix::fs::access(path, rustix::fs::Access::EXISTS).is_ok())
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
        if bytes.split(|&byte| byte == b'/').any(|part| part == COUNTERS)
            && matches!(ask(Call::ReadCounters, 0, [0; 2]), Err(Errno::NOSPC))
        {
            // No file has the empty name, so the call fails rather than give a stale or empty value.
            explain::once(Obstacle::CountersUnwritten, Errno::NOSPC);
            return c"".as_ptr();
        }
        let [slash, stand_in] = if has_stand_in(bytes) {
            [b"", bytes]
        } else if lists_made_up_nodes(bytes) {
            [b"/", ALLOWED_NODES_FILE.as_bytes()]
        } else {
            return path;
        };
        let moved = settings().folder.and_then(|folder| self.join(&[folder.to_bytes(), slash, stand_in]));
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
