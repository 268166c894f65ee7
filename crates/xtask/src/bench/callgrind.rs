// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Counts the instructions that requests execute inside their measured regions.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use testbed::debian;

use crate::bench::timing::Job;
use crate::bench::worker::Worker;
use crate::bench::{Bench, Contender};

/// The instructions of one request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Count {
    /// All of them, whichever file they are in.
    pub total: f64,
    /// Those in the provider's own file, by their address in it. Its calls into libc are not among them.
    pub by_address: BTreeMap<u64, f64>,
}

impl Count {
    /// The instructions in the provider's own file.
    pub fn in_provider(&self) -> f64 {
        self.by_address.values().sum()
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
            let costs = count.by_address.values_mut();
            costs.chain([&mut count.total]).for_each(|cost| *cost /= operations);
        }
        Ok(counts)
    }
}

/// The dumps that `answer` triggered, in order.
fn parse(text: &str, provider: &Path) -> Result<Vec<Count>> {
    let parse_dump = |dump: &str| {
        let mut count = Count::default();
        let mut in_provider = false;
        let mut lines = dump.lines();
        while let Some(line) = lines.next() {
            if let Some(object) = line.strip_prefix("ob=") {
                in_provider = Path::new(object) == provider;
            } else if line.starts_with("calls=") {
                // The callee's cost follows here, and again under the callee.
                lines.next();
            } else if let Some((address, cost)) = line.strip_prefix("0x").and_then(|line| line.split_once(' ')) {
                let unreadable = || format!("callgrind wrote `{line}`");
                let address = u64::from_str_radix(address, 16).with_context(unreadable)?;
                let cost: f64 = cost.trim().parse().with_context(unreadable)?;
                count.total += cost;
                if in_provider {
                    *count.by_address.entry(address).or_default() += cost;
                }
            }
        }
        Ok(count)
    };
    text.split("desc: Trigger: ").filter(|dump| dump.starts_with("--dump-after")).map(parse_dump).collect()
}

impl Bench {
    /// The instructions per operation in each job.
    pub(super) fn count(&self, jobs: &[Job], contender: Contender) -> Result<Vec<Count>> {
        const ROUNDS: u32 = 4;
        let mut counts = vec![Count::default(); jobs.len()];
        for device in jobs.iter().map(|job| job.setup).collect::<BTreeSet<_>>() {
            let mut counter = Counter::start(|wrapper| self.verbs_command(contender, device, wrapper))?;
            let asked: Vec<usize> = (0..jobs.len()).filter(|&index| jobs[index].setup == device).collect();
            for &index in &asked {
                counter.ask(&format!("{} {ROUNDS}", jobs[index].request))?;
            }
            for (index, count) in asked.into_iter().zip(counter.finish(&self.library(contender, &self.rdma)?)?) {
                ensure!(count.in_provider() > 0.0, "`{}` never reached the provider", jobs[index].name);
                counts[index] = count;
            }
        }
        Ok(counts)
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
        assert_eq!(counts, [Count { total: 105.0, by_address: [(0x40, 70.0)].into() }]);
    }
}
