// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Whether libefa-rs did all that the stock provider did.

use serde_json::json;

use super::finding::{Finding, Id, Report};
use crate::gather::compare::facts::{Check, Comparison, Grade, Provider, Rival, Rivals};
use crate::gather::compare::noise::Difference;
use crate::gather::peer::facts::Side;
use crate::words::{count, name};

const KEEP_STOCK: &str = "Stay on the stock provider, and send the files of --report to the makers of libefa-rs.";
const CHECK_HOST: &str = "The host or the network is the likely cause: run `efa-doctor` and `efa-doctor peer`.";
/// Ours may lose datagrams this many times as often as the stock provider, and the network still be the likely cause.
const LOSS_RATIO: u64 = 3;

/// Judges a comparison. Speed and the experiments decide nothing.
pub fn judge(facts: Comparison) -> Report<Comparison> {
    let mut findings = of_checks(&facts.checks);
    if let Rivals { stock: Some(stock), ours: Some(ours) } = &facts.providers {
        let shortfalls = Side::BOTH.into_iter().flat_map(|side| shortfalls(&stock[side], &ours[side]));
        findings.extend(shortfalls.map(|summary| Finding::problem(Id::ProviderWorse, summary, KEEP_STOCK)));
    }
    for figure in facts.speed.iter().filter(|figure| figure.speedup.difference == Difference::Slower) {
        let (measure, percent) = (name(figure.measure), 100.0 * (1.0 / figure.speedup.median - 1.0));
        let summary = format!("{measure}, with {} to a doorbell, takes {percent:.1}% longer on ours", figure.batch);
        findings.push(Finding::warning(Id::ProviderSlower, summary, "Time your own job on both before you switch."));
    }
    let [stock, ours] = Rival::BOTH.map(|rival| facts.checks.iter().map(|it| it.outcomes[rival].losses).sum::<u64>());
    if ours > LOSS_RATIO * stock {
        let summary =
            format!("a datagram was lost {} on ours, and {} on stock", count(ours, "time"), count(stock, "time"));
        let fix = "Run `efa-doctor compare --only send-ud --duration 10m`. If only ours loses them, do not switch.";
        findings.push(Finding::warning(Id::CannotTell, summary, fix));
    }
    let is_unfinished =
        facts.checks.iter().any(|check| Rival::BOTH.iter().any(|&rival| check.outcomes[rival].result == Grade::NotRun));
    let fix = "Mend that, and compare again. `efa-doctor` and `efa-doctor peer` may say how.";
    if let Some(trouble) = &facts.interruption {
        let summary = format!("the comparison ended early: {}", trouble.summary);
        findings.push(Finding::warning(Id::CannotTell, summary, fix).with_log(&trouble.log));
    } else if is_unfinished && !findings.iter().any(Finding::is_problem) {
        findings.push(Finding::warning(Id::CannotTell, "after those failures, some checks were not run", fix));
    }
    Report::new(facts, findings)
}

fn of_checks(checks: &[Check]) -> Vec<Finding> {
    let stock_has_failed = checks.iter().any(|check| check.outcomes.stock.result == Grade::Failed);
    checks.iter().filter_map(|check| of_check(check, stock_has_failed)).collect()
}

fn of_check(check: &Check, stock_has_failed: bool) -> Option<Finding> {
    let Check { name, outcomes: Rivals { stock, ours } } = check;
    let worse =
        |how: String| Finding::problem(Id::ProviderWorse, format!("{name} {how}"), KEEP_STOCK).with_log(&ours.log);
    Some(match (stock.result, ours.result) {
        (Grade::Failed, Grade::Failed) => {
            let summary = format!("{name} fails on both. Stock: {}. Ours: {}", stock.detail, ours.detail);
            Finding::warning(Id::CannotTell, summary, CHECK_HOST).with_log(&[&stock.log[..], &ours.log].concat())
        }
        // Whatever made the stock provider fail elsewhere might have done so here.
        (Grade::Lacking | Grade::NotRun, Grade::Failed) if stock_has_failed => {
            let summary = format!("{name} fails on ours, and was not run on stock: {}", ours.detail);
            Finding::warning(Id::CannotTell, summary, CHECK_HOST).with_log(&ours.log)
        }
        (_, Grade::Failed) => worse(format!("fails on ours: {}", ours.detail)),
        (Grade::Passed, Grade::Lacking) => worse(format!("runs only on stock: ours has {}", ours.detail)),
        _ if check.ends_differently() => {
            worse(format!("ends differently. Stock: {}. Ours: {}", stock.detail, ours.detail))
        }
        (Grade::Failed, _) => {
            let summary = format!("{name} fails on stock: {}", stock.detail);
            let fix = "Compare again. If it comes and goes, the device or the network is the cause.";
            Finding::warning(Id::StockFailed, summary, fix).with_log(&stock.log)
        }
        _ => return None,
    })
}

/// Each capability that only the stock provider reports, and each limit that it reports higher.
fn shortfalls(stock: &Provider, ours: &Provider) -> Vec<String> {
    let lost = stock.capabilities.iter().filter(|capability| !ours.capabilities.contains(capability));
    let mut found: Vec<_> = lost.map(|capability| format!("only stock reports {}", name(capability))).collect();
    if stock.counters.as_ref().zip(ours.counters.as_ref()).is_some_and(|(stock, ours)| stock != ours) {
        found.push("the two report other limits for counters, or other things to count".to_owned());
    }
    let [stock, ours] = [stock, ours].map(|provider| {
        let mut limits = json!(provider.limits);
        limits["narrow_inline_bytes"] = provider.narrow_inline_bytes.into();
        limits
    });
    let lower = stock.as_object().into_iter().flatten().filter(|(key, limit)| ours[key].as_u64() < limit.as_u64());
    found.extend(lower.map(|(key, limit)| format!("the limit {key} is {limit} on stock, but {} on ours", ours[key])));
    found
}

#[cfg(test)]
mod tests {
    use super::Grade::{Failed, Lacking, NotRun, Passed};
    use super::*;
    use crate::gather::compare::facts::Outcome;
    use crate::judge::finding::health;

    #[test]
    fn ours_is_not_blamed_for_what_a_bad_host_kept_stock_from_trying() {
        let verdict = |results: &[[Grade; 2]]| {
            let check = |results: &[Grade; 2]| {
                let [stock, ours] = results.map(|result| Outcome { result, ..Outcome::default() });
                Check { name: String::new(), outcomes: Rivals { stock, ours } }
            };
            health(&of_checks(&results.iter().map(check).collect::<Vec<_>>()))
        };
        assert_eq!(verdict(&[[Failed, Failed], [Lacking, Failed], [NotRun, Failed]]), None);
        assert_eq!(verdict(&[[Failed, Failed], [Passed, Failed]]), Some(false));
        assert_eq!(verdict(&[[Passed, Passed], [Lacking, Failed]]), Some(false));
    }
}
