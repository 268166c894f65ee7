// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A guest's memory, by the addresses that its driver gives the device. All DMA goes through here.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;

use efa_sim_model::memory::{Memory, MemoryError};
use rustix::io::Errno;

use super::mapping::Mapping;
use crate::output;

/// The ranges of addresses that the hypervisor has opened to the device.
#[derive(Default)]
pub struct GuestMemory {
    /// By their first address. They do not overlap.
    areas: RefCell<BTreeMap<u64, Area>>,
    has_advised_sharing: Cell<bool>,
}

struct Area {
    end: u64,
    /// Absent if the hypervisor keeps this memory to itself, as it does with ROMs.
    mapping: Option<Mapping>,
}

impl GuestMemory {
    /// Opens a range to the device. It must not overlap one that is open.
    pub fn map(&self, start: u64, length: u64, mapping: Option<Mapping>) -> Result<(), Errno> {
        let end = start.checked_add(length).filter(|_| length != 0).ok_or(Errno::INVAL)?;
        let mut areas = self.areas.borrow_mut();
        if areas.range(..end).next_back().is_some_and(|(_, area)| area.end > start) {
            return Err(Errno::EXIST);
        }
        areas.insert(start, Area { end, mapping });
        Ok(())
    }

    /// Closes every area that the range touches. QEMU also names ranges that it never opened.
    pub fn unmap(&self, start: u64, length: u64) {
        let end = start.saturating_add(length);
        self.areas.borrow_mut().retain(|&first, area| area.end <= start || first >= end);
    }

    /// Calls `copy` for each part of an access, with its mapping, its offset there and its place in the access.
    fn for_each_part(
        &self,
        address: u64,
        length: usize,
        mut copy: impl FnMut(&Mapping, u64, Range<usize>) -> Result<(), MemoryError>,
    ) -> Result<(), MemoryError> {
        let areas = self.areas.borrow();
        let mut done = 0;
        while done < length {
            // This cannot overflow, since the bytes before it lay inside areas.
            let next = address + done as u64;
            let found = areas.range(..=next).next_back().filter(|(_, area)| next < area.end);
            let (start, area) = found.ok_or(MemoryError::Unmapped)?;
            let mapping = area.mapping.as_ref().ok_or_else(|| self.unshared(next))?;
            let part = (area.end - next).min((length - done) as u64) as usize;
            copy(mapping, next - start, done..done + part)?;
            done += part;
        }
        Ok(())
    }

    fn unshared(&self, address: u64) -> MemoryError {
        if !self.has_advised_sharing.replace(true) {
            output::say(format_args!(
                "cannot reach the guest's memory at {address:#x}: give QEMU a memory-backend-memfd with share=on"
            ));
        }
        MemoryError::Unmapped
    }
}

impl Memory for GuestMemory {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), MemoryError> {
        self.for_each_part(address, bytes.len(), |mapping, offset, part| mapping.read(offset, &mut bytes[part]))
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), MemoryError> {
        self.for_each_part(address, bytes.len(), |mapping, offset, part| mapping.write(offset, &bytes[part]))
    }
}
