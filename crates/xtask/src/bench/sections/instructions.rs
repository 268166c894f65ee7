// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The instructions that the data-path cases execute. Unlike a time, a count is the same on a busy machine.

use anyhow::Result;

use crate::bench::cases::Case;
use crate::bench::report::number;
use crate::bench::section::Section;
use crate::bench::{Bench, Report, Table};

pub const INSTRUCTIONS: Section =
    Section { name: "instructions", title: "Instructions per operation in the cases of time", measure };

fn measure(bench: &Bench) -> Result<Report> {
    let jobs: Vec<_> = bench.cases().iter().map(Case::job).collect();
    let providers = bench.providers();
    let columns = providers.iter().map(|&provider| bench.count(&jobs, provider)).collect::<Result<Vec<_>>>()?;

    let mut table = Table::new(["Case"].into_iter().chain(providers.iter().map(|provider| provider.heading())));
    for (row, job) in jobs.into_iter().enumerate() {
        table.row([job.name].into_iter().chain(columns.iter().map(|counts| number(counts[row].total, 1))));
    }
    Ok(Report::new(table, []))
}
