// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The real kernel as the oracle for the stand-in: the same commands must get the same answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use testbed::vm::Kernel;
use testbed::{CommandExt, Missing, Profile, Provider, RdmaCore, Sim, or_skip};
use tests::trial;

use crate::lab::{self, on_new_device};

/// The guest has two processors, and so two completion vectors. The cases leave many objects behind.
const DEVICE: &str = "comp_vectors=2 max_qp=1024";

/// One C case, run under both kernels on the stock provider.
#[derive(Clone, Copy)]
struct Comparison {
    case: &'static str,
    /// Further keys of the profile.
    keys: &'static str,
    fault: Option<&'static str>,
    /// The questions whose answers must differ. docs/efa-sim.md gives the reasons.
    differences: &'static [&'static str],
}

const PLAIN: Comparison = Comparison { case: "", keys: "", fault: None, differences: &[] };

const NO_DMABUFS: &[&str] = &["a region in a plain memfd", "a CQ in a plain memfd"];

pub fn trials() -> Vec<Trial> {
    let quick = [
        Comparison { case: "mutate::every_command", ..PLAIN },
        Comparison { case: "probe::objects", ..PLAIN },
        Comparison { case: "probe::transitions", ..PLAIN },
        Comparison { case: "probe::memory", differences: NO_DMABUFS, ..PLAIN },
        Comparison { case: "probe::locked_memory", keys: "memlock=true", ..PLAIN },
        Comparison { case: "probe::without_counters", keys: "counters=false counter_commands=true", ..PLAIN },
    ];
    let name = |comparison: Comparison| format!("comparison::{}", comparison.case);
    let mut trials: Vec<_> = quick.map(|comparison| trial(name(comparison), move || comparison.run())).into();

    let privileged = Comparison { case: "probe::with_privilege", keys: "memlock=true", ..PLAIN };
    trials.push(trial(name(privileged), move || {
        let is_root = rustix::process::geteuid().is_root();
        let root = if is_root { Ok(()) } else { Err(Missing("run the tests as root".into()).into()) };
        or_skip("the comparison of privileged commands", root)?.map_or(Ok(()), |()| privileged.run())
    }));
    // The driver waits half a minute for an answer.
    let stopped = Comparison { case: "probe::stopped_firmware", fault: Some("firmware-hang:request=1"), ..PLAIN };
    trials.push(trial(name(stopped), move || stopped.run()).with_ignored_flag(true));
    trials
}

impl Comparison {
    fn run(self) -> Result<()> {
        let mut options =
            vec![format!("--profile={}", Profile::default().with(DEVICE).with(self.keys).file()?.display())];
        options.extend(self.fault.map(|fault| format!("--fault={fault}")));
        let rdma = RdmaCore::latest()?;
        let sim =
            options.iter().fold(Sim::new(&rdma, Provider::Stock), Sim::option).time_limit(Duration::from_secs(300));
        let stand_in = sim.command(lab::cases_program(&rdma)?)?.arg(self.case).stdout_text()?;
        let command = lab::case(self.case, Provider::Stock)?;
        let (real, report) = on_new_device(Kernel::New, &options, |guest| guest.stdout_text(&command))?;
        report.clean()?;

        let (stand_in, real) = (answers(&stand_in)?, answers(&real)?);
        let questions: BTreeSet<_> = real.keys().chain(stand_in.keys()).chain(self.differences).collect();
        let is_surprise =
            |question: &&&str| (real.get(*question) != stand_in.get(*question)) != self.differences.contains(question);
        let show = |question: &&str| {
            format!("{question}: Linux {:?}, efa-sim {:?}\n", real.get(question), stand_in.get(question))
        };
        let surprises: String = questions.into_iter().filter(is_surprise).map(show).collect();
        ensure!(
            surprises.is_empty(),
            "of {} answers, these differ but should not, or the reverse:\n{surprises}",
            real.len()
        );
        println!("{} answers, {} different", real.len(), self.differences.len());
        Ok(())
    }
}

/// Reads lines of the form `QUESTION: ANSWER`.
fn answers(text: &str) -> Result<BTreeMap<&str, &str>> {
    ensure!(!text.is_empty(), "the case printed nothing");
    text.lines().map(|line| line.rsplit_once(": ").with_context(|| format!("`{line}` is no answer"))).collect()
}
