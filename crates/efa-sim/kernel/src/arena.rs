// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The file behind an open device. Rings and doorbells are ranges of it, and an mmap key is an
//! offset into it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use efa_sim_model::memory::{Memory, MemoryError, Window};
use rustix::fs::{self, FallocateFlags, FlockOperation, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::identity::DeviceIndex;
use crate::process::Process;
use crate::{Errno, Result, maps};

/// Keys start here, so that 0 is never one, and end before the file does.
const KEYS: Range<u64> = 1 << 20..1 << 36;
/// The least that the device maps at once. A mapping for each region would use up the 65,000 or so
/// that Linux allows a process.
const SEGMENT: u64 = 4 << 20;

/// The file of one context, and the regions that have been made in it.
pub struct Arena {
    file: OwnedFd,
    pub inode: u64,
    pub page_size: u64,
    /// Whether a NIC will look at the regions.
    watched: bool,
    /// The length of the region at each key.
    regions: RefCell<BTreeMap<u64, u64>>,
    /// The keys of the regions that a real device would have in its BARs.
    on_device: RefCell<BTreeSet<u64>>,
    /// Keys move forward and wrap, so that a stale one stays invalid for a long while.
    next_key: Cell<u64>,
    /// The latest mapping, which new regions share while they fit.
    segment: RefCell<Weak<Segment>>,
}

/// Opens a file again, with flags and locks of its own.
pub fn reopen(file: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    fs::open(format!("/proc/self/fd/{}", file.as_raw_fd()), flags | OFlags::CLOEXEC, Mode::empty())
}

impl Arena {
    /// Makes the file, and also returns the descriptor of it that the program gets.
    pub fn new(device: DeviceIndex, page_size: u64, watched: bool) -> Result<(Rc<Self>, OwnedFd)> {
        let name = format!("efa-sim-{}", device.node_name());
        let theirs = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::fchmod(&theirs, Mode::RUSR | Mode::WUSR)?;
        fs::ftruncate(&theirs, device.context_file_size())?;
        // A program that could shrink the file could fault the NIC.
        fs::fcntl_add_seals(&theirs, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        fs::flock(&theirs, FlockOperation::LockShared)?;
        let file = reopen(&theirs, OFlags::RDWR)?;
        let inode = fs::fstat(&file)?.st_ino;
        let arena = Self {
            file,
            inode,
            page_size,
            watched,
            regions: RefCell::default(),
            on_device: RefCell::default(),
            next_key: Cell::new(KEYS.start),
            segment: RefCell::default(),
        };
        Ok((Rc::new(arena), theirs))
    }

    /// The program's lock lasts until its last descriptor and mapping are gone, as a context does.
    pub fn is_closed(&self) -> bool {
        fs::flock(&self.file, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    /// Refuses a mapping unless it is the whole of one region, as the driver does.
    pub fn check_mmap(&self, key: u64, length: u64) -> Result<()> {
        match self.regions.borrow().get(&key) {
            Some(&expected) if length.checked_next_multiple_of(self.page_size) == Some(expected) => Ok(()),
            _ => Err(Errno::INVAL),
        }
    }

    /// Makes a zeroed region for `process`, whose `bytes` of content start `offset` bytes into its first page.
    pub fn allocate(self: &Rc<Self>, offset: u32, bytes: u64, process: &Rc<Process>) -> Result<Region> {
        let length = (u64::from(offset) + bytes).max(1).next_multiple_of(self.page_size);
        let key = self.find_gap(self.next_key.get(), length).or_else(|| self.find_gap(KEYS.start, length));
        let key = key.ok_or(Errno::NOMEM)?;
        let segment = self.watched.then(|| self.segment_for(key..key + length)).transpose()?;
        self.regions.borrow_mut().insert(key, length);
        self.next_key.set(key + length);
        Ok(Region { arena: Rc::clone(self), process: Rc::clone(process), key, length, offset, bytes, segment })
    }

    /// As [`allocate`](Self::allocate), for a send ring or a doorbell. Those are on the device, and cannot be registered.
    pub fn allocate_on_device(self: &Rc<Self>, offset: u32, bytes: u64, process: &Rc<Process>) -> Result<Region> {
        self.allocate(offset, bytes, process).inspect(|region| _ = self.on_device.borrow_mut().insert(region.key))
    }

    /// Whether any of these offsets into the file are in a region that is on the device.
    pub fn is_device_memory(&self, offsets: Range<u64>) -> bool {
        let last = self.on_device.borrow().range(..offsets.end).next_back().copied();
        last.is_some_and(|key| key + self.regions.borrow()[&key] > offsets.start)
    }

    fn segment_for(&self, keys: Range<u64>) -> Result<Rc<Segment>> {
        let latest = self.segment.borrow().upgrade();
        if let Some(latest) = latest.filter(|latest| latest.keys.start <= keys.start && keys.end <= latest.keys.end) {
            return Ok(latest);
        }
        let segment = Rc::new(Segment::map(&self.file, keys.start..keys.end.max(keys.start + SEGMENT).min(KEYS.end))?);
        self.segment.replace(Rc::downgrade(&segment));
        Ok(segment)
    }

    fn find_gap(&self, mut key: u64, length: u64) -> Option<u64> {
        for (&start, &taken) in self.regions.borrow().range(key..) {
            if key + length <= start {
                break;
            }
            key = start + taken;
        }
        (key + length <= KEYS.end).then_some(key)
    }
}

/// The device's mapping of part of an arena.
struct Segment {
    keys: Range<u64>,
    base: NonNull<AtomicU32>,
}

#[allow(unsafe_code)]
impl Segment {
    fn map(file: &OwnedFd, keys: Range<u64>) -> Result<Self> {
        let (length, rights) = ((keys.end - keys.start) as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let base = unsafe { mm::mmap(std::ptr::null_mut(), length, rights, MapFlags::SHARED, file, keys.start) }?;
        Ok(Self { keys, base: NonNull::new(base.cast()).ok_or(Errno::NOMEM)? })
    }

    /// The content, as atomics because the program may write it at any time.
    fn words(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned, has this length and lives as long as `self`. The
        // file's seals keep it from shrinking.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr(), (self.keys.end - self.keys.start) as usize / 4) }
    }
}

#[allow(unsafe_code)]
impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: `map` made this mapping, and no slice from `words` can outlive `self`.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), (self.keys.end - self.keys.start) as usize) };
    }
}

/// The pages of one ring or doorbell. As a `Memory`, its addresses count from its first page.
pub struct Region {
    arena: Rc<Arena>,
    /// The process that will map it.
    process: Rc<Process>,
    pub key: u64,
    /// The size of its pages together.
    pub length: u64,
    /// Where the content starts in the first page.
    pub offset: u32,
    bytes: u64,
    /// Absent when no NIC will look.
    segment: Option<Rc<Segment>>,
}

impl Region {
    /// Hands the content to the device. The region lasts as long as the window.
    pub fn into_window(self) -> Window {
        let (offset, bytes) = (self.offset.into(), self.bytes);
        Window::new(Rc::new(self), offset, bytes)
    }

    /// The device reads and writes rings in whole words only.
    fn words(&self, address: u64, length: usize) -> std::result::Result<&[AtomicU32], MemoryError> {
        let segment = self.segment.as_ref().filter(|_| address % 4 == 0 && length % 4 == 0);
        let words = segment.and_then(|segment| {
            let first = (self.key - segment.keys.start + address) as usize / 4;
            segment.words().get(first..first + length / 4)
        });
        words.ok_or(MemoryError::Unmapped)
    }
}

impl Memory for Region {
    fn read(&self, address: u64, bytes: &mut [u8]) -> std::result::Result<(), MemoryError> {
        for (word, bytes) in self.words(address, bytes.len())?.iter().zip(bytes.chunks_exact_mut(4)) {
            bytes.copy_from_slice(&word.load(Relaxed).to_ne_bytes());
        }
        Ok(())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> std::result::Result<(), MemoryError> {
        for (word, bytes) in self.words(address, bytes.len())?.iter().zip(bytes.chunks_exact(4)) {
            word.store(u32::from_ne_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]), Relaxed);
        }
        Ok(())
    }

    fn word(&self, address: u64) -> Option<&AtomicU32> {
        self.words(address, 4).ok()?.first()
    }

    fn never_read(&self, _address: u64) -> bool {
        maps::read_file(self.process.proc_path("smaps"))
            .is_ok_and(|smaps| maps::never_touched(&smaps, self.arena.inode, self.key))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fs::fallocate(&self.arena.file, punch, self.key, self.length);
        self.arena.regions.borrow_mut().remove(&self.key);
        self.arena.on_device.borrow_mut().remove(&self.key);
    }
}
