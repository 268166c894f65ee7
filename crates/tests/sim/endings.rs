// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What ends a cluster, and what ends with it.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use testbed::{CommandExt, artefacts, describe};

use crate::support::{efa_sim, start_until};

#[test]
fn stopping_a_plain_run_ends_all_that_its_command_started() -> Result<()> {
    // The output ends only once the child in the background has ended too.
    let script = r#"(sleep 30; echo survived) & "$0" ctl stop; wait"#;
    let mut run = Command::new(artefacts::efa_sim()?);
    let output = run.args(["run", "--", "sh", "-c", script]).arg(artefacts::efa_sim()?).output()?;
    let text = describe(&output);
    assert_eq!(output.status.signal(), Some(Signal::KILL.as_raw()), "{text}");
    assert!(output.stdout.is_empty() && text.contains("efa-sim: the cluster was stopped"), "{text}");
    Ok(())
}

#[test]
fn a_hangup_ends_a_server_unless_it_is_under_nohup() -> Result<()> {
    for (wrapper, survives) in [(&["env", "--default-signal=HUP"][..], false), (&["nohup"], true)] {
        let parent = tempfile::tempdir()?;
        let folder = parent.path().join("cluster");
        let mut serve = Command::new(wrapper[0]);
        serve.args(&wrapper[1..]).arg(artefacts::efa_sim()?).arg("serve").arg(&folder);
        let mut server = start_until(&mut serve, "ready")?;
        kill_process(Pid::from_child(&server), Signal::HUP)?;
        if survives {
            // The server has taken the signal by the time that it answers the first order.
            for action in ["heal", "stop"] {
                efa_sim(&["ctl"])?.arg(&folder).arg(action).stdout_text()?;
            }
        }
        assert!(server.wait()?.success() && !folder.exists());
    }
    Ok(())
}
