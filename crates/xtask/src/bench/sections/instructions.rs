// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The instructions that the data-path cases execute.

use anyhow::Result;
use testbed::Provider;

use super::Section;
use crate::bench::callgrind::Side;
use crate::bench::cases::{Case, Set, VARIANTS};
use crate::bench::report::number;
use crate::bench::statistics::geometric_mean;
use crate::bench::{Bench, Finding, Report, Table};

pub const INSTRUCTIONS: Section = Section {
    name: "instructions",
    title: "Instructions per operation in the client cases and the plain cases",
    method: "callgrind counts the rounds of `time`, with the calling loop and any calls into libc and libibverbs.",
    measure: instructions,
};

pub const PROFILE: Section = Section {
    name: "profile",
    title: "This provider's instructions, by function",
    method: "\
The counts of `instructions` for the `locked/id16` variants. Functions that take less than one instruction per operation
are left out. \"Elsewhere\" is the calling loop and libc.",
    measure: profile,
};

/// A case and its instructions per operation.
struct Counted {
    case: Case,
    stock: f64,
    ours: f64,
    floor: f64,
}

fn instructions(bench: &Bench) -> Result<Report> {
    let cases = bench.cases(1);
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let stock = bench.count(&jobs, Side::Provider(Provider::Stock))?;
    let ours = bench.count(&jobs, Side::Provider(Provider::Ours))?;
    let floor = bench.count(&jobs, Side::Floor)?;
    let count = |(i, &case)| Counted { case, stock: stock[i], ours: ours[i], floor: floor[i] };
    let counted: Vec<Counted> = cases.iter().enumerate().map(count).collect();

    let mut table = Table::new(["C / Rust / floor"].iter().chain(&VARIANTS));
    for row in counted.chunk_by(|a, b| a.case.operation == b.case.operation) {
        let cell = |variant: &str| {
            let found = row.iter().find(|counted| counted.case.variant() == variant);
            let counts = found.into_iter().flat_map(|counted| [counted.stock, counted.ours, counted.floor]);
            counts.filter(|count| !count.is_nan()).map(|count| number(count, 0)).collect::<Vec<_>>().join(" / ")
        };
        table.row([row[0].case.operation.name.to_owned()].into_iter().chain(VARIANTS.map(cell)));
    }
    let means = [mean("client", Set::CLIENT, &counted), mean("plain", Set::PLAIN, &counted)];
    Ok(Report::new(table, means.into_iter().flatten()))
}

fn mean(what: &str, sets: &[Set], counted: &[Counted]) -> Option<Finding> {
    let chosen: Vec<_> = counted.iter().filter(|counted| counted.case.is_in(sets)).collect();
    let ours = 100.0 * geometric_mean(chosen.iter().map(|counted| counted.ours / counted.stock));
    let floor = 100.0 * geometric_mean(chosen.iter().map(|counted| counted.floor / counted.stock));
    (!chosen.is_empty()).then(|| {
        let figure = format!("{ours:.1}% of C's; the floor has {floor:.1}%");
        Finding::new(format!("Instructions, mean of the {} {what} cases", chosen.len()), figure)
    })
}

fn profile(bench: &Bench) -> Result<Report> {
    let mut cases = bench.cases(1);
    cases.retain(|case| case.variant() == VARIANTS[0]);
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let counts = bench.profile(&jobs, Side::Provider(Provider::Ours))?;

    let mut table = Table::new(["Case", "In the provider", "Elsewhere"]).text_columns(2);
    for (case, count) in cases.iter().zip(counts.into_iter().flatten()) {
        table.row([case.operation.name, &count.dearest_functions(), &number(count.total - count.in_provider(), 0)]);
    }
    Ok(Report::new(table, []))
}
