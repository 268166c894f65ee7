// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The time that the data-path cases take.

use anyhow::Result;

use super::Section;
use crate::bench::cases::{Case, Set};
use crate::bench::chart::{self, Bars};
use crate::bench::report::number;
use crate::bench::statistics::{geometric_mean, quantile};
use crate::bench::timing::{Effort, Timing};
use crate::bench::{Bench, Finding, Report, Table};

pub const TIME: Section = Section {
    name: "time",
    title: "Nanoseconds per operation in the client cases and the plain cases",
    method: "\
Times are per work request, per completion or per empty poll, and include the calling loop. A case is named
`operation/batch/locking/ids`. `locked` queues are ordinary ones, and `td` queues are in a thread domain. `id16` and
`id64` give the width of the device's send request ids.

An extended poll of a plain case reads `wr_id`, the status and the opcode, and for a receive also the length, the flags,
the source QP and `slid`. That of a client case also reads the QP number and any immediate data. The `efa` and
`direct` polls read what libfabric's two fabrics read. In a `lone` case no
read barrier can serve two completions: the loop polls two CQs in turn, and makes one completion visible in each, with a
single store, while it polls the other.",
    measure: |bench| time(bench, bench.cases(1)),
};

pub const COLD: Section = Section {
    name: "cold",
    title: "Polling for completions that are in no cache",
    method: "\
A NIC's write takes a completion's cache line away from the processor. Here the client cases that find completions run
with the CQ's ring flushed from every cache before each round, by `clflush` or `dc civac`. The provider's own state stays
in the cache. A processor that lets devices write into its last-level cache will fall between these figures and the warm
ones. In the cases of 16, the processor's prefetcher sees 256 completions in a row. A `lone` case polls 32 CQs that
hold one completion each.",
    measure: cold,
};

/// A case and its samples.
type Timed<'a> = (&'a Case, &'a Timing);

fn time(bench: &Bench, cases: Vec<Case>) -> Result<Report> {
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let timings = bench.time(&jobs, Effort { launches: 12, passes: 4, rounds: 32 })?;
    let of = |sets: &[Set]| -> Vec<Timed> { cases.iter().zip(&timings).filter(|(case, _)| case.is_in(sets)).collect() };
    let (client, plain) = (of(Set::CLIENT), of(Set::PLAIN));

    let mut report = Report::default();
    report.add_table("Client cases", &table(&of(&[Set::Client])));
    report.add_table("Plain cases that are client cases too", &table(&of(&[Set::Shared])));
    report.add_table("Other plain cases", &table(&of(&[Set::Plain])));
    report.add_table("In no mean", &table(&of(&[Set::Counter])));
    report.findings.extend(mean_and_worst("client cases", &client));
    report.findings.extend(mean_and_worst("plain cases", &plain));
    if !client.is_empty() && !plain.is_empty() {
        report.chart = Some(draw(&client));
        report.headline = Some(format!(
            "On the calls that clients make, this provider is **{:.2} times** as fast as the C one. On the plain cases \
             it is {:.2} times as fast.",
            mean_of(&client, Timing::speed_up),
            mean_of(&plain, Timing::speed_up)
        ));
    }
    Ok(report)
}

fn cold(bench: &Bench) -> Result<Report> {
    let mut cases = bench.cases(1);
    cases.retain(|case| case.is_in(Set::CLIENT) && case.polls() && !case.operation.name.contains("empty"));
    let jobs: Vec<_> = cases.iter().map(Case::cold_job).collect();
    let timings = bench.time(&jobs, Effort { launches: 6, passes: 3, rounds: 32 })?;

    let timed: Vec<Timed> = cases.iter().zip(&timings).collect();
    Ok(Report::new(table(&timed), mean_and_worst("polls of completions in no cache", &timed)))
}

fn table(timed: &[Timed]) -> Table {
    let mut table = Table::new(["Case", "Operation", "Speed-up", "C, ns", "Rust, ns"]).text_columns(2);
    for variants in timed.chunk_by(|a, b| a.0.operation == b.0.operation) {
        for (index, (case, timing)) in variants.iter().enumerate() {
            let label = if index == 0 { case.operation.label } else { "" };
            let times = [timing.stock(), timing.ours()].map(|ns| number(ns, 2));
            table.row([case.to_string(), label.to_owned(), timing.verdict()].into_iter().chain(times));
        }
    }
    table
}

fn mean_of(timed: &[Timed], figure: impl Fn(&Timing) -> f64) -> f64 {
    geometric_mean(timed.iter().map(|(_, timing)| figure(timing)))
}

/// The mean speed-up of some cases with its range, and the least speed-up among them.
fn mean_and_worst(what: &str, timed: &[Timed]) -> Vec<Finding> {
    let Some(worst) = Finding::least_speed_up("The worst of them", timed.iter().copied()) else {
        return Vec::new();
    };
    let passes = 0..timed[0].1.pairs().len();
    let by_pass: Vec<f64> = passes.map(|pass| mean_of(timed, |timing| timing.pairs()[pass])).collect();
    let [low, high] = [0.05, 0.95].map(|fraction| quantile(by_pass.iter().copied(), fraction));
    let figure = format!("**{:.2}×** (90% of passes {low:.2}–{high:.2})", mean_of(timed, Timing::speed_up));
    vec![Finding::new(format!("Speed-up, mean of the {} {what}", timed.len()), figure), worst]
}

fn draw(timed: &[Timed]) -> String {
    let mut rows: Vec<Bars> = timed
        .chunk_by(|a, b| a.0.operation == b.0.operation)
        .map(|variants| Bars {
            label: variants[0].0.operation.label,
            stock: mean_of(variants, Timing::stock),
            ours: mean_of(variants, Timing::ours),
            speed_up: mean_of(variants, Timing::speed_up),
        })
        .collect();
    // This puts the uses of each call side by side.
    rows.sort_by_key(|row| row.label);
    chart::draw(&rows)
}
