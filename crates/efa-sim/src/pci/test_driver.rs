// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A driver for the tests, with a guest's memory that has forbidden bytes on both sides.

use std::fs::File;
use std::os::unix::fs::FileExt;

use efa_sim_model::fabric::NicId;
use efa_sim_model::memory::Memory;
use efa_sim_model::profile::Profile;
use efa_sim_model::{Cluster, Config, Event};
use zerocopy::{FromBytes, IntoBytes};

use super::admin_queue::AdminApi;
use super::bars::{DOORBELL_BAR, PAGE, REGISTER_BAR, SEND_RING_BAR};
use super::commands::{self, CHECKSUM_AT, FLAGS_AT, LONG_ENTRY, Opcode, SHORT_ENTRY, packed};
use super::function::{Function, register};
use super::mapping::Mapping;

/// The guest's memory. The admin queue is at its start, and the tests have the rest from `FREE`.
pub const RAM: u64 = 0x1_0000_0000;
pub const RAM_SIZE: u64 = 1 << 20;
pub const COMMANDS: u64 = RAM;
pub const COMPLETIONS: u64 = RAM + PAGE;
pub const FREE: u64 = RAM + 4 * PAGE;

const DEPTH: u16 = 8;
const GUARD_SIZE: u64 = 16 * PAGE;
const FORBIDDEN: &[u8] = b"not for a guest!";

/// What a command gave: what follows its completion's header, or else its status.
pub type Outcome = Result<Vec<u8>, u8>;

/// The reply to a command that creates a QP.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Qp {
    pub handle: u32,
    numbers: [u16; 4],
    pub send_doorbell: u32,
    pub receive_doorbell: u32,
    pub send_ring: u32,
}

/// A guest's driver, as far as the tests need one, with the device that it drives.
pub struct Driver {
    pub cluster: Cluster,
    pub function: Function,
    api: AdminApi,
    file: File,
    produced: u16,
}

impl Driver {
    /// A device with the `full` profile and these changes to it, whose admin queue is ready.
    pub fn new(changes: &str, api: AdminApi, trap_send_rings: bool) -> Self {
        let profile = Profile::parse(&format!("version = 1\n{}", changes.replace(' ', "\n"))).unwrap();
        let cluster = Cluster::new(Config::new(profile, 1), None);
        let function = Function::new(&cluster, NicId(0), api, trap_send_rings).unwrap();
        let file = tempfile::tempfile().unwrap();
        for start in [0, GUARD_SIZE + RAM_SIZE] {
            file.write_all_at(&FORBIDDEN.repeat(GUARD_SIZE as usize / FORBIDDEN.len()), start).unwrap();
        }
        let mut driver = Self { cluster, function, api, file, produced: 0 };
        driver.map_memory();
        driver.restart();
        driver
    }

    /// Opens the memory to the device, as two areas so that an access can span them.
    pub fn map_memory(&self) {
        self.function.memory().unmap(0, u64::MAX);
        for offset in [0, RAM_SIZE / 2] {
            let mapping = Mapping::new(&self.file, GUARD_SIZE + offset, RAM_SIZE / 2, true).unwrap();
            self.function.memory().map(RAM + offset, RAM_SIZE / 2, Some(mapping)).unwrap();
        }
    }

    /// Fails if the device has written the bytes around the guest's memory, or copied any of them.
    pub fn check_guards(&self) {
        let mut bytes = vec![0; (RAM_SIZE + 2 * GUARD_SIZE) as usize];
        self.file.read_exact_at(&mut bytes, 0).unwrap();
        let (before, rest) = bytes.split_at(GUARD_SIZE as usize);
        let (inside, after) = rest.split_at(RAM_SIZE as usize);
        assert!([before, after].concat().chunks(FORBIDDEN.len()).all(|chunk| chunk == FORBIDDEN), "a write escaped");
        assert!(!inside.windows(8).any(|window| window == &FORBIDDEN[..8]), "a read escaped");
    }

    /// Resets the device, and sets up its admin queue.
    pub fn restart(&mut self) {
        self.set(register::CONTROL, 1);
        self.set(register::CONTROL, 0);
        self.restart_admin_queue();
    }

    /// Sets up the admin queue again, and leaves the device's objects alone.
    pub fn restart_admin_queue(&mut self) {
        self.produced = 0;
        self.poke(COMPLETIONS, &[0; PAGE as usize]);
        self.set_address(register::COMMANDS_ADDRESS, COMMANDS);
        self.set(register::COMMANDS_SHAPE, ((self.entry_size() as u32) << 16) | u32::from(DEPTH));
        self.set_address(register::COMPLETIONS_ADDRESS, COMPLETIONS);
        self.set(register::COMPLETIONS_SHAPE, ((SHORT_ENTRY as u32) << 16) | u32::from(DEPTH));
    }

    fn entry_size(&self) -> usize {
        if self.api == AdminApi::CheckedCommands { LONG_ENTRY } else { SHORT_ENTRY }
    }

    /// Stores to a BAR, which must accept it.
    pub fn store(&mut self, bar: u32, offset: u64, bytes: &[u8]) {
        self.function.write(&mut self.cluster, bar, offset, bytes).unwrap();
    }

    /// Writes a register.
    pub fn set(&mut self, register: u64, value: u32) {
        self.store(REGISTER_BAR, register, value.as_bytes());
    }

    /// Writes an address to a pair of registers.
    pub fn set_address(&mut self, register: u64, address: u64) {
        self.set(register, address as u32);
        self.set(register + 4, (address >> 32) as u32);
    }

    /// Rings the doorbell at this offset, and lets the device make a pass.
    pub fn ring(&mut self, doorbell: u32, value: u32) {
        self.store(DOORBELL_BAR, doorbell.into(), value.as_bytes());
        self.cluster.poll();
    }

    /// Writes to the guest's memory as its processor would, whatever the device may reach.
    pub fn poke(&self, address: u64, bytes: &[u8]) {
        assert!(address + bytes.len() as u64 <= RAM + RAM_SIZE);
        self.file.write_all_at(bytes, address - RAM + GUARD_SIZE).unwrap();
    }

    /// Reads the guest's memory, where the device may reach it.
    pub fn peek(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.function.memory().read(address, &mut bytes).unwrap();
        bytes
    }

    /// The rules that have been broken since the last call. Completion events are passed on.
    pub fn violations(&mut self) -> Vec<String> {
        let mut messages = Vec::new();
        while let Some(event) = self.cluster.next_event() {
            match event {
                Event::Violation { message, .. } => messages.push(message),
                Event::Completion { cq, .. } => self.function.post_completion_event(cq),
                _ => {}
            }
        }
        messages
    }

    /// Sends a command, after `garble` has had the finished entry. Returns the completion's slot.
    pub fn submit(&mut self, opcode: u8, flags: u8, payload: &[u8], garble: impl FnOnce(&mut [u8])) -> Vec<u8> {
        let (size, slot) = (self.entry_size(), u64::from(self.produced % DEPTH));
        let mut entry = packed![self.produced & 0xfff, opcode, flags | u8::from(self.produced & DEPTH == 0)];
        entry.resize(if size == LONG_ENTRY { 12 } else { 4 }, 0);
        entry.extend(payload);
        entry.resize(size, 0);
        if size == LONG_ENTRY {
            let checksum = commands::checksum(&entry);
            entry[CHECKSUM_AT..][..2].copy_from_slice(&checksum);
        }
        garble(&mut entry);
        self.poke(COMMANDS + slot * size as u64, &entry);
        self.produced = self.produced.wrapping_add(1);
        self.set(register::COMMANDS_PRODUCED, self.produced.into());
        self.peek(COMPLETIONS + slot * SHORT_ENTRY as u64, SHORT_ENTRY)
    }

    /// Sends a command, and checks its completion's id, phase and checksum.
    pub fn command_with_flags(&mut self, opcode: Opcode, flags: u8, payload: &[u8]) -> Outcome {
        let index = self.produced;
        let completion = self.submit(opcode as u8, flags, payload, |_| {});
        assert_eq!(completion[..2], (index & 0xfff).to_le_bytes());
        assert_eq!(completion[FLAGS_AT], u8::from(index & DEPTH == 0));
        let checksum = if self.api == AdminApi::Plain { [0; 2] } else { commands::checksum(&completion) };
        assert_eq!(completion[CHECKSUM_AT..][..2], checksum);
        if completion[2] == 0 { Ok(completion[8..].to_vec()) } else { Err(completion[2]) }
    }

    /// The start of the answer to a command that must succeed.
    pub fn command<T: FromBytes>(&mut self, opcode: Opcode, payload: &[u8]) -> T {
        T::read_from_prefix(&self.command_with_flags(opcode, 0, payload).unwrap()).ok().unwrap().0
    }

    /// Makes PD 0, AH 0 for the device itself, CQ 0 and a QP that is ready to send.
    /// The CQ's ring is at `FREE`, and the receive ring one page further.
    pub fn start_qp(&mut self) -> Qp {
        let _: u16 = self.command(Opcode::AllocPd, &[]);
        let _: u16 = self.command(Opcode::CreateAh, self.own_address().as_bytes());
        let _: u16 = self.command(Opcode::CreateCq, self.cq_at(FREE).as_bytes());
        let qp: Qp = self.command(Opcode::CreateQp, qp_at(FREE + PAGE).as_bytes());
        let ready = commands::ModifyQp { mask: 1, qp: qp.handle, state: 3, ..Default::default() };
        self.command::<()>(Opcode::ModifyQp, ready.as_bytes());
        qp
    }

    /// The command that makes an AH for the device itself, in PD 0.
    pub fn own_address(&self) -> commands::CreateAh {
        commands::CreateAh { gid: self.cluster.fabric().gid(NicId(0)), pd: 0 }
    }

    /// A CQ of 32 entries in each sub-CQ.
    pub fn cq_at(&self, address: u64) -> commands::CreateCq {
        let sub_cqs = self.cluster.profile().sub_cqs;
        commands::CreateCq { entry_format: 8, depth: 32, address, sub_cqs, ..Default::default() }
    }

    /// Stores a WQE in its slot of the first lap, 8 bytes at a time.
    pub fn store_wqe(&mut self, qp: Qp, slot: u64, wqe: &[u8]) {
        for (index, word) in wqe.chunks(8).enumerate() {
            self.store(SEND_RING_BAR, u64::from(qp.send_ring) + 64 * slot + 8 * index as u64, word);
        }
    }
}

/// An SRD QP with 16 entries each way.
pub fn qp_at(rq_address: u64) -> commands::CreateQp {
    let (sq_bytes, rq_bytes) = (16 * 64, 16 * 16);
    commands::CreateQp {
        transport: 2,
        rq_address,
        sq_bytes,
        sq_depth: 16,
        rq_bytes,
        rq_depth: 16,
        ..Default::default()
    }
}

/// A region of small pages with every right. `pages` is the start of the command's field of that name.
pub fn region(iova: u64, length: u64, pages: &[u8]) -> commands::RegMr {
    let mut command = commands::RegMr { iova, length, page_shift: 12, access: 7, ..Default::default() };
    command.pages[..pages.len()].copy_from_slice(pages);
    command
}

/// A signalled RDMA write to QP 0 through AH 0. Each end is a key and an address.
pub fn write_wqe(from: (u32, u64), to: (u32, u64), length: u32) -> Vec<u8> {
    const SIGNALLED_WRITE: u32 = 0x1c82_0000;
    const ONE_BUFFER: u32 = 1 << 16;
    packed![SIGNALLED_WRITE, ONE_BUFFER, [0_u32; 6], length, to.0, to.1, length, from.0, from.1]
}
