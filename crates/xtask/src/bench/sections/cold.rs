// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Single calls that miss the caches, as they do beside a NIC and a busy program.

use anyhow::Result;

use crate::bench::cases::{Case, Set};
use crate::bench::section::Section;
use crate::bench::timing::Effort;
use crate::bench::{Bench, Report};

pub const COLD: Section = Section { name: "cold", title: "A poll whose completions are in no cache", measure: cold };

pub const FIRST: Section = Section {
    name: "first",
    title: "The time to the first completion of a backlog that is in no cache",
    measure: first,
};

pub const EVICTED: Section =
    Section { name: "evicted", title: "A call with the provider's own state in no cache", measure: evicted };

const EFFORT: Effort = Effort { launches: 6, passes: 3, rounds: 64 };

fn cases_of(operations: &[&str]) -> impl Iterator<Item = Case> {
    Case::all(1).filter(|case| operations.contains(&case.operation.name))
}

fn cold(bench: &Bench) -> Result<Report> {
    let finds_some = |case: &Case| case.is_in(Set::CLIENT) && case.polls() && !case.operation.name.ends_with("_empty");
    let jobs = bench.select(Case::all(1).filter(finds_some).map(|case| case.job_in("cold", "cold/", 0)));
    let mut timings = bench.time_verbs(&jobs, EFFORT)?;

    // Each sample makes its 32 CQs anew, so these get fewer variants and samples.
    let lone = Case::all(1).filter(|case| case.is_lone_poll() && case.device.id_bits == 16);
    let jobs = bench.select(lone.map(|case| case.job_in("cold-cqs", "cold/32-cqs/", 0)));
    timings.extend(bench.time_verbs(&jobs, Effort { launches: 3, passes: 4, rounds: 16 })?);
    Ok(Report::timed(timings)
        .with_mean("Cold completions, a lone one", |name| name.contains("_lone") && !name.contains("32-cqs"))
        .with_mean("Cold completions, one in each of 32 CQs", |name| name.contains("32-cqs"))
        .with_mean("Cold completions, 16 in a poll", |name| name.contains("/16/")))
}

fn first(bench: &Bench) -> Result<Report> {
    const BACKLOGS: [u32; 3] = [4, 16, 64];
    let prefix = |backlog| format!("first/{backlog}/");
    let jobs = |backlog| {
        cases_of(&["poll_cq_recv/1", "poll_ex_recv/1"]).map(move |case| case.job_in("cold", &prefix(backlog), backlog))
    };
    let report = Report::timed(bench.time_verbs(&bench.select(BACKLOGS.into_iter().flat_map(jobs)), EFFORT)?);
    Ok(BACKLOGS.into_iter().fold(report, |report, backlog| {
        report.with_mean(&format!("The first of {backlog} cold completions"), |name| name.starts_with(&prefix(backlog)))
    }))
}

fn evicted(bench: &Bench) -> Result<Report> {
    let cases = cases_of(&[
        "wr_send_list/1",
        "post_send/1",
        "post_recv/1",
        "poll_cq_lone",
        "poll_cq_send_lone",
        "poll_ex_efa_lone",
    ]);
    let jobs = bench.select(cases.map(|case| case.job_in("evicted", "evicted/", 0)));
    // A call takes two, three or four misses in a row, by the layout of the heap, so these need many launches.
    Ok(Report::timed(bench.time_verbs(&jobs, Effort { launches: 18, rounds: 32, ..EFFORT })?)
        .with_mean("State out of cache, a post", |name| !name.contains("_lone"))
        .with_mean("State out of cache, a lone poll", |name| name.contains("_lone")))
}
