// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim run` in unfriendly surroundings: each either works, or says what is wrong.

use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use testbed::{CProgram, CommandExt, RdmaCore, artefacts, job, time_limited};

use crate::support::{LIMIT, assert_fails, efa_sim, start_until, terminate, with_cases};

/// `efa-sim` as the last word of a wrapper's command line.
fn wrapped(wrapper: &[&str]) -> Result<Command> {
    let mut command = time_limited(wrapper[0], LIMIT);
    command.args(&wrapper[1..]).arg(artefacts::efa_sim()?).env_remove("LD_LIBRARY_PATH");
    Ok(command)
}

/// `efa-sim` without root's powers over other processes and over permissions.
fn unprivileged() -> Result<Command> {
    let is_root = rustix::process::geteuid().is_root();
    wrapped(if is_root { &["setpriv", "--bounding-set=-all", "--inh-caps=-all"] } else { &["env"] })
}

fn run_case<'a>(efa_sim: &'a mut Command, rdma: &RdmaCore, program: &Path, case: &str) -> Result<&'a mut Command> {
    Ok(efa_sim.arg("run").arg(program).arg(case).env("EFA_TEST_PROVIDER", rdma.stock_provider()?))
}

#[test]
fn a_process_that_stops_being_dumpable_keeps_its_data_and_one_that_never_was_is_told() -> Result<()> {
    with_cases(|rdma, program| {
        run_case(&mut unprivileged()?, rdma, &program, "process::not_dumpable_after_set_up")?.run()?;
        assert_fails(
            run_case(&mut unprivileged()?, rdma, &program, "process::not_dumpable_from_the_start")?,
            0,
            "not dumpable",
        )
    })
}

#[test]
fn a_call_that_only_efa_sim_fails_is_explained() -> Result<()> {
    with_cases(|rdma, program| {
        for (case, expected) in
            [("process::no_free_descriptor", "free descriptors"), ("process::another_user", "another user")]
        {
            assert_fails(run_case(&mut efa_sim(&[])?, rdma, &program, case)?, 0, expected)?;
        }
        Ok(())
    })
}

#[test]
fn a_libibverbs_that_binds_past_the_preloaded_library_is_explained() -> Result<()> {
    with_cases(|rdma, _| {
        let program = CProgram::new("deep-bind").standalone().source("crates/tests/sim/deep_bind.c").build(rdma)?;
        ["mopen", "deep"].into_iter().try_for_each(|how| {
            let mut command = efa_sim(&["run"])?;
            command.arg(&program).arg(how).arg(rdma.lib_dir.join("libibverbs.so.1"));
            assert_fails(&mut command, 1, "dlmopen or RTLD_DEEPBIND")
        })
    })
}

#[test]
fn it_works_in_a_pid_namespace_that_has_the_outer_proc() -> Result<()> {
    with_cases(|rdma, program| {
        job::with(Ok(rdma.clone()), |rdma| {
            run_case(
                &mut wrapped(&["unshare", "--map-root-user", "--pid", "--fork"])?,
                rdma,
                &program,
                "traffic::sample",
            )?
            .run()
        })
    })
}

#[test]
fn killing_it_ends_even_the_grandchildren_on_the_device() -> Result<()> {
    with_cases(|rdma, program| {
        let folder = tempfile::tempdir()?;
        let mut command = Command::new(artefacts::efa_sim()?);
        // `timeout` is the parent of the program, and says if it had to step in.
        command.args(["run", "sh", "-c", r#"(timeout 120 "$0" process::polling; echo $?) & wait"#]).arg(program);
        command.env("EFA_TEST_PROVIDER", rdma.stock_provider()?).env("TMPDIR", folder.path()).stderr(Stdio::null());
        let mut run = start_until(&mut command, "polling")?;
        run.kill()?;
        assert_eq!(run.wait_with_output()?.stdout, b"137\n");
        Ok(())
    })
}

#[test]
fn a_missing_command_is_not_found_even_past_an_unreadable_folder() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::set_permissions(&folder, Permissions::from_mode(0o000))?;
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH")?);
    let outcome = assert_fails(unprivileged()?.args(["run", "no-such-program"]).env("PATH", path), 127, "No such file");
    fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
    outcome
}

#[test]
fn a_trace_that_cannot_be_written_fails_the_run() -> Result<()> {
    with_cases(|rdma, _| {
        let mut command = efa_sim(&["run", "--trace=/dev/full"])?;
        assert_fails(command.arg(rdma.program("ibv_devinfo")), 125, "cannot write the trace: No space left")
    })
}

#[test]
fn a_stalled_reader_of_the_trace_does_not_make_it_deaf_to_signals() -> Result<()> {
    with_cases(|rdma, program| {
        let mut command = efa_sim(&["run", "--trace=/dev/stdout"])?;
        command.arg(program).arg("peers::memory_does_not_follow_what_was_sent");
        command.env("EFA_TEST_PROVIDER", rdma.stock_provider()?);
        let mut run = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        // The pipe stays open, and is not read once it has filled.
        let trace = run.stdout.take().context("no output")?;
        while rustix::io::ioctl_fionread(&trace)? < 50_000 && run.try_wait()?.is_none() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        // `timeout` passes the signal on, and follows it with SIGKILL if it has no effect.
        terminate(&run)?;
        let mut said = String::new();
        run.stderr.take().context("no output")?.read_to_string(&mut said)?;
        let status = run.wait()?;
        let ended_by_itself = said.contains("its reader had stalled")
            || std::os::unix::process::ExitStatusExt::signal(&status) == Some(15);
        assert!(ended_by_itself, "{status}: {said}");
        Ok(())
    })
}

#[test]
fn a_standard_error_that_nobody_reads_changes_no_status() -> Result<()> {
    for (arguments, status) in [(["run", "no-such-program"], 127), (["profiles", "no-such-profile"], 125)] {
        let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
        drop(reader);
        assert_eq!(efa_sim(&arguments)?.stderr(std::os::fd::OwnedFd::from(writer)).status()?.code(), Some(status));
    }
    Ok(())
}

#[test]
fn a_limit_on_file_sizes_is_explained_and_leaves_no_folder() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut command = wrapped(&["sh", "-c", r#"ulimit -f 1 && exec "$@""#, "sh"])?;
    assert_fails(command.args(["run", "true"]).env("TMPDIR", folder.path()), 125, "ulimit -f unlimited")?;
    assert_eq!(fs::read_dir(&folder)?.count(), 0);
    Ok(())
}
