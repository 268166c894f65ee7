// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Whether libefa-rs did all that the stock provider did.

use serde_json::json;

use super::finding::{Finding, Id, Report};
use crate::gather::compare::facts::{Check, Comparison, Grade, Provider, Rival, Rivals};
use crate::gather::compare::noise::Difference;
use crate::gather::peer::facts::Side;
use crate::words::{count, name};

const KEEP_STOCK: &str = "Stay on the stock provider, and send the files of --report to the makers of libefa-rs.";
/// Ours may lose datagrams this many times as often as the stock provider, and the network still be the likely cause.
const LOSS_RATIO: u64 = 3;

/// Judges a comparison. Speed and the experiments decide nothing.
pub fn judge(facts: Comparison) -> Report<Comparison> {
    let mut findings: Vec<_> = facts.checks.iter().filter_map(of_check).collect();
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

fn of_check(check: &Check) -> Option<Finding> {
    let Check { name, outcomes: Rivals { stock, ours } } = check;
    let worse =
        |how: String| Finding::problem(Id::ProviderWorse, format!("{name} {how}"), KEEP_STOCK).with_log(&ours.log);
    Some(match (stock.result, ours.result) {
        (Grade::Failed, Grade::Failed) => {
            let summary = format!("{name} fails on both. Stock: {}. Ours: {}", stock.detail, ours.detail);
            let fix = "The device or the network is the likely cause: run `efa-doctor` and `efa-doctor peer`.";
            Finding::warning(Id::CannotTell, summary, fix).with_log(&[&stock.log[..], &ours.log].concat())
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
