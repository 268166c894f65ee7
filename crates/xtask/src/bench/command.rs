//! `cargo xtask bench`: this provider beside rdma-core's.

use std::time::Instant;

use crate::bench::{Bench, SECTIONS, Section, guard, page, summary};
use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use testbed::{artefacts, or_skip};

#[derive(clap::Args)]
pub struct Args {
    /// The sections to run [default: all]
    #[arg(value_name = "SECTION", value_parser = section_names())]
    sections: Vec<String>,

    /// Run only the cases whose names contain TEXT, such as poll_ex or td/id64 (repeatable)
    #[arg(long = "filter", value_name = "TEXT")]
    filters: Vec<String>,

    /// Take few samples
    #[arg(long)]
    quick: bool,

    /// Run everything, and write the tables and the chart of docs/performance.md
    #[arg(long, conflicts_with_all = ["sections", "filters", "quick"])]
    write_docs: bool,

    /// Only record the instruction counts that `cargo xtask test instructions` guards
    #[arg(long, exclusive = true)]
    update_baseline: bool,
}

fn section_names() -> PossibleValuesParser {
    let value = |section: &Section| PossibleValue::new(section.0).help(section.1);
    PossibleValuesParser::new(SECTIONS.iter().map(value))
}

pub fn run(args: &Args) -> Result<()> {
    artefacts::build()?;
    if args.update_baseline {
        return guard::update_baseline();
    }

    let start = Instant::now();
    let bench = Bench::new(args.quick, &args.filters)?;
    let wanted = |name| args.sections.is_empty() || args.sections.iter().any(|s| s == name);
    let mut reports = Vec::new();
    for &Section(name, help, measure) in SECTIONS.iter().filter(|section| wanted(section.0)) {
        let report = match args.write_docs {
            true => Some(measure(&bench)?),
            false => or_skip(name, measure(&bench))?,
        };
        if let Some(report) = report.filter(|report| !report.text.is_empty()) {
            println!("\n## {name}: {help}\n\n{}", report.text);
            reports.push((name, report));
        }
    }
    ensure!(!reports.is_empty(), "no case was measured");
    println!("{}", summary(reports.iter().map(|(_, report)| report)));
    eprintln!("Measured on a software device, in {:.0} s", start.elapsed().as_secs_f64());

    if args.write_docs {
        page::write(&bench, &reports)?;
    }
    Ok(())
}
