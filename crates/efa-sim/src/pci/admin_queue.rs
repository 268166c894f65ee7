// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The admin queue: takes commands from one ring, has them carried out, and answers in another.

use efa_sim_model::admin::Refusal;
use efa_sim_model::memory::Memory;
use efa_sim_model::{Cluster, Errno};

use super::commands::{self, CHECKSUM_AT, FLAGS_AT, LONG_ENTRY, Opcode, PHASE, SHORT_ENTRY, packed};
use super::firmware::Firmware;
use super::queues::OutputRing;

/// The versions of the admin API. A driver may use less than the device offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum AdminApi {
    /// No checksums
    #[value(name = "0.1")]
    Plain = 1,
    /// A checksum in each completion
    #[value(name = "0.2")]
    CheckedCompletions = 2,
    /// Also 128-byte commands, with a checksum
    #[value(name = "0.3")]
    CheckedCommands = 3,
}

/// The ring that the driver writes its commands to.
#[derive(Clone, Copy, Default)]
pub struct CommandRing {
    pub base: u64,
    pub depth: u16,
    pub entry_size: u16,
    /// How many commands the device has taken.
    pub taken: u16,
}

/// Both rings, as the driver has set them up.
#[derive(Default)]
pub struct AdminQueue {
    pub commands: CommandRing,
    pub completions: OutputRing,
}

impl AdminQueue {
    /// Carries out the commands up to the driver's count of them. An error is the rule that was broken.
    pub fn take_commands(
        &mut self,
        produced: u16,
        api: AdminApi,
        firmware: &mut Firmware,
        cluster: &mut Cluster,
    ) -> Result<(), String> {
        let CommandRing { base, depth, .. } = self.commands;
        let size = usize::from(self.commands.entry_size);
        let size_is_known = size == SHORT_ENTRY || (size == LONG_ENTRY && api >= AdminApi::CheckedCommands);
        if !(depth.is_power_of_two() && size_is_known && self.completions.is_usable()) {
            return Err("the admin doorbell rang before both of its rings were set up".into());
        }
        if produced.wrapping_sub(self.commands.taken) > depth {
            return Err(format!("admin doorbell {produced} overruns a ring of {depth}"));
        }
        let mut verdict = Ok(());
        while self.commands.taken != produced && firmware.is_answering(cluster) {
            let index = self.commands.taken;
            self.commands.taken = index.wrapping_add(1);
            let slot = base.saturating_add(u64::from(index % depth) * size as u64);
            let mut entry = vec![0; size];
            firmware.memory.read(slot, &mut entry).map_err(|_| "the admin queue is outside the guest's memory")?;

            let outcome = match flaw(&entry, u8::from(index & depth == 0)) {
                None => execute(&entry, firmware, cluster).map_err(commands::status_of),
                Some(flaw) => {
                    verdict = Err(format!("admin command {index} has the wrong {flaw}"));
                    Err(Some(commands::MALFORMED))
                }
            };
            let (status, answer) = match outcome {
                Ok(answer) => (0, answer),
                Err(Some(status)) => (status, Vec::new()),
                Err(None) => break,
            };
            let completion = completion(&entry, status, self.completions.phase(), &answer, api);
            self.completions.push(&*firmware.memory, &completion, FLAGS_AT);
        }
        verdict
    }
}

/// What is wrong with a command's header, if anything.
fn flaw(entry: &[u8], phase: u8) -> Option<&'static str> {
    if entry[FLAGS_AT] & PHASE != phase {
        return Some("phase");
    }
    (entry.len() == LONG_ENTRY && entry[CHECKSUM_AT..][..2] != commands::checksum(entry)).then_some("checksum")
}

/// Carries out one command, unless a fault hits it, and enters it in the trace.
fn execute(entry: &[u8], firmware: &mut Firmware, cluster: &mut Cluster) -> Result<Vec<u8>, Refusal> {
    let opcode = Opcode::from_code(entry[2]).ok_or(Refusal::Unsupported)?;
    let header_size = if entry.len() == LONG_ENTRY { 12 } else { 4 };
    let (name, flags, payload) = (opcode.name(), entry[FLAGS_AT] & !PHASE, &entry[header_size..]);
    // A device works all the time, so it has seen the doorbells that came before this command.
    cluster.poll();
    let fault = opcode.is_for_a_program().then(|| cluster.command_fault(firmware.nic, name));
    let answer = match fault.flatten() {
        _ if !firmware.is_answering(cluster) => Err(Refusal::NoAnswer),
        // The driver turns a status into one of three error numbers.
        Some(Errno::NOMEM) => Err(Refusal::OutOfResources),
        Some(Errno::OPNOTSUPP) => Err(Refusal::Unsupported),
        Some(_) => Err(Refusal::IllegalParameter),
        None => firmware.execute(cluster, opcode, flags, payload),
    };
    if cluster.is_tracing() {
        let label = firmware.label(cluster);
        let outcome = match &answer {
            Ok(bytes) => format!("ok{}", words(bytes)),
            Err(refusal) => format!("{refusal:?}"),
        };
        cluster.trace(format_args!("{label} command {name} flags={flags:#x}{}: {outcome}", words(payload)));
    }
    // A move to the error state flushes its QP before the driver hears of it.
    cluster.poll();
    answer
}

/// The entry that answers `command`.
fn completion(command: &[u8], status: u8, phase: u8, answer: &[u8], api: AdminApi) -> Vec<u8> {
    const ID: u16 = 0xfff;
    let id = u16::from_le_bytes([command[0], command[1]]) & ID;
    let mut entry = packed![id, status, phase, 0_u32];
    entry.extend(answer);
    entry.resize(SHORT_ENTRY, 0);
    if api >= AdminApi::CheckedCompletions {
        let checksum = commands::checksum(&entry);
        entry[CHECKSUM_AT..][..2].copy_from_slice(&checksum);
    }
    entry
}

/// Bytes as 32-bit words in hexadecimal, each after a space, without the zeros at the end.
fn words(bytes: &[u8]) -> String {
    let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let value = |word: &[u8]| word.iter().rev().fold(0, |value, &byte| (value << 8) | u32::from(byte));
    bytes[..used].chunks(4).fold(String::new(), |text, word| format!("{text} {:x}", value(word)))
}
