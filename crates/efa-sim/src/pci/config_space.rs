// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The function's PCI configuration space: a type 0 header and the MSI-X capability.

use efa_sim_model::profile::Profile;
use zerocopy::IntoBytes;

use super::bars::{self, MSIX_BAR, PAGE, SEND_RING_BAR};

/// The bytes in a conventional PCI function's configuration space.
pub const SIZE: usize = 256;

const AMAZON: u16 = 0x1d0f;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const CLASS: usize = 0x0b;
const FIRST_BAR: usize = 0x10;
const SUBSYSTEM: usize = 0x2c;
const CAPABILITY_POINTER: usize = 0x34;
const MSIX: usize = 0x40;

/// The bytes, and which of their bits the guest can change.
#[derive(Clone)]
pub struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
}

impl ConfigSpace {
    /// The space of a function with this many MSI-X vectors, before the guest has written to it.
    pub fn new(profile: &Profile, vectors: u16) -> Self {
        const MEMORY_AND_BUS_MASTER: u16 = 0x06;
        const HAS_CAPABILITIES: u16 = 0x10;
        const NETWORK_CONTROLLER: u8 = 0x02;
        const PREFETCHABLE_64_BIT: u64 = 0x0c;
        const MSIX_ID: u8 = 0x11;
        const ENABLE_AND_MASK: u16 = 0xc000;

        let mut space = Self { bytes: [0; SIZE], writable: [0; SIZE] };
        space.define(0, [AMAZON, profile.part_id], [0; 2]);
        space.define(COMMAND, 0, MEMORY_AND_BUS_MASTER);
        space.define(STATUS, HAS_CAPABILITIES, 0);
        space.define(CLASS, NETWORK_CONTROLLER, 0);
        // Software learns a BAR's size from the address bits that it cannot set.
        for (bar, size) in bars::sizes(profile).into_iter().enumerate().filter(|&(_, size)| size != 0) {
            match bar as u32 {
                SEND_RING_BAR => space.define(FIRST_BAR + 4 * bar, PREFETCHABLE_64_BIT, !(size - 1)),
                _ => space.define(FIRST_BAR + 4 * bar, 0, !(size - 1) as u32),
            }
        }
        space.define(SUBSYSTEM, [AMAZON, profile.part_id], [0; 2]);
        space.define(CAPABILITY_POINTER, MSIX as u8, 0);
        space.define(MSIX, MSIX_ID, 0);
        space.define(MSIX + 2, vectors - 1, ENABLE_AND_MASK);
        // The table is in the BAR's first page and the pending bits in its second. QEMU emulates both.
        space.define(MSIX + 4, [MSIX_BAR, PAGE as u32 | MSIX_BAR], [0; 2]);
        space
    }

    fn define<T: IntoBytes + zerocopy::Immutable>(&mut self, offset: usize, value: T, writable: T) {
        let field = offset..offset + size_of::<T>();
        self.bytes[field.clone()].copy_from_slice(value.as_bytes());
        self.writable[field].copy_from_slice(writable.as_bytes());
    }

    /// Copies bytes out. Those past the end are left as they were.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        bytes.iter_mut().zip(self.bytes.iter().skip(offset)).for_each(|(to, from)| *to = *from);
    }

    /// Changes the writable bits among these bytes.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        for ((old, writable), new) in self.bytes.iter_mut().zip(self.writable).skip(offset).zip(bytes) {
            *old = (*old & !writable) | (new & writable);
        }
    }
}
