// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the user is told about a cluster: violations, the statistics, and the trace.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use efa_sim_model::MAX_VIOLATIONS;
use efa_sim_model::report::Stats;

use crate::output::{Sink, say};

/// The places that `--stats` and `--trace` name, and the count of violations.
pub struct Reports {
    /// Where the statistics go, and whether as JSON.
    stats: Option<(Sink, bool)>,
    trace: Option<Sink>,
    violations: usize,
}

impl Reports {
    /// Each report is absent, or goes to a file, or else to standard error. Also returns where the
    /// cluster is to write its trace.
    pub fn open(stats: Option<Option<&Path>>, trace: Option<Option<&Path>>) -> Result<(Self, Option<Box<dyn Write>>)> {
        let trace = trace.map(Sink::open).transpose()?;
        let stats = stats.map(|path| Sink::open(path).map(|sink| (sink, path.is_some()))).transpose()?;
        let writer = trace.clone().map(|sink| Box::new(sink) as Box<dyn Write>);
        Ok((Self { stats, trace, violations: 0 }, writer))
    }

    /// Prints a broken rule, unless too many have been printed.
    pub fn violation(&mut self, message: &str) {
        self.violations += 1;
        if self.violations <= MAX_VIOLATIONS {
            say(format_args!("violation: {message}"));
        }
    }

    /// Whether any rule has been broken.
    pub fn has_violations(&self) -> bool {
        self.violations != 0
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
