// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The machine code that a case executes in this provider, with a count for each instruction.

use std::fmt::Write;
use std::process::Command;

use anyhow::Result;
use testbed::{CommandExt, Provider, debian};

use super::libfabric::{self, FabricProgram};
use crate::bench::callgrind::Count;
use crate::bench::cases::Case;
use crate::bench::section::Section;
use crate::bench::{Bench, Contender, Report};

pub const LISTING: Section = Section {
    name: "listing",
    title: "Each instruction that this provider executes in the cases or fabrics that --filter selects",
    measure: listing,
};

fn listing(bench: &Bench) -> Result<Report> {
    let jobs: Vec<_> = bench.cases().iter().map(Case::job).collect();
    let code = disassemble(bench)?;
    let mut report = Report::default();
    for (job, count) in jobs.iter().zip(bench.count(&jobs, Contender::Ours)?) {
        report.text += &annotate(&job.name, &code, &count)?;
    }
    // Without a filter that names a fabric, a listing does not need libfabric.
    let messages = libfabric::jobs(bench);
    if jobs.is_empty() && !messages.is_empty() {
        for (job, count) in messages.iter().zip(FabricProgram::messages(bench)?.count(&messages, Contender::Ours)?) {
            report.text += &annotate(&job.name, &code, &count)?;
        }
    }
    Ok(report)
}

/// This provider's machine code, with source lines if it was built with debugging information.
fn disassemble(bench: &Bench) -> Result<String> {
    debian::ensure_program("objdump", "binutils")?;
    Command::new("objdump")
        .args(["--disassemble", "--demangle", "--line-numbers", "--no-show-raw-insn"])
        .arg(Provider::Ours.path(&bench.rdma)?)
        .stdout_text()
}

/// The lines of `code` that ran, each after the number of times that it ran per operation.
fn annotate(title: &str, code: &str, count: &Count) -> Result<String> {
    let mut text =
        format!("### {title}: {:.1} instructions, {:.1} in the provider\n\n```\n", count.total, count.in_provider());
    let (mut unprinted_function, mut source) = (None, "");
    for line in code.lines() {
        if let Some((_, name)) = line.strip_suffix(">:").and_then(|line| line.split_once(" <")) {
            (unprinted_function, source) = (Some(name), "");
        } else if line.starts_with('/') {
            source = line.rsplit('/').next().and_then(|place| place.split(' ').next()).unwrap_or_default();
        } else if let Some((address, instruction)) = line.trim_start().split_once(":\t") {
            let Some(times) = u64::from_str_radix(address, 16).ok().and_then(|at| count.by_address.get(&at)) else {
                continue;
            };
            if let Some(name) = unprinted_function.take() {
                writeln!(text, "{name}:")?;
            }
            // objdump names each jump's target at length, and the address is enough.
            let instruction = instruction.split(" <").next().unwrap_or_default();
            writeln!(text, "{}", format!("{times:7.3}  {address}  {instruction:<44} {source}").trim_end())?;
        }
    }
    Ok(text + "```\n\n")
}
