// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Turns single-stepped x86-64 instructions into events.

use anyhow::{Result, ensure};
use iced_x86::{DecoderOptions, InstructionInfoFactory, Mnemonic, OpAccess, Register};

use super::rules::{Event, Rules};

pub const RULES: Rules =
    Rules { store_bytes: 8, atomic_opens_batch: true, descriptors_need_fence: false, cached_loads_stay_in_order: true };

pub struct Decoder(InstructionInfoFactory);

impl Default for Decoder {
    fn default() -> Self {
        Self(InstructionInfoFactory::new())
    }
}

impl Decoder {
    /// A step is the instruction's address, 16 bytes of code, and the general registers before it.
    pub fn decode(&mut self, step: [u64; 19], events: &mut Vec<Event>) -> Result<()> {
        let [address, low, high, registers @ ..] = step;
        let code = [low.to_le_bytes(), high.to_le_bytes()].concat();
        let instruction = iced_x86::Decoder::with_ip(64, &code, address, DecoderOptions::NONE).decode();
        ensure!(!instruction.is_invalid(), "cannot decode {code:x?}");
        match instruction.mnemonic() {
            Mnemonic::Sfence => events.push(Event::WriteFence),
            Mnemonic::Lfence => events.push(Event::ReadFence),
            _ => {}
        }
        // Segments count as 0: thread-local storage is not device memory.
        let value = |register: Register, _, _| {
            Some(if register.is_gpr() { registers[register.full_register().number()] } else { 0 })
        };
        let atomic = instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
        for memory in self.0.info(&instruction).used_memory() {
            let at = memory.virtual_address(0, value).unwrap_or(0);
            // A repeated string instruction has no size, and traps after each element.
            let size = memory.memory_size().size().max(1) as u64;
            match memory.access() {
                OpAccess::None | OpAccess::NoMemAccess => {}
                _ if atomic => events.push(Event::Atomic(at)),
                OpAccess::Read | OpAccess::CondRead => events.push(Event::Load(at, size)),
                OpAccess::Write | OpAccess::CondWrite => events.push(Event::Store(at, size)),
                _ => events.extend([Event::Load(at, size), Event::Store(at, size)]),
            }
        }
        Ok(())
    }
}
