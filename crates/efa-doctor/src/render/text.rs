// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What every report's text is made of: labelled rows, tables, and the findings at its end.

use std::fmt::{self, Display, Formatter};
use std::{array, iter};

use crate::judge::finding::{Finding, Id, Report};
use crate::words::{count, name};

const WIDTH: usize = 100;
const LABEL_WIDTH: usize = 17;

/// A report, to be written as text.
pub struct Text<'a, Facts> {
    pub report: &'a Report<Facts>,
    /// Whether to show everything, where the text would otherwise be cut down to about a screen.
    pub verbose: bool,
}

/// Replaces control characters, since names and messages from other processes must not command the terminal.
pub fn printable(text: impl Display) -> String {
    text.to_string().replace(char::is_control, "\u{fffd}")
}

/// Writes a label and its text, which is wrapped under itself.
pub fn row(f: &mut Formatter<'_>, label: &str, text: impl Display) -> fmt::Result {
    let mut line = format!("{:LABEL_WIDTH$}", printable(label));
    // A command stands between backticks, and stays on one line so that it can be copied.
    let mut is_command = false;
    let is_break = |letter| {
        is_command ^= letter == '`';
        letter == ' ' && !is_command
    };
    for word in printable(text).split(is_break) {
        if line.len() > LABEL_WIDTH && line.len() + word.len() >= WIDTH {
            writeln!(f, "{line}")?;
            line = " ".repeat(LABEL_WIDTH);
        }
        line = format!("{line} {word}");
    }
    writeln!(f, "{line}")
}

/// Writes a table whose columns are as wide as their contents.
pub fn table<const N: usize>(
    f: &mut Formatter<'_>,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let rows: Vec<_> = iter::once(header.map(str::to_owned)).chain(rows.map(|cells| cells.map(printable))).collect();
    let widths: [_; N] = array::from_fn(|column| rows.iter().map(|cells| cells[column].chars().count()).max());
    for cells in &rows {
        let padded = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}", width.unwrap_or(0)));
        writeln!(f, "{}", padded.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}

/// Writes each finding with its fix and an empty line.
pub fn findings(f: &mut Formatter<'_>, findings: &[Finding]) -> fmt::Result {
    for finding in findings {
        let label = match finding.id {
            Id::CannotTell => "CANNOT TELL",
            _ if finding.is_problem() => "PROBLEM",
            _ => "Warning",
        };
        let device = finding.device.as_ref().filter(|name| !finding.summary.contains(&format!("NIC {name}")));
        let device = device.map_or(String::new(), |name| format!("{name}: "));
        row(f, label, format!("{device}{} [{}]", finding.summary, name(finding.id)))?;
        finding.log.iter().try_for_each(|line| row(f, "  Log", line))?;
        row(f, "  Fix", &finding.fix)?;
        writeln!(f)?;
    }
    Ok(())
}

impl<Facts> Text<'_, Facts> {
    /// Ends a report that has its facts first: writes the findings and the verdict.
    pub fn ending(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f)?;
        findings(f, &self.report.findings)?;
        self.verdict(f)
    }

    /// Writes the last line.
    pub fn verdict(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let problems = self.report.findings.iter().filter(|finding| finding.is_problem()).count();
        match self.report.healthy {
            Some(true) => writeln!(f, "No problems found."),
            Some(false) => writeln!(f, "{} found.", count(problems as u64, "problem")),
            None => writeln!(f, "Cannot tell whether all is well."),
        }
    }
}
