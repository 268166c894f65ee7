//! The receive ring, which lives in host memory, and its doorbell.

use core::num::NonZeroU16;
use core::ptr::NonNull;

use super::mapping::unmap;
use super::{DeviceFile, Doorbell, arch};
use crate::error::{Error, Result};
use crate::wire::receive::{DESCRIPTOR_BYTES, Descriptor};

pub struct ReceiveRing {
    start: NonNull<Descriptor>,
    doorbell: Doorbell,
    mapped_bytes: u32,
    /// Keeps the bits of `written` that are a descriptor's offset inside the mapping.
    mask: u32,
    /// Bytes written, ever.
    written: u32,
}

// SAFETY: the mapping is owned.
unsafe impl Send for ReceiveRing {}

impl ReceiveRing {
    /// `descriptors` is a power of two.
    pub fn map(file: DeviceFile, (key, size): (u64, u64), doorbell: Doorbell, descriptors: NonZeroU16) -> Result<Self> {
        let needed = u32::from(descriptors.get()) * DESCRIPTOR_BYTES;
        let mapped_bytes = u32::try_from(size)
            .ok()
            .filter(|&size| size >= needed)
            .ok_or(Error::bad_reply("the kernel gave a receive ring of the wrong size", size as i64))?;
        let start = file.map(key, 0, size, libc::PROT_WRITE)?;
        Ok(Self { start, doorbell, mapped_bytes, mask: needed - DESCRIPTOR_BYTES, written: 0 })
    }

    #[inline(always)]
    pub fn writer(&mut self) -> ReceiveWriter<'_> {
        ReceiveWriter { start: self.start, mask: self.mask, written: self.written, total: &mut self.written }
    }

    /// Hands the descriptors to the device.
    #[inline(always)]
    pub fn publish(&mut self) {
        let count = (self.written / DESCRIPTOR_BYTES) as u16;
        arch::before_receive_doorbell();
        self.doorbell.ring(count.into());
    }

    /// Goes back to where a new queue starts.
    pub fn rewind(&mut self) {
        self.written = 0;
    }

    pub fn addresses(&self) -> (*mut u8, *mut u32) {
        (self.start.as_ptr().cast(), self.doorbell.address())
    }
}

impl Drop for ReceiveRing {
    fn drop(&mut self) {
        // SAFETY: mapped in `map`.
        unsafe { unmap(self.start, self.mapped_bytes as usize) }
    }
}

/// A copy of the ring's cursor, which a loop can keep in registers.
pub struct ReceiveWriter<'a> {
    start: NonNull<Descriptor>,
    mask: u32,
    written: u32,
    total: &'a mut u32,
}

impl ReceiveWriter<'_> {
    #[inline(always)]
    pub fn push(&mut self, descriptor: Descriptor) {
        // SAFETY: the masked offset is inside the mapping. This is ordinary memory until the doorbell, whose barrier
        // keeps the store before it.
        unsafe { self.start.byte_add((self.written & self.mask) as usize).write(descriptor) }
        self.written = self.written.wrapping_add(DESCRIPTOR_BYTES);
    }
}

impl Drop for ReceiveWriter<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        *self.total = self.written;
    }
}
