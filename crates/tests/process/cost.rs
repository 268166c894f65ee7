// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How instructions and resident memory grow with the number and the size of objects.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use tempfile::NamedTempFile;
use testbed::{CommandExt, Provider, RdmaCore};

use crate::programs::{on_both, passive, program, stepping, trial};

/// Each context's CQs and QPs, the depth of the QPs, and how many such contexts are made.
const CONTEXTS: [(u32, u32, u32, u32); 6] =
    [(1, 1, 16, 128), (16, 16, 16, 16), (1, 64, 16, 4), (64, 1, 16, 8), (4, 4, 256, 16), (1, 1, 4096, 8)];

/// Returns the tests of this file.
pub fn trials(rdma: &RdmaCore) -> Vec<Trial> {
    let mut trials = Vec::new();
    for ids in ["request_id_64=true", "request_id_64=false"] {
        for settings in ["thread_domain=1 extended=1", "thread_domain=0 extended=0"] {
            trials.push(trial(&format!("cost::instructions[{ids} {settings}]"), rdma, |rdma| {
                instructions(rdma, ids, settings)
            }));
        }
        for max_qp in [256, 8192] {
            let keys = format!("{ids} max_qp={max_qp}");
            trials.push(trial(&format!("cost::memory[{keys}]"), rdma, move |rdma| memory(rdma, &keys)));
        }
    }
    trials
}

/// Reads lines of a name and a number.
fn figures(command: &mut Command) -> Result<BTreeMap<String, u64>> {
    let figure = |line: &str| {
        let (name, number) = line.split_once(' ').context("no figure")?;
        Ok((name.to_owned(), number.parse()?))
    };
    let figures = command.stdout_text()?.lines().map(figure).collect::<Result<BTreeMap<_, _>>>()?;
    ensure!(!figures.is_empty() && !figures.values().any(|&figure| figure == 0), "nothing was measured: {figures:?}");
    Ok(figures)
}

/// Fails with the lines of a table that are marked as wrong. With `--nocapture` it prints them all.
fn judge(lines: Vec<(bool, String)>) -> Result<()> {
    if env::args().any(|argument| argument == "--nocapture") {
        lines.iter().for_each(|(_, line)| println!("{line}"));
    }
    let wrong: Vec<_> = lines.into_iter().filter(|&(is_right, _)| !is_right).map(|(_, line)| line).collect();
    ensure!(wrong.is_empty(), "\n{}", wrong.join("\n"));
    Ok(())
}

/// No call costs much more with many QPs, on a larger device, than with 16, and no post or poll costs more than C's.
fn instructions(rdma: &RdmaCore, ids: &str, settings: &str) -> Result<()> {
    let program = stepping("growth", rdma)?;
    let count = |provider, qps: u32| {
        let sim = passive(rdma, provider, &format!("{ids} max_qp={}", 2 * qps), &format!("{settings} qps={qps}"))?;
        figures(sim.command(&program)?.arg("growth::count"))
    };
    let stock = count(Provider::Stock, 16)?;
    let ours = [count(Provider::Ours, 16)?, count(Provider::Ours, 256)?, count(Provider::Ours, 4096)?];
    let line = |(call, &stock): (&String, &u64)| {
        let ours = ours.each_ref().map(|counts| counts[call]);
        let is_data_path = call.starts_with("post") || call.starts_with("poll");
        let percent = if is_data_path { 105 } else { 125 };
        let is_right = ours.iter().all(|&cost| cost * 100 <= ours[0] * percent && (cost <= stock || !is_data_path));
        (is_right, format!("{call} with 16, 256 and 4,096 QPs: {ours:?} instructions; C with 16: {stock}"))
    };
    judge(stock.iter().map(line).collect())
}

/// A context with its CQs and QPs takes at most 1.25 times C's memory: when new, in light use, and once full.
fn memory(rdma: &RdmaCore, keys: &str) -> Result<()> {
    let program = program("memory").build(rdma)?;
    let mut lines = Vec::new();
    for (cqs, qps, depth, contexts) in CONTEXTS {
        let settings = format!("cqs={cqs} qps={qps} depth={depth} contexts={contexts}");
        let (stock, ours) = on_both(|provider| {
            // Asking for statistics keeps efa-sim's kernel, and its memory, out of the process.
            let statistics = NamedTempFile::new()?;
            let sim = passive(rdma, provider, &format!("{keys} max_cq=1024"), &settings)?;
            let sim = sim.option(format!("--stats={}", statistics.path().display()));
            figures(sim.command(&program)?.arg("memory::resident"))
        })?;
        lines.extend(stock.iter().map(|(stage, &stock)| {
            let (ours, ratio) = (ours[stage], ours[stage] as f64 / stock as f64);
            (ratio <= 1.25, format!("{settings}, {stage}: {ours} bytes, {ratio:.2} times C's {stock}"))
        }));
    }
    judge(lines)
}
