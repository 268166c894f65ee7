// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A range of memory that is shared with the device, and the simplest thing that one can hold: a doorbell.

use core::marker::PhantomData;
use core::ptr::NonNull;

use super::arch;
use crate::{Error, Result};

/// Marks [`DeviceMemory`] that the device writes and the CPU reads.
pub struct Readable;
/// Marks the application's view of a dmabuf that the device writes. It may be an address that only a GPU can follow, so
/// it is known to be readable only once the application polls.
pub struct InDmabuf;
/// Marks [`DeviceMemory`] that the CPU writes and the device reads.
pub struct Writable;

/// A function that gives memory back, such as `munmap`. It takes the start and the length.
pub type Release = unsafe fn(NonNull<u8>, usize);

/// The memory of a ring or a doorbell.
///
/// # Invariants
/// `len` bytes at `start` allow the `Access` until this is dropped, and Rust makes no other use of them meanwhile.
pub struct DeviceMemory<Access> {
    start: NonNull<u8>,
    len: usize,
    release: Option<Release>,
    access: PhantomData<Access>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl<Access> Send for DeviceMemory<Access> {}
// SAFETY: a shared reference gives only the address.
unsafe impl<Access> Sync for DeviceMemory<Access> {}

impl<Access> DeviceMemory<Access> {
    /// Names `len` bytes at `start`. Dropping the result calls `release`, if there is one.
    ///
    /// # Safety
    /// The caller keeps the type's invariants, and `release` is safe to call once with this start and length.
    pub unsafe fn new(start: NonNull<u8>, len: usize, release: Option<Release>) -> Self {
        Self { start, len, release, access: PhantomData }
    }

    /// Gives the address of the first byte.
    #[inline(always)]
    pub fn address(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Fails with `why` unless the memory is aligned for a `T` and has at least `bytes` bytes.
    pub(super) fn require<T>(&self, bytes: u64, why: &'static str) -> Result<()> {
        if self.start.cast::<T>().is_aligned() && bytes <= self.len as u64 {
            Ok(())
        } else {
            Err(Error::BadMemory(why))
        }
    }
}

impl DeviceMemory<InDmabuf> {
    /// The caller takes over the duty not to read the memory before the application polls.
    pub(super) fn into_readable(mut self) -> DeviceMemory<Readable> {
        DeviceMemory { start: self.start, len: self.len, release: self.release.take(), access: PhantomData }
    }
}

impl<Access> Drop for DeviceMemory<Access> {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: the caller of `new` has said that this call is safe.
            unsafe { release(self.start, self.len) }
        }
    }
}

/// A 32-bit register of the device.
///
/// ```
/// # use efa_core::hw::{DeviceMemory, Doorbell};
/// let mut register = 0_u32;
/// // SAFETY: `register` outlives the doorbell, and is not used meanwhile.
/// let memory = unsafe { DeviceMemory::new(std::ptr::NonNull::from(&mut register).cast(), 4, None) };
/// Doorbell::new(memory)?.ring(7);
/// assert_eq!(register, 7);
/// # Ok::<(), efa_core::Error>(())
/// ```
///
/// # Invariants
/// The fields are those of a `DeviceMemory` of 4 aligned bytes.
pub struct Doorbell {
    register: NonNull<u32>,
    release: Option<Release>,
}

// SAFETY: the register belongs to no thread.
unsafe impl Send for Doorbell {}
// SAFETY: the register is only written, with a single instruction that threads may race to run.
unsafe impl Sync for Doorbell {}

impl Doorbell {
    /// Uses the register that is the whole of `memory`.
    pub fn new(mut memory: DeviceMemory<Writable>) -> Result<Self> {
        let register = memory.start.cast::<u32>();
        if !register.is_aligned() || memory.len != size_of::<u32>() {
            return Err(Error::BadMemory("a doorbell must be 4 aligned bytes"));
        }
        Ok(Self { register, release: memory.release.take() })
    }

    /// Writes the register. The caller issues the barrier that must come first.
    #[inline(always)]
    pub fn ring(&self, value: u32) {
        // SAFETY: by the invariant the register is writable and aligned.
        unsafe { arch::store_register(self.address(), value) }
    }

    /// Gives the register's address, for an application that rings it by itself.
    #[inline(always)]
    pub fn address(&self) -> *mut u32 {
        self.register.as_ptr()
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        // SAFETY: by the invariant, this is the memory that `new` was given.
        drop(unsafe { DeviceMemory::<Writable>::new(self.register.cast(), size_of::<u32>(), self.release) });
    }
}
