// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The report on the two providers.

use std::fmt::{self, Display, Formatter};

use super::text::{Text, findings, row, table};
use crate::gather::compare::facts::{Comparison, Figure, Grade, Machine, Measure, Outcome, Provider, Rival};
use crate::gather::compare::noise::Difference;
use crate::gather::peer::facts::Side;
use crate::words::{count, name};

impl Display for Text<'_, Comparison> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let facts = &self.report.facts;
        for side in Side::BOTH {
            let host = if side == Side::Local || facts.through_command {
                machine(&facts.hosts[side])
            } else {
                "this host too".into()
            };
            row(f, if side == Side::Local { "Local end" } else { "Remote end" }, host)?;
            for (label, rival) in [("  Stock", Rival::Stock), ("  Ours", Rival::Ours)] {
                row(f, label, facts.providers[rival].as_ref().map_or("none".into(), |ends| provider(&ends[side])))?;
            }
        }

        let is_notable = |outcome: &Outcome| self.verbose || matches!(outcome.result, Grade::Failed | Grade::Lacking);
        let checks =
            facts.checks.iter().filter(|check| Rival::BOTH.iter().any(|&rival| is_notable(&check.outcomes[rival])));
        let mut checks = checks
            .map(|check| [check.name.clone(), cell(&check.outcomes.stock), cell(&check.outcomes.ours)])
            .peekable();
        if checks.peek().is_some() {
            writeln!(f)?;
            table(f, ["Correct?", "Stock", "Ours"], checks)?;
        }
        if !facts.speed.is_empty() {
            writeln!(f)?;
            let header = ["Faster?", "To a doorbell", "Stock", "Ours", "Speed-up", "Noise", "Difference"];
            table(f, header, facts.speed.iter().map(figure))?;
        }
        if !facts.experiments.is_empty() {
            writeln!(f)?;
            let rows = facts.experiments.iter().map(|it| {
                let device =
                    it.device.clone().or_else(|| Some(format!("({})", it.obstacle.as_ref()?))).unwrap_or_default();
                [it.question.into(), it.model.into(), if it.differs() { device + "  DIFFERS" } else { device }]
            });
            table(f, ["What is this device?", "efa-sim's guess", "The device"], rows)?;
        }
        writeln!(f)?;
        findings(f, &self.report.findings)?;
        summary(f, facts)?;
        let verdict = match (self.report.healthy, facts.control) {
            (Some(true), false) => "libefa-rs did all that the stock provider did.",
            (Some(false), false) => "Do not switch: libefa-rs did not do all that the stock provider did.",
            (Some(true), true) => "This was a control: the stock provider did the same in both places.",
            (Some(false), true) => "This was a control, and the stock provider did not do the same in both places.",
            (None, _) => "Cannot tell.",
        };
        let caveat = if facts.only.is_some() { " That is of the checks that --only chose." } else { "" };
        row(f, "Verdict", format!("{verdict}{caveat}"))
    }
}

fn summary(f: &mut Formatter<'_>, facts: &Comparison) -> fmt::Result {
    let tally = Rival::BOTH.map(|rival| {
        let outcomes = || facts.checks.iter().map(|check| &check.outcomes[rival]);
        let with = |grade| outcomes().filter(|outcome| outcome.result == grade).count() as u64;
        let transfers = count(outcomes().map(|outcome| outcome.transfers).sum(), "transfer");
        format!(
            "{} passed {} ({transfers}) and failed {}",
            name(rival),
            count(with(Grade::Passed), "check"),
            with(Grade::Failed)
        )
    });
    row(f, "Correct?", format!("Of {}, {}.", facts.checks.len(), tally.join("; ")))?;

    let with = |difference| facts.speed.iter().filter(|figure| figure.speedup.difference == difference).count();
    let [faster, slower, same] = [Difference::Faster, Difference::Slower, Difference::None].map(with);
    match facts.speed.len() {
        0 => row(f, "Faster?", "Not measured.")?,
        all => row(
            f,
            "Faster?",
            format!("Of {all} figures, ours is faster in {faster}, slower in {slower} and no different in {same}."),
        )?,
    }

    let answered = facts.experiments.iter().filter(|experiment| experiment.device.is_some()).count();
    let differing = facts.experiments.iter().filter(|experiment| experiment.differs()).count();
    let mut device = match &facts.profile {
        None => "Not studied.".to_owned(),
        Some(profile) => {
            let (keys, unread) = (profile.0.len(), profile.unread().collect::<Vec<_>>().join(", "));
            format!(
                "{differing} of {answered} answers differ from efa-sim's. Of a profile's {keys} keys, all were read but {unread}."
            )
        }
    };
    if Side::BOTH.iter().any(|&side| facts.hosts[side].simulated) {
        device += " It is simulated, so none of this is evidence about EFA.";
    }
    row(f, "The device", device)
}

fn machine(host: &Machine) -> String {
    let parts = [
        host.instance_type.clone(),
        host.processor.clone(),
        Some(format!("Linux {}", host.kernel)),
        host.driver.as_ref().map(|version| format!("driver {version}")),
        Some(format!("part {:#x}, firmware {}", host.pci_device_id, host.firmware)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn provider(provider: &Provider) -> String {
    let [version, libibverbs] =
        [&provider.version, &provider.libibverbs].map(|it| it.as_deref().unwrap_or("(unknown)"));
    format!("{} {version} served the device, under libibverbs {libibverbs}", name(provider.implementation))
}

fn cell(outcome: &Outcome) -> String {
    match outcome.result {
        Grade::Passed => "passed".into(),
        Grade::Failed => "FAILED".into(),
        Grade::Lacking => outcome.detail.clone(),
        Grade::NotRun => "not run".into(),
    }
}

fn figure(Figure { measure, batch, nanoseconds, speedup }: &Figure) -> [String; 7] {
    let [stock, ours] = Rival::BOTH.map(|rival| match measure {
        Measure::RoundTrip => format!("{:.2} us", nanoseconds[rival] / 1000.0),
        Measure::MessageRate => format!("{:.1} k/s", 1e6 / nanoseconds[rival]),
        Measure::ProcessorTime => format!("{:.0} ns", nanoseconds[rival]),
    });
    let (ratio, noise) = (format!("{:.3}", speedup.median), format!("{:.3} to {:.3}", speedup.low, speedup.high));
    [name(measure).replace('-', " "), batch.to_string(), stock, ours, ratio, noise, name(speedup.difference)]
}
