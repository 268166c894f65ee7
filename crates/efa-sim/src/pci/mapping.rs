// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A file's pages, shared with a guest that may change them at any moment.

use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use efa_sim_model::memory::{Memory, MemoryError};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

/// A shared mapping, whose addresses count from its start.
///
/// # Invariants
/// `start` is a mapping of `length` bytes that this value owns, and that lay inside the file when it
/// was made. It is readable, and writable if `writable` is set. No Rust reference to its bytes exists,
/// other than as atomics.
pub struct Mapping {
    start: *mut u8,
    length: usize,
    writable: bool,
}

impl Mapping {
    /// Maps `length` bytes of `file`, starting at `offset`.
    pub fn new(file: impl AsFd, offset: u64, length: u64, writable: bool) -> Result<Self, Errno> {
        // An access beyond the end of a file would kill this process.
        let size = rustix::fs::fstat(&file)?.st_size as u64;
        if offset.checked_add(length).is_none_or(|end| end > size) {
            return Err(Errno::INVAL);
        }
        let rights = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let length = length as usize;
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), length, rights, MapFlags::SHARED, file, offset)? };
        Ok(Self { start: start.cast(), length, writable })
    }

    /// Where the range starts in this process, if all of it lies inside the mapping.
    fn locate(&self, address: u64, length: usize) -> Result<*mut u8, MemoryError> {
        match address.checked_add(length as u64) {
            Some(end) if end <= self.length as u64 => Ok(self.start.wrapping_add(address as usize)),
            _ => Err(MemoryError::Unmapped),
        }
    }
}

impl Memory for Mapping {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), MemoryError> {
        let from = self.locate(address, bytes.len())?;
        // SAFETY: `locate` found the range inside the mapping, which `bytes` cannot be part of.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) };
        fence(Acquire);
        Ok(())
    }

    /// Writes become visible in order, and an aligned one of 4 or 8 bytes is never seen half done.
    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), MemoryError> {
        let to = self.locate(address, bytes.len())?;
        if !self.writable {
            return Err(MemoryError::Unmapped);
        }
        fence(Release);
        // SAFETY: `locate` found the range inside the mapping, which is writable and which `bytes`
        // cannot be part of. Each atomic's alignment is tested beside it.
        unsafe {
            match (bytes.try_into(), bytes.try_into()) {
                (Ok(word), _) if to.addr() % 4 == 0 => {
                    AtomicU32::from_ptr(to.cast()).store(u32::from_ne_bytes(word), Release)
                }
                (_, Ok(word)) if to.addr() % 8 == 0 => {
                    AtomicU64::from_ptr(to.cast()).store(u64::from_ne_bytes(word), Release)
                }
                _ => ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()),
            }
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and no pointer into it outlives a call of its methods.
        let _ = unsafe { mm::munmap(self.start.cast(), self.length) };
    }
}
