// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Judges the traffic between many hosts.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::advice::{SAME_FEATURES, SLOW_NIC};
use super::blame::{self, Site, first_of_a_kind};
use super::failure;
use super::finding::{Finding, Id, Report};
use super::peer::{FAR_SLOWER, without_nics};
use crate::gather::device::Capability;
use crate::gather::fleet::links::{Link, Place};
use crate::gather::fleet::survey::{Fleet, Member};
use crate::gather::host::Verdict;
use crate::gather::peer::facts::{Direction, PeerHost, Side};
use crate::words::{Rate, Time, count, first_few};

/// Adds the findings to the facts.
pub fn judge(fleet: Fleet) -> Report<Fleet> {
    let sites: Vec<_> = fleet.hosts.iter().map(site).collect();
    let described = || fleet.hosts.iter().filter_map(|member| Some((&*member.host, member.description.as_ref()?)));
    let mut findings: Vec<_> = fleet.out_of_time.map(out_of_time).into_iter().collect();
    findings.extend(lost(fleet.hosts.iter().map(|member| (&*member.host, member.error.as_deref()))));
    let lacking = described().filter_map(|(name, host)| Some(without_nics(&format!("host {name}"), host)?.at(name)));
    findings.extend(first_of_a_kind(lacking.collect()));
    let unopened = fleet.links.unopened.iter().filter_map(|(Place { host, nic }, failure)| {
        let finding = failure::judge(failure, &fleet.hosts[*host].description.as_ref()?.memlock);
        let (host, nic) = (sites[*host].name, sites[*host].nics[*nic]);
        Some(Finding { summary: format!("on NIC {nic} of {host}, {failure}"), ..finding.at(host).on(nic) })
    });
    findings.extend(first_of_a_kind(unopened.collect()));
    findings.extend(blame::judge(&sites, &fleet.links.tested));
    let tested = fleet.pairs.iter().filter(|neighbours| neighbours.pair.result != Verdict::Skipped);
    let transfers = tested.map(|neighbours| Link {
        ends: neighbours.ends,
        failure: neighbours.pair.failures.first().map(|(_, failure)| failure.clone()),
    });
    findings.extend(blame::judge(&sites, &transfers.collect::<Vec<_>>()));
    findings.extend(differences(&described().filter(|(_, host)| !host.devices.is_empty()).collect::<Vec<_>>()));
    findings.extend(slowness(&fleet, &sites));
    Report::new(fleet, findings)
}

fn site(Member { host, description, .. }: &Member) -> Site<'_> {
    let nics = description.iter().flat_map(|host| &host.devices).map(|nic| &*nic.name).collect();
    Site { name: host, instance_type: description.as_ref().and_then(|host| host.instance_type.as_deref()), nics }
}

/// The finding for a run that reached its time limit.
pub fn out_of_time(limit: Duration) -> Finding {
    let summary = format!("the time limit of {limit:?} was reached before all was tested");
    Finding::problem(Id::OutOfTime, summary, "Raise --time-limit, or name fewer hosts or devices.")
}

/// One finding for all the hosts that have an error beside their name.
pub fn lost<'a>(hosts: impl Iterator<Item = (&'a str, Option<&'a str>)>) -> Option<Finding> {
    let lost: Vec<_> = hosts.filter_map(|(name, error)| Some((name, error?))).collect();
    let (&(first, how), names) = (lost.first()?, first_few(lost.iter().map(|(name, _)| name)));
    let summary = match lost.len() {
        1 => format!("host {first} gives no answer: {how}"),
        _ => format!("hosts {names} give no answer. On {first}: {how}"),
    };
    let fix = "Check that the host and the connection are up, then run `efa-doctor` there.";
    Some(Finding::problem(Id::AgentLost, summary, fix).at(first))
}

/// The ways in which some hosts fall short of others.
fn differences(hosts: &[(&str, &PeerHost)]) -> Vec<Finding> {
    let odd_ones = |is_odd: &dyn Fn(&PeerHost) -> bool| {
        let odd: Vec<_> = hosts.iter().filter(|(_, host)| is_odd(host)).map(|&(name, _)| name).collect();
        odd.first().filter(|_| odd.len() < hosts.len()).map(|&first| (first, first_few(&odd)))
    };
    let mut findings = Vec::new();
    for (capability, words, _) in Capability::ALL {
        let make = match capability {
            Capability::RdmaRead | Capability::RdmaWrite => Finding::problem,
            Capability::UnsolicitedWriteReceive => Finding::warning,
            _ => continue,
        };
        if let Some((first, names)) = odd_ones(&|host| host.devices.iter().any(|nic| !nic.attributes.has(capability))) {
            let summary = format!("{words} is lacking on {names}, though the other hosts have it");
            findings.push(make(Id::FeatureMismatch, summary, SAME_FEATURES).at(first));
        }
    }
    let total = |host: &PeerHost| host.devices.len() + host.unusable.len();
    let most = hosts.iter().map(|(_, host)| total(host)).max().unwrap_or(0);
    if let Some((first, names)) = odd_ones(&|host| total(host) < most) {
        let summary = format!("the other hosts have {}, and there are fewer on {names}", count(most as u64, "NIC"));
        findings.push(Finding::warning(Id::DeviceCount, summary, "Run `efa-doctor` there.").at(first));
    }
    let mut owners = HashMap::new();
    let twins =
        hosts.iter().find_map(|&(name, host)| Some((owners.insert(host.devices[0].attributes.gid, name)?, name)));
    findings.extend(twins.map(|(one, other)| {
        let summary = format!("{one} and {other} led to the same NICs, so no path between them was tested");
        Finding::warning(Id::SameHost, summary, "Check the names, and that the command runs on the host that {} names.")
    }));
    findings
}

/// Compares each NIC's best figures, which a slow neighbour does not spoil, with the median of the NICs of its part.
fn slowness(fleet: &Fleet, sites: &[Site]) -> Option<Finding> {
    let part = |place: Place| fleet.hosts[place.host].description.as_ref()?.devices[place.nic].pci_device_id;
    // `speed` gives a figure of which more is better.
    let slow_ones = |speed: fn(&Direction) -> Option<f64>, show: fn(f64) -> String| {
        let mut best = BTreeMap::<Place, f64>::new();
        for neighbours in &fleet.pairs {
            for (side, end) in Side::BOTH.into_iter().zip(neighbours.ends) {
                if let Some(speed) = speed(&neighbours.pair.from[side]) {
                    best.entry(end).and_modify(|known| *known = known.max(speed)).or_insert(speed);
                }
            }
        }
        let mut by_part = BTreeMap::<_, Vec<f64>>::new();
        best.iter().for_each(|(&place, &speed)| by_part.entry(part(place)).or_default().push(speed));
        by_part.values_mut().for_each(|speeds| speeds.sort_by(f64::total_cmp));
        best.into_iter().filter_map(move |(place, own)| {
            let speeds = &by_part[&part(place)];
            let typical = speeds[speeds.len() / 2];
            (own * FAR_SLOWER < typical)
                .then(|| (typical / own, place, format!("{} against {}", show(own), show(typical))))
        })
    };
    let round_trips = slow_ones(|from| Some(from.round_trip_us?.recip()), |speed| Time(speed.recip()).to_string());
    let bandwidths = slow_ones(|from| Some(from.bytes_per_second? as f64), |speed| Rate(speed as u64).to_string());
    let mut slow: Vec<_> = round_trips.chain(bandwidths).collect();
    slow.sort_by(|one, other| other.0.total_cmp(&one.0));
    let names = |place: Place| (sites[place.host].name, sites[place.host].nics[place.nic]);
    let (host, nic) = names(slow.first()?.1);
    let list =
        slow.iter().map(|(_, place, figures)| format!("NIC {1} of {0} ({figures})", names(*place).0, names(*place).1));
    let summary = format!("far slower than the typical NIC: {}", first_few(list));
    Some(Finding::warning(Id::SlowNic, summary, SLOW_NIC).at(host).on(nic))
}
