// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Runs the C cases, each as its tags ask (see c/support.h).

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use testbed::{CommandExt, Profile, Provider, RdmaCore, Sim, artefacts, debian, describe, or_skip};

use crate::support::with_cases;

const RULE_BROKEN: i32 = 123;

fn run_case(rdma: &RdmaCore, program: &Path, name: &str, tags: &str) -> Result<()> {
    let (settings, violation) = tags.split_once("=> ").map_or((tags, None), |(settings, rule)| (settings, Some(rule)));
    let (options, keys): (Vec<_>, Vec<_>) = settings.split_whitespace().partition(|word| word.starts_with("--"));
    let profile = Profile::default().with(&keys.join(" "));
    let sim = Sim::new(rdma, Provider::Stock).device(&profile)?.time_limit(Duration::from_secs(180));
    // A run that fails for its violation hides the program's status, so the shell prints it.
    let output = match violation {
        None => {
            let mut command = options.into_iter().fold(sim, Sim::option).command(program)?;
            command.arg(name).env("EFA_TEST_SIM", artefacts::efa_sim()?).output()?
        }
        Some(_) => {
            let mut command = options.into_iter().chain(["--keep-going"]).fold(sim, Sim::option).command("sh")?;
            command.args(["-c", r#""$@" && echo passed"#, "sh"]).arg(program).arg(name).output()?
        }
    };
    let as_expected = match violation {
        None => output.status.success(),
        Some(rule) => {
            output.status.code() == Some(RULE_BROKEN)
                && String::from_utf8_lossy(&output.stderr).contains(rule)
                && output.stdout == b"passed\n"
        }
    };
    ensure!(as_expected, "{name}: {}", describe(&output));
    Ok(())
}

fn run_file(file: &str) -> Result<()> {
    with_cases(|rdma, program| {
        let list = Command::new(&program).arg("--list").stdout_text()?;
        let cases = list.lines().filter_map(|line| line.split_once(' '));
        let chosen = cases.filter(|(name, tags)| name.starts_with(&format!("{file}::")) && *tags != "manual");
        let results: Vec<_> = chosen.map(|(name, tags)| run_case(rdma, &program, name, tags)).collect();
        ensure!(!results.is_empty(), "{file}.c has no cases");
        let failures: Vec<_> = results.into_iter().filter_map(Result::err).map(|error| error.to_string()).collect();
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    })
}

macro_rules! files {
    ($($file:ident)*) => {$(
        #[test]
        fn $file() -> Result<()> {
            run_file(stringify!($file))
        }
    )*};
}

files!(cluster faults garbage hazards instance kernel peers process rules statuses traffic);

#[test]
fn a_program_left_waiting_after_a_violation_is_ended() -> Result<()> {
    with_cases(|rdma, program| {
        let output = Sim::new(rdma, Provider::Stock).command(program)?.arg("rules::left_waiting").output()?;
        ensure!(output.status.code() == Some(RULE_BROKEN), "{}", describe(&output));
        Ok(())
    })
}

#[test]
fn a_seed_repeats_its_faults_and_another_does_not() -> Result<()> {
    with_cases(|rdma, program| {
        let [first, again, other] = ["1", "1", "2"].map(|seed| {
            let sim = Sim::new(rdma, Provider::Stock)
                .option("--fault=status:code=77,share=0.25")
                .option("--seed")
                .option(seed);
            sim.command(&program)?.arg("faults::status_on_a_share").stdout_text()
        });
        let first = first?;
        assert_eq!(first, again?);
        assert_ne!(first, other?);
        Ok(())
    })
}

#[test]
fn the_rdma_tool_describes_the_device_and_its_objects() -> Result<()> {
    if or_skip("the rdma tool", debian::ensure(&["iproute2"]))?.is_none() {
        return Ok(());
    }
    with_cases(|rdma, program| {
        let text = Sim::new(rdma, Provider::Stock).command(program)?.arg("instance::the_rdma_tool").stdout_text()?;
        // Releases of the tool break their lines in different places.
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for expected in [
            "link rdmap79s0/1 state ACTIVE physical_state LINK_UP",
            "rdmap79s0: pd 1 cq 1 qp 100 cm_id 0 mr 1 ctx 1",
            " rdma_write_wrs 1 rdma_write_bytes 4321 ",
            "link rdmap79s0/1 lqpn 0 type DRIVER state RTS ",
            "link rdmap79s0/1 lqpn 99 type DRIVER state RESET ",
            " users 200 ",
            " mrlen 4194304 ",
            " pdn 0 users 102 ",
            " ctxn 0 pid ",
            "only link rdmap79s0/1 lqpn 7 ",
        ] {
            ensure!(text.contains(expected), "no {expected:?} in\n{text}");
        }
        Ok(())
    })
}
