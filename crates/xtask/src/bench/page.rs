// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Writes a run's figures to files: all of them under `target/bench`, and the chief ones into the manual.
//!
//! A run replaces what stands between `<!-- NAME -->` and `<!-- /NAME -->` in the manual. `NAME` is `summary`, or a
//! section that is to be shown whole.

use std::path::PathBuf;
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result};
use testbed::{CommandExt, artefacts, root};

use super::{Bench, Report};

const MANUAL: &str = "docs/performance.md";

/// Saves `tables` and any chart of `reports`, and returns their folder.
pub fn save(tables: &str, reports: &[&Report]) -> Result<PathBuf> {
    let folder = artefacts::target_dir().join("bench");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("tables.md"), tables)?;
    if let Some(chart) = reports.iter().find_map(|report| report.chart.as_ref()) {
        fs::write(folder.join("chart.svg"), chart)?;
    }
    Ok(folder)
}

/// Puts each text into the manual's block of that name, if it has one, with a line on where it was measured.
pub fn write_manual(bench: &Bench, blocks: &[(&str, &str)]) -> Result<()> {
    let run = if bench.quick { "A quick run, with few samples," } else { "One run" };
    let origin = format!("{run} on {}, with rdma-core {}.\n", processor()?, bench.rdma.release);
    let path = root().join(MANUAL);
    let mut manual = fs::read_to_string(&path).context(MANUAL)?;
    for (name, text) in blocks {
        manual = replace_block(&manual, name, &format!("{text}\n{origin}")).unwrap_or(manual);
    }
    fs::write(path, manual).context(MANUAL)
}

fn replace_block(page: &str, name: &str, text: &str) -> Option<String> {
    let (open, close) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->\n"));
    let (before, rest) = page.split_once(&open)?;
    let (_, after) = rest.split_once(&close)?;
    Some(format!("{before}{open}\n{text}\n{close}{after}"))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_block_changes() {
        let page = "a\n<!-- x -->\nold\n<!-- /x -->\nb\n";
        let new = replace_block(page, "x", "new\n").unwrap();
        assert_eq!(new, "a\n<!-- x -->\n\nnew\n\n<!-- /x -->\nb\n");
        assert!(replace_block(page, "y", "").is_none());
    }

    #[test]
    fn the_manual_has_the_blocks_that_a_run_fills() {
        let manual = fs::read_to_string(root().join(MANUAL)).unwrap();
        for name in ["summary", "device"] {
            replace_block(&manual, name, "").unwrap();
        }
    }
}
