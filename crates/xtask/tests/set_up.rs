// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The commands get what they need on a bare machine, and say what they cannot get.

use std::os::unix::fs::symlink;
use std::process::{Command, Output};
use std::{env, fs};

use anyhow::Result;
use testbed::{SKIP_LOG_VARIABLE, describe};

const CONDA: [&str; 3] = ["micromamba", "mamba", "conda"];
const APT_AND_SHELLCHECK: [&str; 3] = ["apt-get", "dpkg-query", "shellcheck"];

/// Runs xtask outside CI, with an empty cache and every program on the `PATH` but the `hidden` ones.
fn xtask(arguments: &[&str], hidden: &[&str], variables: &[(&str, &str)]) -> Result<Output> {
    let (bin, cache) = (tempfile::tempdir()?, testbed::cache::scratch_dir()?);
    let path = env::var_os("PATH").unwrap_or_default();
    for entry in env::split_paths(&path).filter_map(|dir| fs::read_dir(dir).ok()).flatten() {
        let entry = entry?;
        let link = bin.path().join(entry.file_name());
        if !hidden.iter().any(|program| link.ends_with(program)) && !link.is_symlink() {
            symlink(entry.path(), link)?;
        }
    }
    Ok(Command::new(env!("CARGO_BIN_EXE_xtask"))
        .args(arguments)
        .env("PATH", bin.path())
        .env("LIBEFA_CACHE", cache.path())
        .env_remove("CI")
        .env_remove("RDMA_CORE_PREFIX")
        .env_remove(SKIP_LOG_VARIABLE)
        .envs(variables.iter().copied())
        .output()?)
}

#[test]
fn the_demo_shows_the_counters_without_conda() -> Result<()> {
    let output = xtask(&["demo"], &CONDA, &[])?;
    let text = describe(&output);

    assert!(output.status.success(), "{text}");
    assert!(text.contains("Getting micromamba") && text.contains("waiter: the counter reached 8"), "{text}");
    assert!(!text.contains("skipped"), "{text}");
    Ok(())
}

#[test]
fn a_skip_is_named_once_at_the_end() -> Result<()> {
    let output = xtask(&["test", "shellcheck"], &APT_AND_SHELLCHECK, &[])?;
    let text = describe(&output);

    assert!(output.status.success(), "{text}");
    assert!(text.ends_with("equivalent of Debian's shellcheck):\n    shellcheck\n"), "{text}");
    assert_eq!(text.matches("Debian's shellcheck").count(), 1, "{text}");
    Ok(())
}

#[test]
fn a_skip_fails_in_ci_and_stops_no_other_step() -> Result<()> {
    let output = xtask(&["test", "--jobs=2", "shellcheck", "fmt"], &APT_AND_SHELLCHECK, &[("CI", "true")])?;
    let text = describe(&output);

    assert!(!output.status.success());
    assert!(text.contains("[shellcheck] error: CI may not skip shellcheck"), "{text}");
    assert!(text.lines().any(|line| line.starts_with("fmt ")), "{text}");
    Ok(())
}
