// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The receive ring, which lives in host memory, and its doorbell.

use core::num::NonZeroU16;
use core::ptr::NonNull;

use super::mapping::unmap;
use super::{DeviceFile, Doorbell, arch};
use crate::error::{Error, Result};
use crate::wire::receive::{DESCRIPTOR_BYTES, Descriptor};

/// A receive queue's ring and doorbell. It has no cursor: a descriptor's position, which counts the bytes
/// before it, says where it goes.
///
/// # Invariants
/// `start` is an aligned, writable mapping of `mapped_bytes` bytes, which this owns. `offset_mask` is a multiple of the
/// size of a descriptor, and with one more descriptor it is at most `mapped_bytes`.
pub struct ReceiveRing {
    start: NonNull<Descriptor>,
    doorbell: Doorbell,
    mapped_bytes: u32,
    offset_mask: u32,
}

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl Send for ReceiveRing {}

impl ReceiveRing {
    /// Maps the `size` bytes at `key` as a ring of `descriptors`, which is a power of two.
    pub fn map(file: DeviceFile, (key, size): (u64, u64), doorbell: Doorbell, descriptors: NonZeroU16) -> Result<Self> {
        let mapped_bytes = u32::try_from(size)
            .ok()
            .filter(|&size| size >= u32::from(descriptors.get()) * DESCRIPTOR_BYTES)
            .ok_or(Error::bad_reply("the kernel gave a receive ring of the wrong size", size as i64))?;
        let start = file.map(key, 0, size, libc::PROT_WRITE)?;
        Ok(Self { start, doorbell, mapped_bytes, offset_mask: u32::from(descriptors.get() - 1) * DESCRIPTOR_BYTES })
    }

    /// Stores the queue's descriptor at `position`.
    #[inline(always)]
    pub fn store(&mut self, position: u32, descriptor: Descriptor) {
        // SAFETY: by the invariant, the masked position is inside the mapping. The device does not look there until the
        // doorbell, whose barrier keeps this store before it.
        unsafe { self.start.byte_add((position & self.offset_mask) as usize).write(descriptor) }
    }

    /// Hands the descriptors before `position` to the device.
    #[inline(always)]
    pub fn ring_doorbell(&self, position: u32) {
        let count = (position / DESCRIPTOR_BYTES) as u16;
        arch::before_receive_doorbell();
        self.doorbell.ring(count.into());
    }

    /// Gives the addresses of the ring and of the doorbell, for an application that posts by itself.
    pub fn addresses(&self) -> (*mut u8, *mut u32) {
        (self.start.as_ptr().cast(), self.doorbell.address())
    }
}

impl Drop for ReceiveRing {
    fn drop(&mut self) {
        // SAFETY: by the invariant, this is the mapping that `map` made.
        unsafe { unmap(self.start.cast(), self.mapped_bytes as usize) }
    }
}
