//! Writes a run's figures into `docs/performance.md`, between `<!-- NAME -->` and `<!-- /NAME -->`.

use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result};
use testbed::{CommandExt, root};

use crate::bench::{Bench, Report, Table, summary};

const PAGE: &str = "docs/performance.md";
const CHART: &str = "docs/performance.svg";

/// Replaces the block of each named report, the summary, the machine and the chart.
pub fn write(bench: &Bench, reports: &[(&str, Report)]) -> Result<()> {
    let mut page = fs::read_to_string(root().join(PAGE)).context(PAGE)?;
    let targets = summary(reports.iter().map(|(_, report)| report));
    page = replace_block(&page, "summary", &targets.to_string())?;
    page = replace_block(&page, "machine", &machine(bench)?.to_string())?;
    for (name, report) in reports {
        page = replace_block(&page, name, &report.text)?;
        if let Some(chart) = &report.chart {
            fs::write(root().join(CHART), chart).context(CHART)?;
        }
    }
    fs::write(root().join(PAGE), page).context(PAGE)
}

fn replace_block(page: &str, name: &str, text: &str) -> Result<String> {
    let (open, close) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->\n"));
    let missing = || format!("{PAGE} has no block named {name}");
    let (before, rest) = page.split_once(&open).with_context(missing)?;
    let (_, after) = rest.split_once(&close).with_context(missing)?;
    Ok(format!("{before}{open}\n{text}\n{close}{after}"))
}

fn machine(bench: &Bench) -> Result<Table> {
    let cpus = Command::new("lscpu").env("LC_ALL", "C").stdout_text()?;
    let field = |name: &str| cpus.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
    let mut processor = vec![field("Model name:").unwrap_or("unknown").to_owned()];
    processor.extend(field("CPU family:").map(|family| format!("family {family}")));
    processor.extend(field("Model:").map(|model| format!("model {model}")));
    processor.push(format!("{} CPUs", thread::available_parallelism()?));
    processor.extend(field("Hypervisor vendor:").map(|vendor| format!("under {vendor}")));

    let version = |program: &str| {
        let text = Command::new(program).arg("--version").stdout_text()?;
        anyhow::Ok(text.lines().next().unwrap_or_default().to_owned())
    };
    let stock = format!("rdma-core {}, as packaged", bench.rdma.release);
    let compiler = env::var("CC").unwrap_or_else(|_| "cc".to_owned());
    let mut table = Table::new(["Part", "Used"]).text_columns(2);
    table.row(["Processor", &processor.join(", ")]);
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
    fn the_page_has_a_block_for_every_section() {
        let page = fs::read_to_string(root().join(PAGE)).unwrap();
        let sections = crate::bench::SECTIONS.iter().map(|section| section.0);
        for name in sections.chain(["summary", "machine"]) {
            replace_block(&page, name, "").unwrap();
        }
    }
}
