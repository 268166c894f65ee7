//! On a machine with no conda tool, the commands use the system's libibverbs and say what they skip.

use std::os::unix::fs::symlink;
use std::process::{Command, Output};
use std::{env, fs};

use anyhow::Result;
use testbed::{RdmaCore, SKIP_LOG_VARIABLE, describe, or_skip};

/// Runs xtask with an empty cache, and every program on the `PATH` but the conda tools.
fn xtask(arguments: &[&str], ci: bool) -> Result<Output> {
    let (bin, cache) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let path = env::var_os("PATH").unwrap_or_default();
    for entry in env::split_paths(&path).filter_map(|dir| fs::read_dir(dir).ok()).flatten() {
        let entry = entry?;
        let link = bin.path().join(entry.file_name());
        let is_conda = ["micromamba", "mamba", "conda"].iter().any(|tool| link.ends_with(tool));
        if !is_conda && !link.is_symlink() {
            symlink(entry.path(), link)?;
        }
    }
    Ok(Command::new(env!("CARGO_BIN_EXE_xtask"))
        .args(arguments)
        .env("PATH", bin.path())
        .env("LIBEFA_CACHE", cache.path())
        .env("CI", ci.to_string())
        .env_remove("RDMA_CORE_PREFIX")
        .env_remove(SKIP_LOG_VARIABLE)
        .output()?)
}

fn check_prints(arguments: &[&str], expected: &[&str]) -> Result<()> {
    if or_skip("the run without conda", RdmaCore::system())?.is_some() {
        let output = xtask(arguments, false)?;
        let text = describe(&output);
        assert!(output.status.success(), "{text}");
        assert!(expected.iter().all(|part| text.contains(part)), "{text}");
    }
    Ok(())
}

#[test]
fn demo_uses_the_systems_libibverbs() -> Result<()> {
    check_prints(&["demo"], &["skipped rdma-core 65", "install micromamba", ": /usr\n", "iters in"])
}

#[test]
fn test_names_what_it_skips() -> Result<()> {
    let expected = ["skipped rdma-core 65", "skipped the counter example", "skipped oldest-rust"];
    check_prints(&["test", "conformance", "programs", "oldest-rust"], &expected)
}

#[test]
fn a_skip_fails_in_ci() -> Result<()> {
    let output = xtask(&["test", "oldest-rust"], true)?;

    assert!(!output.status.success());
    assert!(describe(&output).contains("CI may not skip oldest-rust"), "{}", describe(&output));
    Ok(())
}
