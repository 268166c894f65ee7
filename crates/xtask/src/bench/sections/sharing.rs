// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Queues that are shared, among QPs or among threads.

use std::thread::available_parallelism;

use anyhow::{Result, ensure};
use testbed::Missing;

use crate::bench::cases::{Case, VARIANTS};
use crate::bench::section::Section;
use crate::bench::timing::Effort;
use crate::bench::{Bench, Report};

pub const SHARED_CQ: Section =
    Section { name: "shared-cq", title: "Polling a CQ that has two rings, or 256 QPs", measure: shared_cq };

pub const THREADS: Section =
    Section { name: "threads", title: "One thread posts while another polls the same QP", measure: threads };

fn shared_cq(bench: &Bench) -> Result<Report> {
    let job = |case, qps, prefix| Case { qps, ..case }.job_in("warm", prefix, 0);
    // One QP leaves a ring empty, and two keep both busy.
    let two_rings = Case::all(2)
        .filter(Case::is_plain_poll)
        .flat_map(|case| [job(case, 1, "2-rings/1-qp/"), job(case, 2, "2-rings/2-qps/")]);
    let mut timings = bench.time_verbs(&bench.select(two_rings), Effort { launches: 6, passes: 2, rounds: 32 })?;

    // Each sample makes its QPs anew, so these get few variants and few samples.
    let many_qps = Case::all(1)
        .filter(|case| case.is_plain_poll() && case.operation.name.ends_with("/16") && case.variant() == VARIANTS[0])
        .map(|case| job(case, 256, "256-qps/"));
    timings.extend(bench.time_verbs(&bench.select(many_qps), Effort { launches: 2, passes: 3, rounds: 32 })?);
    Ok(Report::timed(timings)
        .with_mean("Polling a CQ of two rings", |name| name.starts_with("2-rings/"))
        .with_mean("Polling a CQ of 256 QPs", |name| name.starts_with("256-qps/")))
}

fn threads(bench: &Bench) -> Result<Report> {
    ensure!(available_parallelism()?.get() >= 2, Missing("it needs two CPUs".to_owned()));
    let cases = Case::all(1).filter(|case| case.operation.name.starts_with("wr_send/") && !case.thread_domain);
    let jobs = bench.select(cases.map(|case| case.job_in("duplex", "threads/", 0)));
    let timings = bench.time_verbs(&jobs, Effort { launches: 6, passes: 3, rounds: 24 })?;
    Ok(Report::timed(timings).with_mean("One thread posts and another polls", |_| true))
}
