// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Commands that run under `efa-sim`.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::{Profile, RdmaCore, aarch64, artefacts, time_limited};

/// Which provider a program runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// rdma-core's own provider, written in C.
    Stock,
    /// This project's provider.
    Ours,
}

impl Provider {
    /// Both providers. The C one comes first, since it is the reference.
    pub const BOTH: [Self; 2] = [Self::Stock, Self::Ours];

    /// Returns the provider's file, with links resolved.
    pub fn path(self, rdma: &RdmaCore) -> Result<PathBuf> {
        match self {
            Self::Stock => rdma.stock_provider(),
            Self::Ours if rdma.sysroot.is_some() => aarch64::provider(),
            Self::Ours => artefacts::provider(),
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stock => "stock",
            Self::Ours => "ours",
        })
    }
}

/// The settings of one `efa-sim run`.
#[derive(Clone, Debug)]
pub struct Sim {
    rdma: RdmaCore,
    provider: Provider,
    is_forced: bool,
    options: Vec<OsString>,
    /// What `setting()` in `rig.h` reads.
    settings: Vec<(String, String)>,
    time_limit: Duration,
}

impl Sim {
    /// Starts with the default profile and a time limit of one minute.
    pub fn new(rdma: &RdmaCore, provider: Provider) -> Self {
        Self {
            rdma: rdma.clone(),
            provider,
            is_forced: true,
            options: Vec::new(),
            settings: Vec::new(),
            time_limit: Duration::from_secs(60),
        }
    }

    /// Chooses a device profile, by its name or its file.
    pub fn profile(self, profile: impl AsRef<OsStr>) -> Self {
        self.option("--profile").option(profile)
    }

    /// Runs on the device that `profile` describes, and tells the program all its keys.
    pub fn device(mut self, profile: &Profile) -> Result<Self> {
        self.settings.extend(profile.settings()?);
        Ok(self.profile(profile.file()?))
    }

    /// Gives the program a value, which it reads with `setting()`.
    pub fn setting(mut self, key: &str, value: &str) -> Self {
        self.settings.push((key.to_owned(), value.to_owned()));
        self
    }

    /// Leaves the rings to the program, which plays the device itself.
    pub fn passive(self) -> Self {
        self.option("--passive").setting("passive", "true")
    }

    /// Leaves it to the command to load the provider, as `libefa-run` does.
    pub fn unforced(mut self) -> Self {
        self.is_forced = false;
        self
    }

    /// Adds any other argument of `efa-sim run`.
    pub fn option(mut self, option: impl AsRef<OsStr>) -> Self {
        self.options.push(option.as_ref().to_owned());
        self
    }

    /// Sets how long the command may take before it is ended, with exit status 124.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.time_limit = limit;
        self
    }

    /// Returns the command that runs `program`. Add the program's arguments to it.
    ///
    /// The C harness checks the mapped provider against `EFA_TEST_PROVIDER`, which is set here.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let provider = self.provider.path(&self.rdma)?;
        let mut command = time_limited(artefacts::efa_sim()?, self.time_limit);
        command
            .arg("run")
            .args(&self.options)
            .args(aarch64::sim_options(&self.rdma))
            .args(["--provider".as_ref(), provider.as_os_str()].iter().filter(|_| self.is_forced))
            .arg("--")
            .args(aarch64::command_line(&self.rdma, program.as_ref()))
            .envs(self.settings.iter().map(|(key, value)| (format!("EFA_TEST_{key}"), value)))
            .env("EFA_TEST_PROVIDER", provider)
            .env("EFA_TEST_PROVIDER_KIND", self.provider.to_string())
            // Cargo points this at its output folders, which may hold another libefa.
            .env_remove("LD_LIBRARY_PATH");
        Ok(command)
    }
}
