// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `--provider`: the named file gets used, and a run that uses another fails.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use testbed::{CProgram, CommandExt, RdmaCore, artefacts};

use crate::support::{assert_fails, efa_sim, with_cases};

/// Runs `env`, with this provider forced. The C cases check that it is the only one mapped.
fn forcing(provider: &Path) -> Result<Command> {
    let mut command = efa_sim(&["run", "--provider"])?;
    command.arg(provider).arg("env").env("EFA_TEST_PROVIDER", provider);
    Ok(command)
}

/// The setting of `LD_PRELOAD` that adds a library to `efa-sim`'s own, for `env`.
fn preloading(library: &Path) -> Result<String> {
    Ok(format!("LD_PRELOAD={}:{}", library.display(), artefacts::efa_sim()?.with_file_name("libefa_sim.so").display()))
}

/// Copies the stock provider to a new folder. The copy lasts as long as `test`.
fn with_copy(name: &str, test: impl FnOnce(&RdmaCore, &Path, &Path) -> Result<()>) -> Result<()> {
    with_cases(|rdma, program| {
        let folder = tempfile::tempdir()?;
        let copy = folder.path().canonicalize()?.join(name);
        fs::copy(rdma.stock_provider()?, &copy)?;
        test(rdma, &program, &copy)
    })
}

#[test]
fn the_named_provider_beats_an_rpath_and_any_other_fails_the_run() -> Result<()> {
    with_copy("renamed.so", |rdma, program, copy| {
        forcing(copy)?.arg(program).arg("traffic::sample").run()?;
        assert_fails(forcing(copy)?.arg("LD_AUDIT=").arg(rdma.program("ibv_devinfo")), 123, "loaded the provider")
    })
}

#[test]
fn its_path_may_have_a_newline() -> Result<()> {
    with_copy("libefa.so\n.1", |rdma, _, copy| forcing(copy)?.arg(rdma.program("ibv_devinfo")).stdout_text().map(drop))
}

#[test]
fn libfabrics_plug_in_is_no_provider() -> Result<()> {
    with_cases(|rdma, _| {
        let plug_in = CProgram::new("libefa-fi.so").standalone().source("crates/tests/sim/deep_bind.c");
        let plug_in = plug_in.flag("-shared").flag("-fPIC").build(rdma)?;
        let mut command = forcing(&rdma.stock_provider()?)?;
        command.arg(preloading(&plug_in)?).arg(rdma.program("ibv_devinfo")).stdout_text().map(drop)
    })
}

#[test]
fn another_provider_that_takes_the_device_fails_the_run_whatever_its_name() -> Result<()> {
    ["libefa-0123abcd.so.1", "innocent.so"].into_iter().try_for_each(|name| {
        with_copy(name, |rdma, _, copy| {
            let mut command = forcing(&artefacts::provider()?)?;
            command.arg(preloading(copy)?).arg(rdma.program("ibv_devinfo"));
            assert_fails(&mut command, 123, &format!("opened a device with the provider in {}", copy.display()))
        })
    })
}

#[test]
fn a_provider_that_is_linked_into_the_program_fails_the_run() -> Result<()> {
    let Some(rdma) = testbed::or_skip("a program with libefa.a", RdmaCore::system())? else { return Ok(()) };
    let mut program = CProgram::new("linked-in").standalone().source("examples/resend.c");
    for argument in ["-Wl,-u,verbs_provider_efa", "-l:libefa.a", "-l:libibverbs.a", "-lnl-route-3", "-lnl-3"] {
        program = program.library(argument);
    }
    let mut command = forcing(&artefacts::provider()?)?;
    assert_fails(command.arg(program.build(&rdma)?).args(["send", "/dev/null"]), 123, "linked-in, not with")
}

#[test]
fn a_provider_that_stands_aside_fails_the_run() -> Result<()> {
    with_cases(|rdma, _| {
        let mut command = forcing(&artefacts::provider()?)?;
        assert_fails(command.arg("LIBEFA_DISABLE=1").arg(rdma.program("ibv_devinfo")), 123, "loaded the provider")
    })
}

#[test]
fn an_installed_copy_finds_its_libraries_and_its_bundled_provider() -> Result<()> {
    with_cases(|rdma, _| {
        let (prefix, built) = (tempfile::Builder::new().prefix("a b:c").tempdir()?, artefacts::efa_sim()?);
        // Another process writes the files, so that no thread here forks with the program open for writing.
        let install =
            |from: &Path, to: &str| Command::new("install").arg("-D").arg(from).arg(prefix.path().join(to)).run();
        install(&built, "bin/efa-sim")?;
        for name in ["libefa_sim.so", "libefa_sim_audit.so"] {
            install(&built.with_file_name(name), &format!("lib/efa-sim/{name}"))?;
        }
        let mut command = Command::new(prefix.path().join("bin/efa-sim"));
        command
            .args(["run", "--devices=2", "--provider=bundled", "--stats=/dev/stdout"])
            .arg(rdma.program("ibv_devinfo"));
        assert_fails(&mut command, 125, "no provider was installed with this efa-sim")?;
        install(&artefacts::provider()?, "lib/efa-sim/libefa.so")?;
        let text = command.stdout_text()?;
        assert!(text.contains("hca_id:\trdmap80s0") && text.contains("/lib/efa-sim/libefa.so\""), "{text}");
        Ok(())
    })
}
