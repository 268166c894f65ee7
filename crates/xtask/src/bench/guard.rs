// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Guards the data path's instruction counts against a recorded baseline. It never looks at a time.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use testbed::{Missing, root};

use crate::bench::cases::{Case, Set};
use crate::bench::statistics::geometric_mean;
use crate::bench::{Bench, Contender};

/// Compilers differ by a few instructions in any one case, but little on the mean.
const CASE_GROWTH: f64 = 1.15;
const CASE_SLACK: f64 = 3.0;
const MEAN_GROWTH: f64 = 1.06;
const UPDATE_COMMAND: &str = "cargo xtask bench --update-baseline";

/// Instructions per operation, by case.
type Counts = BTreeMap<String, f64>;

fn baseline_path() -> PathBuf {
    root().join(format!("crates/xtask/bench/baseline-{}.txt", env::consts::ARCH))
}

/// The cases of `time` but for whole messages, which only combine others, and the plain polls again on a CQ with two rings.
fn guarded_cases() -> Vec<Case> {
    let polls = Case::all(2).filter(Case::is_plain_poll).map(|case| Case { qps: 2, ..case });
    Case::all(1).filter(|case| !case.is_in(&[Set::Message])).chain(polls).collect()
}

fn name_of(case: &Case) -> String {
    format!("{case}/subcq{}", case.device.sub_cqs)
}

fn measure() -> Result<Counts> {
    let cases = guarded_cases();
    let jobs: Vec<_> = cases.iter().map(Case::job).collect();
    let counts = Bench::new(false, &[])?.count(&jobs, Contender::Ours)?;
    Ok(cases.iter().map(name_of).zip(counts.iter().map(|count| count.total)).collect())
}

/// Records today's counts as the baseline.
pub fn update_baseline() -> Result<()> {
    let mut text = format!("# Instructions per operation. Written by `{UPDATE_COMMAND}`.\n");
    text.extend(measure()?.iter().map(|(name, count)| format!("{name} {count:.1}\n")));
    fs::write(baseline_path(), text)?;
    eprintln!("Wrote {}", baseline_path().display());
    Ok(())
}

/// Fails if a case, or the mean of either set, has grown by more than a change of compiler explains.
pub fn check() -> Result<()> {
    let path = baseline_path();
    ensure!(path.exists(), Missing(format!("no {}: run `{UPDATE_COMMAND}`", path.display())));
    let baseline = parse(&fs::read_to_string(&path)?)?;
    let counts = measure()?;
    let advice = || format!("if this is meant, run `{UPDATE_COMMAND}`");
    compare_cases(&baseline, &counts).with_context(advice)?;
    for (set_name, sets) in [("client", Set::CLIENT), ("plain", Set::PLAIN)] {
        let names: Vec<_> = guarded_cases().iter().filter(|case| case.is_in(sets)).map(name_of).collect();
        let mean =
            compare_mean(&baseline, &counts, &names).context(format!("the {set_name} cases")).with_context(advice)?;
        eprintln!("{} {set_name} cases take {:.1}% of the baseline's instructions", names.len(), 100.0 * mean);
        if mean < 1.0 / MEAN_GROWTH {
            eprintln!("To guard this gain, run `{UPDATE_COMMAND}`");
        }
    }
    Ok(())
}

fn parse(text: &str) -> Result<Counts> {
    let entry = |line: &str| {
        let (name, count) = line.split_once(' ')?;
        Some((name.to_owned(), count.parse().ok().filter(|&count: &f64| count > 0.0)?))
    };
    text.lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| entry(line).with_context(|| format!("bad line in the baseline: `{line}`")))
        .collect()
}

fn compare_cases(baseline: &Counts, counts: &Counts) -> Result<()> {
    ensure!(baseline.keys().eq(counts.keys()), "the baseline lists other cases than the benchmark");
    let faults: Vec<String> = counts
        .iter()
        .filter(|&(name, &count)| count > baseline[name] * CASE_GROWTH + CASE_SLACK)
        .map(|(name, count)| format!("{name}: {:.1} -> {count:.1}", baseline[name]))
        .collect();
    ensure!(faults.is_empty(), "instruction counts have grown:\n{}", faults.join("\n"));
    Ok(())
}

/// The geometric mean of the growth of the cases in `names`, if it is acceptable.
fn compare_mean(baseline: &Counts, counts: &Counts, names: &[String]) -> Result<f64> {
    let mean = geometric_mean(names.iter().map(|name| counts[name] / baseline[name]));
    ensure!(mean <= MEAN_GROWTH, "instruction counts have grown, in the geometric mean: {:+.1}%", 100.0 * (mean - 1.0));
    Ok(mean)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(first: f64, rest: f64) -> Counts {
        (0..20).map(|i| (format!("case{i}"), if i == 0 { first } else { rest })).collect()
    }

    fn compare(baseline: &Counts, counts: &Counts) -> Result<f64> {
        compare_cases(baseline, counts)?;
        compare_mean(baseline, counts, &Vec::from_iter(counts.keys().cloned()))
    }

    #[test]
    fn small_changes_and_gains_pass() {
        assert!(compare(&counts(100.0, 100.0), &counts(115.0, 104.0)).is_ok());
        assert!(compare(&counts(100.0, 100.0), &counts(10.0, 50.0)).is_ok());
    }

    #[test]
    fn one_large_or_many_small_regressions_fail() {
        let fault = |now| compare(&counts(100.0, 100.0), &now).unwrap_err().to_string();
        assert!(fault(counts(120.0, 100.0)).contains("case0: 100.0 -> 120.0"));
        assert!(fault(counts(108.0, 108.0)).contains("geometric mean: +8.0%"));
        assert!(fault(Counts::new()).contains("other cases"));
    }

    #[test]
    fn a_damaged_baseline_is_refused() {
        assert_eq!(parse("# note\na 1.5\n").unwrap()["a"], 1.5);
        for text in ["a", "a b", "a 0", "a NaN"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
