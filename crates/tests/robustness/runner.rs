// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Running a program on our provider.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use testbed::shape::Shape;
use testbed::{CProgram, Provider, RdmaCore, artefacts};

/// Enough time for one short run on a loaded machine.
const TIME_LIMIT: Duration = Duration::from_secs(300);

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
            time_limit: TIME_LIMIT,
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
