// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The programs' memory, as the kernel and the NICs reach it.
//!
//! Every access is a system call that can fail, so no address that a program names can crash the
//! device.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use efa_sim_model::Owner;
use efa_sim_model::memory::{Memory, MemoryError, Window, pieces};
use rustix::fs::{Dir, Mode, OFlags};
use zerocopy::{FromBytes, IntoBytes};

use crate::pins::{Backing, PinId, Pins};
use crate::{Errno, Result, maps};

/// A process that uses the devices.
pub struct Process {
    pid: i32,
    /// Its folder in `/proc`, which may number processes otherwise than we do.
    proc_folder: String,
    /// Cleared at exit, after which the pid may be somebody else's.
    alive: Cell<bool>,
    /// Its `mem` and `maps` files. They go on working once it is no longer dumpable, when the
    /// system calls that name a pid do not.
    held: RefCell<Option<[OwnedFd; 2]>>,
    /// How many processes had statistics before it did, once it has.
    pub(crate) record: Cell<Option<usize>>,
    /// The bytes that count against its limit on locked memory.
    pub(crate) pinned: Cell<u64>,
    pub(crate) pins: RefCell<Pins>,
}

impl Process {
    /// The process `pid`, which `/proc` shows at `proc_folder`.
    pub fn new(pid: i32, proc_folder: String) -> Rc<Self> {
        Rc::new(Self {
            pid,
            proc_folder,
            alive: Cell::new(true),
            held: RefCell::default(),
            record: Cell::new(None),
            pinned: Cell::new(0),
            pins: RefCell::default(),
        })
    }

    /// The process id.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// How the trace and the violations name it.
    pub fn owner(&self) -> Owner {
        Owner { kind: "pid", id: self.pid }
    }

    /// Notes that the process has ended, and lets go of its memory.
    pub(crate) fn mark_exited(&self) {
        self.alive.set(false);
        self.held.take();
    }

    /// Takes hold of the address space that the process has now, if it may be reached.
    pub fn hold_memory(&self) {
        let files = self.open("mem", OFlags::RDWR).and_then(|mem| Ok([mem, self.open("maps", OFlags::RDONLY)?]));
        if let Ok(files) = files {
            self.held.replace(Some(files));
        }
    }

    /// The path of one of the process's files in `/proc`. Once the main thread has ended they are
    /// empty, and only those of the other threads tell of the process.
    pub fn proc_path(&self, name: &str) -> String {
        let has_ended =
            |folder: &String| rustix::fs::readlink(format!("{folder}/exe"), Vec::new()) == Err(Errno::NOENT);
        let live_thread = || {
            let threads = Dir::new(maps::open(format!("{}/task", self.proc_folder), OFlags::RDONLY).ok()?).ok()?;
            let ids = threads.map_while(Result::ok).filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok());
            ids.map(|id: u32| format!("{}/task/{id}", self.proc_folder)).find(|folder| !has_ended(folder))
        };
        let thread = has_ended(&self.proc_folder).then(live_thread).flatten();
        format!("{}/{name}", thread.as_ref().unwrap_or(&self.proc_folder))
    }

    fn open(&self, name: &str, access: OFlags) -> Result<OwnedFd> {
        maps::open(self.proc_path(name), access)
    }

    /// The path in `/proc` of one of the process's descriptors.
    pub(crate) fn descriptor_path(&self, descriptor: i32) -> String {
        self.proc_path(&format!("fd/{descriptor}"))
    }

    /// The list of the process's mappings.
    pub fn maps(&self) -> Result<OwnedFd> {
        self.open("maps", OFlags::RDONLY).or_else(|errno| match &*self.held.borrow() {
            Some([_, maps]) => rustix::io::fcntl_dupfd_cloexec(maps, 0),
            None => Err(errno),
        })
    }

    /// Reads a value from the process's memory.
    pub fn read_value<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.copy_from(address, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Reads a command's input.
    pub(crate) fn copy_from(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.read(address, bytes).map_err(|_| Errno::FAULT)
    }

    /// Writes a command's output.
    pub(crate) fn copy_to(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.write(address, bytes).map_err(|_| Errno::FAULT)
    }

    /// A range of a memfd that the process has open, which stands in for a dmabuf.
    pub(crate) fn dmabuf(&self, descriptor: i32, start: u64, length: u64) -> Result<Window> {
        let path = self.descriptor_path(descriptor);
        let target = rustix::fs::readlink(&path, Vec::new()).map_err(|_| Errno::BADF)?;
        if !target.as_bytes().starts_with(b"/memfd:") {
            return Err(Errno::INVAL);
        }
        let file = rustix::fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
        let size = rustix::fs::fstat(&file)?.st_size as u64;
        if start.checked_add(length).is_none_or(|end| end > size) {
            return Err(Errno::INVAL);
        }
        Ok(Window::new(Rc::new(Dmabuf(file)), start, length))
    }

    /// A range of its memory for the device, which reaches it only while it has the pages that it has now.
    /// Also returns the registration's serial number.
    pub(crate) fn pin(self: &Rc<Self>, addresses: Range<u64>, shared: Option<Backing>) -> (Window, u64) {
        let id = self.pins.borrow_mut().add(addresses.clone(), shared);
        let memory = Rc::new(Pinned { process: Rc::clone(self), id });
        (Window::new(memory, addresses.start, addresses.end - addresses.start), id.1)
    }

    /// With `forced`, a page's protection is no obstacle, as it is none to a device.
    fn transfer(&self, theirs: &[Range<u64>], mut ours: Transfer<'_>, forced: bool) -> MemoryResult {
        if !self.alive.get() {
            return Err(MemoryError::Gone);
        }
        let failure = match ours.by_pid(self.pid, theirs) {
            Ok(()) => return Ok(()),
            Err(Errno::SRCH) => MemoryError::Gone,
            Err(Errno::PERM | Errno::ACCESS) => MemoryError::Denied,
            Err(Errno::NOSYS) if self.pid == std::process::id() as i32 => return ours.directly(theirs),
            Err(_) if forced => MemoryError::Unmapped,
            Err(_) => return Err(MemoryError::Unmapped),
        };
        // The main thread may have ended alone, or the process may have stopped being dumpable.
        match &*self.held.borrow() {
            Some([mem, _]) => ours.through(mem, theirs),
            None => ours.through(&self.open("mem", OFlags::RDWR).map_err(|_| failure)?, theirs),
        }
    }
}

type MemoryResult = std::result::Result<(), MemoryError>;

impl Memory for Process {
    fn read(&self, address: u64, bytes: &mut [u8]) -> MemoryResult {
        self.transfer(&[range(address, bytes.len())?], Transfer::Read(bytes), false)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> MemoryResult {
        self.transfer(&[range(address, bytes.len())?], Transfer::Write(bytes), false)
    }
}

/// A process's memory, as one registration reaches it.
struct Pinned {
    process: Rc<Process>,
    id: PinId,
}

impl Pinned {
    fn transfer(&self, theirs: &[Range<u64>], ours: Transfer<'_>) -> MemoryResult {
        let backing_at = |address| maps::backing_at(&self.process.maps().ok()?, address);
        if self.process.alive.get() && !self.process.pins.borrow().is_intact(self.id, theirs, backing_at) {
            return Err(MemoryError::Unmapped);
        }
        self.process.transfer(theirs, ours, true)
    }
}

impl Memory for Pinned {
    fn read(&self, address: u64, bytes: &mut [u8]) -> MemoryResult {
        self.read_ranges(&[range(address, bytes.len())?], bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> MemoryResult {
        self.write_ranges(&[range(address, bytes.len())?], bytes)
    }

    fn read_ranges(&self, ranges: &[Range<u64>], bytes: &mut [u8]) -> MemoryResult {
        self.transfer(ranges, Transfer::Read(bytes))
    }

    fn write_ranges(&self, ranges: &[Range<u64>], bytes: &[u8]) -> MemoryResult {
        self.transfer(ranges, Transfer::Write(bytes))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.process.pins.borrow_mut().remove(self.id);
    }
}

fn range(address: u64, length: usize) -> std::result::Result<Range<u64>, MemoryError> {
    Ok(address..address.checked_add(length as u64).ok_or(MemoryError::Unmapped)?)
}

/// Our side of a copy to or from a process.
enum Transfer<'a> {
    Read(&'a mut [u8]),
    Write(&'a [u8]),
}

impl Transfer<'_> {
    #[allow(unsafe_code)]
    fn by_pid(&mut self, pid: i32, theirs: &[Range<u64>]) -> Result<()> {
        let (call, iov_base, iov_len) = match self {
            Self::Read(bytes) => (libc::SYS_process_vm_readv, bytes.as_mut_ptr().cast(), bytes.len()),
            Self::Write(bytes) => (libc::SYS_process_vm_writev, bytes.as_ptr().cast_mut().cast(), bytes.len()),
        };
        if iov_len == 0 {
            return Ok(());
        }
        let vector = |range: &Range<u64>| libc::iovec {
            iov_base: range.start as *mut libc::c_void,
            iov_len: (range.end - range.start) as usize,
        };
        let (ours, theirs) = (libc::iovec { iov_base, iov_len }, theirs.iter().map(vector).collect::<Vec<_>>());
        // SAFETY: `ours` is a slice that is borrowed for the direction in which `call` copies, and
        // the kernel checks `theirs`.
        let copied = unsafe { libc::syscall(call, pid, &ours, 1_usize, theirs.as_ptr(), theirs.len(), 0_usize) };
        match usize::try_from(copied) {
            Ok(copied) if copied == iov_len => Ok(()),
            Ok(_) => Err(Errno::FAULT),
            Err(_) => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::FAULT)),
        }
    }

    /// Copies through a file whose offsets are the addresses. Its end means that the memory has gone.
    fn through(&mut self, file: &OwnedFd, theirs: &[Range<u64>]) -> MemoryResult {
        pieces(theirs).filter(|(_, piece)| !piece.is_empty()).try_for_each(|(address, piece)| {
            let wanted = piece.len();
            let copied = match self {
                Self::Read(bytes) => rustix::io::pread(file, &mut bytes[piece], address),
                Self::Write(bytes) => rustix::io::pwrite(file, &bytes[piece], address),
            };
            match copied {
                Ok(0) => Err(MemoryError::Gone),
                Ok(copied) if copied == wanted => Ok(()),
                _ => Err(MemoryError::Unmapped),
            }
        })
    }

    /// qemu-user lacks the system calls, but a kernel inside the program can do without them.
    #[allow(unsafe_code)]
    fn directly(&mut self, theirs: &[Range<u64>]) -> MemoryResult {
        let [only] = theirs else { return Err(MemoryError::Unmapped) };
        let theirs = std::ptr::NonNull::new(only.start as *mut u8).ok_or(MemoryError::Unmapped)?.as_ptr();
        // SAFETY: our side is a slice, and the program vouches for the buffer that it named in its
        // own command, as it would to any library.
        unsafe {
            match self {
                Self::Read(bytes) => std::ptr::copy(theirs, bytes.as_mut_ptr(), bytes.len()),
                Self::Write(bytes) => std::ptr::copy(bytes.as_ptr(), theirs, bytes.len()),
            }
        }
        Ok(())
    }
}

/// A memfd, standing in for a dmabuf. If it is cut short, the rest counts as unmapped.
struct Dmabuf(OwnedFd);

impl Memory for Dmabuf {
    fn read(&self, address: u64, bytes: &mut [u8]) -> MemoryResult {
        let ranges = [range(address, bytes.len())?];
        Transfer::Read(bytes).through(&self.0, &ranges).map_err(|_| MemoryError::Unmapped)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> MemoryResult {
        Transfer::Write(bytes).through(&self.0, &[range(address, bytes.len())?]).map_err(|_| MemoryError::Unmapped)
    }
}
