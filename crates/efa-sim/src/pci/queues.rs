// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How the device tells its driver things: rings in the guest's memory, and MSI-X interrupts.

use std::os::fd::OwnedFd;

use efa_sim_model::memory::Memory;

/// A ring that the device writes: the admin completions, the asynchronous events, or an event queue.
#[derive(Clone, Copy, Default)]
pub struct OutputRing {
    pub base: u64,
    pub depth: u16,
    /// The MSI-X vector that announces its entries.
    pub vector: u8,
    /// How many entries the device has written.
    pub written: u32,
}

impl OutputRing {
    /// Whether the driver has set it up.
    pub fn is_usable(&self) -> bool {
        self.depth.is_power_of_two()
    }

    /// The phase bit of the next entry, which is 1 on the first lap.
    pub fn phase(&self) -> u8 {
        u8::from(self.written & u32::from(self.depth) == 0)
    }

    /// Writes an entry to a usable ring. The byte at `phase_at` has the phase bit, so it goes last.
    pub fn push(&mut self, memory: &impl Memory, entry: &[u8], phase_at: usize) {
        let slot = self.base.saturating_add(u64::from(self.written % u32::from(self.depth)) * entry.len() as u64);
        for part in [phase_at + 1..entry.len(), 0..phase_at, phase_at..phase_at + 1] {
            // Like any DMA, a write to an address that is not the guest's goes nowhere.
            let _ = memory.write(slot.saturating_add(part.start as u64), &entry[part]);
        }
        self.written = self.written.wrapping_add(1);
    }
}

/// The event file behind each MSI-X vector that the guest has enabled.
pub struct Interrupts(pub Vec<Option<OwnedFd>>);

impl Interrupts {
    /// This many vectors, none of them enabled.
    pub fn new(vectors: u16) -> Self {
        Self((0..vectors).map(|_| None).collect())
    }

    /// Interrupts the guest, if it has enabled the vector.
    pub fn raise(&self, vector: u8) {
        if let Some(Some(file)) = self.0.get(usize::from(vector)) {
            let _ = rustix::io::write(file, &1_u64.to_ne_bytes());
        }
    }
}

/// A queue of completion events. It interrupts once for each time that the driver arms it.
pub struct EventQueue {
    ring: OutputRing,
    armed: bool,
    /// Whether there are entries that no interrupt has announced.
    unannounced: bool,
}

impl EventQueue {
    /// The bytes in one event.
    pub const ENTRY_SIZE: usize = 16;

    /// A queue in this ring, not yet armed.
    pub fn new(ring: OutputRing) -> Self {
        Self { ring, armed: false, unannounced: false }
    }

    /// Reports that the armed CQ `cq` has a new entry.
    pub fn post(&mut self, cq: u16, memory: &impl Memory, interrupts: &Interrupts) {
        let mut entry = [0; Self::ENTRY_SIZE];
        entry[0] = self.ring.phase();
        entry[8..10].copy_from_slice(&cq.to_le_bytes());
        self.ring.push(memory, &entry, 0);
        self.unannounced = true;
        self.announce(interrupts);
    }

    /// Allows one more interrupt, which comes at once if an event is waiting.
    pub fn arm(&mut self, interrupts: &Interrupts) {
        self.armed = true;
        self.announce(interrupts);
    }

    fn announce(&mut self, interrupts: &Interrupts) {
        if self.armed && self.unannounced {
            (self.armed, self.unannounced) = (false, false);
            interrupts.raise(self.ring.vector);
        }
    }
}
