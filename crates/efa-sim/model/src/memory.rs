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
        Self { pid, alive: Cell::new(true) }
    }

    pub fn read_value<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.read_ranges(&[range(address, bytes.len())], bytes)
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.write_ranges(&[range(address, bytes.len())], bytes)
    }

    #[allow(unsafe_code)]
    fn read_ranges(&self, theirs: &[libc::iovec], bytes: &mut [u8]) -> Result<()> {
        // SAFETY: `bytes` is writable for its length.
        unsafe { self.transfer(libc::SYS_process_vm_readv, bytes.as_mut_ptr(), bytes.len(), theirs) }
    }

    #[allow(unsafe_code)]
    fn write_ranges(&self, theirs: &[libc::iovec], bytes: &[u8]) -> Result<()> {
        // SAFETY: `bytes` is readable for its length, and this call only reads it.
        unsafe { self.transfer(libc::SYS_process_vm_writev, bytes.as_ptr().cast_mut(), bytes.len(), theirs) }
    }

    /// # Safety
    /// `ours` must be valid for `length` bytes in the direction that `call` copies.
    #[allow(unsafe_code)]
    unsafe fn transfer(&self, call: libc::c_long, ours: *mut u8, length: usize, theirs: &[libc::iovec]) -> Result<()> {
        if !self.alive.get() {
            return Err(Errno::SRCH);
        }
        if length == 0 {
            return Ok(());
        }
        let local = range(ours as u64, length);
        // SAFETY: the caller vouches for `local`, and the kernel checks `theirs`.
        let copied = unsafe { libc::syscall(call, self.pid, &local, 1_usize, theirs.as_ptr(), theirs.len(), 0_usize) };
        if copied >= 0 {
            return whole(copied as usize, length);
        }
        let errno = Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::FAULT);
        if errno != Errno::NOSYS || self.pid != std::process::id() as i32 {
            return Err(errno);
        }
        // qemu-user lacks these calls, but a kernel inside the program can do without them.
        let theirs = match theirs {
            [only] if !only.iov_base.is_null() && only.iov_len == length => only.iov_base.cast(),
            _ => return Err(Errno::FAULT),
        };
        let (from, to) = if call == libc::SYS_process_vm_readv { (theirs, ours) } else { (ours, theirs) };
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
        Ok(Self { backing: Backing::Process(Rc::clone(process)), start, length })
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
        Ok(Self { backing: Backing::File(Rc::new(file)), start, length })
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn part(&self, offset: u64, length: u64) -> Option<Self> {
        let start = self.locate(offset, length).ok()?;
        Some(Self { backing: self.backing.clone(), start, length })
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

    /// Reads several windows of one process, one after another, in a single call.
    pub fn read_all(windows: &[Self], bytes: &mut [u8]) -> Result<()> {
        let (process, ranges) = Self::ranges(windows).ok_or(Errno::XDEV)?;
        process.read_ranges(&ranges, bytes)
    }

    pub fn write_all(windows: &[Self], bytes: &[u8]) -> Result<()> {
        let (process, ranges) = Self::ranges(windows).ok_or(Errno::XDEV)?;
        process.write_ranges(&ranges, bytes)
    }

    fn ranges(windows: &[Self]) -> Option<(&Process, Vec<libc::iovec>)> {
        let Backing::Process(process) = &windows.first()?.backing else {
            return None;
        };
        let ranges = windows.iter().map(|window| match &window.backing {
            Backing::Process(same) if Rc::ptr_eq(same, process) => Some(range(window.start, window.length as usize)),
            _ => None,
        });
        Some((process, ranges.collect::<Option<_>>()?))
    }
}

fn range(address: u64, length: usize) -> libc::iovec {
    libc::iovec { iov_base: address as *mut libc::c_void, iov_len: length }
}

fn whole(copied: usize, wanted: usize) -> Result<()> {
    if copied == wanted { Ok(()) } else { Err(Errno::FAULT) }
}
