// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The report on the traffic between two hosts.

use std::fmt::{self, Display, Formatter};

use super::text::{Text, row, table};
use crate::gather::host::Verdict;
use crate::gather::peer::facts::{Direction, Pair, Peers, Side};
use crate::judge::finding::{Finding, Id};
use crate::words::{Rate, Time, count, name};

/// A longer table is cut short, unless `--verbose` is given.
const MOST_ROWS: usize = 32;

impl Display for Text<'_, Peers> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Peers { hosts, pairs, .. } = &self.report.facts;
        for (label, host) in [("Local host", &hosts.local), ("Remote host", &hosts.remote)] {
            row(
                f,
                label,
                format!("{}, {}, efa-doctor {}", host.name, count(host.devices.len() as u64, "NIC"), host.version),
            )?;
        }
        if !pairs.is_empty() {
            // Failures come first in a table that is cut short. The pairs after them take in each NIC early.
            let mut shown: Vec<_> = pairs.iter().collect();
            if !self.verbose && pairs.len() > MOST_ROWS {
                shown.sort_by_key(|pair| pair.result != Verdict::Failed);
                shown.truncate(MOST_ROWS);
            }
            writeln!(f)?;
            let header = ["Local", "Remote", "Result", "Round trip out", "in", "Bandwidth out", "in", ""];
            table(f, header, shown.iter().map(|pair| cells(pair, &self.report.findings)))?;
            if shown.len() < pairs.len() {
                let with = |result| pairs.iter().filter(|pair| pair.result == result).count();
                let (passed, failed, skipped) = (with(Verdict::Passed), with(Verdict::Failed), with(Verdict::Skipped));
                writeln!(
                    f,
                    "In all, {passed} pairs passed, {failed} failed and {skipped} were skipped; --verbose lists them."
                )?;
            }
        }
        self.ending(f)
    }
}

/// A pair's round trip out and in, and its bandwidth out and in.
pub fn figures(pair: &Pair) -> [String; 4] {
    let both =
        |cell: fn(&Direction) -> Option<String>| Side::BOTH.map(|side| cell(&pair.from[side]).unwrap_or("-".into()));
    let [trip_out, trip_in] = both(|direction| Some(Time(direction.round_trip_us?).to_string()));
    let [rate_out, rate_in] = both(|direction| Some(Rate(direction.bytes_per_second?).to_string()));
    [trip_out, trip_in, rate_out, rate_in]
}

fn cells(pair: &Pair, findings: &[Finding]) -> [String; 8] {
    let [trip_out, trip_in, rate_out, rate_in] = figures(pair);
    let is_slow = |&side: &Side| {
        let is_about_it =
            |finding: &Finding| finding.host == Some(name(side)) && finding.device.as_ref() == Some(&pair.nics[side]);
        findings.iter().any(|finding| finding.id == Id::SlowNic && is_about_it(finding))
    };
    let slow = Side::BOTH.into_iter().filter(is_slow).map(|side| format!("{} NIC is SLOW", name(side)));
    let skipped = pair.from.local.tests.iter().filter(|test| test.result == Verdict::Skipped);
    let notes: Vec<_> = slow.chain(skipped.map(|test| format!("no {}", name(test.name)))).collect();
    let result = if pair.result == Verdict::Failed { "FAILED".to_owned() } else { name(pair.result) };
    [pair.nics.local.clone(), pair.nics.remote.clone(), result, trip_out, trip_in, rate_out, rate_in, notes.join(", ")]
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;
    use crate::gather::device::{Description, Limits};
    use crate::gather::memlock::Memlock;
    use crate::gather::peer::facts::{Both, Nic, PeerHost};
    use crate::judge;

    fn host(nics: &[&str], gid: Ipv6Addr) -> PeerHost {
        let nic = |&name: &&str| Nic {
            name: name.to_owned(),
            pci_device_id: None,
            attributes: Description {
                firmware: String::new(),
                gid,
                limits: Limits::default(),
                capabilities: Vec::new(),
                counters: None,
            },
        };
        let (devices, memlock) = (nics.iter().map(nic).collect(), Memlock::read());
        PeerHost {
            name: String::new(),
            instance_type: None,
            version: String::new(),
            memlock,
            devices,
            unusable: Vec::new(),
        }
    }

    /// The report on one local NIC and two remote ones, of which `odd` has these figures each way.
    fn report(round_trip_us: f64, bytes_per_second: u64) -> String {
        let hosts = Both {
            local: host(&["near"], Ipv6Addr::LOCALHOST),
            remote: host(&["usual", "odd"], Ipv6Addr::UNSPECIFIED),
        };
        let pair = |(remote, (time, rate))| Pair {
            result: Verdict::Passed,
            from: Both::from_fn(|_| Direction {
                round_trip_us: Some(time),
                bytes_per_second: Some(rate),
                ..Direction::default()
            }),
            ..Pair::untested(Both { local: &hosts.local.devices[0], remote })
        };
        let figures = [(10.0, 1_000_000), (round_trip_us, bytes_per_second)];
        let pairs = hosts.remote.devices.iter().zip(figures).map(pair).collect();
        Text { report: &judge::peer::judge(Peers { hosts, pairs, interruption: None }), verbose: false }.to_string()
    }

    #[test]
    fn only_a_nic_that_is_over_three_times_slower_is_marked() {
        assert!(!report(29.0, 340_000).contains("SLOW"));
        for text in [report(31.0, 1_000_000), report(10.0, 330_000)] {
            let marked: Vec<_> = text.lines().filter(|line| line.contains("SLOW")).collect();
            assert!(
                matches!(marked[..], [line] if line.contains("odd") && line.ends_with("remote NIC is SLOW")),
                "{text}"
            );
            assert!(
                text.contains("odd: this remote NIC is far slower") && text.ends_with("No problems found.\n"),
                "{text}"
            );
        }
    }
}
