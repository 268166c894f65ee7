// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Input and surroundings at `efa-sim`'s limits: each works, or is refused with its cause.

use std::fs;
use std::process::Command;

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use testbed::{CProgram, CommandExt, Provider, Sim, artefacts, describe, job, time_limited};

use crate::support::{LIMIT, assert_fails, efa_sim, start_until, terminate, with_cases};

/// Runs a shell script in which `$0` is `efa-sim`.
fn script(text: &str) -> Result<Command> {
    let mut command = time_limited("sh", LIMIT);
    command.args(["-c", text]).arg(artefacts::efa_sim()?).env_remove("LD_LIBRARY_PATH");
    Ok(command)
}

#[test]
fn a_time_that_overflows_is_refused_and_the_server_lives() -> Result<()> {
    const TIME: &str = "18446744073709551615s 1000000000ns";
    let orders = format!(r#""$0" ctl delay a b "{TIME}"; echo $?; "$0" ctl fault "delay:time={TIME}"; echo $?"#);
    let mut run = efa_sim(&["run", "--hosts=a,b", "sh", "-c", &orders])?;
    assert_eq!(run.arg(artefacts::efa_sim()?).stdout_text()?, "125\n125\n");
    assert_fails(&mut efa_sim(&["run", &format!("--reorder={TIME}"), "true"])?, 125, "a time of up to a day")
}

#[test]
fn an_endless_profile_and_too_many_faults_are_refused() -> Result<()> {
    assert_fails(&mut efa_sim(&["profiles", "/dev/zero"])?, 125, "1 MiB")?;
    assert_fails(efa_sim(&["run"])?.args(["--fault=ud-loss"; 4097]).arg("true"), 125, "4096 at most")?;
    let mut full = efa_sim(&["run"])?;
    full.args(["--fault=ud-loss"; 4096]).arg(artefacts::efa_sim()?).args(["ctl", "fault", "ud-loss"]);
    assert_fails(&mut full, 125, "4096 faults at most")
}

#[test]
fn files_that_will_not_do_are_refused_and_left_as_they_were() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("mine"), "version = 1\n")?;
    Command::new("mkfifo").arg(folder.path().join("pipe")).run()?;
    for (options, expected) in [
        (&["--stats=new", "--trace=./new"][..], "--stats and --trace name the same file"),
        (&["--profile=mine", "--stats=mine"], "--profile and --stats name the same file"),
        (&["--provider=pipe"], "not a regular file"),
    ] {
        assert_fails(efa_sim(&["run"])?.args(options).arg("true").current_dir(&folder), 125, expected)?;
    }
    assert_eq!(fs::read_to_string(folder.path().join("mine"))?, "version = 1\n");
    Ok(())
}

#[test]
fn a_counter_on_a_full_disk_is_an_error() -> Result<()> {
    with_cases(|rdma, _| {
        job::with(Ok(rdma.clone()), |_| {
            let folder = tempfile::tempdir()?;
            let read = r#"cat /dev/zero >"$TMPDIR/full"; cat /sys/class/infiniband/rdmap79s0/hw_counters/cmds_err"#;
            let mut command = time_limited("unshare", LIMIT);
            command.args(["--map-root-user", "--mount", "sh", "-c"]);
            command.arg(r#"mount -t tmpfs -o size=8m none "$TMPDIR" && exec "$0" run sh -c "$1""#);
            assert_fails(command.arg(artefacts::efa_sim()?).arg(read).env("TMPDIR", folder.path()), 1, "may be full")
        })
    })
}

#[test]
fn a_forced_provider_leaves_room_for_an_allocators_thread_storage() -> Result<()> {
    with_cases(|rdma, _| {
        let library = CProgram::new("libstorage.so").standalone().source("crates/tests/sim/thread_storage.c");
        let library = library.flag("-shared").flag("-fPIC").build(rdma)?;
        let mut command = Sim::new(rdma, Provider::Ours).command("sh")?;
        command.args(["-c", r#"LD_PRELOAD="$LD_PRELOAD:$0" "$1""#]).arg(library).arg(rdma.program("ibv_devinfo"));
        command.stdout_text().map(drop)
    })
}

#[test]
fn a_server_that_runs_out_of_descriptors_says_so_and_goes_on() -> Result<()> {
    with_cases(|rdma, program| {
        let mut command = script(r#"ulimit -n 128 && exec "$0" run "$1" process::a_crowd"#)?;
        command.arg(program).env("EFA_TEST_PROVIDER", rdma.stock_provider()?);
        let output = command.env("EFA_TEST_SIM", artefacts::efa_sim()?).output()?;
        let text = describe(&output);
        assert!(output.status.success() && text.contains("has used its 128 descriptors"), "{text}");
        let opened: usize = String::from_utf8(output.stdout)?.trim().parse()?;
        assert!(opened > 0 && text.matches("raise its `ulimit -Hn`").count() == 40 - opened, "{text}");
        Ok(())
    })
}

#[test]
fn a_large_cluster_writes_only_the_hosts_that_are_used() -> Result<()> {
    let hosts: Vec<_> = (0..64).map(|host| format!("h{host}")).collect();
    let list = r#"echo $EFA_SIM_HOST; cd "$EFA_SIM_FOLDER/.." && echo */sys"#;
    let mut run = efa_sim(&["run", "--devices=32", "--hosts", &hosts.join(","), "--host=h7", "sh", "-c", list])?;
    assert_eq!(run.stdout_text()?, "h7\nh7/sys\n");
    assert_fails(&mut efa_sim(&["run", "--hosts=a,b", "--host=c", "true"])?, 125, "there is no host `c`")
}

#[test]
fn a_signal_ends_a_joined_command_whose_server_is_stopped() -> Result<()> {
    let parent = tempfile::tempdir()?;
    let folder = parent.path().join("cluster");
    let mut server = start_until(Command::new(artefacts::efa_sim()?).arg("serve").arg(&folder), "ready")?;
    let mut join = efa_sim(&["run", "--host=local", "--join"])?;
    let mut joined = start_until(join.arg(&folder).args(["sh", "-c", "echo started; exec sleep 1000"]), "started")?;
    kill_process(Pid::from_child(&server), Signal::STOP)?;
    // `timeout` passes the signal on, and follows it with SIGKILL if it has no effect.
    terminate(&joined)?;
    let status = joined.wait();
    server.kill()?;
    server.wait()?;
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status?), Some(Signal::TERM.as_raw()));
    Ok(())
}

#[test]
fn a_process_cannot_work_the_terminal_with_its_name() -> Result<()> {
    with_cases(|rdma, program| {
        let mut command = Sim::new(rdma, Provider::Stock).option("--stats").command(program)?;
        assert_fails(command.arg("process::with_an_unruly_name"), 0, r"(a\u{1b}[2J\nb) left")
    })
}
