// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `libefa-run` on a host whose libefa has a symbol version that ours lacks.

use std::env;
use std::process::Command;

use anyhow::Result;
use testbed::{CProgram, RdmaCore, artefacts, describe, or_skip};

use crate::stand_in::{StandIn, build_probes};

#[test]
fn the_job_runs_on_the_stock_provider_and_one_line_says_so() -> Result<()> {
    let Some(rdma) = or_skip("a later libefa", RdmaCore::latest())? else { return Ok(()) };
    let scratch = tempfile::tempdir()?;
    let prefix = scratch.path().canonicalize()?;
    StandIn::LaterSymbols.write_provider(&prefix, "lib", "etc")?;
    build_probes(&prefix)?;
    let (lib, name) = (prefix.join("lib"), StandIn::LaterSymbols.stock_library());
    let with_rpath = CProgram::new("later").standalone().source("crates/tests/packaging/c/which_provider.c");
    let with_rpath = with_rpath.flag("-DCALLS_EFADV").flag("-DNEWEST_SYMBOL").library(lib.join(name));
    let with_rpath = with_rpath.library(rdma.libibverbs()?).library("-ldl").library("-Wl,--allow-shlib-undefined");
    let with_rpath = with_rpath.library("-Wl,--disable-new-dtags,-rpath,$ORIGIN/lib").build(&rdma)?;
    Command::new("cp").arg(with_rpath).arg(prefix.join("with-rpath")).status()?;

    for (program, search_path) in [("later", vec![&lib, &rdma.lib_dir]), ("with-rpath", vec![&rdma.lib_dir])] {
        let run = |option| -> Result<_> {
            let mut sim = Command::new(artefacts::efa_sim()?);
            sim.arg("run").arg(artefacts::libefa_run()?).arg(option).arg(prefix.join(program));
            let output = sim.env("LD_LIBRARY_PATH", env::join_paths(&search_path)?).output()?;
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(said.lines().count() == 1 && said.contains("has EFA_1.8"), "{}", describe(&output));
            Ok((output.status.code(), String::from_utf8(output.stdout)?))
        };
        assert_eq!(run("--")?, (Some(0), format!("{}\n", lib.join(name).display())));
        assert_eq!(run("--require")?, (Some(125), String::new()));
    }
    Ok(())
}
