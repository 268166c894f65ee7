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
use crate::bench::worker::{Answer, Worker};

/// Instructions in one request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Count {
    pub total: f64,
    /// Those in the provider's own file, by function, without its calls into libc.
    pub in_provider: BTreeMap<String, f64>,
}

/// A worker that runs under callgrind.
pub struct Counter {
    worker: Worker,
    output: NamedTempFile,
    answers: Vec<Answer>,
}

impl Counter {
    /// `command` gets the words that must come before the program's name.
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
        ]
        .map(OsStr::new)
        .to_vec();
        wrapper.push(&output_option);
        Ok(Self { worker: Worker::start(command(&wrapper)?)?, output, answers: Vec::new() })
    }

    pub fn ask(&mut self, request: &str) -> Result<Answer> {
        let answer = self.worker.ask(request)?;
        self.answers.push(answer);
        Ok(answer)
    }

    /// Each request's answer, and its instructions per operation.
    pub fn finish(self, provider: &Path) -> Result<Vec<(Answer, Count)>> {
        self.worker.finish()?;
        let text = fs::read(self.output.path())?;
        let counts = parse(&String::from_utf8_lossy(&text), provider)?;
        ensure!(
            counts.len() == self.answers.len() && counts.iter().all(|count| count.total > 0.0),
            "callgrind did not count each of the {} requests",
            self.answers.len()
        );
        let per_operation = |(answer, mut count): (Answer, Count)| {
            count.in_provider.values_mut().chain([&mut count.total]).for_each(|cost| *cost /= answer.operations);
            (answer, count)
        };
        Ok(self.answers.into_iter().zip(counts).map(per_operation).collect())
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
            } else if line.starts_with(|c: char| c.is_ascii_digit() || "+-*".contains(c)) {
                let cost = line.split(' ').nth(1).unwrap_or("0");
                let cost: f64 = cost.parse().with_context(|| format!("callgrind wrote `{line}`"))?;
                count.total += cost;
                if in_provider {
                    *count.in_provider.entry(function.to_owned()).or_default() += cost;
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
    Provider(Provider),
    Floor,
}

impl Bench {
    /// Instructions per operation in each job. NaN for a floor that the job does not have.
    pub(crate) fn count(&self, jobs: &[Job], side: Side) -> Result<Vec<f64>> {
        Ok(self.profile(jobs, side)?.iter().map(|count| count.as_ref().map_or(f64::NAN, |count| count.total)).collect())
    }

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
            for (total, (_, count)) in asked.into_iter().zip(counts) {
                let expected = matches!(side, Side::Provider(_));
                ensure!(count.in_provider.is_empty() != expected, "the wrong code ran in a measured region");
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
        let text = "desc: Trigger: --dump-after=answer\nob=/bench\nfn=loop\n12 30\ncob=/libefa.so\n\
            cfn=post\ncalls=2 0\n+1 70\n* 5\nob=/libefa.so\nfn=post\n0 70\ntotals: 105\n\
            desc: Trigger: Program termination\nob=/bench\n0 9\n";
        let counts = parse(text, Path::new("/libefa.so")).unwrap();
        assert_eq!(counts, [Count { total: 105.0, in_provider: [("post".to_owned(), 70.0)].into() }]);
    }
}
