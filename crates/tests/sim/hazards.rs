// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How hazards and seeds are reported. What is a hazard is in the gallery, and in c/hazards.c.

use anyhow::{Context, Result};
use serde_json::Value;
use testbed::{CommandExt, Provider, Sim, artefacts, describe};

use crate::support::with_cases;

const HAZARD: &str = "hazards::one_completion_is_taken_for_two";

#[test]
fn a_hazard_is_printed_once_and_listed_and_fails_nothing() -> Result<()> {
    with_cases(|rdma, program| {
        let sim = Sim::new(rdma, Provider::Stock).option("--stats=/dev/stdout");
        let output = sim.command(program)?.arg(HAZARD).output()?;
        let (stats, said) = (serde_json::from_slice::<Value>(&output.stdout)?, describe(&output));
        let [hazard] = &stats["hazards"].as_array().context("no hazards")?[..] else { panic!("{said}") };
        assert!(output.status.success() && said.contains(&format!("changed {}\n", hazard["address"])), "{said}");
        assert_eq!(hazard["kind"], "source-changed");
        assert_eq!([&hazard["pid"], &hazard["qp"]], [&stats["processes"][0]["pid"], &0.into()]);
        let line = format!("efa-sim: hazard: {}\n", hazard["message"].as_str().context("no message")?);
        assert!(said.matches(&line).count() == 1 && line.contains("EFA may read the buffer"), "{said}");
        Ok(())
    })
}

#[test]
fn a_joined_job_hears_of_its_own_hazard() -> Result<()> {
    with_cases(|rdma, program| {
        let script = r#""$0" run --join "$EFA_SIM_FOLDER" --host local "$@" 2>&1; echo "status $?""#;
        for (sim, expected) in [
            (Sim::new(rdma, Provider::Stock), ["efa-sim: hazard: pid", "status 0"]),
            (Sim::new(rdma, Provider::Stock).option("--strict").option("--seed=5"), ["--seed 5 repeats", "status 123"]),
        ] {
            let mut command = sim.command("sh")?;
            let output = command.args(["-c", script]).arg(artefacts::efa_sim()?).arg(&program).arg(HAZARD).output()?;
            let text = String::from_utf8(output.stdout)?;
            assert!(expected.iter().all(|words| text.contains(words)), "{text}");
        }
        Ok(())
    })
}

#[test]
fn what_ssh_starts_is_reported_once_and_to_the_job_that_called_it() -> Result<()> {
    with_cases(|rdma, program| {
        // Like a launcher, this ignores the status of `ssh`.
        let login = r#""$SIM" ssh b "'$SIM' ssh a '$CASES' $CASE"; true"#;
        let run = |sim: Sim, script: &str, case: &str| {
            let mut command = sim.option("--hosts=a,b").command("sh")?;
            command.args(["-c", script, login]).env("SIM", artefacts::efa_sim()?).env("SHELL", "/bin/sh");
            anyhow::Ok(command.env("CASES", &program).env("CASE", case).output()?)
        };
        let said = describe(&run(Sim::new(rdma, Provider::Stock), login, HAZARD)?);
        assert_eq!(said.matches("efa-sim: hazard: ").count(), 1, "{said}");

        // The output ends only once the waiting program has been killed.
        let joined = r#"{ "$SIM" run --join "$EFA_SIM_FOLDER" --host a sh -c "$0"; echo "status $?"; } 2>&1 | cat"#;
        let output = run(Sim::new(rdma, Provider::Stock).option("--keep-going"), joined, "rules::left_waiting")?;
        let text = String::from_utf8(output.stdout)?;
        assert!(text.matches("efa-sim: violation: ").count() == 1 && text.contains("status 123\n"), "{text}");
        Ok(())
    })
}

#[test]
fn a_failed_run_tells_the_seed_that_repeats_its_order() -> Result<()> {
    with_cases(|rdma, program| {
        // A loaded machine must not make the program pause for longer than its requests are held.
        let run = |seed: Option<&str>| -> Result<(Vec<u8>, String)> {
            let sim = Sim::new(rdma, Provider::Stock).option("--reorder=1min");
            let sim = seed.into_iter().fold(sim, |sim, seed| sim.option("--seed").option(seed));
            let output = sim.command("sh")?.args(["-c", r#""$0" traffic::order; exit 1"#]).arg(&program).output()?;
            let said = String::from_utf8(output.stderr)?;
            let seed = said.split_once("--seed ").and_then(|(_, rest)| rest.split(' ').next());
            Ok((output.stdout, seed.with_context(|| said.clone())?.to_owned()))
        };
        let first = run(None)?;
        assert_eq!(run(Some(&first.1))?, first);
        assert_ne!(run(None)?.0, first.0);
        Ok(())
    })
}

#[test]
fn the_root_of_a_user_namespace_is_held_to_its_locked_memory() -> Result<()> {
    with_cases(|rdma, program| {
        testbed::job::with(Ok(rdma.clone()), |rdma| {
            let sim = Sim::new(rdma, Provider::Stock).device(&testbed::Profile::default().with("memlock=true"))?;
            sim.command("unshare")?.arg("--map-root-user").arg(program).arg("faults::locked_memory_runs_out").run()
        })
    })
}
