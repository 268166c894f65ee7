// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Queues that are shared: among sub-CQs, threads or QPs.

use std::thread::available_parallelism;

use anyhow::{Result, ensure};
use testbed::Missing;

use super::Section;
use crate::bench::cases::Case;
use crate::bench::report::number;
use crate::bench::timing::{Effort, Timing};
use crate::bench::worker::Device;
use crate::bench::{Bench, Finding, Report, Table};

pub const SUB_CQS: Section = Section {
    name: "sub-cqs",
    title: "Polling on a device with two sub-CQs",
    method: "The plain polling cases on a device whose CQs have two rings. One QP leaves a ring empty, and two keep both busy.",
    measure: sub_cqs,
};

pub const THREADS: Section = Section {
    name: "threads",
    title: "One thread posts while another polls the same QP",
    method: "\
Two threads on two CPUs share a QP of depth 4096. In each round one posts 2048 sends while the other takes the previous
2048 completions with `ibv_poll_cq`, 16 at a time. The round ends when both are done.",
    measure: threads,
};

pub const SCALING: Section = Section {
    name: "scaling",
    title: "Cost per completion from 1 to 256 QPs on a CQ",
    method: "\
Nanoseconds per completion when successive completions belong to different QPs. With 256 QPs, each has one completion in
a round, and their state does not fit in the first-level cache.",
    measure: scaling,
};

fn plain_polls(bench: &Bench, sub_cqs: u32) -> impl Iterator<Item = Case> {
    bench.cases(sub_cqs).into_iter().filter(Case::is_plain_poll)
}

fn both_times(timing: &Timing) -> String {
    format!("{:.1} / {:.1}", timing.stock(), timing.ours())
}

fn sub_cqs(bench: &Bench) -> Result<Report> {
    let cases: Vec<Case> = plain_polls(bench, 2).flat_map(|case| [1, 2].map(|qps| Case { qps, ..case })).collect();
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let effort = Effort { launches: 8, passes: 3, rounds: 32 };
    let timings = bench.time(&jobs, effort)?;

    let mut table = Table::new(["Case", "1 QP: C / Rust, ns", "Speed-up", "2 QPs: C / Rust, ns", "Speed-up"]);
    for (cases, timings) in cases.chunks(2).zip(timings.chunks(2)) {
        let cells = timings.iter().flat_map(|timing| [both_times(timing), timing.verdict()]);
        table.row([cases[0].to_string()].into_iter().chain(cells));
    }
    let worst = Finding::least_speed_up("Speed-up with two sub-CQs, worst case", cases.iter().zip(&timings));
    Ok(Report::new(table, worst))
}

fn threads(bench: &Bench) -> Result<Report> {
    ensure!(available_parallelism()?.get() >= 2, Missing("it needs two CPUs".to_owned()));
    let [id16, id64] = Device::both_widths(1);
    let (names, jobs) = bench.select_jobs(&[
        ("wr_send/1/locked/id16", id16, "duplex wr_send/1"),
        ("wr_send/1/locked/id64", id64, "duplex wr_send/1"),
        ("wr_send/16/locked/id16", id16, "duplex wr_send/16"),
        ("wr_send/16/locked/id64", id64, "duplex wr_send/16"),
    ]);
    let effort = Effort { launches: 10, passes: 4, rounds: 24 };
    let timings = bench.time(&jobs, effort)?;

    let mut table = Table::new(["Poster", "C, million messages/s", "Rust, million messages/s", "Speed-up"]);
    for (name, timing) in names.iter().zip(&timings) {
        let [stock, ours] = [timing.stock(), timing.ours()].map(|ns| number(1e3 / ns, 1));
        table.row([name.to_string(), stock, ours, timing.verdict()]);
    }
    let worst =
        Finding::least_speed_up("Speed-up with a posting and a polling thread, worst case", names.iter().zip(&timings));
    Ok(Report::new(table, worst))
}

fn scaling(bench: &Bench) -> Result<Report> {
    const QPS: [u32; 5] = [1, 4, 16, 64, 256];

    let cases: Vec<Case> = plain_polls(bench, 1)
        .filter(|case| case.operation.name.ends_with("/16") && !case.thread_domain)
        // The width of ids concerns sends alone.
        .filter(|case| case.device.id_bits == 16 || case.operation.name.contains("send"))
        .flat_map(|case| QPS.map(|qps| Case { qps, ..case }))
        .collect();
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let effort = Effort { launches: 5, passes: 2, rounds: 32 };
    let timings = bench.time(&jobs, effort)?;

    let mut headings = vec!["C / Rust, ns".to_owned()];
    headings.extend(QPS.map(|qps| format!("{qps} QP{}", if qps == 1 { "" } else { "s" })));
    let mut table = Table::new(headings);
    let mut growths = Vec::new();
    for (row, timings) in timings.chunks(QPS.len()).enumerate() {
        let mut cells = vec![cases[row * QPS.len()].to_string()];
        cells.extend(timings.iter().map(both_times));
        table.row(cells);
        let (one, most) = (&timings[0], &timings[QPS.len() - 1]);
        growths.push((most.ours() / one.ours(), most.ours() - one.ours(), most.stock() - one.stock()));
    }
    let worst = growths.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
    let worst = worst.map(|(growth, ours, stock)| {
        Finding::new(
            "Cost per completion, 256 QPs against 1, worst case",
            format!("{growth:.2}× ({ours:+.1} ns; C {stock:+.1} ns)"),
        )
    });
    Ok(Report::new(table, worst))
}
