// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim run` as a wrapper: statuses, signals, clean-up, and other tools.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::Result;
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
    let script = "readlink /proc/$PPID/fd/* | sed -n 's/socket:.\\(.*\\)./\\1/p'; echo; cat /proc/net/unix";
    let output = shell(script)?.stdout_text()?;
    let (inodes, local) = output.split_once("\n\n").expect("a socket, then the table");
    assert!(inodes.lines().all(|inode| local.split_whitespace().any(|word| word == inode)));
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
