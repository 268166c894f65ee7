// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The client cases on `efa-rs`, whose loops are in `crates/efa-rs/bench`, and on libfabric's direct path.

use anyhow::Result;
use testbed::artefacts;

use super::Section;
use super::libfabric::FabricProgram;
use crate::bench::cases::{Case, Set};
use crate::bench::timing::Effort;
use crate::bench::{Bench, Contender, Report};

pub const EFA_RS: Section =
    Section { name: "efa-rs", title: "The client cases on the Rust API, and on libfabric's direct path", measure };

fn measure(bench: &Bench) -> Result<Report> {
    let jobs: Vec<_> = bench.cases().iter().filter(|case| case.is_in(Set::CLIENT)).map(Case::job).collect();
    if jobs.is_empty() {
        return Ok(Report::default());
    }
    let (program, fabric) = (artefacts::efa_rs_contender()?, FabricProgram::cases(bench)?);
    let effort = Effort { launches: 3, passes: 2, rounds: 32 };
    let contenders = [Contender::Stock, Contender::Direct, Contender::EfaRs];
    let timings = bench.time(&jobs, &contenders, effort, |contender, device| match contender {
        Contender::Direct => fabric.direct_on(device),
        Contender::EfaRs => {
            let mut command = contender.passive_sim(&bench.rdma).device(&device.profile())?.command(&program)?;
            command.env("LD_LIBRARY_PATH", &bench.rdma.lib_dir);
            Ok(command)
        }
        _ => bench.verbs_command(contender, device, &[]),
    })?;
    // An endpoint has no lock, so the others are a closer match in a thread domain.
    Ok(Report::timed(timings)
        .with_mean("Client cases, without the verbs", |_| true)
        .with_mean("The same, in a thread domain alone", |name| name.contains("/td/")))
}
