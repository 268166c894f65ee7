// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Runs the steps of `cargo xtask test` side by side, each in a process of its own, and sums them up.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use testbed::{SKIP_LOG_VARIABLE, artefacts, progress};

/// A step to run.
pub struct Planned {
    /// The argument of `cargo xtask step`.
    pub name: &'static str,
    /// What it checks.
    pub help: &'static str,
    /// Whether no other step may run at the same time.
    pub alone: bool,
}

/// How a step went.
struct Finished {
    name: &'static str,
    passed: bool,
    time: Duration,
    /// What it skipped, each with the reason.
    skips: Vec<(String, String)>,
}

/// Makes the release build, and then runs every step, up to `jobs` at once. A failure stops no other step.
pub fn run(steps: &[Planned], jobs: usize) -> Result<()> {
    let start = Instant::now();
    progress("== build: The release build");
    artefacts::build()?;
    let mut finished = vec![Finished { name: "build", passed: true, time: start.elapsed(), skips: Vec::new() }];

    let (alone, together): (Vec<_>, Vec<_>) = steps.iter().partition(|step| step.alone);
    finished.extend(run_all(&together, jobs.min(together.len()))?);
    finished.extend(run_all(&alone, 1)?);
    finished.sort_by_key(|done| steps.iter().position(|step| step.name == done.name));

    let failed: Vec<_> = finished.iter().filter(|step| !step.passed).map(|step| step.name).collect();
    eprintln!();
    for step in &finished {
        print_row(step.name, step.outcome(), step.time);
    }
    print_row("total", if failed.is_empty() { "ok" } else { "FAILED" }, start.elapsed());
    eprint!("{}", list_skips(&finished));
    ensure!(failed.is_empty(), "to repeat what failed: cargo xtask test {}", failed.join(" "));
    Ok(())
}

fn run_all(steps: &[&Planned], jobs: usize) -> Result<Vec<Finished>> {
    let waiting = Mutex::new(steps.iter());
    let next = || waiting.lock().expect("taking a step cannot panic").next();
    let work = || std::iter::from_fn(next).map(|step| run_one(step, jobs > 1)).collect::<Vec<_>>();
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a worker panicked")).collect()
    })
}

fn run_one(step: &Planned, has_company: bool) -> Result<Finished> {
    progress(&format!("== {}: {}", step.name, step.help));
    let (start, skip_log) = (Instant::now(), tempfile::NamedTempFile::new()?);
    // Not `current_exe()`, because a step's cargo may replace that file.
    let mut command = Command::new("/proc/self/exe");
    command.args(["step", step.name]).env(SKIP_LOG_VARIABLE, skip_log.path()).stdin(Stdio::null());
    let passed = if has_company { run_labelled(command, step.name)? } else { command.status()?.success() };

    let log = fs::read_to_string(skip_log)?;
    let skips = log.lines().filter_map(|line| line.split_once('\t'));
    let skips = skips.map(|(what, why)| (what.to_owned(), why.to_owned())).collect();
    Ok(Finished { name: step.name, passed, time: start.elapsed(), skips })
}

/// Shows each line that `command` prints after `label`, and returns whether the command succeeded.
fn run_labelled(mut command: Command, label: &str) -> Result<bool> {
    let (reader, writer) = UnixStream::pair()?;
    let mut child = command.stdout(OwnedFd::from(writer.try_clone()?)).stderr(OwnedFd::from(writer)).spawn()?;
    // The command holds the writing end, and the output does not end while that is open.
    drop(command);
    for line in BufReader::new(reader).split(b'\n') {
        let line = line?;
        if !line.is_empty() {
            progress(&format!("[{label}] {}", String::from_utf8_lossy(&line)));
        }
    }
    Ok(child.wait()?.success())
}

impl Finished {
    fn outcome(&self) -> &'static str {
        if !self.passed {
            "FAILED"
        } else if self.skips.is_empty() {
            "ok"
        } else if self.skips.iter().any(|(what, _)| what == self.name) {
            "skipped"
        } else {
            "in part"
        }
    }
}

fn print_row(name: &str, outcome: &str, time: Duration) {
    eprintln!("{name:<16} {outcome:<8} {:>6.1} s", time.as_secs_f64());
}

/// Gives each reason once, and under it each thing that was skipped for it.
fn list_skips(steps: &[Finished]) -> String {
    let mut by_reason = BTreeMap::<&str, BTreeSet<&str>>::new();
    for (what, why) in steps.iter().flat_map(|step| &step.skips) {
        by_reason.entry(why).or_default().insert(what);
    }
    let mut text = String::new();
    for (why, skipped) in by_reason {
        text += &format!("\nSkipped ({why}):\n");
        text.extend(skipped.iter().map(|what| format!("    {what}\n")));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passed(name: &'static str, skips: &[(&str, &str)]) -> Finished {
        let skips = skips.iter().map(|&(what, why)| (what.into(), why.into())).collect();
        Finished { name, passed: true, time: Duration::ZERO, skips }
    }

    #[test]
    fn each_skip_and_each_reason_is_given_once() {
        let steps = [
            passed("whole", &[]),
            passed("some", &[("a", "no x"), ("a", "no x"), ("b", "no y")]),
            passed("none", &[("a", "no x"), ("none", "no x")]),
        ];

        assert_eq!(steps.each_ref().map(Finished::outcome), ["ok", "in part", "skipped"]);
        assert_eq!(list_skips(&steps), "\nSkipped (no x):\n    a\n    none\n\nSkipped (no y):\n    b\n");
    }
}
