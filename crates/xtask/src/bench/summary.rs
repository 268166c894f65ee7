// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The table that ends a run: each section's findings, and the worst case of all.

use std::collections::{BTreeMap, BTreeSet};

use super::report::verdict;
use super::timing::Timing;
use super::{Contender, Finding, Report, Table};

/// The findings of all `reports` and the worst case, with a column for each contender that is `shown`.
pub fn table(reports: &[&Report], shown: impl Fn(Contender) -> bool) -> Table {
    let worst = worst_case(reports);
    let findings: Vec<&Finding> = reports.iter().flat_map(|report| &report.findings).chain(&worst).collect();
    let mut contenders: BTreeSet<_> = findings.iter().flat_map(|finding| finding.figures.keys().copied()).collect();
    contenders.retain(|&contender| shown(contender));

    let headings = contenders.iter().map(|contender| contender.heading());
    let mut table = Table::new(["Measure (cases)"].into_iter().chain(headings));
    for finding in findings {
        let figures = contenders.iter().map(|contender| finding.figures.get(contender).map_or("", String::as_str));
        table.row([finding.what.as_str()].into_iter().chain(figures));
    }
    table
}

/// The cases that `contender` ran in any section, from its least speed-up to its greatest.
pub fn worst_first<'a>(reports: &[&'a Report], contender: Contender) -> Vec<&'a Timing> {
    let mut timings: Vec<_> = reports.iter().flat_map(|report| &report.timings).collect();
    timings.retain(|timing| timing.samples.contains_key(&contender));
    timings.sort_by(|a, b| a.speed_up(contender).total_cmp(&b.speed_up(contender)));
    timings
}

/// The least speed-up of each build of this provider. The two may be of different cases, and the row names ours.
fn worst_case(reports: &[&Report]) -> Option<Finding> {
    let ours = worst_first(reports, Contender::Ours);
    let what = format!("The worst case of all {}, `{}`", ours.len(), ours.first()?.name);
    let mut figures = BTreeMap::from([(Contender::Ours, verdict(ours[0], Contender::Ours))]);
    if let Some(worst) = worst_first(reports, Contender::Other).first() {
        figures.insert(Contender::Other, format!("{} in `{}`", verdict(worst, Contender::Other), worst.name));
    }
    Some(Finding { what, figures })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timing(name: &str, ours: f64, other: f64) -> Timing {
        let times = [(Contender::Stock, 40.0), (Contender::Ours, ours), (Contender::Other, other)];
        Timing { name: name.to_owned(), samples: times.map(|(contender, ns)| (contender, vec![ns; 3])).into() }
    }

    #[test]
    fn the_worst_case_comes_from_any_section_and_each_build_has_its_own() {
        let warm = Report::timed(vec![timing("a", 20.0, 80.0), timing("b", 5.0, 20.0)]).with_mean("Warm", |_| true);
        let cold = Report::timed(vec![timing("c", 50.0, 40.0)]);
        let text = table(&[&warm, &cold], |_| true).to_string();
        let rows: Vec<_> = text.lines().skip(2).map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect();
        let expected = [
            "| Warm (2) | 40 ns | 4.00× ±0% | 1.00× ±0% |",
            "| The worst case of all 3, `c` | | 0.80× ±0% | 0.50× ±0% in `a` |",
        ];
        assert_eq!(rows, expected);
    }
}
