// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The implementations that are measured side by side.
//!
//! To add one, give it a variant and a heading here. A section then names it to [`Bench::time`], with the command of a
//! program that answers the same requests as `c/verbs/main.c`. Tables and the summary gain its column by themselves.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use testbed::{Provider, RdmaCore, Sim};

use super::Bench;

/// How long a program may live, which is far more than any needs.
const TIME_LIMIT: Duration = Duration::from_secs(1800);

/// What drives the rings. Columns come in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    /// rdma-core's provider, against which every speed-up is taken.
    Stock,
    /// This provider.
    Ours,
    /// The build that `--against` names.
    Other,
    /// libfabric's direct data path, which uses rdma-core's provider for set-up alone.
    Direct,
    /// The direct way of `efa-rs`, which does the same.
    EfaRs,
}

impl Contender {
    /// The heading of its column.
    pub fn heading(self) -> &'static str {
        match self {
            Self::Stock => "C",
            Self::Ours => "Rust",
            Self::Other => "Other build",
            Self::Direct => "Direct path",
            Self::EfaRs => "efa-rs",
        }
    }

    fn provider(self) -> Provider {
        match self {
            Self::Stock | Self::Direct | Self::EfaRs => Provider::Stock,
            Self::Ours | Self::Other => Provider::Ours,
        }
    }

    /// The settings of a device that leaves its rings to the program.
    pub(super) fn passive_sim(self, rdma: &RdmaCore) -> Sim {
        Sim::new(rdma, self.provider()).passive().time_limit(TIME_LIMIT)
    }
}

impl Bench {
    /// The contenders that are providers, and so can run every case.
    pub(super) fn providers(&self) -> Vec<Contender> {
        let other = self.other_library.is_some().then_some(Contender::Other);
        [Contender::Stock, Contender::Ours].into_iter().chain(other).collect()
    }

    /// The provider's file that `contender` loads.
    pub(super) fn library(&self, contender: Contender, rdma: &RdmaCore) -> Result<PathBuf> {
        match contender {
            Contender::Other => self.other_library.clone().context("no other build was named"),
            _ => contender.provider().path(rdma),
        }
    }

    /// The command that runs `words`, a program and its arguments, in the [`Contender::passive_sim`] `sim`.
    pub(super) fn command(&self, contender: Contender, sim: &Sim, words: &[&OsStr]) -> Result<Command> {
        let mut command = sim.command(words[0])?;
        command.args(&words[1..]);
        if contender != Contender::Other {
            return Ok(command);
        }
        // `Sim` knows one build of this provider, so its path is replaced in the arguments and the environment.
        let (ours, other) = (self.library(Contender::Ours, &self.rdma)?, self.library(contender, &self.rdma)?);
        let replace = |word: &OsStr| if word == ours { other.as_os_str() } else { word }.to_owned();
        let mut replaced = Command::new(command.get_program());
        replaced.args(command.get_args().map(replace));
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => replaced.env(name, replace(value)),
                None => replaced.env_remove(name),
            };
        }
        Ok(replaced)
    }
}
