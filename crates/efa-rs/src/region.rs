// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Memory that several parties may use at once: threads, requests and peers.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, ptr};

use crate::domain::{Domain, DomainId};
use crate::error::Result;
use crate::memory::{Access, Registration};

/// Marks a [`Region`] of ordinary memory.
pub enum Host {}

/// Marks a [`Region`] whose memory is the program's own, and which the CPU may be unable to reach.
pub enum Foreign {}

/// A reference to a registration, with a count of its own.
pub(crate) type Hold = Arc<Arc<Registration>>;

/// Registered memory that can change at any time, and so is never borrowed, only copied.
///
/// A copy that overlaps a transfer gets any mix of old and new bytes. Peers lose their access when the last clone has
/// been dropped and the last request that uses it has completed. Each request counts a reference in the clone that it
/// was made from, so give each thread a clone of its own.
pub struct Region<Kind = Host> {
    hold: Hold,
    length: usize,
    pub(crate) domain: DomainId,
    kind: PhantomData<Kind>,
}

/// A place in a dmabuf, such as one that `cuMemGetHandleForAddressRange` has exported.
#[derive(Clone, Copy, Debug)]
pub struct Dmabuf<'a> {
    /// The dmabuf. It may be closed once the region exists.
    pub fd: BorrowedFd<'a>,
    /// Where in it the region starts. Within a page, this must agree with the region's address.
    pub offset: u64,
}

impl Region<Host> {
    /// Registers `length` zeroed bytes.
    pub fn new(domain: &Domain, length: usize, access: Access) -> Result<Self> {
        Ok(Self::of(domain, Registration::allocate(domain, length, access)?, length))
    }

    /// Fills `bytes` from the region, starting at `offset`.
    ///
    /// # Panics
    /// If the region ends first.
    #[track_caller]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: `place` has checked the range, and no reference points into a region.
        unsafe { copy_racing(bytes.as_mut_ptr(), self.place(offset, bytes.len()), bytes.len()) }
    }

    /// Copies `bytes` into the region, starting at `offset`.
    ///
    /// # Panics
    /// If the region ends first.
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { copy_racing(self.place(offset, bytes.len()), bytes.as_ptr(), bytes.len()) }
    }

    #[track_caller]
    fn place(&self, offset: usize, length: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.part(offset..offset.saturating_add(length)).address as usize)
    }
}

/// Copies bytes that others may be using. The compiler may assume that nobody races with a `memcpy` that it can see, so
/// this calls the C library's through a pointer that it cannot follow. That acts as relaxed atomic accesses to each byte.
///
/// # Safety
/// Both ranges are mapped, and they do not overlap.
unsafe fn copy_racing(to: *mut u8, from: *const u8, length: usize) {
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memcpy;
    // SAFETY: the caller vouches for the ranges.
    unsafe { ptr::read_volatile(&MEMCPY)(to.cast(), from.cast(), length) };
}

impl Region<Foreign> {
    /// Registers the `length` bytes at `address`, such as a GPU's memory, through a dmabuf if one is given.
    ///
    /// `owner` is dropped once the device can no longer reach the memory. It is never dropped if the device fails to say so.
    ///
    /// # Safety
    /// - The memory stays allocated until `owner` is dropped, and nothing else in this process has its addresses meanwhile.
    ///   A dmabuf is that same memory.
    /// - No Rust reference points to bytes that the device may be writing, and no mutable one to bytes that it may be
    ///   reading. Those are the [`Part`]s of requests in flight, and all bytes that `access` opens to peers.
    pub unsafe fn foreign(
        domain: &Domain,
        address: *mut u8,
        length: usize,
        dmabuf: Option<Dmabuf>,
        access: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let dmabuf = dmabuf.map(|Dmabuf { fd, offset }| (fd.as_raw_fd(), offset));
        // SAFETY: the caller makes the same promise.
        let registration = unsafe { Registration::new(domain, address, length, dmabuf, access, Box::new(owner)) }?;
        Ok(Self::of(domain, registration, length))
    }
}

impl<Kind> Region<Kind> {
    fn of(domain: &Domain, registration: Registration, length: usize) -> Self {
        Self { hold: Arc::new(Arc::new(registration)), length, domain: domain.id(), kind: PhantomData }
    }

    /// Gives the number of bytes.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Tells whether there are none.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Names some of the bytes, for a request.
    ///
    /// # Panics
    /// If the range is not inside the region.
    #[inline]
    #[track_caller]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Part<'_> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.length,
        };
        assert!(start <= end && end <= self.length, "bytes {start}..{end} of a region of {}", self.length);
        Part { hold: &self.hold, address: self.hold.address + start as u64, length: end - start, domain: self.domain }
    }

    /// Gives the key by which its own domain's requests name it.
    pub fn local_key(&self) -> u32 {
        self.hold.lkey
    }

    /// Gives what a peer needs in order to reach the region.
    pub fn remote(&self) -> Remote {
        Remote { address: self.hold.address, key: self.hold.rkey }
    }
}

impl<Kind> Clone for Region<Kind> {
    fn clone(&self) -> Self {
        Self { hold: Arc::new(Arc::clone(&*self.hold)), ..*self }
    }
}

impl<Kind> fmt::Debug for Region<Kind> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes at {:#x})", self.length, self.hold.address)
    }
}

/// A range of a [`Region`].
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub(crate) hold: &'a Hold,
    pub(crate) address: u64,
    pub(crate) length: usize,
    pub(crate) domain: DomainId,
}

/// A place in a peer's [`Region`].
///
/// ```
/// # use efa_rs::Remote;
/// let remote = Remote { address: 0x1000, key: 7 }.at(16);
/// assert_eq!(Remote::from_bytes(remote.to_bytes()), Remote { address: 0x1010, key: 7 });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Remote {
    /// The address in the peer's process.
    pub address: u64,
    /// The region's key.
    pub key: u32,
}

impl Remote {
    /// The length of [`Self::to_bytes`].
    pub const BYTES: usize = 12;

    /// Gives the place `offset` bytes further on. The peer's device refuses one that is outside the region.
    #[inline]
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.saturating_add(offset as u64), ..self }
    }

    /// Gives the two fields in turn, in network byte order.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..].copy_from_slice(&self.key.to_be_bytes());
        bytes
    }

    /// Undoes [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let [address @ .., k0, k1, k2, k3] = bytes;
        Self { address: u64::from_be_bytes(address), key: u32::from_be_bytes([k0, k1, k2, k3]) }
    }
}
