// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One PCI function as its driver sees it: what each load and store does.

use std::os::fd::BorrowedFd;

use efa_sim_model::fabric::NicId;
use efa_sim_model::memory::Memory;
use efa_sim_model::{Cluster, Doorbell};
use rustix::io::Errno;

use super::admin_queue::{AdminApi, AdminQueue, CommandRing};
use super::bars::{self, DOORBELL_BAR, REGISTER_BAR, SEND_RING_BAR};
use super::config_space::{self, ConfigSpace};
use super::features;
use super::firmware::Firmware;
use super::guest_memory::GuestMemory;
use super::queues::{Interrupts, OutputRing};

/// VFIO numbers the configuration space as a region after the BARs and the ROM.
pub const CONFIG_REGION: u32 = 7;

/// The offsets of the registers, which all have 32 bits. An address takes two.
pub mod register {
    pub const VERSION: u64 = 0x00;
    pub const CONTROLLER_VERSION: u64 = 0x04;
    pub const CAPABILITIES: u64 = 0x08;
    pub const COMMANDS_ADDRESS: u64 = 0x10;
    pub const COMMANDS_SHAPE: u64 = 0x18;
    pub const COMPLETIONS_ADDRESS: u64 = 0x20;
    pub const COMPLETIONS_SHAPE: u64 = 0x28;
    pub const COMMANDS_PRODUCED: u64 = 0x2c;
    pub const ASYNC_EVENTS_SHAPE: u64 = 0x34;
    pub const ASYNC_EVENTS_ADDRESS: u64 = 0x38;
    pub const ASYNC_EVENTS_CONSUMED: u64 = 0x40;
    pub const INTERRUPT_MASK: u64 = 0x4c;
    pub const CONTROL: u64 = 0x54;
    pub const STATUS: u64 = 0x58;
    pub const READ_REQUEST: u64 = 0x5c;
    pub const READ_RESPONSE_ADDRESS: u64 = 0x60;
    pub const EVENT_QUEUE_DOORBELL: u64 = 0x68;
    pub const COUNT: usize = 27;
}

/// What a reset of the device clears.
#[derive(Default)]
struct AdminState {
    /// What the driver last wrote to each register.
    registers: [u32; register::COUNT],
    queue: AdminQueue,
    async_events: OutputRing,
    /// The vector of an interrupt that the mask is holding back.
    held_interrupt: Option<u8>,
}

/// One emulated EFA.
pub struct Function {
    pub interrupts: Interrupts,
    api: AdminApi,
    bar_sizes: [u64; 6],
    config_space: ConfigSpace,
    admin: AdminState,
    firmware: Firmware,
}

impl Function {
    /// The function of one NIC, as it is at power-on.
    pub fn new(cluster: &Cluster, nic: NicId, api: AdminApi, trap_send_rings: bool) -> Result<Self, Errno> {
        let profile = cluster.profile();
        Ok(Self {
            interrupts: Interrupts::new(features::vectors(profile)),
            api,
            bar_sizes: bars::sizes(profile),
            config_space: ConfigSpace::new(profile, features::vectors(profile)),
            admin: AdminState::default(),
            firmware: Firmware::new(nic, profile, trap_send_rings)?,
        })
    }

    /// The guest's memory, as far as the device may reach it.
    pub fn memory(&self) -> &GuestMemory {
        &self.firmware.memory
    }

    /// The size of a region, or 0 if it is absent.
    pub fn region_size(&self, region: u32) -> u64 {
        match region {
            CONFIG_REGION => config_space::SIZE as u64,
            bar => self.bar_sizes.get(bar as usize).copied().unwrap_or(0),
        }
    }

    /// The file behind a region that is plain memory. Each access to any other comes as a call.
    pub fn region_file(&self, region: u32) -> Option<BorrowedFd<'_>> {
        self.firmware.send_rings.file().filter(|_| region == SEND_RING_BAR)
    }

    /// Destroys every object, and forgets the admin queue.
    pub fn reset(&mut self, cluster: &mut Cluster) {
        cluster.trace(format_args!("{} reset", self.firmware.label(cluster)));
        self.firmware.reset(cluster);
        self.admin = AdminState::default();
    }

    /// Makes the device fall silent and let go of its guest's memory, because the guest has gone.
    pub fn switch_off(&mut self, cluster: &mut Cluster) {
        cluster.switch_off(self.firmware.nic);
        self.memory().unmap(0, u64::MAX);
    }

    /// Answers a load.
    pub fn read(&self, region: u32, offset: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        self.check_range(region, offset, bytes.len())?;
        match region {
            CONFIG_REGION => self.config_space.read(offset as usize, bytes),
            REGISTER_BAR if bytes.len() == 4 => bytes.copy_from_slice(&self.register(offset).to_le_bytes()),
            SEND_RING_BAR => self.firmware.send_rings.memory().read(offset, bytes).map_err(|_| Errno::INVAL)?,
            _ => bytes.fill(0),
        }
        Ok(())
    }

    /// Takes a store. One that breaks a rule of the device is reported, and is no error to the hypervisor.
    pub fn write(&mut self, cluster: &mut Cluster, region: u32, offset: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.check_range(region, offset, bytes.len())?;
        let word = || match bytes.try_into() {
            Ok(word) if offset % 4 == 0 => Ok(u32::from_le_bytes(word)),
            _ => Err(format!("a store of {} bytes at {offset:#x} of BAR {region} is not one 32-bit word", bytes.len())),
        };
        let verdict = match region {
            CONFIG_REGION => {
                self.config_space.write(offset as usize, bytes);
                Ok(())
            }
            REGISTER_BAR => word().and_then(|value| self.write_register(cluster, offset, value)),
            DOORBELL_BAR => word().and_then(|value| self.ring(cluster, offset, value)),
            SEND_RING_BAR => self.firmware.send_rings.store(offset, bytes),
            _ => Ok(()),
        };
        if let Err(rule) = verdict {
            cluster.violation(self.firmware.owner(), format!("{}: {rule}", self.firmware.label(cluster)));
        }
        Ok(())
    }

    /// Tells the driver that the armed CQ `cq` has a new entry.
    pub fn post_completion_event(&mut self, cq: u16) {
        self.firmware.post_completion_event(cq, &self.interrupts);
    }

    /// Tells the driver that the firmware is alive, if it is and if the driver has room for the event.
    pub fn post_keep_alive(&mut self, cluster: &Cluster) {
        const KEEP_ALIVE: u8 = 4;
        const ENTRY_SIZE: usize = 64;
        const PHASE_AT: usize = 4;
        let wanted = (self.firmware.enabled_groups >> KEEP_ALIVE) & 1 != 0 && self.firmware.is_answering(cluster);
        let consumed = self.register(register::ASYNC_EVENTS_CONSUMED);
        let ring = &mut self.admin.async_events;
        // The driver counts in 32 bits, of which a ring needs 16.
        if wanted && ring.is_usable() && (ring.written.wrapping_sub(consumed) as u16) < ring.depth {
            let mut entry = [0; ENTRY_SIZE];
            (entry[0], entry[PHASE_AT]) = (KEEP_ALIVE, ring.phase());
            ring.push(&*self.firmware.memory, &entry, PHASE_AT);
            self.interrupt(self.admin.async_events.vector);
        }
    }

    fn check_range(&self, region: u32, offset: u64, length: usize) -> Result<(), Errno> {
        match offset.checked_add(length as u64) {
            Some(end) if end <= self.region_size(region) => Ok(()),
            _ => Err(Errno::INVAL),
        }
    }

    fn ring(&mut self, cluster: &mut Cluster, offset: u64, value: u32) -> Result<(), String> {
        let doorbell = self.firmware.doorbells.at(offset);
        let doorbell = doorbell.ok_or_else(|| format!("there is no doorbell at {offset:#x} of the doorbells' BAR"))?;
        cluster.ring(self.firmware.nic, doorbell, value);
        match doorbell {
            Doorbell::Send(qp) => self.firmware.send_rings.check_doorbell(qp, value as u16),
            _ => Ok(()),
        }
    }

    fn register(&self, offset: u64) -> u32 {
        const READY: u32 = 1 << 0;
        const RESET_IN_PROGRESS: u32 = 1 << 3;
        /// In tenths of a second.
        const RESET_TIMEOUT: u32 = 31;
        match offset {
            register::VERSION => self.api as u32,
            register::CONTROLLER_VERSION => 1,
            register::CAPABILITIES => (u32::from(features::ADDRESS_BITS) << 8) | (RESET_TIMEOUT << 1),
            // A reset lasts for as long as the driver asks for one.
            register::STATUS => READY | ((self.register(register::CONTROL) & 1) * RESET_IN_PROGRESS),
            _ => self.admin.registers.get(offset as usize / 4).copied().unwrap_or(0),
        }
    }

    fn address_in(&self, low: u64) -> u64 {
        (u64::from(self.register(low + 4)) << 32) | u64::from(self.register(low))
    }

    fn write_register(&mut self, cluster: &mut Cluster, offset: u64, value: u32) -> Result<(), String> {
        if offset == register::CONTROL && value & 1 != 0 {
            self.reset(cluster);
        }
        let stored = self.admin.registers.get_mut(offset as usize / 4);
        *stored.ok_or_else(|| format!("there is no register at {offset:#x}"))? = value;
        let (low, high) = (value as u16, (value >> 16) as u16);
        let ring_at = |base| OutputRing { base, depth: low, vector: (value >> 24) as u8, written: 0 };
        match offset {
            // The driver writes a ring's shape after its address.
            register::COMMANDS_SHAPE => {
                let base = self.address_in(register::COMMANDS_ADDRESS);
                self.admin.queue.commands = CommandRing { base, depth: low, entry_size: high, taken: 0 };
            }
            register::COMPLETIONS_SHAPE => {
                self.admin.queue.completions = ring_at(self.address_in(register::COMPLETIONS_ADDRESS));
            }
            register::ASYNC_EVENTS_SHAPE => {
                self.admin.async_events = ring_at(self.address_in(register::ASYNC_EVENTS_ADDRESS));
            }
            register::COMMANDS_PRODUCED => {
                let before = self.admin.queue.completions;
                let verdict = self.admin.queue.take_commands(low, self.api, &mut self.firmware, cluster);
                if self.admin.queue.completions.written != before.written {
                    self.interrupt(before.vector);
                }
                return verdict;
            }
            register::INTERRUPT_MASK => {
                if let Some(vector) = self.admin.held_interrupt.take() {
                    self.interrupt(vector);
                }
            }
            register::READ_REQUEST => {
                // The driver never loads a register. It names one, and watches memory for its request's id.
                let address = self.address_in(register::READ_RESPONSE_ADDRESS);
                let _ = self.memory().write(address.saturating_add(4), &self.register(high.into()).to_le_bytes());
                let _ = self.memory().write(address, &value.to_le_bytes());
            }
            register::EVENT_QUEUE_DOORBELL if value >> 31 != 0 => {
                if let Some(queue) = self.firmware.event_queues.get_mut(&low) {
                    queue.arm(&self.interrupts);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Announces an admin completion or an asynchronous event, unless the driver has masked them.
    fn interrupt(&mut self, vector: u8) {
        match self.register(register::INTERRUPT_MASK) & 1 {
            0 => self.interrupts.raise(vector),
            _ => self.admin.held_interrupt = Some(vector),
        }
    }
}
