//! The file behind an open device. Rings and doorbells are ranges of it, and an mmap key is an
//! offset into it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::AtomicU32;

use rustix::fs::{self, FallocateFlags, FlockOperation, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::identity::DeviceId;
use crate::{Errno, Result};

/// Keys start here, so that 0 is never one, and end before the file does.
const KEYS: std::ops::Range<u64> = 1 << 20..1 << 36;

pub struct Arena {
    file: OwnedFd,
    pub inode: u64,
    pub page_size: u64,
    /// Whether a NIC will look at the regions.
    watched: bool,
    /// The length of the region at each key.
    regions: RefCell<BTreeMap<u64, u64>>,
    /// Keys move forward and wrap, so that a stale one stays invalid for a long while.
    next_key: Cell<u64>,
}

/// Opens a file again, with flags and locks of its own.
pub fn reopen(file: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    fs::open(format!("/proc/self/fd/{}", file.as_raw_fd()), flags | OFlags::CLOEXEC, Mode::empty())
}

impl Arena {
    /// Also returns the descriptor for the program.
    pub fn new(device: DeviceId, page_size: u64, watched: bool) -> Result<(Rc<Self>, OwnedFd)> {
        let name = format!("efa-sim-{}", device.node_name());
        let theirs = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::fchmod(&theirs, Mode::RUSR | Mode::WUSR)?;
        fs::ftruncate(&theirs, device.context_file_size())?;
        // A program that could shrink the file could fault the NIC.
        fs::fcntl_add_seals(&theirs, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        fs::flock(&theirs, FlockOperation::LockShared)?;
        let file = reopen(&theirs, OFlags::RDWR)?;
        let inode = fs::fstat(&file)?.st_ino;
        let arena =
            Self { file, inode, page_size, watched, regions: RefCell::default(), next_key: Cell::new(KEYS.start) };
        Ok((Rc::new(arena), theirs))
    }

    /// The program's lock lasts until its last descriptor and mapping are gone, as a context does.
    pub fn is_closed(&self) -> bool {
        fs::flock(&self.file, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    pub fn check_mmap(&self, key: u64, length: u64) -> Result<()> {
        match self.regions.borrow().get(&key) {
            Some(&expected) if length.checked_next_multiple_of(self.page_size) == Some(expected) => Ok(()),
            _ => Err(Errno::INVAL),
        }
    }

    /// Makes a zeroed region whose `bytes` of content start `offset` bytes into its first page.
    #[allow(unsafe_code)]
    pub fn allocate(self: &Rc<Self>, offset: u32, bytes: u64) -> Result<Region> {
        let length = (u64::from(offset) + bytes).max(1).next_multiple_of(self.page_size);
        let key = self.find_gap(self.next_key.get(), length).or_else(|| self.find_gap(KEYS.start, length));
        let key = key.ok_or(Errno::NOMEM)?;
        let mut mapping = None;
        if self.watched {
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            let anywhere = std::ptr::null_mut();
            // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
            let base = unsafe { mm::mmap(anywhere, length as usize, rights, MapFlags::SHARED, &self.file, key) }?;
            mapping = NonNull::new(base.cast());
        }
        self.regions.borrow_mut().insert(key, length);
        self.next_key.set(key + length);
        Ok(Region { arena: Rc::clone(self), key, length, offset, mapping })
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

/// One ring or doorbell page.
pub struct Region {
    arena: Rc<Arena>,
    pub key: u64,
    pub length: u64,
    pub offset: u32,
    mapping: Option<NonNull<AtomicU32>>,
}

impl Region {
    /// The content. The program may write it at any time, hence atomics. Empty when no NIC runs.
    #[allow(unsafe_code)]
    pub fn words(&self) -> &[AtomicU32] {
        let Some(base) = self.mapping else { return &[] };
        // SAFETY: the mapping is aligned, has this length, lives as long as `self`, and is sealed.
        let all = unsafe { std::slice::from_raw_parts(base.as_ptr(), self.length as usize / 4) };
        &all[self.offset as usize / 4..]
    }

    pub fn inode(&self) -> u64 {
        self.arena.inode
    }
}

impl Drop for Region {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        if let Some(base) = self.mapping {
            // SAFETY: the mapping is ours, and `words` cannot outlive `self`.
            let _ = unsafe { mm::munmap(base.as_ptr().cast(), self.length as usize) };
        }
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fs::fallocate(&self.arena.file, punch, self.key, self.length);
        self.arena.regions.borrow_mut().remove(&self.key);
    }
}
