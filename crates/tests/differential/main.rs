// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Runs one seeded sequence of calls on both providers, and compares the transcripts line by line.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, ExitCode, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Instant;
use std::{env, fmt, iter, thread};

use anyhow::{Context, Result, bail, ensure};
use testbed::shape::{self, Shape};
use testbed::{CProgram, Missing, Provider, RdmaCore};
use tests::Figures;

/// This many calls make the 16-bit indices of a long-lived QP wrap.
const CALLS_PER_SEED: u64 = 100_000;
/// How many equal lines are shown before a difference.
const CONTEXT_LINES: usize = 24;

/// C rings the RQ doorbell even when it has posted nothing. We must not.
const REPEATED_DOORBELL: &str = "RQ doorbell repeated\n";

/// The faults of `sabotage.c`, each with how the line that betrays it begins.
const SABOTAGES: [(&str, &str); 6] = [
    ("command", "    in"),
    ("ring", "WQE"),
    ("doorbell", "RQ doorbell"),
    ("status", "returns"),
    ("errno", "returns"),
    ("completion", "wc"),
];

#[derive(clap::Parser)]
#[command(bin_name = "cargo xtask")]
enum LongRun {
    /// Compare this provider with the C one over millions of calls
    Differential {
        /// How many calls to compare, at least
        #[arg(long, default_value_t = 10_000_000, value_parser = clap::value_parser!(u64).range(1..))]
        calls: u64,
        /// The first seed. Each gives about 100,000 calls, and picks the device's shape
        #[arg(long, default_value_t = 0)]
        seed: u32,
    },
}

fn main() -> Result<ExitCode> {
    Ok(match tests::long_run()? {
        Some(LongRun::Differential { calls, seed }) => testbed::exit_code(long(seed.into(), calls)),
        None => tests::short_runs(&[("differential", short)]),
    })
}

/// Compares one seed on each device shape, then shows that planted faults are noticed.
fn short() -> Result<()> {
    let comparison = Comparison::new()?;
    let figures = comparison.run_seeds(0, shape::all().len() as u64)?;
    figures.check_all_reached()?;
    for (sabotage, line) in SABOTAGES {
        let Err(error) = comparison.run_seed(0, Some(sabotage)) else {
            bail!("the comparison missed a wrong {sabotage}");
        };
        let noticed = error.downcast_ref::<Difference>();
        ensure!(
            noticed.is_some_and(|difference| difference.ours.starts_with(line)),
            "a wrong {sabotage} should show in a line `{line}`: {error:#}"
        );
    }
    println!("{} planted faults were each noticed", SABOTAGES.len());
    Ok(())
}

/// Compares at least `calls` calls, starting with the seed `first`.
fn long(first: u64, calls: u64) -> Result<()> {
    let seeds = calls.div_ceil(CALLS_PER_SEED);
    Comparison::new()?.run_seeds(first, seeds)?.print();
    Ok(())
}

struct Comparison {
    rdma: RdmaCore,
    program: PathBuf,
}

/// What one seed's transcripts held.
#[derive(Default)]
struct Counts {
    calls: u64,
    repeated_doorbells: u64,
    /// The generator's own figures, a line each.
    tallies: String,
}

impl Counts {
    fn figures(&self) -> String {
        format!("{} RQ doorbells that only C repeated\n{}", self.repeated_doorbells, self.tallies)
    }
}

impl Comparison {
    fn new() -> Result<Self> {
        if env::consts::ARCH != "x86_64" {
            bail!(Missing("trapping doorbells needs an x86-64 machine".into()));
        }
        let rdma = RdmaCore::latest()?;
        let program = CProgram::new("differential").puppet().random().mappings().doorbell();
        let program = program.sources_in("crates/tests/differential/c")?.build(&rdma)?;
        Ok(Self { rdma, program })
    }

    /// Runs a seed on each core, and stops at the first failure.
    fn run_seeds(&self, first: u64, count: u64) -> Result<Figures> {
        let (start, next) = (Instant::now(), &AtomicU64::new(first));
        let seeds = || iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&seed| seed < first + count);
        thread::scope(|scope| {
            let (sender, outcomes) = mpsc::channel();
            for sender in iter::repeat_n(sender, thread::available_parallelism()?.get()) {
                scope.spawn(move || seeds().all(|seed| sender.send((seed, self.run_seed(seed, None))).is_ok()));
            }
            let (mut calls, mut figures) = (0, Figures::default());
            for ((seed, outcome), done) in outcomes.into_iter().zip(1..) {
                let (Shape { name, .. }, style) = plan(seed);
                let counts = outcome
                    .with_context(|| format!("seed {seed} (`cargo xtask differential --seed {seed} --calls 1`)"))?;
                calls += counts.calls;
                figures.add(&counts.figures())?;
                let elapsed = start.elapsed();
                eprintln!("[{done}/{count}] seed {seed}, {name}, {style}: {calls} calls in {elapsed:.0?}");
            }
            println!("{calls} calls with no unexplained difference");
            Ok(figures)
        })
    }

    fn run_seed(&self, seed: u64, sabotage: Option<&str>) -> Result<Counts> {
        let mut stock = self.start(Provider::Stock, seed, None)?;
        let mut ours = self.start(Provider::Ours, seed, sabotage)?;
        let mut context = VecDeque::from(vec![String::new(); CONTEXT_LINES]);
        let (mut our_line, mut counts) = (String::new(), Counts::default());
        loop {
            let mut line = context.pop_front().unwrap_or_default();
            stock.read(&mut line)?;
            if line == REPEATED_DOORBELL {
                counts.repeated_doorbells += 1;
                context.push_back(line);
                continue;
            }
            ours.read(&mut our_line)?;
            if line != our_line {
                bail!(Difference { context: context.into_iter().collect(), stock: line, ours: our_line });
            }
            if line.is_empty() {
                return stock.finish().and(ours.finish()).map(|()| counts);
            }
            counts.calls += u64::from(line.starts_with('>'));
            counts.tallies += line.strip_prefix("tally ").unwrap_or("");
            context.push_back(line);
        }
    }

    fn start(&self, provider: Provider, seed: u64, sabotage: Option<&str>) -> Result<Transcript> {
        let (shape, style) = plan(seed);
        let mut child = shape
            .sim(&self.rdma, provider)?
            .command(&self.program)?
            .args([seed, CALLS_PER_SEED, shape.sub_cqs.into()].map(|number| number.to_string()))
            .arg(style)
            .args(sabotage)
            .stdout(Stdio::piped())
            .spawn()?;
        let pipe = child.stdout.take().context("no pipe")?;
        Ok(Transcript { provider, lines: Some(BufReader::with_capacity(1 << 16, pipe)), child })
    }
}

/// Picks the device and the style of a run from its seed, so that the seed alone repeats a failure.
fn plan(seed: u64) -> (Shape, &'static str) {
    let shapes = shape::all();
    let style = if seed % 4 == 3 { "endurance" } else { "mixed" };
    (shapes[(seed % shapes.len() as u64) as usize], style)
}

struct Transcript {
    provider: Provider,
    lines: Option<BufReader<ChildStdout>>,
    child: Child,
}

impl Transcript {
    /// Leaves `line` empty at the end.
    fn read(&mut self, line: &mut String) -> Result<()> {
        line.clear();
        self.lines.as_mut().context("closed")?.read_line(line)?;
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let status = self.child.wait()?;
        ensure!(status.success(), "on {}: {status}", self.provider);
        Ok(())
    }
}

impl Drop for Transcript {
    /// Closing the pipe ends the program, and so lets the simulator clean up.
    fn drop(&mut self) {
        self.lines = None;
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
struct Difference {
    context: String,
    stock: String,
    ours: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the first difference comes after\n{}", self.context)?;
        for (provider, line) in Provider::BOTH.into_iter().zip([&self.stock, &self.ours]) {
            let line = line.strip_suffix('\n').unwrap_or("(the program ended)");
            write!(f, "\n{provider:>5}: {line}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Difference {}
