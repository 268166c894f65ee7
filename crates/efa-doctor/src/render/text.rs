// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What every report's text is made of: labelled rows, tables, and the findings at its end.

use std::fmt::{self, Display, Formatter};
use std::{array, iter};

use crate::judge::finding::{Finding, Report, Severity};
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
fn printable(text: impl Display) -> String {
    text.to_string().replace(char::is_control, "\u{fffd}")
}

/// Writes a label and its text, which is wrapped under itself.
pub fn row(f: &mut Formatter<'_>, label: &str, text: impl Display) -> fmt::Result {
    let mut line = format!("{:LABEL_WIDTH$}", printable(label));
    for word in printable(text).split(' ') {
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

/// Writes each finding with its fix, and then how many are problems.
pub fn findings(f: &mut Formatter<'_>, findings: &[Finding]) -> fmt::Result {
    for finding in findings {
        let label = match finding.severity {
            Severity::Problem => "PROBLEM",
            Severity::Warning => "Warning",
        };
        let device = finding.device.as_ref().map_or(String::new(), |name| format!("{name}: "));
        writeln!(f)?;
        row(f, label, format!("{device}{} [{}]", finding.summary, name(finding.id)))?;
        finding.log.iter().try_for_each(|line| row(f, "  Log", line))?;
        row(f, "  Fix", &finding.fix)?;
    }
    match findings.iter().filter(|finding| finding.severity == Severity::Problem).count() {
        0 => writeln!(f, "\nNo problems found."),
        problems => writeln!(f, "\n{} found.", count(problems as u64, "problem")),
    }
}
