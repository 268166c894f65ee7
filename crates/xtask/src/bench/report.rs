// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a section found. Tables are Markdown, aligned so that a terminal shows them well too.

use std::fmt;

use crate::bench::timing::Timing;

/// One section's results. If the text is empty, the filters selected no case.
#[derive(Default)]
pub struct Report {
    /// The full tables, in Markdown.
    pub text: String,
    /// The figures for the summary.
    pub findings: Vec<Finding>,
    /// The sentences that open the summary.
    pub headline: Option<String>,
    /// An SVG picture for the summary.
    pub chart: Option<String>,
}

impl Report {
    /// A report with no headline and no chart.
    pub fn new(text: impl ToString, findings: impl IntoIterator<Item = Finding>) -> Self {
        Self { text: text.to_string(), findings: findings.into_iter().collect(), ..Self::default() }
    }

    /// Appends `table` under a heading, unless it has no rows.
    pub fn add_table(&mut self, heading: &str, table: &Table) {
        let table = table.to_string();
        if !table.is_empty() {
            let gap = if self.text.is_empty() { "" } else { "\n" };
            self.text += &format!("{gap}### {heading}\n\n{table}");
        }
    }
}

/// A row of the summary.
pub struct Finding {
    /// What was measured.
    pub what: String,
    /// The result, with its unit.
    pub figure: String,
}

impl Finding {
    /// A row that gives `figure` for `what`.
    pub fn new(what: impl ToString, figure: impl ToString) -> Self {
        Self { what: what.to_string(), figure: figure.to_string() }
    }

    /// The smallest speed-up among named timings, if there are any.
    pub(super) fn least_speed_up<'a>(
        what: &str,
        timings: impl IntoIterator<Item = (impl fmt::Display, &'a Timing)>,
    ) -> Option<Self> {
        let (name, least) = timings.into_iter().min_by(|a, b| a.1.speed_up().total_cmp(&b.1.speed_up()))?;
        Some(Self::new(what, format!("{} (`{name}`)", least.verdict())))
    }
}

/// A table whose first column is text and whose others are numbers.
pub struct Table {
    rows: Vec<Vec<String>>,
    text_columns: usize,
}

impl Table {
    /// A table with these headings and no rows.
    pub fn new(headings: impl IntoIterator<Item = impl ToString>) -> Self {
        let mut table = Self { rows: Vec::new(), text_columns: 1 };
        table.row(headings);
        table
    }

    /// Aligns the first `count` columns to the left.
    pub fn text_columns(self, count: usize) -> Self {
        Self { text_columns: count, ..self }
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
                match column < self.text_columns {
                    true => write!(f, "| {cell:<width$} ")?,
                    false => write!(f, "| {cell:>width$} ")?,
                }
            }
            writeln!(f, "|")?;
            if index == 0 {
                for (column, &width) in widths.iter().enumerate() {
                    let end = if column < self.text_columns { '-' } else { ':' };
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
