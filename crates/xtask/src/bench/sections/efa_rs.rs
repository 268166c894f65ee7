// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The client cases on `efa-rs`, whose loops are in `crates/efa-rs/bench`.

use anyhow::Result;
use testbed::artefacts;

use super::Section;
use crate::bench::cases::{Case, Set};
use crate::bench::timing::Effort;
use crate::bench::{Bench, Contender, Report};

pub const EFA_RS: Section = Section { name: "efa-rs", title: "The client cases on the Rust API", measure };

fn measure(bench: &Bench) -> Result<Report> {
    let jobs: Vec<_> = bench.cases().iter().filter(|case| case.is_in(Set::CLIENT)).map(Case::job).collect();
    if jobs.is_empty() {
        return Ok(Report::default());
    }
    let program = artefacts::efa_rs_contender()?;
    let effort = Effort { launches: 3, passes: 2, rounds: 32 };
    let timings = bench.time(&jobs, &[Contender::Stock, Contender::EfaRs], effort, |contender, device| {
        if contender == Contender::Stock {
            return bench.verbs_command(contender, device, &[]);
        }
        let mut command = contender.passive_sim(&bench.rdma).device(&device.profile())?.command(&program)?;
        command.env("LD_LIBRARY_PATH", &bench.rdma.lib_dir);
        Ok(command)
    })?;
    // An endpoint has no lock, so C in a thread domain is the closer match.
    Ok(Report::timed(timings)
        .with_mean("Client cases on efa-rs", |_| true)
        .with_mean("The same, against C in a thread domain alone", |name| name.contains("/td/")))
}
