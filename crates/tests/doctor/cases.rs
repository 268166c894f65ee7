// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Runs the cases of `job.c`, each of which gets into one state and then has itself inspected.

use std::path::PathBuf;
use std::process::Output;

use anyhow::Result;
use testbed::{CProgram, Provider, RdmaCore, Sim, artefacts, or_skip};

use crate::report::Report;

/// The command that inspects a case, with a short wait for what is stuck.
pub const INSPECT: &str = r#""$EFA_TEST_doctor" inspect --interval=0.3 --timeout=0.5 $JOB"#;

/// The cases of `job.c`, under `efa-sim`.
pub struct Jobs {
    pub rdma: RdmaCore,
    pub sim: Sim,
}

impl Jobs {
    /// Runs `test`, unless the libibverbs with counters that `job.c` needs cannot be had.
    pub fn on(provider: Provider, test: impl FnOnce(Self) -> Result<()>) -> Result<()> {
        let rdma = or_skip("efa-doctor inspect", RdmaCore::latest())?;
        rdma.map_or(Ok(()), |rdma| test(Self { sim: Sim::new(&rdma, provider), rdma }))
    }

    pub fn with(&self, option: &str) -> Self {
        Self { rdma: self.rdma.clone(), sim: self.sim.clone().option(option) }
    }

    pub fn run(&self, case: &str, command: &str) -> Result<Output> {
        let mut run = self.sim.clone().setting("command", command).command(program(&self.rdma)?)?;
        run.env("EFA_TEST_doctor", artefacts::efa_doctor()?).env("EFA_TEST_sim", artefacts::efa_sim()?);
        Ok(run.arg(format!("job::{case}")).output()?)
    }

    pub fn inspect(&self, case: &str) -> Result<Report> {
        Report::of(&self.run(case, &format!("{INSPECT} --json"))?)
    }

    pub fn text(&self, case: &str) -> Result<String> {
        Ok(String::from_utf8(self.run(case, INSPECT)?.stdout)?)
    }
}

/// Builds `job.c`.
pub fn program(rdma: &RdmaCore) -> Result<PathBuf> {
    CProgram::new("job").rig().cases().source("crates/tests/doctor/c/job.c").build(rdma)
}
