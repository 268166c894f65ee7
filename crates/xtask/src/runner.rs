// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Runs the steps of `cargo xtask test` side by side, each in a process of its own, and sums them up.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use rustix::process::{Pid, WaitId, WaitIdOptions, nice, waitid};
use testbed::{SKIP_LOG_VARIABLE, artefacts, progress};

/// A step to run.
pub struct Planned {
    /// The argument of `cargo xtask step`.
    pub name: &'static str,
    /// What it checks.
    pub help: &'static str,
    /// When it runs.
    pub turn: Turn,
}

/// When a step runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// Beside others of its kind.
    Together,
    /// After those, and by itself.
    Alone,
    /// Beside the steps that run alone, at the lowest priority.
    Background,
}

/// How a step went.
struct Finished {
    name: &'static str,
    passed: bool,
    time: Duration,
    /// The processor time of all its processes, which other work on the machine hardly changes.
    cpu: Duration,
    /// What it skipped, each with the reason.
    skips: Vec<(String, String)>,
}

/// Makes the release build, and then runs every step, up to `jobs` at once. A failure stops no other step.
pub fn run(steps: &[Planned], jobs: usize) -> Result<()> {
    let start = Instant::now();
    progress("== build: The release build");
    artefacts::build()?;
    let mut finished = vec![Finished {
        name: "build",
        passed: true,
        time: start.elapsed(),
        cpu: children_cpu_time(process::id())?,
        skips: Vec::new(),
    }];

    let with_turn = |turn| steps.iter().filter(|step| step.turn == turn).collect::<Vec<_>>();
    let [mut together, alone, mut background] = [Turn::Together, Turn::Alone, Turn::Background].map(with_turn);
    if alone.is_empty() || jobs == 1 {
        together.append(&mut background);
    }
    finished.extend(run_all(&together, jobs, jobs.min(together.len()) > 1)?);
    thread::scope(|scope| {
        // On Linux, `nice` changes one thread, and whatever that starts.
        let in_background = scope.spawn(|| nice(19).map_err(Into::into).and_then(|_| run_all(&background, jobs, true)));
        finished.extend(run_all(&alone, 1, !background.is_empty())?);
        finished.extend(in_background.join().expect("a worker panicked")?);
        anyhow::Ok(())
    })?;
    finished.sort_by_key(|done| steps.iter().position(|step| step.name == done.name));

    let failed: Vec<_> = finished.iter().filter(|step| !step.passed).map(|step| step.name).collect();
    eprintln!();
    for step in &finished {
        print_row(step.name, step.outcome(), step.time, step.cpu);
    }
    print_row(
        "total",
        if failed.is_empty() { "ok" } else { "FAILED" },
        start.elapsed(),
        children_cpu_time(process::id())?,
    );
    eprint!("{}", list_skips(&finished));
    ensure!(failed.is_empty(), "to repeat what failed: cargo xtask test {}", failed.join(" "));
    Ok(())
}

fn run_all(steps: &[&Planned], jobs: usize, has_company: bool) -> Result<Vec<Finished>> {
    let waiting = Mutex::new(steps.iter());
    let next = || waiting.lock().expect("taking a step cannot panic").next();
    let work = || std::iter::from_fn(next).map(|step| run_one(step, has_company)).collect::<Vec<_>>();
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
    let mut child = if has_company { run_labelled(command, step.name)? } else { command.spawn()? };
    // The step's times can be read until it is reaped.
    waitid(WaitId::Pid(Pid::from_child(&child)), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
    let cpu = children_cpu_time(child.id())?;
    let passed = child.wait()?.success();

    let log = fs::read_to_string(skip_log)?;
    let skips = log.lines().filter_map(|line| line.split_once('\t'));
    let skips = skips.map(|(what, why)| (what.to_owned(), why.to_owned())).collect();
    Ok(Finished { name: step.name, passed, time: start.elapsed(), cpu, skips })
}

/// Shows each line that `command` prints after `label`, until its output ends.
fn run_labelled(mut command: Command, label: &str) -> Result<Child> {
    let (reader, writer) = UnixStream::pair()?;
    let child = command.stdout(OwnedFd::from(writer.try_clone()?)).stderr(OwnedFd::from(writer)).spawn()?;
    // The command holds the writing end, and the output does not end while that is open.
    drop(command);
    for line in BufReader::new(reader).split(b'\n') {
        let line = line?;
        if !line.is_empty() {
            progress(&format!("[{label}] {}", String::from_utf8_lossy(&line)));
        }
    }
    Ok(child)
}

/// Reads `cutime` and `cstime` of proc_pid_stat(5), which are in hundredths of a second.
fn children_cpu_time(process: u32) -> Result<Duration> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(13).take(2);
    Ok(Duration::from_millis(10 * fields.map(str::parse::<u64>).sum::<Result<u64, _>>()?))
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

fn print_row(name: &str, outcome: &str, time: Duration, cpu: Duration) {
    eprintln!("{name:<16} {outcome:<8} {:>6.1} s {:>7.1} s of CPU", time.as_secs_f64(), cpu.as_secs_f64());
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
        Finished { name, passed: true, time: Duration::ZERO, cpu: Duration::ZERO, skips }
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
