// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Counts the instructions that requests execute inside their measured regions.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use testbed::{Provider, debian};

use crate::bench::Bench;
use crate::bench::timing::Job;
use crate::bench::worker::Worker;

/// The instructions of one request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Count {
    /// All of them, whichever file they are in.
    pub total: f64,
    /// Those in the provider's own file, by function. Its calls into libc are not among them.
    pub by_function: BTreeMap<String, f64>,
    /// The same instructions, by their address in the provider's file.
    pub by_address: BTreeMap<u64, f64>,
}

impl Count {
    /// The instructions in the provider's own file.
    pub fn in_provider(&self) -> f64 {
        self.by_function.values().sum()
    }

    /// Lists the provider's functions that take at least one instruction, without their paths, the dearest first.
    pub fn dearest_functions(&self) -> String {
        let mut costs = BTreeMap::new();
        for (path, cost) in &self.by_function {
            *costs.entry(path.rsplit("::").next().unwrap_or(path)).or_default() += cost;
        }
        let mut costs: Vec<(&str, f64)> = costs.into_iter().filter(|&(_, cost)| cost >= 1.0).collect();
        costs.sort_by(|a, b| b.1.total_cmp(&a.1));
        costs.iter().map(|(name, cost)| format!("`{name}` {cost:.0}")).collect::<Vec<_>>().join(", ")
    }
}

/// A worker that runs under callgrind.
pub struct Counter {
    worker: Worker,
    output: NamedTempFile,
    /// The number of operations in each request so far.
    operations: Vec<f64>,
}

impl Counter {
    /// Starts the command that `command` makes from the words that must come before the program's name.
    pub fn start(command: impl FnOnce(&[&OsStr]) -> Result<Command>) -> Result<Self> {
        debian::ensure_program("valgrind", "valgrind")?;
        let output = NamedTempFile::new()?;
        let mut output_option = OsString::from("--callgrind-out-file=");
        output_option.push(output.path());
        let mut wrapper = [
            "valgrind",
            "--quiet",
            "--tool=callgrind",
            // These two functions are in c/measure.c.
            "--toggle-collect=measured_region",
            "--dump-after=answer",
            "--combine-dumps=yes",
            "--compress-strings=no",
            "--compress-pos=no",
            "--dump-instr=yes",
            "--dump-line=no",
            "--separate-recs=1",
        ]
        .map(OsStr::new)
        .to_vec();
        wrapper.push(&output_option);
        Ok(Self { worker: Worker::start(command(&wrapper)?)?, output, operations: Vec::new() })
    }

    /// Has the program carry out a request, whose count [`Self::finish`] will give.
    pub fn ask(&mut self, request: &str) -> Result<()> {
        self.operations.push(self.worker.ask(request)?.operations);
        Ok(())
    }

    /// Ends the program, and gives the instructions per operation of each request.
    pub fn finish(self, provider: &Path) -> Result<Vec<Count>> {
        self.worker.finish()?;
        let text = fs::read(self.output.path())?;
        let mut counts = parse(&String::from_utf8_lossy(&text), provider)?;
        ensure!(
            counts.len() == self.operations.len() && counts.iter().all(|count| count.total > 0.0),
            "callgrind did not count each of the {} requests",
            self.operations.len()
        );
        for (count, operations) in counts.iter_mut().zip(self.operations) {
            let costs = count.by_function.values_mut().chain(count.by_address.values_mut());
            costs.chain([&mut count.total]).for_each(|cost| *cost /= operations);
        }
        Ok(counts)
    }
}

/// The dumps that `answer` triggered, in order.
fn parse(text: &str, provider: &Path) -> Result<Vec<Count>> {
    let parse_dump = |dump: &str| {
        let mut count = Count::default();
        let (mut in_provider, mut function) = (false, "");
        let mut lines = dump.lines();
        while let Some(line) = lines.next() {
            if let Some(object) = line.strip_prefix("ob=") {
                in_provider = Path::new(object) == provider;
            } else if let Some(name) = line.strip_prefix("fn=") {
                function = name;
            } else if line.starts_with("calls=") {
                // The callee's cost follows here, and again under the callee.
                lines.next();
            } else if let Some((address, cost)) = line.strip_prefix("0x").and_then(|line| line.split_once(' ')) {
                let unreadable = || format!("callgrind wrote `{line}`");
                let address = u64::from_str_radix(address, 16).with_context(unreadable)?;
                let cost: f64 = cost.trim().parse().with_context(unreadable)?;
                count.total += cost;
                if in_provider {
                    *count.by_function.entry(function.to_owned()).or_default() += cost;
                    *count.by_address.entry(address).or_default() += cost;
                }
            }
        }
        Ok(count)
    };
    text.split("desc: Trigger: ").filter(|dump| dump.starts_with("--dump-after")).map(parse_dump).collect()
}

/// What executes a job.
#[derive(Clone, Copy)]
pub enum Side {
    /// A real provider.
    Provider(Provider),
    /// The stub of `verbs/floor.c`.
    Floor,
}

impl Bench {
    /// Instructions per operation in each job. NaN for a floor that the job does not have.
    pub(crate) fn count(&self, jobs: &[Job], side: Side) -> Result<Vec<f64>> {
        Ok(self.profile(jobs, side)?.iter().map(|count| count.as_ref().map_or(f64::NAN, |count| count.total)).collect())
    }

    /// The full count of each job, or `None` for a floor that the job does not have.
    pub(crate) fn profile(&self, jobs: &[Job], side: Side) -> Result<Vec<Option<Count>>> {
        const ROUNDS: u32 = 4;
        let provider = match side {
            Side::Provider(provider) => provider,
            Side::Floor => Provider::Stock,
        };
        let mut totals = vec![None; jobs.len()];
        for device in jobs.iter().map(|job| job.device).collect::<BTreeSet<_>>() {
            let mut counter = Counter::start(|wrapper| self.verbs_command(provider, device, wrapper))?;
            let mut asked = Vec::new();
            for (job, total) in jobs.iter().zip(&mut totals).filter(|(job, _)| job.device == device) {
                let request = match side {
                    Side::Provider(_) => Some(&job.request),
                    Side::Floor => job.floor.as_ref(),
                };
                if let Some(request) = request {
                    counter.ask(&format!("{request} {ROUNDS}"))?;
                    asked.push(total);
                }
            }
            let counts = counter.finish(&provider.path(&self.rdma)?)?;
            for (total, count) in asked.into_iter().zip(counts) {
                let expected = matches!(side, Side::Provider(_));
                ensure!(count.by_function.is_empty() != expected, "the wrong code ran in a measured region");
                *total = Some(count);
            }
        }
        Ok(totals)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_counted_once_and_the_final_dump_not_at_all() {
        let text = "desc: Trigger: --dump-after=answer\nob=/bench\nfn=loop\n0x12 30\ncob=/libefa.so\n\
            cfn=post\ncalls=2 0x40\n0x13 70\n0x18 5\nob=/libefa.so\nfn=post\n0x40 70\ntotals: 105\n\
            desc: Trigger: Program termination\nob=/bench\n0x1 9\n";
        let counts = parse(text, Path::new("/libefa.so")).unwrap();
        let by_function = [("post".to_owned(), 70.0)].into();
        assert_eq!(counts, [Count { total: 105.0, by_function, by_address: [(0x40, 70.0)].into() }]);
    }
}
