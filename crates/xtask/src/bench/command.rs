// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `cargo xtask bench`: this provider beside rdma-core's.

use std::env;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use testbed::{artefacts, or_skip};

use super::{Bench, Contender, ON_REQUEST, SECTIONS, Section, Table, guard, page, summary};

/// How many of the least speed-ups a run lists.
const WORST_CASES_SHOWN: usize = 8;

/// The command line of `cargo xtask bench`.
#[derive(clap::Args)]
pub struct Args {
    /// The sections to run [default: all but instructions and listing]
    #[arg(value_name = "SECTION", value_parser = section_names())]
    sections: Vec<String>,

    /// Run only the cases whose names contain TEXT, such as client, lone, cold/ or td/id64 (repeatable)
    #[arg(long = "filter", value_name = "TEXT")]
    filters: Vec<String>,

    /// Take few samples
    #[arg(long)]
    quick: bool,

    /// Measure this other build of libefa.so too, as a further column
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,

    /// Write the figures into docs/performance.md. Its summary changes only if no section is named
    #[arg(long, conflicts_with = "filters")]
    write_docs: bool,

    /// Only record the instruction counts that `cargo xtask test instructions` guards
    #[arg(long, exclusive = true)]
    update_baseline: bool,
}

fn section_names() -> PossibleValuesParser {
    let value = |section: &Section| PossibleValue::new(section.name).help(section.title);
    PossibleValuesParser::new(SECTIONS.iter().chain(ON_REQUEST).map(value))
}

/// Runs the sections that `args` ask for, and prints their tables.
pub fn run(args: &Args) -> Result<()> {
    if ["LIBEFA_PROVIDER", "LIBEFA_SIM"].iter().any(|name| env::var_os(name).is_none()) {
        artefacts::build()?;
    }
    if args.update_baseline {
        return guard::update_baseline();
    }

    let start = Instant::now();
    let mut bench = Bench::new(args.quick, &args.filters)?;
    if let Some(path) = &args.against {
        bench.other_library = Some(path.canonicalize().with_context(|| format!("no {}", path.display()))?);
    }
    let named =
        SECTIONS.iter().chain(ON_REQUEST).filter(|section| args.sections.iter().any(|name| name == section.name));
    let sections: Vec<&Section> = if args.sections.is_empty() { SECTIONS.iter().collect() } else { named.collect() };
    let (mut reports, mut failed, mut tables) = (Vec::new(), Vec::new(), String::new());
    let mut show = |heading: &str, text: &str| {
        let part = format!("## {heading}\n\n{text}\n");
        print!("{part}");
        tables += &part;
    };
    // A full run takes minutes on a quiet machine, so one failure does not throw away the rest.
    for section in sections {
        let section_start = Instant::now();
        let report = (section.measure)(&bench);
        match if args.write_docs { report.map(Some) } else { or_skip(section.name, report) } {
            Ok(Some(report)) if !report.text.is_empty() => {
                show(&format!("{}: {}", section.name, section.title), &report.text);
                eprintln!("The section {} took {:.0} s", section.name, section_start.elapsed().as_secs_f64());
                reports.push((section.name, report));
            }
            Ok(_) => {}
            Err(error) => {
                eprintln!("The section {} failed: {error:#}", section.name);
                failed.push(section.name);
            }
        }
    }
    let all: Vec<_> = reports.iter().map(|(_, report)| report).collect();
    let worst = Table::of_timings(summary::worst_first(&all, Contender::Ours).into_iter().take(WORST_CASES_SHOWN));
    for (heading, table) in [("The least speed-ups", worst), ("Summary", summary::table(&all, |_| true))] {
        let text = table.to_string();
        if !text.is_empty() {
            show(heading, &text);
        }
    }
    let (folder, seconds) = (page::save(&tables, &all)?, start.elapsed().as_secs_f64());
    eprintln!("Measured on a software device, in {seconds:.0} s, and saved in {}", folder.display());
    ensure!(failed.is_empty(), "no figures from: {}", failed.join(", "));
    ensure!(!reports.is_empty(), "no case was measured");

    if args.write_docs {
        // The manual describes one build.
        let summary = summary::table(&all, |contender| contender != Contender::Other).to_string();
        let mut blocks: Vec<_> = reports.iter().map(|(name, report)| (*name, report.text.as_str())).collect();
        blocks.extend(args.sections.is_empty().then_some(("summary", summary.as_str())));
        page::write_manual(&bench, &blocks)?;
    }
    Ok(())
}
