// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The report on the traffic between many hosts.

use std::fmt::{self, Display, Formatter};

use super::peer::figures;
use super::text::{Text, findings, row, table};
use crate::gather::fleet::survey::{Fleet, Neighbours};
use crate::gather::host::Verdict;
use crate::gather::peer::facts::{Direction, Side};
use crate::words::{Rate, Time, count, name};

impl Display for Text<'_, Fleet> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Fleet { hosts, links, pairs, .. } = &self.report.facts;
        findings(f, &self.report.findings)?;
        let nics: usize = hosts.iter().flat_map(|member| &member.description).map(|host| host.devices.len()).sum();
        let answered = hosts.iter().filter(|member| member.error.is_none()).count();
        row(f, "Hosts", format!("{answered} of {} answered, with {}", hosts.len(), count(nics as u64, "usable NIC")))?;
        let sound = links.tested.iter().filter(|link| link.failure.is_none()).count();
        row(f, "Links", format!("{sound} of {} carried a message each way", links.tested.len()))?;
        let passed = pairs.iter().filter(|neighbours| neighbours.pair.result == Verdict::Passed).count();
        row(f, "Data", format!("{passed} of {} of neighbouring NICs passed", count(pairs.len() as u64, "pair")))?;
        range(f, "Round trip", pairs, |from| from.round_trip_us, |time| Time(time).to_string())?;
        range(f, "Bandwidth", pairs, |from| Some(from.bytes_per_second? as f64), |rate| Rate(rate as u64).to_string())?;
        writeln!(f)?;
        if self.verbose {
            let header = ["From", "To", "Result", "Round trip out", "in", "Bandwidth out", "in"];
            table(f, header, pairs.iter().map(cells))?;
            writeln!(f)?;
        }
        self.verdict(f)
    }
}

/// Writes the least, the median and the greatest of one figure.
fn range(
    f: &mut Formatter<'_>,
    label: &str,
    pairs: &[Neighbours],
    figure: fn(&Direction) -> Option<f64>,
    show: fn(f64) -> String,
) -> fmt::Result {
    let directions = pairs.iter().flat_map(|neighbours| Side::BOTH.map(|side| &neighbours.pair.from[side]));
    let mut all: Vec<_> = directions.filter_map(figure).collect();
    all.sort_by(f64::total_cmp);
    match all[..] {
        [least, .., most] => {
            row(f, label, format!("{} to {}, median {}", show(least), show(most), show(all[all.len() / 2])))
        }
        _ => Ok(()),
    }
}

fn cells(Neighbours { hosts, pair, .. }: &Neighbours) -> [String; 7] {
    let [from, to] = Side::BOTH.map(|side| format!("{} {}", hosts[side], pair.nics[side]));
    let [trip_out, trip_in, rate_out, rate_in] = figures(pair);
    [from, to, name(pair.result), trip_out, trip_in, rate_out, rate_in]
}
