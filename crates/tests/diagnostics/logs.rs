// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Runs the C cases, which check the log themselves, on each libibverbs and with each setting.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use testbed::{CProgram, CommandExt, Profile, Provider, RdmaCore, Sim, describe, or_skip};

struct Cases {
    rdma: RdmaCore,
    program: PathBuf,
}

/// The values of `VERBS_LOG_LEVEL`, whether `VERBS_LOG_FILE` is set, and the level that results.
#[derive(Clone, Copy, Debug)]
struct Setting(Option<&'static str>, bool, u8);

const ERRORS: Setting = Setting(Some("1"), true, 1);

impl Cases {
    /// The cases that run on every release.
    fn build(rdma: RdmaCore) -> Result<Self> {
        Self::of_files(rdma, &["control", "data", "played"])
    }

    fn of_files(rdma: RdmaCore, files: &[&str]) -> Result<Self> {
        let mut program = CProgram::new("logs").cases().rig().heap().our_efadv();
        for name in ["log"].iter().chain(files) {
            program = program.source(format!("crates/tests/diagnostics/c/{name}.c"));
        }
        let program = program.build(&rdma)?;
        Ok(Self { rdma, program })
    }

    /// Runs either the slow cases or the others, and returns their number.
    fn run(&self, setting: Setting, slow: bool) -> Result<usize> {
        let list = Sim::new(&self.rdma, Provider::Ours).command(&self.program)?.arg("--list").stdout_text()?;
        let chosen = list.lines().filter_map(|line| line.split_once(' '));
        let chosen: Vec<_> = chosen.filter(|(_, tags)| tags.contains("slow") == slow).collect();
        for (name, tags) in &chosen {
            self.run_one(name, tags, setting)
                .with_context(|| format!("{name} on libibverbs {}, {setting:?}", self.rdma.release))?;
        }
        Ok(chosen.len())
    }

    fn run_one(&self, name: &str, tags: &str, Setting(level, to_file, effect): Setting) -> Result<()> {
        let log = NamedTempFile::new()?;
        let (mut sim, mut profile) = (Sim::new(&self.rdma, Provider::Ours), Profile::default());
        for tag in tags.split_whitespace() {
            match tag.split_once('=') {
                Some(("fault", fault)) => sim = sim.option("--fault").option(fault),
                Some(_) => profile = profile.with(tag),
                None if tag == "passive" => sim = sim.passive(),
                None => {}
            }
        }
        let mut command = sim.device(&profile)?.command(&self.program)?;
        command
            .arg(name)
            .env("EFA_TEST_LOG_FILE", log.path())
            .env("EFA_TEST_LOG_LEVEL", effect.to_string())
            .env_remove("VERBS_LOG_LEVEL")
            .env_remove("VERBS_LOG_FILE")
            .envs(level.map(|level| ("VERBS_LOG_LEVEL", level)))
            .envs(to_file.then_some(("VERBS_LOG_FILE", log.path())));
        let output = command.output()?;
        let is_silent = output.stdout.is_empty() && output.stderr.is_empty();
        ensure!(output.status.success() && is_silent, "{}", describe(&output));
        ensure!(effect != 0 || fs::read(log.path())?.is_empty(), "the log is not empty");
        Ok(())
    }
}

const QUICK_CASES: usize = 16;

#[test]
fn errors_are_explained_on_every_release() -> Result<()> {
    for rdma in RdmaCore::all()? {
        assert_eq!(Cases::build(rdma)?.run(ERRORS, false)?, QUICK_CASES);
    }
    Ok(())
}

#[test]
fn the_kernels_refusals_are_explained_and_keep_their_errnos() -> Result<()> {
    let Some(rdma) = or_skip("the kernel's refusals", RdmaCore::latest())? else { return Ok(()) };
    let cases = Cases::of_files(rdma, &["kernel", "refusals"])?;
    for setting in [ERRORS, Setting(None, true, 0)] {
        assert_eq!(cases.run(setting, false)?, 23);
    }
    Ok(())
}

#[test]
fn only_the_debug_level_adds_full_queues() -> Result<()> {
    let cases = Cases::build(RdmaCore::latest_or_system()?)?;
    for setting in [Setting(Some("3"), true, 3), Setting(Some("4"), true, 4), Setting(Some("0x10"), true, 4)] {
        assert_eq!(cases.run(setting, false)?, QUICK_CASES);
    }
    Ok(())
}

#[test]
fn with_logging_off_nothing_is_said_and_the_results_are_the_same() -> Result<()> {
    let cases = Cases::build(RdmaCore::latest_or_system()?)?;
    for setting in
        [Setting(None, false, 0), Setting(None, true, 0), Setting(Some("0"), true, 0), Setting(Some("4"), false, 0)]
    {
        assert_eq!(cases.run(setting, false)?, QUICK_CASES);
    }
    Ok(())
}

#[test]
fn a_storm_is_rate_limited() -> Result<()> {
    assert_eq!(Cases::build(RdmaCore::latest_or_system()?)?.run(ERRORS, true)?, 1);
    Ok(())
}
