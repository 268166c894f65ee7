// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the user is told about a cluster: violations, hazards, the statistics, and the trace.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use efa_sim_model::Cluster;
use efa_sim_model::report::Stats;

use crate::output::{Sink, say};

/// How many violations are printed, and how many hazards. It is enough to diagnose a runaway program.
const MOST_PRINTED: usize = 100;

/// The violations and hazards of a job or a cluster, as far as they are printed.
#[derive(Default)]
pub struct Findings {
    violations: usize,
    hazards: usize,
}

impl Findings {
    /// Counts a broken rule, and returns whether it is to be printed.
    pub fn count_violation(&mut self) -> bool {
        self.violations += 1;
        self.violations <= MOST_PRINTED
    }

    /// Counts a hazard, and returns whether it is to be printed.
    pub fn count_hazard(&mut self) -> bool {
        self.hazards += 1;
        self.hazards <= MOST_PRINTED
    }

    /// Prints a broken rule, unless too many have been printed.
    pub fn violation(&mut self, message: &str) {
        if self.count_violation() {
            say(format_args!("violation: {message}"));
        }
    }

    /// Prints a hazard, unless too many have been printed.
    pub fn hazard(&mut self, message: &str) {
        if self.count_hazard() {
            say(format_args!("hazard: {message}"));
        }
    }

    /// Whether any rule has been broken.
    pub fn has_violations(&self) -> bool {
        self.violations != 0
    }
}

/// What to tell the user of a run that has failed, if the seed had a part in it.
pub fn how_to_repeat(cluster: &Cluster) -> Option<String> {
    let seed = cluster.has_used_seed().then_some(cluster.config().seed)?;
    Some(format!("note: --seed {seed} repeats this run's order of requests and its faults"))
}

/// The places that `--stats` and `--trace` name, and what has been found.
pub struct Reports {
    /// Where the statistics go, and whether as JSON.
    stats: Option<(Sink, bool)>,
    trace: Option<Sink>,
    pub findings: Findings,
}

impl Reports {
    /// Each report is absent, or goes to a file, or else to standard error. Also returns where the
    /// cluster is to write its trace.
    pub fn open(stats: Option<Option<&Path>>, trace: Option<Option<&Path>>) -> Result<(Self, Option<Box<dyn Write>>)> {
        let trace = trace.map(Sink::open).transpose()?;
        let stats = stats.map(|path| Sink::open(path).map(|sink| (sink, path.is_some()))).transpose()?;
        let writer = trace.clone().map(|sink| Box::new(sink) as Box<dyn Write>);
        Ok((Self { stats, trace, findings: Findings::default() }, writer))
    }

    /// Writes the statistics if they were asked for. Fails if they, or any of the trace, were lost.
    pub fn finish(self, stats: &Stats) -> Result<()> {
        if let Some((mut sink, as_json)) = self.stats {
            let text = if as_json { json(stats)? } else { stats.to_string() };
            sink.write_all(text.as_bytes()).context("cannot write the statistics")?;
        }
        self.trace.map_or(Ok(()), |sink| sink.check().context("cannot write the trace"))
    }
}

/// The statistics as the document that programs read.
pub fn json(stats: &Stats) -> Result<String> {
    Ok(serde_json::to_string_pretty(stats)? + "\n")
}
