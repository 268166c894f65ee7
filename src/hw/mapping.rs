// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Mappings of the device file. The kernel names each by a key, which is its offset in the file.

use core::ffi::c_int;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use super::arch;
use crate::error::{Error, Result};

fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// The length to map for `len` bytes that start `offset` bytes into a page. The kernel accepts no other.
fn mapping_length(offset: u32, len: u64, alignment: usize, page: usize) -> Result<usize> {
    let start = offset as usize;
    if start >= page || start % alignment != 0 {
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

    /// Maps `len` bytes that start `offset` bytes into the page at `key`, for [`unmap`] to undo.
    pub(super) fn map<T>(self, key: u64, offset: u32, len: u64, protection: c_int) -> Result<NonNull<T>> {
        let length = mapping_length(offset, len, align_of::<T>(), page_size())?;
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        let base = unsafe { libc::mmap(ptr::null_mut(), length, protection, libc::MAP_SHARED, self.0, key as i64) };
        match NonNull::new(base.wrapping_byte_add(offset as usize).cast()) {
            Some(start) if base != libc::MAP_FAILED => Ok(start),
            // SAFETY: the location is this thread's own errno.
            _ => Err(Error::failed("mmap of a ring or doorbell", unsafe { *libc::__errno_location() })),
        }
    }
}

/// Undoes [`DeviceFile::map`].
///
/// # Safety
/// `start` and `len` are those of one [`DeviceFile::map`], whose memory is not used again.
#[inline(never)]
pub(super) unsafe fn unmap(start: NonNull<u8>, len: usize) {
    let page = page_size();
    let offset = start.addr().get() & (page - 1);
    // SAFETY: these are the pages that `map` mapped, and the caller uses them no more.
    unsafe { libc::munmap(start.as_ptr().byte_sub(offset).cast(), (offset + len).next_multiple_of(page)) };
}

/// A 32-bit register of the device.
///
/// # Invariants
/// The pointer is aligned, and inside a writable mapping that this owns.
pub struct Doorbell(NonNull<u32>);

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl Send for Doorbell {}
// SAFETY: the register is only written, with a single instruction that threads may race to run.
unsafe impl Sync for Doorbell {}

impl Doorbell {
    /// Maps the register that lies `offset` bytes into the page at `key`.
    pub fn map(file: DeviceFile, key: u64, offset: u32) -> Result<Self> {
        file.map(key, offset, size_of::<u32>() as u64, libc::PROT_WRITE).map(Self)
    }

    /// Writes the register. The caller issues the barrier that must come first.
    #[inline(always)]
    pub fn ring(&self, value: u32) {
        // SAFETY: by the invariant, the register is mapped and aligned.
        unsafe { arch::store_register(self.0.as_ptr(), value) }
    }

    /// Gives the register's address, for an application that rings it by itself.
    pub fn address(&self) -> *mut u32 {
        self.0.as_ptr()
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        // SAFETY: by the invariant, this is the mapping that `map` made.
        unsafe { unmap(self.0.cast(), size_of::<u32>()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_follow_the_page_size() {
        assert_eq!(mapping_length(0, 4096, 8, 4096), Ok(4096));
        assert_eq!(mapping_length(64, 4096, 8, 4096), Ok(8192));
        assert_eq!(mapping_length(64, 4096, 8, 65536), Ok(65536));
        assert_eq!(mapping_length(65532, 4, 4, 65536), Ok(65536));
        assert_eq!(mapping_length(8192, 65536, 8, 65536), Ok(131072));
    }

    #[test]
    fn impossible_replies_are_refused() {
        for (offset, len) in [(4096, 4), (u32::MAX, 4), (4094, 4), (4, u64::MAX), (0, u64::MAX)] {
            assert_eq!(mapping_length(offset, len, 4, 4096).unwrap_err().errno(), libc::EPROTO);
        }
    }
}
