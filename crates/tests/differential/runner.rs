// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Running a program on our provider, and adding up the figures that it prints.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use testbed::{CProgram, CommandExt, Provider, RdmaCore, artefacts};

use testbed::shape::Shape;

/// How much of a failed program's standard error is shown, when that was kept back.
const LAST_LINES: usize = 60;

pub struct Runner {
    rdma: RdmaCore,
    program: PathBuf,
    /// A tool and its arguments, to run the program under.
    pub wrapper: Vec<OsString>,
    /// Another build of our provider.
    pub provider: Option<PathBuf>,
    pub time_limit: Duration,
}

impl Runner {
    pub fn new(rdma: &RdmaCore, program: &CProgram) -> Result<Self> {
        Ok(Self {
            rdma: rdma.clone(),
            program: program.build(rdma)?,
            wrapper: Vec::new(),
            provider: None,
            time_limit: crate::TIME_LIMIT,
        })
    }

    /// Returns the command that runs the program on `shape`. The caller adds the program's arguments.
    pub fn command(&self, shape: Shape) -> Result<Command> {
        let mut words = self.wrapper.iter().map(OsString::as_os_str);
        let first = words.next().unwrap_or(self.program.as_os_str());
        let sim = shape.sim(&self.rdma, Provider::Ours)?;
        let mut command = sim.time_limit(self.time_limit).command(first)?;
        if !self.wrapper.is_empty() {
            command.args(words).arg(&self.program);
        }
        Ok(match &self.provider {
            Some(other) => substitute(&command, artefacts::provider()?.as_ref(), other.as_ref()),
            None => command,
        })
    }
}

/// A copy of `command` with `new` for each argument or variable that is `old`.
fn substitute(command: &Command, old: &OsStr, new: &OsStr) -> Command {
    let swap = |word| if word == old { new } else { word };
    let mut copy = Command::new(command.get_program());
    copy.args(command.get_args().map(swap));
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => copy.env(name, swap(value)),
            None => copy.env_remove(name),
        };
    }
    copy
}

/// Sums of the lines `COUNT WHAT` that programs print, in the order of their first appearance.
#[derive(Default)]
pub struct Figures(Vec<(String, u64)>);

impl Figures {
    /// Runs a program and adds its figures. Its standard error stays visible, to show progress.
    pub fn run(&mut self, command: &mut Command) -> Result<()> {
        self.add(&command.stderr(Stdio::inherit()).stdout_text()?)
    }

    /// Runs a program and adds its figures. The end of its standard error is shown only if it fails.
    pub fn run_quietly(&mut self, command: &mut Command) -> Result<()> {
        let output = command.output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        let lines: Vec<_> = log.lines().collect();
        let end = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
        ensure!(output.status.success(), "{command:?}: {}\n{end}", output.status);
        self.add(&String::from_utf8_lossy(&output.stdout))
    }

    pub fn add(&mut self, lines: &str) -> Result<()> {
        ensure!(!lines.is_empty(), "the program printed no figures");
        for line in lines.lines() {
            let parsed = line.split_once(' ');
            let parsed = parsed.and_then(|(count, what)| Some((count.parse::<u64>().ok()?, what)));
            let (count, what) = parsed.with_context(|| format!("not a figure: {line}"))?;
            match self.0.iter_mut().find(|(known, _)| known == what) {
                Some((_, sum)) => *sum += count,
                None => self.0.push((what.to_owned(), count)),
            }
        }
        Ok(())
    }

    pub fn print(&self) {
        for (what, count) in &self.0 {
            println!("{count:>12} {what}");
        }
    }

    /// Fails if there is no figure, or one is 0.
    pub fn check_all_reached(&self) -> Result<()> {
        let missed: Vec<_> = self.0.iter().filter(|(_, count)| *count == 0).collect();
        ensure!(!self.0.is_empty() && missed.is_empty(), "never reached: {missed:?}");
        Ok(())
    }
}
