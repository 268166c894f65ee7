// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The receive ring, which lives in host memory, and its doorbell.

use super::{DeviceMemory, Doorbell, Writable, arch};
use crate::wire::receive::{DESCRIPTOR_BYTES, Descriptor};
use crate::{Error, Result};

/// A receive queue's ring and doorbell. It has no cursor: a descriptor's number says where it goes.
///
/// # Invariants
/// The memory is aligned for descriptors, and holds `mask + 1` of them.
#[repr(C)]
pub struct ReceiveRing {
    mask: u32,
    doorbell: Doorbell,
    memory: DeviceMemory<Writable>,
}

impl ReceiveRing {
    /// Uses `memory` as a ring of so many `descriptors`, which is a power of two.
    pub fn new(memory: DeviceMemory<Writable>, doorbell: Doorbell, descriptors: u16) -> Result<Self> {
        if !descriptors.is_power_of_two() {
            return Err(Error::BadMemory("the size of a receive ring must be a power of two"));
        }
        let bytes = u32::from(descriptors) * DESCRIPTOR_BYTES;
        memory.require::<Descriptor>(bytes.into(), "the receive ring is misaligned, or too small for its depth")?;
        Ok(Self { mask: u32::from(descriptors) - 1, doorbell, memory })
    }

    /// Stores the queue's descriptor with this `number`.
    #[inline(always)]
    pub(crate) fn store(&mut self, number: u32, descriptor: Descriptor) {
        // SAFETY: by the invariant, the masked number is inside the memory. The device does not look there until the
        // doorbell, whose barrier keeps this store before it.
        unsafe { self.memory.address().cast::<Descriptor>().add((number & self.mask) as usize).write(descriptor) }
    }

    /// Tells the device that the queue has had `count` descriptors in all.
    #[inline(always)]
    pub(crate) fn ring_doorbell(&self, count: u32) {
        arch::before_receive_doorbell();
        self.doorbell.ring((count as u16).into());
    }

    /// Gives the addresses of the ring and of the doorbell, for an application that posts by itself.
    pub fn addresses(&self) -> (*mut u8, *mut u32) {
        (self.memory.address(), self.doorbell.address())
    }
}
