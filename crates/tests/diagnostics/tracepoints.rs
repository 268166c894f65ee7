// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The USDT probes, as gdb sees them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use tempfile::NamedTempFile;
use testbed::{CProgram, CommandExt, RdmaCore, artefacts, cargo, debian, or_skip, time_limited};

/// Each probe, and the number of its arguments.
const PROBES: [(&str, usize); 3] = [("post_recv", 4), ("post_send", 7), ("process_completion", 8)];

/// The release build with the feature on, kept apart from the one that other tests use.
fn traceable_provider() -> Result<PathBuf> {
    let folder = artefacts::target_dir().join("usdt");
    cargo()
        .args(["build", "--release", "--locked", "--package=libefa", "--features=usdt", "--target-dir"])
        .arg(&folder)
        .stdout_text()?;
    Ok(folder.join("release/libefa.so").canonicalize()?)
}

/// Prints the arguments of each probe that fires, and `miscounted` if they are too few or too many.
fn gdb_script() -> String {
    let mut script = "set startup-with-shell off\nbreak main\nrun\n".to_owned();
    for (probe, count) in PROBES {
        let formats = " %lu".repeat(count - 1);
        let numbers: Vec<_> = (1..count).map(|index| format!("$_probe_arg{index}")).collect();
        script += &format!(
            "break -probe-stap rdma_core_efa:{probe}\n\
             commands\n\
             silent\n\
             if $_probe_argc != {count}\n\
             echo fired miscounted\\n\n\
             end\n\
             printf \"fired {probe} %s{formats}\\n\", (char *)$_probe_arg0, {}\n\
             continue\n\
             end\n",
            numbers.join(", ")
        );
    }
    script + "continue\n"
}

#[test]
fn each_probe_fires_once_with_the_right_values() -> Result<()> {
    if or_skip("the tracepoints", debian::ensure_program("gdb", "gdb"))?.is_none() {
        return Ok(());
    }
    let provider = traceable_provider()?;
    let rdma = RdmaCore::latest_or_system()?;
    let program = CProgram::new("traced").harness().source("crates/tests/diagnostics/c/traced.c").build(&rdma)?;
    let script = NamedTempFile::new()?;
    fs::write(&script, gdb_script())?;

    // The provider has paths of its own for 64-bit ids and for queues without locks.
    for (profile, domain) in [("full", "pd"), ("full", "td"), ("efa1", "td")] {
        let output = time_limited(artefacts::efa_sim()?, Duration::from_secs(120))
            .args(["run", "--reorder=0", "--profile", profile, "--provider"])
            .arg(&provider)
            .args(["--", "gdb", "--batch", "--nx", "--command"])
            .arg(script.path())
            .arg("--args")
            .args([&program, Path::new(domain)])
            .env("EFA_TEST_PROVIDER", &provider)
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("DEBUGINFOD_URLS")
            .stdout_text()?;
        let lines = |prefix| -> Vec<_> { output.lines().filter_map(|line| line.strip_prefix(prefix)).collect() };
        assert_eq!(lines("finished").len(), 1, "{output}");
        assert_eq!(lines("expect ").len(), 22, "{output}");
        assert_eq!(lines("fired "), lines("expect "), "{profile}, {domain}:\n{output}");
    }
    Ok(())
}

#[test]
fn only_the_feature_adds_probes() -> Result<()> {
    let has_probes = |path| -> Result<bool> { Ok(String::from_utf8_lossy(&fs::read(path)?).contains(".note.stapsdt")) };
    assert!(has_probes(traceable_provider()?)?);
    assert!(!has_probes(artefacts::target_dir().join("release/libefa.so"))?);
    Ok(())
}
