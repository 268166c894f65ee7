// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Turns qemu's log of the provider's instructions into events, with the help of its disassembly.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, process};

use anyhow::{Context, Result, ensure};
use testbed::shape::Shape;
use testbed::{CommandExt, Provider, RdmaCore, artefacts};

use super::rules::{Call, Event, Rules};
use super::{numbers, parse};

pub const RULES: Rules = Rules {
    store_bytes: 64,
    atomic_opens_batch: false,
    descriptors_need_fence: true,
    cached_loads_stay_in_order: false,
};

/// X0 to X30, and the stack pointer.
type Registers = [u64; 32];

pub struct Tracer {
    rdma: RdmaCore,
    program: PathBuf,
    /// The provider's instructions, by their offset in it.
    code: HashMap<u64, String>,
}

impl Tracer {
    pub fn new(rdma: &RdmaCore, program: PathBuf) -> Result<Self> {
        let listing = Command::new("aarch64-linux-gnu-objdump")
            .args(["--disassemble", "--no-show-raw-insn"])
            .arg(Provider::Ours.path(rdma)?)
            .stdout_text()?;
        let code = listing.lines().filter_map(|line| {
            let (offset, text) = line.trim_start().split_once(":\t")?;
            Some((u64::from_str_radix(offset, 16).ok()?, text.to_owned()))
        });
        Ok(Self { rdma: rdma.clone(), program, code: code.collect() })
    }

    pub fn trace(&self, shape: Shape) -> Result<Vec<Call>> {
        let mut command = shape.sim(&self.rdma, Provider::Ours)?.command(&self.program)?;
        command.arg(shape.sub_cqs.to_string());
        // In a reserved address space, qemu loads the provider at the same place each time. A first run says where.
        command.env("QEMU_RESERVED_VA", "64G");
        let [base, marker] = provider_addresses(&command.stdout_text()?)?;
        let end = base + self.code.keys().max().context("an empty disassembly")?;
        let log_file = artefacts::target_dir().join(format!("qemu-{}.log", process::id()));
        let output = command
            .env("QEMU_LOG", "cpu,nochain")
            .env("QEMU_LOG_FILENAME", &log_file)
            .env("QEMU_DFILTER", format!("{base:#x}..{end:#x}"))
            // One setting, by its names before and after qemu 8.1.
            .env("QEMU_SINGLESTEP", "1")
            .env("QEMU_ONE_INSN_PER_TB", "1")
            .stdout_text()?;
        let log = fs::read_to_string(&log_file)?;
        fs::remove_file(log_file)?;
        ensure!(provider_addresses(&output)? == [base, marker], "the provider moved");

        let (mut calls, mut marks) = (parse(&output)?, 0);
        for step in log.split("PC=").skip(1) {
            let (address, registers) = read_step(step).with_context(|| format!("a bad step: {step}"))?;
            marks += usize::from(address == marker);
            if marks % 2 == 1 {
                let text = self.code.get(&(address - base)).context("a step outside the code")?;
                let event = decode(text, &registers).with_context(|| format!("cannot decode {text}"))?;
                calls.get_mut(marks / 2).context("too many marks")?.events.extend(event);
            }
        }
        ensure!(marks == 2 * calls.len(), "{marks} marks for {} calls", calls.len());
        Ok(calls)
    }
}

fn provider_addresses(output: &str) -> Result<[u64; 2]> {
    let line = output.lines().find_map(|line| line.strip_prefix("provider "));
    numbers(line.context("the program did not locate the provider")?)
}

/// Reads `ADDRESS X00=VALUE ... SP=VALUE`.
fn read_step(step: &str) -> Option<(u64, Registers)> {
    let mut values = step.split_ascii_whitespace().map(|word| u64::from_str_radix(word.rsplit('=').next()?, 16).ok());
    let address = values.next()??;
    let registers: Vec<u64> = values.take(32).collect::<Option<_>>()?;
    Some((address, registers.try_into().ok()?))
}

/// The outer `None` is for a memory access that is not understood.
fn decode(text: &str, registers: &Registers) -> Option<Option<Event>> {
    let (mnemonic, operands) = text.split_once('\t').unwrap_or((text, ""));
    let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| mnemonic.starts_with(prefix));
    let address = || address(operands, registers);
    Some(match (mnemonic, operands) {
        ("dsb", "st") => Some(Event::WriteFence),
        ("dmb", "oshst") => Some(Event::DescriptorFence),
        ("dmb", "oshld") => Some(Event::ReadFence),
        _ if is(&["swp", "cas", "ldadd", "ldset", "ldclr", "stxr", "stlxr"]) => Some(Event::Atomic(address()?)),
        _ if is(&["ld"]) => Some(Event::Load(address()?, size(mnemonic, operands)?)),
        _ if is(&["st"]) => Some(Event::Store(address()?, size(mnemonic, operands)?)),
        _ => None,
    })
}

/// Computes the address of `[base]`, `[base, #offset]` or `[base, index, extension #shift]`.
fn address(operands: &str, registers: &Registers) -> Option<u64> {
    let value = |word: &str| match word.split_at_checked(1)? {
        ("#", number) => number.parse::<i64>().ok().map(|number| number as u64),
        ("s", "p") => Some(registers[31]),
        ("x", number) => registers.get(number.parse::<usize>().ok()?).copied(),
        ("w", number) => registers.get(number.parse::<usize>().ok()?).map(|value| value & 0xffff_ffff),
        _ => None,
    };
    let mut parts = operands.rsplit_once('[')?.1.split_once(']')?.0.split(", ");
    let base = value(parts.next()?)?;
    let offset = parts.next().map_or(Some(0), value)?;
    let extension = parts.next().unwrap_or("");
    let offset = if extension.starts_with("sxtw") { offset as i32 as u64 } else { offset };
    let shift = extension.split_once(' ').map_or(Some(0), |(_, shift)| value(shift))?;
    Some(base.wrapping_add(offset << shift))
}

fn size(mnemonic: &str, operands: &str) -> Option<u64> {
    let width = |letter| Some(1 << "bhsdq".find(letter)?);
    if let Some(list) = operands.strip_prefix('{') {
        // `{v0.2d-v3.2d}`, or one lane as in `{v0.s}[1]`.
        let arrangement = list.split_once('}')?.0.rsplit_once('.')?.1;
        let (lanes, letter) = arrangement.split_at(arrangement.len() - 1);
        let registers: u64 = mnemonic.get(2..3)?.parse().ok()?;
        return Some(registers * lanes.parse().unwrap_or(1) * width(letter)?);
    }
    let each = match operands.get(..1)? {
        _ if mnemonic.ends_with('b') => 1,
        _ if mnemonic.ends_with('h') => 2,
        _ if mnemonic.ends_with("sw") => 4,
        "w" => 4,
        "x" => 8,
        letter => width(letter)?,
    };
    Some(if mnemonic.trim_end_matches("sw").ends_with('p') { 2 * each } else { each })
}
