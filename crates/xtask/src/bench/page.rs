// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Writes a run's figures into the docs.
//!
//! The manual page is written by hand, except between `<!-- NAME -->` and `<!-- /NAME -->`. The page of
//! tables and the chart are generated whole.

use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use testbed::{CommandExt, root};

use super::{Bench, Report, Section, Table};

const MANUAL: &str = "docs/performance.md";
const TABLES: &str = "target/bench/tables.md";
const CHART: &str = "target/bench/chart.svg";

/// The findings of all `reports` in one table.
pub fn summary(reports: &[(&Section, Report)]) -> Table {
    let mut table = Table::new(["Measure", "Result", "Section"]).text_columns(3);
    for (section, report) in reports {
        for finding in &report.findings {
            table.row([&finding.what, &finding.figure, &format!("`{}`", section.name)]);
        }
    }
    table
}

/// Rewrites the manual's summary, the page of tables and the chart.
pub fn write(bench: &Bench, reports: &[(&Section, Report)]) -> Result<()> {
    let save = |path: &str, text: &str| fs::write(root().join(path), text).context(path.to_owned());
    fs::create_dir_all(root().join("target/bench"))?;
    let processor = processor()?;
    let samples = if bench.quick { " This was a quick run, with few samples." } else { "" };
    let headline: String = reports.iter().filter_map(|(_, report)| report.headline.as_deref()).collect();
    let headline = format!("{headline}\nThese are geometric means from one run on {processor}.{samples}\n");

    let mut manual = fs::read_to_string(root().join(MANUAL)).context(MANUAL)?;
    manual = replace_block(&manual, "headline", &headline)?;
    manual = replace_block(&manual, "summary", &summary(reports).to_string())?;
    save(MANUAL, &manual)?;

    let mut tables = format!(
        "# Performance tables\n\n\
         One run of `cargo xtask bench --write-docs` wrote this page, so do not edit it.{samples}\n\
         docs/performance.md has the summary and the method. Nothing here ran on EFA hardware.\n\n{}",
        machine(bench, &processor)?
    );
    for (section, report) in reports {
        tables += &format!("\n## `{}`: {}\n\n{}\n\n{}", section.name, section.title, section.method, report.text);
        if let Some(chart) = &report.chart {
            save(CHART, chart)?;
        }
    }
    save(TABLES, &tables)
}

fn replace_block(page: &str, name: &str, text: &str) -> Result<String> {
    let (open, close) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->\n"));
    let missing = || format!("{MANUAL} has no block named {name}");
    let (before, rest) = page.split_once(&open).with_context(missing)?;
    let (_, after) = rest.split_once(&close).with_context(missing)?;
    Ok(format!("{before}{open}\n{text}\n{close}{after}"))
}

fn processor() -> Result<String> {
    let cpus = Command::new("lscpu").env("LC_ALL", "C").stdout_text()?;
    let field = |name: &str| cpus.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
    let mut processor = vec![field("Model name:").unwrap_or("unknown").to_owned()];
    processor.extend(field("CPU family:").map(|family| format!("family {family}")));
    processor.extend(field("Model:").map(|model| format!("model {model}")));
    processor.push(format!("{} CPUs", thread::available_parallelism()?));
    processor.extend(field("Hypervisor vendor:").map(|vendor| format!("under {vendor}")));
    Ok(processor.join(", "))
}

fn machine(bench: &Bench, processor: &str) -> Result<Table> {
    let version = |program: &str| {
        let text = Command::new(program).arg("--version").stdout_text()?;
        anyhow::Ok(text.lines().next().unwrap_or_default().to_owned())
    };
    let stock = format!("rdma-core {}, as packaged", bench.rdma.release);
    let compiler = env::var("CC").unwrap_or_else(|_| "cc".to_owned());
    let mut table = Table::new(["Part", "Used"]).text_columns(2);
    table.row(["Processor", processor]);
    table.row(["C provider", &stock]);
    table.row(["Rust provider", &format!("`cargo build --release`, {}", version("rustc")?)]);
    table.row(["Benchmark", &format!("`-O2`, {}", version(&compiler)?)]);
    table.row(["Instruction counts", &version("valgrind")?]);
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_block_changes() {
        let page = "a\n<!-- x -->\nold\n<!-- /x -->\nb\n";
        let new = replace_block(page, "x", "new\n").unwrap();
        assert_eq!(new, "a\n<!-- x -->\n\nnew\n\n<!-- /x -->\nb\n");
        assert!(replace_block(page, "y", "").is_err());
    }

    #[test]
    fn the_manual_has_the_blocks_that_a_run_fills() {
        let manual = fs::read_to_string(root().join(MANUAL)).unwrap();
        for name in ["headline", "summary"] {
            replace_block(&manual, name, "").unwrap();
        }
    }
}
