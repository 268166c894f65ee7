//! Queues that are shared: among sub-CQs, threads or QPs.

use std::thread::available_parallelism;

use anyhow::{Result, ensure};
use testbed::{Missing, Provider};

use crate::bench::callgrind::Side;
use crate::bench::cases::Case;
use crate::bench::report::number;
use crate::bench::timing::{Effort, Job, Timing};
use crate::bench::worker::Device;
use crate::bench::{Bench, Report, Table, Target};

fn job_without_floor(case: &Case) -> Job {
    Job { floor: None, ..case.job() }
}

fn both_times(timing: &Timing) -> String {
    format!("{:.1} / {:.1}", timing.stock(), timing.ours())
}

pub fn sub_cqs(bench: &Bench) -> Result<Report> {
    // One QP leaves a sub-CQ empty; two keep both busy.
    let cases: Vec<Case> = bench
        .cases(2)
        .into_iter()
        .filter(Case::polls)
        .flat_map(|case| [1, 2].map(|qps| Case { qps, ..case }))
        .collect();
    let jobs: Vec<_> = cases.iter().map(job_without_floor).collect();
    let effort = Effort { launches: 8, passes: 3, rounds: 32 };
    let timings = bench.time(&jobs, effort)?;

    let mut table = Table::new(["Case", "1 QP: C / Rust, ns", "Speed-up", "2 QPs: C / Rust, ns", "Speed-up"]);
    for (cases, timings) in cases.chunks(2).zip(timings.chunks(2)) {
        let cells = timings.iter().flat_map(|timing| [both_times(timing), timing.verdict()]);
        table.row([cases[0].to_string()].into_iter().chain(cells));
    }
    let target = Target::least_speed_up("Speed-up with two sub-CQs, worst case", cases.iter().zip(&timings), 1.0);
    Ok(Report::new(table, target.into_iter().collect()))
}

pub fn threads(bench: &Bench) -> Result<Report> {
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
    let target = Target::least_speed_up("Posting and polling threads, worst case", names.iter().zip(&timings), 2.0);
    Ok(Report::new(table, target.into_iter().collect()))
}

pub fn scaling(bench: &Bench) -> Result<Report> {
    const QPS: [u32; 5] = [1, 4, 16, 64, 256];
    /// What counts as flat.
    const MOST_GROWTH: f64 = 1.5;

    let cases: Vec<Case> = bench
        .cases(1)
        .into_iter()
        .filter(|case| case.polls() && case.operation.name.ends_with("/16") && !case.thread_domain)
        // The width of ids concerns sends alone.
        .filter(|case| case.device.id_bits == 16 || case.operation.name.contains("send"))
        .flat_map(|case| QPS.map(|qps| Case { qps, ..case }))
        .collect();
    let jobs: Vec<_> = cases.iter().map(job_without_floor).collect();
    let effort = Effort { launches: 5, passes: 2, rounds: 32 };
    let timings = bench.time(&jobs, effort)?;

    let extremes = |cases: &[Case]| [&cases[0], &cases[QPS.len() - 1]].map(job_without_floor);
    let jobs: Vec<_> = cases.chunks(QPS.len()).flat_map(extremes).collect();
    let counts = bench.count(&jobs, Side::Provider(Provider::Ours))?;

    let mut headings = vec!["C / Rust, ns".to_owned()];
    headings.extend(QPS.map(|qps| format!("{qps} QP{}", if qps == 1 { "" } else { "s" })));
    headings.push("Rust's instructions, 1 → 256".to_owned());
    let mut table = Table::new(headings);
    let mut growths = Vec::new();
    for (row, timings) in timings.chunks(QPS.len()).enumerate() {
        let mut cells = vec![cases[row * QPS.len()].to_string()];
        cells.extend(timings.iter().map(both_times));
        cells.push(format!("{:.0} → {:.0}", counts[2 * row], counts[2 * row + 1]));
        table.row(cells);
        let (one, most) = (&timings[0], &timings[QPS.len() - 1]);
        growths.push((most.ours() / one.ours(), most.ours() - one.ours(), most.stock() - one.stock()));
    }
    let worst = growths.into_iter().max_by(|a, b| a.0.total_cmp(&b.0));
    let target = worst.map(|(growth, ours, stock)| {
        Target::new(
            "Cost per completion, 256 QPs against 1, worst case",
            format!("{growth:.2}× ({ours:+.1} ns; C {stock:+.1} ns)"),
            format!("≤ {MOST_GROWTH}×"),
            growth <= MOST_GROWTH,
        )
    });
    Ok(Report::new(table, target.into_iter().collect()))
}
