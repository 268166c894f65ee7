//! The programs' memory, as the kernel and the NIC reach it.
//!
//! Every access is a system call that can fail, so no address that a program names can crash the
//! device.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::fs::{Mode, OFlags};
use zerocopy::{FromBytes, IntoBytes};

use crate::{Errno, Result, maps};

/// A process that uses the devices.
pub struct Process {
    pub(crate) pid: i32,
    /// Cleared at exit, after which the pid may be somebody else's.
    pub(crate) alive: Cell<bool>,
}

impl Process {
    pub fn new(pid: i32) -> Self {
        Self {
            pid,
            alive: Cell::new(true),
        }
    }

    pub fn read_value<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    #[allow(unsafe_code)]
    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: `bytes` is writable for its length.
        unsafe {
            self.transfer(
                libc::SYS_process_vm_readv,
                bytes.as_mut_ptr(),
                address,
                bytes.len(),
            )
        }
    }

    #[allow(unsafe_code)]
    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: `bytes` is readable for its length, and this call only reads it.
        unsafe {
            self.transfer(
                libc::SYS_process_vm_writev,
                bytes.as_ptr().cast_mut(),
                address,
                bytes.len(),
            )
        }
    }

    /// # Safety
    /// `ours` must be valid for `length` bytes in the direction that `call` copies.
    #[allow(unsafe_code)]
    unsafe fn transfer(
        &self,
        call: libc::c_long,
        ours: *mut u8,
        address: u64,
        length: usize,
    ) -> Result<()> {
        if !self.alive.get() {
            return Err(Errno::SRCH);
        }
        if length == 0 {
            return Ok(());
        }
        let theirs = address as *mut u8;
        let [local, remote] = [ours, theirs].map(|base| libc::iovec {
            iov_base: base.cast(),
            iov_len: length,
        });
        // SAFETY: the caller vouches for `local`, and the kernel checks `remote`.
        let copied =
            unsafe { libc::syscall(call, self.pid, &local, 1_usize, &remote, 1_usize, 0_usize) };
        if copied >= 0 {
            return if copied as usize == length {
                Ok(())
            } else {
                Err(Errno::FAULT)
            };
        }
        let errno = Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::FAULT);
        if errno != Errno::NOSYS || self.pid != std::process::id() as i32 {
            return Err(errno);
        }
        // qemu-user lacks these calls, but a kernel inside the program can do without them.
        if theirs.is_null() {
            return Err(Errno::FAULT);
        }
        let (from, to) = if call == libc::SYS_process_vm_readv {
            (theirs, ours)
        } else {
            (ours, theirs)
        };
        // SAFETY: the caller vouches for `ours`, and the program for the buffer that it named.
        unsafe { std::ptr::copy(from, to, length) };
        Ok(())
    }

    pub(crate) fn descriptor_path(&self, descriptor: i32) -> String {
        format!("/proc/{}/fd/{descriptor}", self.pid)
    }
}

/// Memory that a program has handed to the device.
#[derive(Clone)]
pub struct Window {
    backing: Backing,
    start: u64,
    length: u64,
}

#[derive(Clone)]
enum Backing {
    Process(Rc<Process>),
    /// A memfd, standing in for a dmabuf.
    File(Rc<OwnedFd>),
}

impl Window {
    pub fn pin(process: &Rc<Process>, start: u64, length: u64, write: bool) -> Result<Self> {
        let end = start.checked_add(length).ok_or(Errno::INVAL)?;
        maps::check_pinnable(process.pid, start..end, write)?;
        Ok(Self {
            backing: Backing::Process(Rc::clone(process)),
            start,
            length,
        })
    }

    pub fn dmabuf(process: &Process, descriptor: i32, start: u64, length: u64) -> Result<Self> {
        let path = process.descriptor_path(descriptor);
        let target = rustix::fs::readlink(&path, Vec::new()).map_err(|_| Errno::BADF)?;
        if !target.as_bytes().starts_with(b"/memfd:") {
            return Err(Errno::INVAL);
        }
        let file = rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
        let size = rustix::fs::fstat(&file)?.st_size as u64;
        if start.checked_add(length).is_none_or(|end| end > size) {
            return Err(Errno::INVAL);
        }
        Ok(Self {
            backing: Backing::File(Rc::new(file)),
            start,
            length,
        })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn part(&self, offset: u64, length: u64) -> Option<Self> {
        let start = self.locate(offset, length).ok()?;
        Some(Self {
            backing: self.backing.clone(),
            start,
            length,
        })
    }

    fn locate(&self, offset: u64, length: u64) -> Result<u64> {
        match offset.checked_add(length) {
            Some(end) if end <= self.length => Ok(self.start + offset),
            _ => Err(Errno::RANGE),
        }
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let (at, length) = (self.locate(offset, bytes.len() as u64)?, bytes.len());
        match &self.backing {
            Backing::Process(process) => process.read(at, bytes),
            Backing::File(file) => whole(rustix::io::pread(file, bytes, at)?, length),
        }
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let at = self.locate(offset, bytes.len() as u64)?;
        match &self.backing {
            Backing::Process(process) => process.write(at, bytes),
            Backing::File(file) => whole(rustix::io::pwrite(file, bytes, at)?, bytes.len()),
        }
    }
}

fn whole(copied: usize, wanted: usize) -> Result<()> {
    if copied == wanted {
        Ok(())
    } else {
        Err(Errno::FAULT)
    }
}
