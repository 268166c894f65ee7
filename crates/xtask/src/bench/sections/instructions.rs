// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The instructions that the data-path cases execute.

use anyhow::Result;
use testbed::Provider;

use super::Section;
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

/// A case and its instructions per operation.
struct Counted {
    case: Case,
    stock: f64,
    ours: f64,
}

fn instructions(bench: &Bench) -> Result<Report> {
    let cases = bench.cases(1);
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let stock = bench.count(&jobs, Provider::Stock)?;
    let ours = bench.count(&jobs, Provider::Ours)?;
    let count = |(i, &case): (usize, _)| Counted { case, stock: stock[i].total, ours: ours[i].total };
    let counted: Vec<Counted> = cases.iter().enumerate().map(count).collect();

    let mut table = Table::new(["C / Rust"].iter().chain(&VARIANTS));
    for row in counted.chunk_by(|a, b| a.case.operation == b.case.operation) {
        let cell = |variant: &str| {
            let found = row.iter().find(|counted| counted.case.variant() == variant);
            let counts = found.into_iter().flat_map(|counted| [counted.stock, counted.ours]);
            counts.map(|count| number(count, 0)).collect::<Vec<_>>().join(" / ")
        };
        table.row([row[0].case.operation.name.to_owned()].into_iter().chain(VARIANTS.map(cell)));
    }
    let means = [mean("client", Set::CLIENT, &counted), mean("plain", Set::PLAIN, &counted)];
    Ok(Report::new(table, means.into_iter().flatten()))
}

fn mean(what: &str, sets: &[Set], counted: &[Counted]) -> Option<Finding> {
    let chosen: Vec<_> = counted.iter().filter(|counted| counted.case.is_in(sets)).collect();
    let ours = 100.0 * geometric_mean(chosen.iter().map(|counted| counted.ours / counted.stock));
    (!chosen.is_empty()).then(|| {
        let figure = format!("{ours:.1}% of C's");
        Finding::new(format!("Instructions, mean of the {} {what} cases", chosen.len()), figure)
    })
}
