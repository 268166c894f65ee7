// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The footprint of each verb, and the calls for which it may have to wait.

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use testbed::{CommandExt, Provider, RdmaCore};

use crate::footprint::{Footprint, check_listed};
use crate::programs::{on_both, passive, source, stepping, touring, trial, with_own_stack};

/// Returns the tests of this file.
pub fn trials(rdma: &RdmaCore) -> Vec<Trial> {
    let mut trials = vec![trial("footprint::a_bad_guest_is_seen", rdma, a_bad_guest_is_seen)];
    for settings in ["thread_domain=0 extended=0", "thread_domain=0 extended=1", "thread_domain=1 extended=1"] {
        trials.push(trial(&format!("footprint::waits[{settings}]"), rdma, |rdma| waits(rdma, settings)));
    }
    trials.push(trial("footprint::verbs", rdma, verbs));
    trials
}

fn trace(rdma: &RdmaCore, provider: Provider, case: &str, log_level: &str) -> Result<Footprint> {
    let program = with_own_stack(touring("verbs")).heap().source(source("note"));
    let program = program.library("-rdynamic").build(rdma)?;
    let traced = Footprint::trace("", |strace| {
        let mut command = passive(rdma, provider, "", "")?.command(&strace[0])?;
        command.args(&strace[1..]).arg(program).arg(case);
        // Binding a function at its first call takes more stack than the provider does.
        command.env("LD_BIND_NOW", "1").env("VERBS_LOG_LEVEL", log_level).env("VERBS_LOG_FILE", "/dev/null");
        Ok(command)
    });
    Ok(traced?.0)
}

/// What is taken only when the log is on counts as the step `logging`.
fn verbs(rdma: &RdmaCore) -> Result<()> {
    let excesses_at = |log_level| {
        let (stock, ours) = on_both(|provider| trace(rdma, provider, "verbs::footprint", log_level))?;
        ensure!(ours.amount("make_ud_qp", "mmap") > 0, "the trace is empty");
        Ok(ours.beyond(&stock))
    };
    let (quiet, mut logging) = (excesses_at("0")?, excesses_at("4")?);
    logging.retain(|excess| !quiet.iter().any(|other| other.step == excess.step && other.thing == excess.thing));
    logging.iter_mut().for_each(|excess| excess.step = "logging".into());
    check_listed(&quiet).and(check_listed(&logging))
}

fn a_bad_guest_is_seen(rdma: &RdmaCore) -> Result<()> {
    let (good, bad) = on_both(|provider| trace(rdma, provider, "verbs::decoy", "0"))?;
    let excesses = bad.beyond(&good);
    for thing in ["errno", "exit handler", "fork handler", "heap", "rt_sigaction", "stack"] {
        ensure!(excesses.iter().any(|excess| excess.thing == thing), "no {thing} in {excesses:?}");
    }
    ensure!(check_listed(&excesses).is_err());
    Ok(())
}

fn waits(rdma: &RdmaCore, settings: &str) -> Result<()> {
    let program = stepping("waits", rdma)?;
    let (stock, ours) = on_both(|provider| {
        let printed = passive(rdma, provider, "", settings)?.command(&program)?.arg("waits::list").stdout_text()?;
        let mut footprint = Footprint::default();
        for (waiter, holder) in printed.lines().filter_map(|line| line.split_once(' ')) {
            footprint.add(waiter, holder, 1);
        }
        Ok(footprint)
    })?;
    ensure!(stock.amount("create_qp", "destroy_qp") == 1, "the lock of C's table of QPs was not seen");
    check_listed(&ours.beyond(&stock))
}
