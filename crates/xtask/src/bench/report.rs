//! What a section found. Tables are Markdown, aligned so that a terminal shows them well too.

use std::fmt;

use crate::bench::timing::Timing;

/// One section's results. With no text, no case was selected.
#[derive(Default)]
pub struct Report {
    /// Markdown.
    pub text: String,
    pub targets: Vec<Target>,
    /// An SVG picture.
    pub chart: Option<String>,
}

impl Report {
    pub fn new(text: impl ToString, targets: Vec<Target>) -> Self {
        Self { text: text.to_string(), targets, chart: None }
    }
}

/// A figure beside the goal that the project has set for it.
pub struct Target {
    what: String,
    figure: String,
    goal: String,
    outcome: &'static str,
}

impl Target {
    pub fn new(what: impl ToString, figure: impl ToString, goal: impl ToString, met: bool) -> Self {
        Self {
            what: what.to_string(),
            figure: figure.to_string(),
            goal: goal.to_string(),
            outcome: if met { "yes" } else { "**no**" },
        }
    }

    /// The smallest speed-up among named timings, which should reach `goal`.
    pub(crate) fn least_speed_up<'a, N: fmt::Display>(
        what: &str,
        timings: impl IntoIterator<Item = (N, &'a Timing)>,
        goal: f64,
    ) -> Option<Self> {
        let timings: Vec<_> = timings.into_iter().collect();
        let (name, least) = timings.iter().min_by(|a, b| a.1.speed_up().total_cmp(&b.1.speed_up()))?;
        let figure = format!("{:.2}× ({name})", least.speed_up());
        let mut target = Self::new(what, figure, format!("≥ {goal}×"), least.speed_up() >= goal);
        let close = |timing: &Timing| timing.speed_up() * (1.0 + timing.noise()) >= goal;
        if least.speed_up() < goal && timings.iter().all(|(_, timing)| close(timing)) {
            target.outcome = "within noise";
        }
        Some(target)
    }
}

/// The targets of all `reports` in one table.
pub fn summary<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Table {
    let mut table = Table::new(["Measure", "Result", "Goal", "Met"]).text_columns(4);
    for target in reports.into_iter().flat_map(|report| &report.targets) {
        table.row([&target.what, &target.figure, &target.goal, target.outcome]);
    }
    table
}

/// A table whose first column is text and whose others are numbers.
pub struct Table {
    rows: Vec<Vec<String>>,
    text_columns: usize,
}

impl Table {
    pub fn new(headings: impl IntoIterator<Item = impl ToString>) -> Self {
        let mut table = Self { rows: Vec::new(), text_columns: 1 };
        table.row(headings);
        table
    }

    /// Aligns the first `count` columns to the left.
    pub fn text_columns(self, count: usize) -> Self {
        Self { text_columns: count, ..self }
    }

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

/// `value` with `decimals`, or nothing for NaN.
pub fn number(value: f64, decimals: usize) -> String {
    match value.is_nan() {
        true => String::new(),
        false => format!("{value:.decimals$}"),
    }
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
