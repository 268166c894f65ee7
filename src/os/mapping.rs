// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Mappings of the device file. The kernel names each by a key, which is its offset in the file.

use core::ffi::c_int;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use efa_core::hw::{DeviceMemory, Doorbell, Readable, Writable};

use super::errno;
use crate::error::{Error, Result};

fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// The length to map for `len` bytes that start `offset` bytes into a page. The kernel accepts no other.
fn mapping_length(offset: u32, len: u64, page: usize) -> Result<usize> {
    let start = offset as usize;
    if start >= page {
        return Err(Error::bad_reply("the kernel gave an impossible offset inside a page", offset.into()));
    }
    (len as usize)
        .checked_add(start)
        .and_then(|end| end.checked_next_multiple_of(page))
        .ok_or(Error::bad_reply("the kernel gave an impossible mapping size", len as i64))
}

/// The descriptor of an open device, from which rings and doorbells are mapped.
///
/// # Invariants
/// The file is open during `'a`. Whatever it lets us map stays accessible until it is unmapped, and is
/// memory that Rust does not otherwise use.
#[derive(Clone, Copy)]
pub struct DeviceFile<'a>(c_int, PhantomData<&'a ()>);

impl DeviceFile<'_> {
    /// Names the file.
    ///
    /// # Safety
    /// `fd` is the uverbs file of a context, and stays open for as long as the result lives.
    pub unsafe fn new(fd: c_int) -> Self {
        Self(fd, PhantomData)
    }

    /// Maps the `len` bytes at `key`, which the device writes.
    pub fn map_readable(self, key: u64, len: u64) -> Result<DeviceMemory<Readable>> {
        self.map(key, 0, len, libc::PROT_READ)
    }

    /// Maps `len` bytes that start `offset` bytes into the page at `key`, which the device reads.
    pub fn map_writable(self, key: u64, offset: u32, len: u64) -> Result<DeviceMemory<Writable>> {
        self.map(key, offset, len, libc::PROT_WRITE)
    }

    /// Maps the register that lies `offset` bytes into the page at `key`.
    pub fn map_doorbell(self, key: u64, offset: u32) -> Result<Doorbell> {
        Ok(Doorbell::new(self.map_writable(key, offset, 4)?)?)
    }

    /// `protection` allows the `Access`.
    fn map<Access>(self, key: u64, offset: u32, len: u64, protection: c_int) -> Result<DeviceMemory<Access>> {
        let length = mapping_length(offset, len, page_size())?;
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let base = unsafe { libc::mmap(ptr::null_mut(), length, protection, libc::MAP_SHARED, self.0, key as i64) };
        let start = NonNull::new(base.wrapping_byte_add(offset as usize).cast()).filter(|_| base != libc::MAP_FAILED);
        let start = start.ok_or_else(|| Error::failed("mmap of a ring or doorbell", errno()))?;
        // SAFETY: by the invariant the memory stays accessible until `unmap`, and nothing else knows of the mapping.
        Ok(unsafe { DeviceMemory::new(start, len as usize, Some(unmap)) })
    }
}

/// # Safety
/// `start` and `len` are those of one [`DeviceFile::map`], whose memory is not used again.
unsafe fn unmap(start: NonNull<u8>, len: usize) {
    let page = page_size();
    let offset = start.addr().get() & (page - 1);
    // SAFETY: these are the pages that `map` mapped, and the caller uses them no more.
    unsafe { libc::munmap(start.as_ptr().byte_sub(offset).cast(), (offset + len).next_multiple_of(page)) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_follow_the_page_size() {
        assert_eq!(mapping_length(0, 4096, 4096), Ok(4096));
        assert_eq!(mapping_length(64, 4096, 4096), Ok(8192));
        assert_eq!(mapping_length(64, 4096, 65536), Ok(65536));
        assert_eq!(mapping_length(65532, 4, 65536), Ok(65536));
        assert_eq!(mapping_length(8192, 65536, 65536), Ok(131072));
    }

    #[test]
    fn impossible_replies_are_refused() {
        for (offset, len) in [(4096, 4), (u32::MAX, 4), (4, u64::MAX), (0, u64::MAX)] {
            assert_eq!(mapping_length(offset, len, 4096).unwrap_err().errno(), libc::EPROTO);
        }
    }
}
