// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What every report's text is made of: labelled rows, and the findings at its end.

use std::fmt::{self, Display, Formatter};

use crate::judge::finding::{Finding, Severity};
use crate::words::{count, name};

const WIDTH: usize = 100;
const LABEL_WIDTH: usize = 17;

/// Replaces control characters, since names and messages from other processes must not command the terminal.
pub fn printable(text: impl Display) -> String {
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
