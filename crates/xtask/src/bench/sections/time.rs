// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The time that the data-path cases take with warm caches.

use anyhow::Result;

use crate::bench::cases::{Case, Set};
use crate::bench::chart::{self, Bars};
use crate::bench::section::Section;
use crate::bench::statistics::geometric_mean;
use crate::bench::timing::{Effort, Timing};
use crate::bench::{Bench, Contender, Report};

pub const TIME: Section =
    Section { name: "time", title: "The client cases, the plain cases and whole messages, with warm caches", measure };

/// A row of the summary, and the test for the cases that it covers.
type Mean = (&'static str, fn(&Case) -> bool);

const MEANS: &[Mean] = &[
    ("Client cases", |case| case.is_in(Set::CLIENT)),
    ("Plain cases", |case| case.is_in(Set::PLAIN)),
    ("A lone `ibv_poll_cq`", |case| case.is_lone_poll() && case.operation.name.starts_with("poll_cq")),
    ("A lone extended poll", |case| case.is_lone_poll() && case.operation.name.starts_with("poll_ex")),
    ("One whole message, by the extended calls", |case| case.operation.name == "message_ex"),
    ("One whole message, by `ibv_post_send` and `ibv_poll_cq`", |case| case.operation.name == "message_cq"),
];

fn measure(bench: &Bench) -> Result<Report> {
    let cases = bench.cases();
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let mut report = Report::timed(bench.time_verbs(&jobs, Effort { launches: 6, passes: 3, rounds: 32 })?);
    for (what, covers) in MEANS {
        report = report.with_mean(what, |name| cases.iter().any(|case| covers(case) && case.to_string() == name));
    }
    let client: Vec<_> = cases.iter().zip(&report.timings).filter(|(case, _)| case.is_in(Set::CLIENT)).collect();
    report.chart = (!client.is_empty()).then(|| draw(&client));
    Ok(report)
}

fn draw(timed: &[(&Case, &Timing)]) -> String {
    let bars = |variants: &[(&Case, &Timing)]| {
        let mean = |figure: fn(&Timing, Contender) -> f64, contender| {
            geometric_mean(variants.iter().map(|(_, timing)| figure(timing, contender)))
        };
        Bars {
            label: variants[0].0.operation.label,
            stock: mean(Timing::nanoseconds, Contender::Stock),
            ours: mean(Timing::nanoseconds, Contender::Ours),
            speed_up: mean(Timing::speed_up, Contender::Ours),
        }
    };
    let mut rows: Vec<Bars> = timed.chunk_by(|a, b| a.0.operation == b.0.operation).map(bars).collect();
    // This puts the uses of each call side by side.
    rows.sort_by_key(|row| row.label);
    chart::draw(&rows)
}
