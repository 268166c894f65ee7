// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Judges the traffic between two hosts.

use super::advice::{SAME_FEATURES, SLOW_NIC};
use super::failure;
use super::finding::{Finding, Id, Report};
use super::link::{self, ALL_TRAFFIC};
use crate::gather::device::Capability;
use crate::gather::host::Verdict;
use crate::gather::peer::facts::{Direction, Interruption, Nic, Pair, PeerHost, Peers, Side};
use crate::words::{Rate, Time, count, first_few, name};

/// How many times slower than the typical NIC a NIC must be to get a warning.
pub const FAR_SLOWER: f64 = 3.0;

/// Adds the findings to the facts.
pub fn judge(peers: Peers) -> Report<Peers> {
    let mut findings: Vec<_> = Side::BOTH.into_iter().flat_map(|side| of_side(side, &peers.hosts[side])).collect();
    findings.extend(same_host(&peers));
    findings.extend(merge(&peers));
    for side in Side::BOTH {
        findings.extend(peers.hosts[side].devices.iter().filter_map(|nic| slowness(&peers, side, nic)));
    }
    findings.extend(peers.interruption.as_ref().map(|interruption| interrupted(interruption, &peers.pairs)));
    Report::new(peers, findings)
}

fn of_side(side: Side, host: &PeerHost) -> Option<Finding> {
    Some(without_nics(&format!("the {} host", name(side)), host)?.at(&name(side)))
}

/// The finding for a host that has no NIC, or one that it cannot use. `label` is what to call the host.
pub fn without_nics(label: &str, host: &PeerHost) -> Option<Finding> {
    let fix = format!("Run `efa-doctor` on {label}, which says what is wrong and how to fix it.");
    match &host.unusable[..] {
        [] => {
            host.devices.is_empty().then(|| Finding::problem(Id::NoDevice, format!("{label} has no EFA device"), fix))
        }
        all @ [first, ..] => {
            let names = first_few(all.iter().map(|nic| &nic.name));
            let finding =
                Finding::problem(Id::NicUnusable, format!("{label} cannot use NIC {names}: {}", first.reason), fix);
            Some(finding.on(&first.name))
        }
    }
}

fn same_host(peers: &Peers) -> Option<Finding> {
    let is_remote_too =
        |nic: &Nic| peers.hosts.remote.devices.iter().any(|other| other.attributes.gid == nic.attributes.gid);
    peers.hosts.local.devices.iter().any(is_remote_too).then(|| {
        Finding::warning(
            Id::SameHost,
            "the command led back to this host's own NICs, so no path to another host was tested",
            "Give a command that runs a program on the other host, such as `ssh HOST`.",
        )
    })
}

/// The findings of all pairs. One cause usually hits many pairs, so it is given once and names them.
fn merge(peers: &Peers) -> Vec<Finding> {
    let mut causes: Vec<(Finding, Vec<&Pair>)> = Vec::new();
    for pair in &peers.pairs {
        for finding in of_pair(peers, pair) {
            match causes.iter_mut().find(|(known, _)| *known == finding) {
                Some((_, pairs)) => pairs.push(pair),
                None => causes.push((finding, vec![pair])),
            }
        }
    }
    let with_pairs = |(finding, pairs): (Finding, Vec<&Pair>)| Finding {
        summary: format!("{} ({})", finding.summary, name_pairs(peers, &pairs)),
        ..finding
    };
    causes.into_iter().map(with_pairs).collect()
}

/// Names some pairs. If they are all the pairs of certain NICs, it names those NICs, since the fault lies with them.
fn name_pairs(peers: &Peers, pairs: &[&Pair]) -> String {
    if pairs.len() > 1 && pairs.len() == peers.pairs.len() {
        return format!("all {} pairs", pairs.len());
    }
    for side in Side::BOTH {
        let names = peers.hosts[side].devices.iter().map(|nic| &nic.name);
        let nics: Vec<_> = names.filter(|&nic| pairs.iter().any(|pair| pair.nics[side] == *nic)).collect();
        let partners = peers.hosts[side.other()].devices.len();
        if partners > 1 && pairs.len() == nics.len() * partners {
            return format!("every pair with {} {}", name(side), first_few(nics.into_iter()));
        }
    }
    first_few(pairs.iter().map(|pair| format!("local {} with remote {}", pair.nics.local, pair.nics.remote)))
}

fn of_pair(peers: &Peers, pair: &Pair) -> Vec<Finding> {
    let mut findings = mismatches(peers, pair);
    for (side, failure) in &pair.failures {
        let instance_types = Side::BOTH.map(|side| peers.hosts[side].instance_type.as_deref());
        let finding = link::mismatch(failure, instance_types).unwrap_or_else(|| match link::is_silence(failure) {
            true => unreachable(pair),
            false => {
                let finding = failure::judge(failure, &peers.hosts[*side].memlock).at(&name(side));
                Finding { summary: format!("on the {} host, {failure}", name(side)), ..finding }
            }
        });
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
    findings
}

/// A send also fails when only its acknowledgement is lost, so it is the arrivals that show which way is blocked.
fn unreachable(pair: &Pair) -> Finding {
    let (summary, fix) = match Side::BOTH.map(|side| pair.from[side].arrived) {
        [false, false] => (
            "no message arrives in either direction".to_owned(),
            format!("Put both interfaces in one security group. Both an inbound rule and an outbound rule {ALL_TRAFFIC}"),
        ),
        [true, true] => (
            "a first message arrived each way, but then the other NIC did not answer".to_owned(),
            "The network loses packets, or a NIC has stopped. Run `efa-doctor` on both hosts and look in dmesg. If the \
             security group was just changed, check its inbound and outbound rules."
                .to_owned(),
        ),
        [local_arrived, _] => {
            let from = if local_arrived { Side::Remote } else { Side::Local };
            let (from, to) = (name(from), name(from.other()));
            (
                format!("messages from the {to} host arrive, but none from the {from} host does"),
                format!(
                    "Check the outbound rule of the {from} host's security group, and the inbound rule of the {to} \
                     host's. Each {ALL_TRAFFIC}"
                ),
            )
        }
    };
    Finding::problem(Id::PeerUnreachable, summary, fix)
}

/// A program that goes by its own NIC's capabilities will ask the other NIC for what it cannot do.
fn mismatches(peers: &Peers, pair: &Pair) -> Vec<Finding> {
    let has = |side: Side, capability| {
        peers.hosts[side].devices.iter().any(|nic| nic.name == pair.nics[side] && nic.attributes.has(capability))
    };
    let mismatch = |(capability, words, _)| {
        let side = Side::BOTH.into_iter().find(|&side| has(side, capability) && !has(side.other(), capability))?;
        let summary = format!("the {} NIC has {words}, and the {} NIC lacks it", name(side), name(side.other()));
        match capability {
            Capability::RdmaRead | Capability::RdmaWrite => {
                Some(Finding::problem(Id::FeatureMismatch, summary, SAME_FEATURES))
            }
            // It matters only to programs that turn it on for their QPs.
            Capability::UnsolicitedWriteReceive => Some(Finding::warning(Id::FeatureMismatch, summary, SAME_FEATURES)),
            _ => None,
        }
    };
    Capability::ALL.into_iter().filter_map(mismatch).collect()
}

/// Compares a NIC with the others of its part on its host, by round trip and by bandwidth in each direction.
fn slowness(peers: &Peers, side: Side, nic: &Nic) -> Option<Finding> {
    // `speed` gives a figure of which more is better. Taking a NIC's best pair keeps a slow partner from counting.
    let compare = |from: Side, speed: fn(&Direction) -> Option<f64>| {
        let best = |nic: &Nic| {
            let pairs = peers.pairs.iter().filter(|pair| pair.nics[side] == nic.name);
            pairs.filter_map(|pair| speed(&pair.from[from])).reduce(f64::max)
        };
        let is_fellow = |other: &&Nic| other.name != nic.name && other.pci_device_id == nic.pci_device_id;
        let mut fellows: Vec<_> = peers.hosts[side].devices.iter().filter(is_fellow).filter_map(best).collect();
        fellows.sort_by(f64::total_cmp);
        let (own, typical) = (best(nic)?, *fellows.get(fellows.len() / 2)?);
        (own * FAR_SLOWER < typical).then_some((own, typical))
    };
    let bandwidth = |(from, verb)| {
        let (own, typical) = compare(from, |direction| Some(direction.bytes_per_second? as f64))?;
        Some(format!("{verb} at {} against {}", Rate(own as u64), Rate(typical as u64)))
    };
    let round_trip = compare(side, |direction| Some(direction.round_trip_us?.recip()))
        .map(|(own, typical)| format!("has a round trip of {} against {}", Time(own.recip()), Time(typical.recip())));
    let symptoms =
        round_trip.into_iter().chain([(side, "sends"), (side.other(), "receives")].into_iter().filter_map(bandwidth));
    let symptoms: Vec<_> = symptoms.collect();
    (!symptoms.is_empty()).then(|| {
        let summary = format!("this {} NIC is far slower than its fellows: it {}", name(side), symptoms.join(", "));
        Finding::warning(Id::SlowNic, summary, SLOW_NIC).on(&nic.name).at(&name(side))
    })
}

fn interrupted(interruption: &Interruption, pairs: &[Pair]) -> Finding {
    let skipped = pairs.iter().filter(|pair| pair.result == Verdict::Skipped).count();
    let untested = format!("{skipped} of {} untested", count(pairs.len() as u64, "pair"));
    match interruption {
        Interruption::OutOfTime(limit) => Finding::problem(
            Id::OutOfTime,
            format!("the time limit of {limit:?} was reached with {untested}"),
            "Raise --time-limit, or test fewer NICs with --device and --remote-device.",
        ),
        Interruption::Lost(side, how) => {
            let side_name = name(side);
            let summary = format!("with {untested}, efa-doctor on the {side_name} host {how}");
            let fix =
                format!("Check that the {side_name} host and the connection are up, then run `efa-doctor` there.");
            Finding::problem(Id::AgentLost, summary, fix).at(&side_name)
        }
    }
}
