// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What the subjects share: turning C cases into named tests, adding up figures, and starting a short or a long run.
//! `crates/testbed/c/cases.h` explains the tags of a case.

mod case;
pub mod elf;
mod figures;
mod runs;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use testbed::{CProgram, CommandExt, Provider, RdmaCore, Sim, describe};

pub use case::{Case, StockOutcome};
pub use figures::Figures;
pub use runs::{long_run, short_runs};

const MEMORY_FOLDER: &str = "/dev/shm";

/// The program that holds every case, built for one release of rdma-core.
#[derive(Clone)]
pub struct Suite {
    rdma: RdmaCore,
    program: PathBuf,
}

impl Suite {
    /// Builds the suite against the release's own `efadv.h`, so that it runs on either provider.
    pub fn with_stock_header(rdma: &RdmaCore) -> Result<Self> {
        Self::build(rdma, Self::sources()?)
    }

    /// Builds the suite against our `efadv.h`, which a program needs in order to use EFA_1.7 on an older release.
    pub fn with_our_header(rdma: &RdmaCore) -> Result<Self> {
        Self::build(rdma, Self::sources()?.our_efadv())
    }

    fn sources() -> Result<CProgram> {
        CProgram::new("suite")
            .cases()
            .rig()
            .heap()
            .tap()
            .doorbell()
            // It is compiled once for each release, and that takes longer than running it.
            .flag("-O0")
            .sources_in("crates/tests/conformance/c")
    }

    /// Any program of cases.
    pub fn build(rdma: &RdmaCore, sources: CProgram) -> Result<Self> {
        Ok(Self { rdma: rdma.clone(), program: sources.build(rdma)? })
    }

    /// Returns the path of the program.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// Every run of a case whose outcome on `provider` is defined.
    pub fn cases(&self, provider: Provider) -> Result<Vec<Case>> {
        let mut list = Sim::new(&self.rdma, provider).command(&self.program)?;
        let mut cases = Vec::new();
        for line in list.arg("--list").stdout_text()?.lines() {
            cases.extend(Case::parse(line).with_context(|| format!("in the case {line}"))?);
        }
        cases.retain(|case| case.expected_on(provider) != StockOutcome::Undefined);
        Ok(cases)
    }

    /// A test for each case on each of its devices, named `prefix::file::case[settings]`.
    pub fn trials(&self, provider: Provider, prefix: &str) -> Result<Vec<Trial>> {
        Ok(self.cases(provider)?.into_iter().map(|case| self.trial(case, provider, prefix)).collect())
    }

    /// The test of one run of a case.
    pub fn trial(&self, case: Case, provider: Provider, prefix: &str) -> Trial {
        let suite = self.clone();
        trial(format!("{prefix}::{case}"), move || case.run(&suite, provider))
    }
}

impl Case {
    /// Runs under `efa-sim`, and fails unless the outcome is the expected one.
    pub fn run(&self, suite: &Suite, provider: Provider) -> Result<()> {
        let sim = Sim::new(&suite.rdma, provider).device(&self.profile)?;
        let mut sim = self.settings.iter().fold(sim, |sim, (key, value)| sim.setting(key, value));
        if let Some(fault) = &self.fault {
            sim = sim.option("--fault").option(fault);
        }
        let mut command = if self.passive { sim.passive() } else { sim }.command(&suite.program)?;
        // Most of a case's time would go on making efa-sim's folder on a disk.
        if rustix::fs::access(MEMORY_FOLDER, rustix::fs::Access::WRITE_OK).is_ok() {
            command.env("TMPDIR", MEMORY_FOLDER);
        }
        let output = command.arg(&self.name).output()?;
        let expected = self.expected_on(provider);
        ensure!(
            expected.matches(&output),
            "expected: {expected:?}, got: {}{}",
            describe(&output),
            // The command is long, so it is shown only on request.
            match std::env::var_os("EFA_TEST_SHOW_COMMAND") {
                Some(_) => format!("{command:?}"),
                None => String::new(),
            }
        );
        Ok(())
    }
}

/// A named test that fails with the whole chain of its error.
pub fn trial(name: String, run: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || run().map_err(|error| format!("{error:#}").into()))
}
