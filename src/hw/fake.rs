// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A file in place of the device, for unit tests. The test reads and writes it as the device would.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;

use super::DeviceFile;

/// A file that stands in for a device, so that a test can read what is stored in its mappings.
pub struct FakeDevice(File);

impl FakeDevice {
    /// Keys are multiples of this, which is a whole number of pages everywhere.
    pub const REGION: u64 = 1 << 20;

    /// Makes a device whose memory is all zeroes.
    pub fn new() -> Self {
        // SAFETY: the name is a C string, and the descriptor is new.
        let file = unsafe {
            let fd = libc::memfd_create(c"fake-efa".as_ptr(), libc::MFD_CLOEXEC);
            assert!(fd >= 0);
            File::from_raw_fd(fd)
        };
        file.set_len(16 * Self::REGION).unwrap();
        Self(file)
    }

    /// The file, for mapping rings and doorbells.
    pub fn file(&self) -> DeviceFile<'_> {
        // SAFETY: the file is open while it is borrowed, and keeps its length. Only the test and the rings use it.
        unsafe { DeviceFile::new(self.fd()) }
    }

    /// The file's descriptor.
    pub fn fd(&self) -> i32 {
        self.0.as_raw_fd()
    }

    /// Reads the device's memory at the offset `at`.
    pub fn read<const N: usize>(&self, at: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.0.read_exact_at(&mut bytes, at).unwrap();
        bytes
    }

    /// Writes the device's memory at the offset `at`.
    pub fn write(&self, at: u64, bytes: &[u8]) {
        self.0.write_all_at(bytes, at).unwrap();
    }
}
