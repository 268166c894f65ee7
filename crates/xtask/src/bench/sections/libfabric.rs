// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A message through libfabric: on each provider, and on its own direct data path.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use testbed::{CProgram, RdmaCore, Sim, conda, debian};

use crate::bench::callgrind::{Count, Counter};
use crate::bench::report::number;
use crate::bench::section::Section;
use crate::bench::timing::{Effort, Job};
use crate::bench::worker::Device;
use crate::bench::{Bench, Contender, Finding, Report, Table, measuring_program};

pub const TIME: Section =
    Section { name: "libfabric", title: "A message through libfabric, and through its direct path", measure: time };

pub const INSTRUCTIONS: Section =
    Section { name: "libfabric-instructions", title: "The same, in instructions", measure: instructions };

const FABRICS: [&str; 2] = ["efa-direct", "efa"];
/// The numbers of messages in flight.
const WINDOWS: [u32; 2] = [1, 16];
/// Enough messages to take in the work that libfabric does only now and then.
const COUNTED_MESSAGES: u32 = 512;

/// A program of `c/fabric`, and the packages that it runs on.
pub struct FabricProgram<'a> {
    bench: &'a Bench,
    rdma: RdmaCore,
    program: PathBuf,
}

impl<'a> FabricProgram<'a> {
    /// Builds the program that exchanges whole messages.
    pub fn messages(bench: &'a Bench) -> Result<Self> {
        Self::build(bench, measuring_program("bench-messages"), &["fabric/messages.c", "fabric/delivery.c"])
    }

    /// Builds the program that runs the client cases.
    pub fn cases(bench: &'a Bench) -> Result<Self> {
        let program = measuring_program("bench-fabric-cases").include("crates/xtask/bench/c/verbs");
        Self::build(bench, program, &["fabric/cases.c", "verbs/loops.c", "verbs/nic.c"])
    }

    fn build(bench: &'a Bench, program: CProgram, sources: &[&str]) -> Result<Self> {
        let rdma_core = format!("rdma-core={}", RdmaCore::LATEST);
        let rdma = RdmaCore::at(&conda::environment(&[&rdma_core, "libfabric1=2.6"])?)?;
        // conda-forge ships no headers. Older ones serve, as libfabric keeps its ABI.
        debian::ensure(&["libfabric-dev"])?;
        let program = (sources.iter().chain(&["fabric/open.c"]))
            .fold(program, |program, source| program.source(format!("crates/xtask/bench/c/{source}")))
            .library(rdma.lib_dir.join("libfabric.so.1"))
            .library("-ldl")
            .build(&rdma)?;
        Ok(Self { bench, rdma, program })
    }

    /// The command that runs the client cases on the direct path.
    pub fn direct_on(&self, device: Device) -> Result<Command> {
        let sim = Contender::Direct.passive_sim(&self.rdma).device(&device.profile())?;
        self.command_in(&sim, Contender::Direct, &[self.program.as_os_str()])
    }

    fn command(&self, contender: Contender, fabric: &str, wrapper: &[&OsStr]) -> Result<Command> {
        let words = [wrapper, &[self.program.as_os_str(), fabric.as_ref()]].concat();
        self.command_in(&contender.passive_sim(&self.rdma), contender, &words)
    }

    fn command_in(&self, sim: &Sim, contender: Contender, words: &[&OsStr]) -> Result<Command> {
        let mut command = self.bench.command(contender, sim, words)?;
        command
            .env("FI_PROVIDER", "efa")
            .env("FI_EFA_ENABLE_SHM_TRANSFER", "0")
            .env("FI_EFA_USE_DATA_PATH_DIRECT", if contender == Contender::Direct { "1" } else { "0" });
        Ok(command)
    }

    /// The instructions per message in each of the [`jobs`].
    pub fn count(&self, jobs: &[Job<&str>], contender: Contender) -> Result<Vec<Count>> {
        let mut counts = Vec::new();
        for jobs in jobs.chunk_by(|a, b| a.setup == b.setup) {
            let mut counter = Counter::start(|wrapper| self.command(contender, jobs[0].setup, wrapper))?;
            for job in jobs {
                let window: u32 = job.request.parse()?;
                counter.ask(&format!("{window} {}", COUNTED_MESSAGES / window))?;
            }
            counts.extend(counter.finish(&self.bench.library(contender, &self.rdma)?)?);
        }
        let as_asked = |count: &Count| count.by_address.is_empty() == (contender == Contender::Direct);
        ensure!(counts.iter().all(as_asked), "libfabric ignored FI_EFA_USE_DATA_PATH_DIRECT");
        Ok(counts)
    }
}

/// A job for each fabric and window that the filters select. Its request is the window.
pub fn jobs(bench: &Bench) -> Vec<Job<&'static str>> {
    let job = |setup, window: u32| Job { name: name(setup, window), setup, request: window.to_string() };
    bench.select(FABRICS.into_iter().flat_map(|fabric| WINDOWS.map(|window| job(fabric, window))))
}

fn name(fabric: &str, window: u32) -> String {
    format!("libfabric/{fabric}/window-{window:02}")
}

fn contenders(bench: &Bench) -> Vec<Contender> {
    [bench.providers(), vec![Contender::Direct]].concat()
}

fn time(bench: &Bench) -> Result<Report> {
    let jobs = jobs(bench);
    if jobs.is_empty() {
        return Ok(Report::default());
    }
    let exchange = FabricProgram::messages(bench)?;
    let effort = Effort { launches: 3, passes: 8, rounds: 128 };
    let timings =
        bench.time(&jobs, &contenders(bench), effort, |contender, fabric| exchange.command(contender, fabric, &[]))?;
    Ok(FABRICS.into_iter().fold(Report::timed(timings), |report, fabric| {
        report.with_mean(&format!("A message on libfabric's `{fabric}`, window 1"), |job| job == name(fabric, 1))
    }))
}

fn instructions(bench: &Bench) -> Result<Report> {
    let jobs = jobs(bench);
    if jobs.is_empty() {
        return Ok(Report::default());
    }
    let (exchange, contenders) = (FabricProgram::messages(bench)?, contenders(bench));
    let columns = contenders.iter().map(|&contender| exchange.count(&jobs, contender)).collect::<Result<Vec<_>>>()?;

    let mut table = Table::new(["Case"].into_iter().chain(contenders.iter().map(|contender| contender.heading())));
    let mut findings = Vec::new();
    for (row, job) in jobs.iter().enumerate() {
        let counts = columns.iter().map(|counts| number(counts[row].total, 0));
        let figures: BTreeMap<_, _> = contenders.iter().copied().zip(counts).collect();
        table.row([&job.name].into_iter().chain(figures.values()));
        if job.name == name(job.setup, 1) {
            findings
                .push(Finding { what: format!("Instructions for a message on `{}`, window 1", job.setup), figures });
        }
    }
    Ok(Report::new(table, findings))
}
