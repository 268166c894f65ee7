// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Registered memory, and the buffers that one owner has at a time.

use std::ffi::c_uint;
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::{fmt, mem, ptr, slice};

use efa_abi::verbs::*;
use efa_core::wire;

use crate::context::Owned;
use crate::device::Capability;
use crate::domain::{Domain, DomainId};
use crate::error::{Error, Result, at_most, check, from_errno};
use crate::sys::mr;

/// Buffers of one registration start this far apart at least, so that no two share a cache line.
const BUFFER_ALIGNMENT: usize = 64;

/// What peers may do with a region. Its own domain's requests may always use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nothing.
    Local,
    /// Read it.
    RemoteRead,
    /// Write it.
    RemoteWrite,
    /// Read it and write it.
    RemoteReadWrite,
}

impl Access {
    fn flags(self, domain: &Domain) -> Result<c_uint> {
        let needs = |capability, flag, why| {
            if domain.device().has(capability) { Ok(flag) } else { Err(Error::Unsupported(why)) }
        };
        let read = || needs(Capability::RdmaRead, IBV_ACCESS_REMOTE_READ, "the device has no RDMA read");
        let write = || needs(Capability::RdmaWrite, IBV_ACCESS_REMOTE_WRITE, "the device has no RDMA write");
        let remote = match self {
            Self::Local => 0,
            Self::RemoteRead => read()?,
            Self::RemoteWrite => write()?,
            Self::RemoteReadWrite => read()? | write()?,
        };
        Ok(IBV_ACCESS_LOCAL_WRITE | remote)
    }
}

/// Zeroed pages of their own, which a child of `fork` does not get.
///
/// `Command::spawn` may fork. Before Linux 5.12, the parent's next write would then move it to a copy of the page, and
/// leave the device with the child's. Later kernels would copy every registered page for the child instead.
struct Pages {
    address: usize,
    length: usize,
}

impl Pages {
    fn new(length: usize) -> Result<Self> {
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses a range that is not in use.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(from_errno("mmap"));
        }
        let this = Self { address: start.expose_provenance(), length };
        // SAFETY: the range is the new mapping, and the advice changes nothing in this process.
        check("madvise", unsafe { libc::madvise(start, length, libc::MADV_DONTFORK) }).map(|()| this)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.address), self.length) };
    }
}

/// Memory that the device can reach. The device knows each byte by its address in this process, so a key that is used on
/// the wrong device cannot name other memory.
pub(crate) struct Registration {
    pub address: u64,
    pub lkey: u32,
    pub rkey: u32,
    mr: Owned<mr>,
    /// Dropping this frees the memory.
    owner: Option<Box<dyn Send + Sync>>,
    _domain: Domain,
}

impl Registration {
    /// Registers new, zeroed memory.
    pub fn allocate(domain: &Domain, length: usize, access: Access) -> Result<Self> {
        at_most("the size of the memory", length as u64, domain.device().limits().mr_bytes)?;
        // The kernel neither maps nor registers an empty range.
        let pages = Pages::new(length.max(1))?;
        let (start, length) = (ptr::with_exposed_provenance_mut(pages.address), pages.length);
        // SAFETY: the pages last until they are dropped, and nothing else knows of them.
        unsafe { Self::new(domain, start, length, None, access, Box::new(pages)) }
    }

    /// # Safety
    /// As for [`Region::foreign`](crate::Region::foreign).
    pub unsafe fn new(
        domain: &Domain,
        start: *mut u8,
        length: usize,
        dmabuf: Option<(RawFd, u64)>,
        access: Access,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Self> {
        let (pd, flags, address) = (domain.pd(), access.flags(domain)?, start.expose_provenance() as u64);
        let verbs = &pd.context.verbs;
        // SAFETY: the caller vouches for the memory, and the registration keeps the domain.
        unsafe {
            let (verb, raw) = match dmabuf {
                None => ("ibv_reg_mr", (verbs.ibv_reg_mr)(pd.raw(), start, length, flags)),
                Some((fd, offset)) => {
                    ("ibv_reg_dmabuf_mr", (verbs.ibv_reg_dmabuf_mr)(pd.raw(), offset, length, address, fd, flags))
                }
            };
            let mr = Owned::new(&pd.context, verb, raw, ("ibv_dereg_mr", verbs.ibv_dereg_mr))?;
            Ok(Self { address, lkey: (*raw).lkey, rkey: (*raw).rkey, mr, owner: Some(owner), _domain: domain.clone() })
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: a request that uses the memory holds a reference to the registration.
        if !unsafe { self.mr.destroy() } {
            // The device may still write to the memory, so it must never be used for anything else.
            mem::forget(self.owner.take());
        }
    }
}

/// Registered bytes with one owner, which no peer can reach. They start as zeroes.
///
/// A request takes the buffer, and its [`Completion`](crate::Completion) gives it back. Keep it for the next request:
/// registering memory takes a command to the device.
pub struct Buffer(Box<Extent>);

/// # Invariants
/// `capacity` initialised bytes at `used.addr` belong to this extent alone, and `used.length` is no more than that.
struct Extent {
    used: wire::Buffer,
    capacity: u32,
    domain: DomainId,
    _registration: Arc<Registration>,
}

impl Buffer {
    /// Registers a buffer of `length` bytes.
    pub fn new(domain: &Domain, length: usize) -> Result<Self> {
        Self::many(domain, 1, length).map(|mut buffers| buffers.remove(0))
    }

    /// Registers `count` buffers of `length` bytes at once. Their memory is freed when the last is dropped.
    pub fn many(domain: &Domain, count: usize, length: usize) -> Result<Vec<Self>> {
        at_most("the length of a buffer", length as u64, u32::MAX)?;
        let (stride, capacity) = (length.max(1).next_multiple_of(BUFFER_ALIGNMENT), length as u32);
        let registration = Arc::new(Registration::allocate(domain, count.saturating_mul(stride), Access::Local)?);
        let buffer = |index| {
            let addr = registration.address + (index * stride) as u64;
            let used = wire::Buffer { addr, length: capacity, lkey: registration.lkey };
            Self(Box::new(Extent { used, capacity, domain: domain.id(), _registration: registration.clone() }))
        };
        Ok((0..count).map(buffer).collect())
    }

    /// Gives the length that the buffer was made with. A receive may fill all of it.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Says how many bytes the slice shows, and how many a send, a read or a write moves. No byte changes.
    ///
    /// # Panics
    /// If `length` is above the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, length: usize) {
        assert!(length <= self.capacity(), "a length of {length} in a buffer of {} bytes", self.capacity());
        self.0.used.length = length as u32;
    }

    #[inline(always)]
    pub(crate) fn used(&self) -> wire::Buffer {
        self.0.used
    }

    #[inline(always)]
    pub(crate) fn domain(&self) -> DomainId {
        self.0.domain
    }

    #[inline(always)]
    pub(crate) fn whole(&self) -> &[u8] {
        // SAFETY: by the invariant the bytes are this buffer's, and it is with its owner, not with the device.
        unsafe { slice::from_raw_parts(self.start(), self.capacity()) }
    }

    #[inline(always)]
    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0.used.addr as usize)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: as in `whole`.
        unsafe { slice::from_raw_parts(self.start(), self.0.used.length as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `whole`, and the buffer is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.0.used.length as usize) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len(), self.capacity())
    }
}
