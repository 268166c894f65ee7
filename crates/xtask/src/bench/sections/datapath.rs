//! The 76 cases, in time and in instructions, and the lone completions that they leave out.

use anyhow::Result;
use testbed::Provider;

use crate::bench::callgrind::Side;
use crate::bench::cases::{Case, OPERATIONS};
use crate::bench::chart::{self, Bars};
use crate::bench::report::number;
use crate::bench::statistics::{geometric_mean, quantile};
use crate::bench::timing::{Effort, Timing};
use crate::bench::worker::Device;
use crate::bench::{Bench, Report, Table, Target};

pub fn time(bench: &Bench) -> Result<Report> {
    let cases = bench.cases(1);
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let effort = Effort { launches: 15, passes: 4, rounds: 32 };
    let timings = bench.time(&jobs, effort)?;

    let mut table = Table::new(["Case", "C, ns", "Rust, ns", "Floor, ns", "Speed-up"]);
    for (case, timing) in cases.iter().zip(&timings) {
        let [stock, ours, floor] = [timing.stock(), timing.ours(), timing.floor()].map(|ns| number(ns, 2));
        table.row([case.to_string(), stock, ours, floor, timing.verdict()]);
    }
    let all = || cases.iter().zip(&timings);
    let headline: Vec<_> = all().filter(|(case, _)| case.is_headline()).collect();
    let mut report = Report::new(table, Vec::new());
    if !headline.is_empty() {
        report.targets.push(mean_speed_up(&headline));
        report.chart = Some(draw(&headline));
    }
    report.targets.extend(Target::least_speed_up("Speed-up, worst case", all(), 1.0));
    Ok(report)
}

fn mean_of(timings: &[(&Case, &Timing)], figure: impl Fn(&Timing) -> f64) -> f64 {
    geometric_mean(timings.iter().map(|(_, timing)| figure(timing)))
}

fn mean_speed_up(timings: &[(&Case, &Timing)]) -> Target {
    let mean = mean_of(timings, Timing::speed_up);
    let floor = mean_of(timings, |timing| timing.stock() / timing.floor());
    let passes = 0..timings[0].1.pairs().len();
    let by_pass: Vec<f64> = passes.map(|pass| mean_of(timings, |timing| timing.pairs()[pass])).collect();
    let [low, high] = [0.05, 0.95].map(|fraction| quantile(by_pass.iter().copied(), fraction));
    Target::new(
        format!("Speed-up, geometric mean of {} cases", timings.len()),
        format!("**{mean:.2}×** (90% of passes {low:.2}–{high:.2}; floor {floor:.2}×)"),
        "≥ 2.5×",
        mean >= 2.5,
    )
}

fn draw(timings: &[(&Case, &Timing)]) -> String {
    let rows: Vec<Bars> = timings
        .chunk_by(|a, b| a.0.operation == b.0.operation)
        .map(|variants| Bars {
            label: variants[0].0.operation.label,
            stock: mean_of(variants, Timing::stock),
            ours: mean_of(variants, Timing::ours),
            floor: mean_of(variants, Timing::floor),
        })
        .collect();
    chart::draw(&rows)
}

pub fn instructions(bench: &Bench) -> Result<Report> {
    let cases = bench.cases(1);
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let stock = bench.count(&jobs, Side::Provider(Provider::Stock))?;
    let ours = bench.count(&jobs, Side::Provider(Provider::Ours))?;
    let floor = bench.count(&jobs, Side::Floor)?;

    let variants: Vec<String> = Case::variants(OPERATIONS[0], 1).map(|case| case.variant()).collect();
    let mut table = Table::new(["C / Rust / floor".to_owned()].iter().chain(&variants));
    let indices: Vec<usize> = (0..cases.len()).collect();
    for row in indices.chunk_by(|&a, &b| cases[a].operation == cases[b].operation) {
        let cell = |variant: &String| {
            let found = row.iter().find(|&&i| cases[i].variant() == *variant);
            let counts = found.into_iter().flat_map(|&i| [stock[i], ours[i], floor[i]]);
            counts.filter(|count| !count.is_nan()).map(|count| number(count, 0)).collect::<Vec<_>>().join(" / ")
        };
        table.row([cases[row[0]].operation.name.to_owned()].into_iter().chain(variants.iter().map(cell)));
    }

    let headline: Vec<usize> = indices.into_iter().filter(|&i| cases[i].is_headline()).collect();
    let percent = |counts: &[f64]| 100.0 * geometric_mean(headline.iter().map(|&i| counts[i] / stock[i]));
    let target = (!headline.is_empty()).then(|| {
        Target::new(
            format!("Instructions, geometric mean of {} cases", headline.len()),
            format!("**{:.1}%** of C's (floor {:.1}%)", percent(&ours), percent(&floor)),
            "≤ 40%",
            percent(&ours) <= 40.0,
        )
    });
    Ok(Report::new(table, target.into_iter().collect()))
}

pub fn profile(bench: &Bench) -> Result<Report> {
    let mut cases = bench.cases(1);
    cases.retain(|case| case.is_headline() && case.variant() == "locked/id16");
    if cases.is_empty() {
        return Ok(Report::default());
    }
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let mut table = Table::new(["Case", "In the provider", "Calling loop"]).text_columns(2);
    for (case, count) in cases.iter().zip(bench.profile(&jobs, Side::Provider(Provider::Ours))?.into_iter().flatten()) {
        let outside = count.total - count.in_provider.values().sum::<f64>();
        let mut functions: Vec<_> = count.in_provider.iter().filter(|(_, cost)| **cost >= 1.0).collect();
        functions.sort_by(|a, b| b.1.total_cmp(a.1));
        let short = |path: &'_ str| path.rsplit("::").next().unwrap_or_default().to_owned();
        let parts: Vec<_> = functions.iter().map(|(path, cost)| format!("`{}` {cost:.0}", short(path))).collect();
        table.row([case.operation.name, &parts.join(", "), &number(outside, 0)]);
    }
    Ok(Report::new(table, Vec::new()))
}

pub fn lone(bench: &Bench) -> Result<Report> {
    let [device, _] = Device::both_widths(1);
    let (names, jobs) = bench.select_jobs(&[
        ("poll_cq_recv/locked", device, "lone 0 0"),
        ("poll_cq_recv/td", device, "lone 0 1"),
        ("poll_ex_recv/locked", device, "lone 1 0"),
        ("poll_ex_recv/td", device, "lone 1 1"),
    ]);
    let effort = Effort { launches: 8, passes: 3, rounds: 128 };
    let timings = bench.time(&jobs, effort)?;

    let mut table = Table::new(["Case", "C, ns", "Rust, ns", "Speed-up"]);
    for (&name, timing) in names.iter().zip(&timings) {
        table.row([name, &number(timing.stock(), 1), &number(timing.ours(), 1), &timing.verdict()]);
    }
    let target = Target::least_speed_up("Speed-up for a lone completion, worst case", names.iter().zip(&timings), 1.0);
    Ok(Report::new(table, target.into_iter().collect()))
}
