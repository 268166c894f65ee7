// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Reads another process's memory.
//!
//! A read of a send ring or a doorbell would reach the device, and a stale or damaged pointer may lead anywhere. The
//! kernel itself rules that out: `process_vm_readv` refuses device memory and mappings that are not readable, and
//! `/proc/PID/mem` refuses the device memory of an RDMA device.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;

use efa_abi::records;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

/// The most that one look reads.
const BUDGET: u64 = 1 << 30;

/// A type that can be copied out of another process.
///
/// # Safety
/// Any bytes are a valid value of it.
pub unsafe trait Plain {}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: integers have no invalid values, and these structs are made of integers alone.
        unsafe impl Plain for $type {}
    )*};
}

plain!(u32, u64, [u64; 3], records::List, records::Root, records::Context, records::Qp);
plain!(records::Cq, records::SubCq, records::Counter, libc::Elf64_Ehdr, libc::Elf64_Phdr);

/// The address space of a process, for one look.
pub struct Memory {
    /// The id of one of its live threads.
    thread: i32,
    budget: Cell<Option<u64>>,
}

impl Memory {
    /// Reads through this thread of the process.
    pub fn new(thread: i32) -> Self {
        Self { thread, budget: Cell::new(Some(BUDGET)) }
    }

    /// Copies one value.
    pub fn value<T: Plain>(&self, address: u64) -> Option<T> {
        let bytes = self.bytes(address, size_of::<T>() as u64).ok()?;
        // SAFETY: there are as many bytes as a `T` has, and any bytes are a valid `T`.
        Some(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
    }

    /// Copies a range, all of it or nothing.
    pub fn bytes(&self, address: u64, length: u64) -> io::Result<Vec<u8>> {
        let bytes = self.up_to(address, length)?;
        if bytes.len() as u64 == length { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    /// Copies a range as far as it is mapped.
    pub fn up_to(&self, address: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = self.buffer(length)?;
        let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
        let copied = process_vm_readv(Pid::from_raw(self.thread), &mut [IoSliceMut::new(&mut bytes)], &[remote])?;
        bytes.truncate(copied);
        Ok(bytes)
    }

    /// Whether a read has failed because the look had read too much.
    pub fn is_exhausted(&self) -> bool {
        self.budget.get().is_none()
    }

    /// Copies a receive ring, which is ordinary memory that the provider maps for writing only. That fails on a
    /// kernel built with `CONFIG_PROC_MEM_FORCE_PTRACE`, which allows it only to a debugger that has attached.
    pub fn receive_ring(&self, address: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = self.buffer(length)?;
        File::open(format!("/proc/{}/mem", self.thread))?.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    fn buffer(&self, length: u64) -> io::Result<Vec<u8>> {
        self.budget.set(self.budget.get().and_then(|left| left.checked_sub(length)));
        if self.is_exhausted() { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(vec![0; length as usize]) }
    }
}

/// The 64-bit words of a copy.
pub fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.chunks_exact(8).filter_map(|word| Some(u64::from_ne_bytes(word.try_into().ok()?)))
}
