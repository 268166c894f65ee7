// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim run` as a wrapper: statuses, signals, clean-up, and other tools.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rustix::fs::getxattr;
use testbed::{CommandExt, Provider, RdmaCore, Sim, debian, or_skip};

use crate::support::{cases_program, efa_sim, with_cases};

fn shell(script: &str) -> Result<Command> {
    efa_sim(&["run", "--", "sh", "-c", script])
}

#[test]
fn the_status_is_the_commands() -> Result<()> {
    assert_eq!(shell("exit 42")?.status()?.code(), Some(42));
    assert_eq!(shell("kill -USR1 $$")?.status()?.signal(), Some(10));
    assert_eq!(efa_sim(&["run", "--", "no-such-program"])?.output()?.status.code(), Some(127));
    assert_eq!(efa_sim(&["run", "--", "./Cargo.toml"])?.output()?.status.code(), Some(126));
    Ok(())
}

#[test]
fn signals_reach_the_command() -> Result<()> {
    let script = "trap 'exit 7' TERM; kill -TERM $PPID; while :; do sleep 0.01; done";
    assert_eq!(shell(script)?.status()?.code(), Some(7));
    Ok(())
}

#[test]
fn its_files_are_private_and_removed_even_after_a_kill() -> Result<()> {
    let parent = tempfile::tempdir_in("/tmp")?;
    let entries = || fs::read_dir(&parent).map(Iterator::count);
    shell("kill -KILL $PPID")?.env("TMPDIR", parent.path()).output()?;
    assert_eq!(entries()?, 1);
    let mode = shell("stat -c %a \"$TMPDIR\"/*")?.env("TMPDIR", parent.path()).stdout_text()?;
    assert_eq!((mode.as_str(), entries()?), ("700\n", 0));
    Ok(())
}

#[test]
fn its_only_sockets_are_local() -> Result<()> {
    let mut run = shell("echo $PPID; cat")?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let pid = BufReader::new(run.stdout.as_mut().context("no output")?).lines().next().context("no process id")??;
    let mut protocols = Vec::new();
    // Each socket is asked itself, because one that closes meanwhile would be missing from a table read later.
    for descriptor in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let mut name = [0; 32];
        if let Ok(length) = getxattr(descriptor?.path(), "system.sockprotoname", &mut name) {
            protocols.push(String::from_utf8_lossy(&name[..length]).into_owned());
        }
    }
    assert!(run.wait()?.success());
    assert!(!protocols.is_empty() && protocols.iter().all(|name| name.starts_with("UNIX")), "{protocols:?}");
    Ok(())
}

#[test]
fn it_serves_the_systems_libibverbs() -> Result<()> {
    let Some(rdma) = or_skip("efa-sim under the system's libibverbs", RdmaCore::system())? else {
        return Ok(());
    };
    let text = Sim::new(&rdma, Provider::Stock).profile("efa0").command(rdma.program("ibv_devinfo"))?.stdout_text()?;
    assert!(text.contains("rdmap79s0") && text.contains(&0xefa0.to_string()), "{text}");
    Ok(())
}

#[test]
fn valgrind_sees_replies_as_written() -> Result<()> {
    if or_skip("efa-sim under valgrind", debian::ensure_program("valgrind", "valgrind"))?.is_none() {
        return Ok(());
    }
    with_cases(|rdma, program| {
        let mut command = Sim::new(rdma, Provider::Stock).command("valgrind")?;
        command.args(["--quiet", "--error-exitcode=9"]).arg(program).arg("traffic::sample").stdout_text().map(drop)
    })
}

#[test]
fn sanitized_programs_run() -> Result<()> {
    with_cases(|rdma, _| {
        ["address", "thread"].into_iter().try_for_each(|sanitizer| {
            let program = cases_program()?.flag("-O0").flag(format!("-fsanitize={sanitizer}")).build(rdma)?;
            let mut command = Sim::new(rdma, Provider::Stock).command(program)?;
            command.env("ASAN_OPTIONS", "detect_leaks=0").arg("traffic::sample").stdout_text().map(drop)
        })
    })
}
