// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Signals that end `efa-doctor peer`, and processes and NICs that have stopped.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt as _, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};
use testbed::artefacts;

use crate::host::Host;
use crate::report::{Report, assert_reads};

/// Starts a command, and waits for its first line of output.
fn start(command: &mut Command) -> Result<(Child, impl Read + use<>)> {
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(child.stdout.take().context("no output")?);
    output.read_line(&mut String::new())?;
    Ok((child, output))
}

#[test]
fn a_signal_ends_all_that_the_far_ends_command_started() -> Result<()> {
    // Descriptor 3 leads to this test, and closes once all that hold it have ended.
    let far_end = "(echo started; sleep 30; echo survived) >&3 & wait";
    let script = r#"exec env --default-signal "$0" peer -- sh -c "$1" 3>&1"#;
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).arg(artefacts::efa_doctor()?).arg(far_end).stderr(Stdio::null());
        let (mut doctor, mut output) = start(shell.process_group(0))?;
        // A terminal sends its SIGINT to the whole group.
        let send = if signal == Signal::INT { kill_process_group } else { kill_process };
        send(Pid::from_child(&doctor), signal)?;
        let mut rest = String::new();
        output.read_to_string(&mut rest)?;
        assert_eq!((doctor.wait()?.signal(), rest.as_str()), (Some(signal.as_raw()), ""));
    }
    Ok(())
}

/// Runs a script that starts processes and becomes the doctor, since Yama lets a process read its own children.
fn inspect_in_own_group(script: &str) -> Result<Report> {
    let mut shell = Command::new("sh");
    shell.args(["-c", script]).arg(artefacts::efa_doctor()?).process_group(0);
    let doctor = shell.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    // Until the doctor is reaped, the id of its group cannot be reused.
    waitid(WaitId::Pid(Pid::from_child(&doctor)), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
    kill_process_group(Pid::from_child(&doctor), Signal::KILL)?;
    Report::of(&doctor.wait_with_output()?)
}

#[test]
fn a_stopped_process_is_named_as_such() -> Result<()> {
    let script = r#"sh -c 'kill -STOP $$' >&- 2>&- &
        until grep -q 'State:.T' /proc/$!/status; do sleep 0.02; done
        exec "$0" inspect --json --interval=0.01 $!"#;
    let report = inspect_in_own_group(script)?;
    assert_eq!(report.problem_ids(), ["process-stopped"]);
    report.assert_has("process-stopped", "was stopped", "kill -CONT");
    Ok(())
}

#[test]
fn a_process_that_runs_between_its_stops_is_not_stopped() -> Result<()> {
    // Each `kill` lets it run to its next stop, as a tracer would.
    let script = r#"sh -c 'while kill -STOP $$; do :; done' >&- 2>&- &
        traced=$!
        until grep -q 'State:.T' /proc/$traced/status; do sleep 0.02; done
        (while sleep 0.2; do kill -CONT $traced; done) >&- 2>&- &
        exec "$0" inspect --json --interval=3 $traced"#;
    inspect_in_own_group(script)?.assert_cannot_tell("no EFA device open", "launcher");
    Ok(())
}

#[test]
fn a_process_on_another_simulated_host_is_not_taken_for_one_without_devices() -> Result<()> {
    // The shell stays a shell, because a process in the middle of `exec` shows no environment.
    let script = r#"mkfifo pid
        "$SIM" run --join "$EFA_SIM_FOLDER" --host b -- sh -c 'sleep 600 & echo $$ >pid; wait' >/dev/null 2>&1 &
        set -- "$@" "$(cat pid)""#;
    let host = Host::new()?.sim("--hosts=a,b").temporary_folder("a b;c")?.after(script);
    let text = host.text(&["inspect", "--interval=0.01"], 2)?;
    let command = format!("`efa-sim run --join '{}/a b;c/", host.folder().display());
    let line = text.lines().find(|line| line.contains(&command)).with_context(|| text.clone())?;
    assert_reads(line, &["/hosts/b' --host b -- efa-doctor inspect"]);
    Ok(())
}

#[test]
fn a_nic_that_reaches_no_other_is_named() -> Result<()> {
    let host = Host::new()?.sim("--hosts=a,b").sim("--devices=2").after(r#""$SIM" ctl partition a b/1"#);
    let far_end = r#"exec "$SIM" run --join "$EFA_SIM_FOLDER" --host b -- "$@""#;
    let report = Report::of(&host.output(&["peer", "--json", "--", "sh", "-c", far_end, "sh"])?)?;
    report.assert_has("peer-unreachable", "(every pair with remote rdmap80s0)", "security group");
    Ok(())
}

#[test]
fn a_command_that_times_out_is_put_down_to_the_firmware() -> Result<()> {
    let report = Host::new()?.fault("command:name=alloc-pd,errno=62").examine()?;
    report.assert_finds("device-gone", "ibv_alloc_pd", "its firmware has stopped");
    Ok(())
}
