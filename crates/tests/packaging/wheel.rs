// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The wheel and its pytest plugin, in fresh Python environments outside the checkout.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::Result;
use dist::portable::Architecture;
use testbed::{CProgram, CommandExt, RdmaCore, conda, or_skip, root, time_limited};

use crate::portable::{quick, released};

/// A version of Python, and the pytest to go with it.
struct Python(&'static str, &'static str);

/// That of Amazon Linux 2023 and RHEL 9.
const OLDEST: Python = Python("python=3.9", "pytest==7.0.1");
const RECENT: Python = Python("python=3.12", "pytest==9.2.0");

/// Installs `requirement`, and runs the plugin's tests and the example on the distribution's libibverbs.
fn install_and_test(Python(python, pytest): Python, requirement: &OsStr) -> Result<()> {
    let rule_breaker = CProgram::new("early_doorbell").source("crates/tests/packaging/c/early_doorbell.c");
    let rdma = RdmaCore::system()?;
    let rule_breaker = rule_breaker.our_efadv().build(&rdma)?;
    let hazard = CProgram::new("reused_buffer").source("crates/tests/packaging/c/reused_buffer.c").build(&rdma)?;
    let dir = tempfile::Builder::new().prefix("a project").tempdir()?;
    let bin = dir.path().join("venv/bin");
    let run = |program: &Path| {
        let mut command = time_limited(program, Duration::from_secs(1800));
        command.current_dir(&dir).env_remove("LD_LIBRARY_PATH").env_remove("PYTHONPATH");
        command
    };
    run(&conda::environment(&[python])?.join("bin/python")).args(["-m", "venv", "venv"]).stdout_text()?;
    run(&bin.join("python")).args(["-m", "pip", "install", "--no-compile", pytest]).arg(requirement).stdout_text()?;

    for test in ["python/tests/test_plugin.py", "examples/test_fabric.py"].map(Path::new) {
        fs::copy(root().join(test), dir.path().join(test.file_name().unwrap_or_default()))?;
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let report = run(&bin.join("python"))
        .args(["-m", "pytest", "-p", "pytester", "--strict-markers", "-W", "error::ResourceWarning"])
        .args(["test_plugin.py", "test_fabric.py"])
        .env("PATH", env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?)
        .env("RULE_BREAKER", rule_breaker)
        .env("HAZARD", hazard)
        // Without root, the distribution's libibverbs may only have been unpacked.
        .envs((rdma.prefix != Path::new("/usr")).then_some(("LD_LIBRARY_PATH", &rdma.lib_dir)))
        .stdout_text()?;
    assert!(report.contains(" passed") && !report.contains("skipped"), "{report}");
    Ok(())
}

#[test]
fn the_wheel_and_its_plugin_work_in_a_fresh_environment() -> Result<()> {
    or_skip("the wheel", quick().and_then(|packages| install_and_test(RECENT, packages.wheel.as_ref()))).map(drop)
}

#[test]
#[ignore = "needs the portable packages: cargo xtask test-packages"]
fn the_portable_wheel_works_on_the_oldest_python() -> Result<()> {
    install_and_test(OLDEST, released(Architecture::HOST)?.wheel.as_ref())
}

#[test]
#[ignore = "a release build of its own: cargo xtask test-packages"]
fn pip_builds_from_a_git_url() -> Result<()> {
    let commit = Command::new("git").args(["rev-parse", "HEAD"]).current_dir(root()).stdout_text()?;
    install_and_test(RECENT, format!("git+file://{}@{}", root().display(), commit.trim()).as_ref())
}
