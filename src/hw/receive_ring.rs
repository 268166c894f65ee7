//! The receive ring, which lives in host memory, and its doorbell.

use core::num::NonZeroU16;
use core::ptr::NonNull;

use super::mapping::unmap;
use super::{DeviceFile, Doorbell, arch};
use crate::error::{Error, Result};

type Descriptor = [u64; 2];

pub struct ReceiveRing {
    /// At least `mask + 1` descriptors.
    start: NonNull<Descriptor>,
    doorbell: Doorbell,
    mapped_bytes: u32,
    mask: u16,
    /// Descriptors written, ever.
    written: u16,
}

// SAFETY: the mapping is owned.
unsafe impl Send for ReceiveRing {}

impl ReceiveRing {
    /// `descriptors` is a power of two.
    pub fn map(file: DeviceFile, (key, size): (u64, u64), doorbell: Doorbell, descriptors: NonZeroU16) -> Result<Self> {
        let needed = u32::from(descriptors.get()) * size_of::<Descriptor>() as u32;
        let mapped_bytes = u32::try_from(size)
            .ok()
            .filter(|&size| size >= needed)
            .ok_or(Error::bad_reply("the kernel gave a receive ring of the wrong size", size as i64))?;
        let start = file.map(key, 0, size, libc::PROT_WRITE)?;
        Ok(Self { start, doorbell, mapped_bytes, mask: descriptors.get() - 1, written: 0 })
    }

    #[inline(always)]
    pub fn push(&mut self, [first, second]: Descriptor) {
        let index = usize::from(self.written & self.mask);
        self.written = self.written.wrapping_add(1);
        // SAFETY: the masked index is inside the mapping.
        unsafe {
            let slot = self.start.add(index).cast::<u64>();
            slot.write_volatile(first);
            slot.add(1).write_volatile(second);
        }
    }

    /// Hands the descriptors to the device.
    #[inline(always)]
    pub fn publish(&mut self) {
        let count = self.written;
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
