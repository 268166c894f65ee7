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

/// The most that one look reads. The rings of all the CQs that a NIC allows are less.
const BUDGET: u64 = 1 << 30;

/// A type that can be copied out of another process.
///
/// # Safety
/// Any bytes are a valid value of it.
pub unsafe trait Plain {}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: integers have no invalid values, and the records are made of integers alone.
        unsafe impl Plain for $type {}
    )*};
}

plain!(u32, u64, records::List, records::Root, records::Context, records::Qp);
plain!(records::Cq, records::SubCq, records::Counter);

/// The address space of a process, for one look.
pub struct Memory {
    /// The id of one of its live threads.
    thread: i32,
    budget: Cell<u64>,
}

impl Memory {
    /// Reads through this thread of the process.
    pub fn new(thread: i32) -> Self {
        Self { thread, budget: Cell::new(BUDGET) }
    }

    /// Copies one value.
    pub fn value<T: Plain>(&self, address: u64) -> Option<T> {
        let bytes = self.bytes(address, size_of::<T>() as u64).ok()?;
        // SAFETY: there are as many bytes as a `T` has, and any bytes are a valid `T`.
        Some(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
    }

    /// Copies a range, all of it or nothing.
    pub fn bytes(&self, address: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = self.buffer(length)?;
        let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
        let copied = process_vm_readv(Pid::from_raw(self.thread), &mut [IoSliceMut::new(&mut bytes)], &[remote])?;
        if copied == remote.len { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    /// Copies a receive ring, which is ordinary memory that the provider maps for writing only. That fails on a
    /// kernel built with `CONFIG_PROC_MEM_FORCE_PTRACE`, which allows it only to a debugger that has attached.
    pub fn receive_ring(&self, address: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = self.buffer(length)?;
        File::open(format!("/proc/{}/mem", self.thread))?.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    fn buffer(&self, length: u64) -> io::Result<Vec<u8>> {
        self.budget.set(self.budget.get().checked_sub(length).ok_or(io::ErrorKind::OutOfMemory)?);
        Ok(vec![0; length as usize])
    }
}
