// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a section found. Tables are Markdown, aligned so that a terminal shows them well too.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::Contender;
use super::statistics::{geometric_mean, spread};
use super::timing::Timing;

/// One section's results. If the text is empty, the filters selected no case.
#[derive(Default)]
pub struct Report {
    /// The full tables, in Markdown.
    pub text: String,
    /// Its rows of the summary.
    pub findings: Vec<Finding>,
    /// Every case that was timed, for the summary to find the worst.
    pub timings: Vec<Timing>,
    /// An SVG picture.
    pub chart: Option<String>,
}

impl Report {
    /// A report of figures that are not [`Timing`]s.
    pub fn new(text: impl ToString, findings: impl IntoIterator<Item = Finding>) -> Self {
        Self { text: text.to_string(), findings: findings.into_iter().collect(), ..Self::default() }
    }

    /// A report with a row for each of `timings`.
    pub fn timed(timings: Vec<Timing>) -> Self {
        Self { text: Table::of_timings(&timings).to_string(), timings, ..Self::default() }
    }

    /// Adds to the summary the mean of the timings whose names are `chosen`, if there are any.
    pub fn with_mean(mut self, what: &str, chosen: impl Fn(&str) -> bool) -> Self {
        let timings: Vec<_> = self.timings.iter().filter(|timing| chosen(&timing.name)).collect();
        if let Some(first) = timings.first() {
            let count = if timings.len() > 1 { format!(" ({})", timings.len()) } else { String::new() };
            let figures = first.contenders().map(|contender| (contender, mean(&timings, contender))).collect();
            self.findings.push(Finding { what: format!("{what}{count}"), figures });
        }
        self
    }
}

/// A row of the summary.
pub struct Finding {
    /// What was measured.
    pub what: String,
    /// The result of each contender.
    pub figures: BTreeMap<Contender, String>,
}

/// The C provider's mean time, or another contender's mean speed-up with its noise from pass to pass.
fn mean(timings: &[&Timing], contender: Contender) -> String {
    if contender == Contender::Stock {
        return format!("{:.0} ns", geometric_mean(timings.iter().map(|timing| timing.nanoseconds(contender))));
    }
    let ratios: Vec<_> = timings.iter().map(|timing| timing.ratios(contender)).collect();
    let by_pass: Vec<_> =
        (0..ratios[0].len()).map(|pass| geometric_mean(ratios.iter().map(|ratios| ratios[pass]))).collect();
    with_noise(geometric_mean(timings.iter().map(|timing| timing.speed_up(contender))), &by_pass)
}

/// The speed-up of `contender` in one case, with its noise.
pub fn verdict(timing: &Timing, contender: Contender) -> String {
    with_noise(timing.speed_up(contender), &timing.ratios(contender))
}

fn with_noise(speed_up: f64, ratios: &[f64]) -> String {
    format!("{speed_up:.2}× ±{:.0}%", 100.0 * spread(ratios))
}

/// A table whose first column is text and whose others are numbers.
pub struct Table {
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A table with these headings and no rows.
    pub fn new(headings: impl IntoIterator<Item = impl ToString>) -> Self {
        let mut table = Self { rows: Vec::new() };
        table.row(headings);
        table
    }

    /// A row for each of `timings`, with each contender's time and speed-up.
    pub fn of_timings<'a>(timings: impl IntoIterator<Item = &'a Timing>) -> Self {
        let timings: Vec<_> = timings.into_iter().collect();
        let contenders: BTreeSet<_> = timings.iter().flat_map(|timing| timing.contenders()).collect();
        // C has no speed-up over itself.
        let columns = |contender| if contender == Contender::Stock { 1 } else { 2 };
        let headings = |&contender: &Contender| {
            [format!("{}, ns", contender.heading()), "Speed-up".to_owned()].into_iter().take(columns(contender))
        };
        let mut table = Self::new(["Case".to_owned()].into_iter().chain(contenders.iter().flat_map(headings)));
        for timing in timings {
            let cells = |&contender: &Contender| {
                let figures = || [number(timing.nanoseconds(contender), 1), verdict(timing, contender)];
                let timed = timing.samples.contains_key(&contender);
                timed.then(figures).unwrap_or_default().into_iter().take(columns(contender))
            };
            table.row([timing.name.clone()].into_iter().chain(contenders.iter().flat_map(cells)));
        }
        table
    }

    /// Appends a row. Missing cells stay empty, and cells without a heading are dropped.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl ToString>) {
        self.rows.push(cells.into_iter().map(|cell| cell.to_string()).collect());
    }
}

impl fmt::Display for Table {
    /// A table with headings alone shows nothing.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rows.len() == 1 {
            return Ok(());
        }
        let width = |column: usize| {
            let cells = self.rows.iter().filter_map(|row| row.get(column));
            cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..self.rows[0].len()).map(width).collect();
        for (index, row) in self.rows.iter().enumerate() {
            for (column, &width) in widths.iter().enumerate() {
                let cell = row.get(column).map_or("", String::as_str);
                match column == 0 {
                    true => write!(f, "| {cell:<width$} ")?,
                    false => write!(f, "| {cell:>width$} ")?,
                }
            }
            writeln!(f, "|")?;
            if index == 0 {
                for (column, &width) in widths.iter().enumerate() {
                    let end = if column == 0 { '-' } else { ':' };
                    write!(f, "|-{}{end}", "-".repeat(width))?;
                }
                writeln!(f, "|")?;
            }
        }
        Ok(())
    }
}

/// `value` with `decimals`.
pub fn number(value: f64, decimals: usize) -> String {
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_characters() {
        let mut table = Table::new(["Case", "Gain"]);
        assert_eq!(table.to_string(), "");
        table.row(["a", "12.5×"]);
        table.row(["b"]);
        assert_eq!(table.to_string(), "| Case |  Gain |\n|------|------:|\n| a    | 12.5× |\n| b    |       |\n");
    }
}
