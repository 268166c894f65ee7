// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `cargo xtask bench`: this provider beside rdma-core's.

use std::env;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use testbed::{artefacts, or_skip};

use super::{Bench, ON_REQUEST, SECTIONS, Section, guard, page};

/// The command line of `cargo xtask bench`.
#[derive(clap::Args)]
pub struct Args {
    /// The sections to run [default: all but listing]
    #[arg(value_name = "SECTION", value_parser = section_names())]
    sections: Vec<String>,

    /// Run only the cases whose names contain TEXT, such as client, poll_ex or td/id64 (repeatable)
    #[arg(long = "filter", value_name = "TEXT")]
    filters: Vec<String>,

    /// Take few samples
    #[arg(long)]
    quick: bool,

    /// Run everything, and write its figures into docs/performance*
    #[arg(long, conflicts_with_all = ["sections", "filters"])]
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
    let bench = Bench::new(args.quick, &args.filters)?;
    let named =
        SECTIONS.iter().chain(ON_REQUEST).filter(|section| args.sections.iter().any(|name| name == section.name));
    let sections: Vec<&Section> = if args.sections.is_empty() { SECTIONS.iter().collect() } else { named.collect() };
    let (mut reports, mut failed) = (Vec::new(), Vec::new());
    // A full run takes minutes on a quiet machine, so one failure does not throw away the rest.
    for section in sections {
        let section_start = Instant::now();
        let report = (section.measure)(&bench);
        match if args.write_docs { report.map(Some) } else { or_skip(section.name, report) } {
            Ok(Some(report)) if !report.text.is_empty() => {
                println!("\n## {}: {}\n\n{}", section.name, section.title, report.text);
                eprintln!("The section {} took {:.0} s", section.name, section_start.elapsed().as_secs_f64());
                reports.push((section, report));
            }
            Ok(_) => {}
            Err(error) => {
                eprintln!("The section {} failed: {error:#}", section.name);
                failed.push(section.name);
            }
        }
    }
    println!("{}", page::summary(&reports));
    eprintln!("Measured on a software device, in {:.0} s", start.elapsed().as_secs_f64());

    if args.write_docs && reports.iter().any(|(_, report)| report.headline.is_some()) {
        page::write(&bench, &reports)?;
    }
    ensure!(failed.is_empty(), "no figures from: {}", failed.join(", "));
    ensure!(!reports.is_empty(), "no case was measured");
    Ok(())
}
