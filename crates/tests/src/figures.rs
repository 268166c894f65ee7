// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Adding up the counts that test programs print.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use testbed::CommandExt;

/// How much of a failed program's standard error is shown, when that was kept back.
const LAST_LINES: usize = 60;

/// Sums of the lines `COUNT WHAT` that programs print, in the order of their first appearance.
#[derive(Default)]
pub struct Figures(Vec<(String, u64)>);

impl Figures {
    /// Runs a program and adds its figures. Its standard error stays visible, to show progress.
    pub fn run(&mut self, command: &mut Command) -> Result<()> {
        self.add(&command.stderr(Stdio::inherit()).stdout_text()?)
    }

    /// Runs a program and adds its figures. The end of its standard error is shown only if it fails.
    pub fn run_quietly(&mut self, command: &mut Command) -> Result<()> {
        let output = command.output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        let lines: Vec<_> = log.lines().collect();
        let end = lines[lines.len().saturating_sub(LAST_LINES)..].join("\n");
        ensure!(output.status.success(), "{command:?}: {}\n{end}", output.status);
        self.add(&String::from_utf8_lossy(&output.stdout))
    }

    /// Adds the figures in `lines`.
    pub fn add(&mut self, lines: &str) -> Result<()> {
        ensure!(!lines.is_empty(), "the program printed no figures");
        for line in lines.lines() {
            let parsed = line.split_once(' ');
            let parsed = parsed.and_then(|(count, what)| Some((count.parse::<u64>().ok()?, what)));
            let (count, what) = parsed.with_context(|| format!("not a figure: {line}"))?;
            match self.0.iter_mut().find(|(known, _)| known == what) {
                Some((_, sum)) => *sum += count,
                None => self.0.push((what.to_owned(), count)),
            }
        }
        Ok(())
    }

    /// Prints each sum on a line.
    pub fn print(&self) {
        for (what, count) in &self.0 {
            println!("{count:>12} {what}");
        }
    }

    /// Fails if there is no figure, or one is 0.
    pub fn check_all_reached(&self) -> Result<()> {
        let missed: Vec<_> = self.0.iter().filter(|(_, count)| *count == 0).collect();
        ensure!(!self.0.is_empty() && missed.is_empty(), "never reached: {missed:?}");
        Ok(())
    }
}
