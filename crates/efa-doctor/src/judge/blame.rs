// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Finds the host or the NIC that explains a set of failed links, so that a report names it and not its many pairs.

use std::collections::{BTreeMap, BTreeSet};

use super::advice::REPORT_IT;
use super::finding::{Finding, Id};
use super::link::{self, ALL_TRAFFIC};
use crate::failure::Failure;
use crate::gather::fleet::links::{Link, Place};
use crate::words::{count, first_few};

/// More findings of one kind than this would not fit a screen, so the last one stands for the rest.
const MOST_OF_A_KIND: usize = 3;

/// What a finding needs to know of a host.
pub struct Site<'a> {
    pub name: &'a str,
    pub instance_type: Option<&'a str>,
    pub nics: Vec<&'a str>,
}

/// A whole host, or one of its NICs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Party {
    host: usize,
    nic: Option<usize>,
}

impl Party {
    fn host(place: Place) -> Self {
        Self { host: place.host, nic: None }
    }

    fn nic(place: Place) -> Self {
        Self { host: place.host, nic: Some(place.nic) }
    }

    fn label(self, sites: &[Site]) -> String {
        let site = &sites[self.host];
        self.nic.map_or(site.name.to_owned(), |nic| format!("NIC {} of {}", site.nics[nic], site.name))
    }
}

/// Explains every failed link, by the fewest parties that it can.
pub fn judge(sites: &[Site], links: &[Link]) -> Vec<Finding> {
    let sound = || links.iter().filter(|link| link.failure.is_none());
    let mut failed: Vec<_> = links.iter().filter_map(|link| Some((link.ends, link.failure.as_ref()?))).collect();
    let mut findings = Vec::new();

    // A party is at fault if all its links fail, while a party at their far end has a link that works.
    for party_of in [Party::host, Party::nic] {
        let works: BTreeSet<_> = sound().flat_map(|link| link.ends.map(party_of)).collect();
        let mut culprits = BTreeMap::new();
        for &(ends @ [one, other], failure) in &failed {
            for (near, far) in [(one, other), (other, one)] {
                if !works.contains(&party_of(near)) && works.contains(&party_of(far)) {
                    culprits.entry(party_of(near)).or_insert((ends, failure));
                }
            }
        }
        failed.retain(|(ends, _)| !ends.iter().any(|&end| culprits.contains_key(&party_of(end))));
        let mut by_cause: Vec<(Id, Vec<Party>, _)> = Vec::new();
        for (party, example) in culprits {
            let id = cause(sites, example).id;
            match by_cause.iter_mut().find(|(known, ..)| *known == id) {
                Some((_, parties, _)) => parties.push(party),
                None => by_cause.push((id, vec![party], example)),
            }
        }
        findings.extend(by_cause.iter().map(|(_, parties, example)| between(sites, parties, None, *example)));
    }

    // The rest are cuts. Parties that cannot reach the same others share a finding.
    let connected: BTreeSet<_> = sound().map(|link| host_pair(link.ends)).collect();
    let mut unreached: BTreeMap<Party, (BTreeSet<Party>, _)> = BTreeMap::new();
    for &(ends, failure) in &failed {
        let mut parties = ends.map(if connected.contains(&host_pair(ends)) { Party::nic } else { Party::host });
        parties.sort();
        unreached.entry(parties[0]).or_insert((BTreeSet::new(), (ends, failure))).0.insert(parties[1]);
    }
    let hosts: BTreeSet<_> = links.iter().flat_map(|link| link.ends.map(Party::host)).collect();
    if let Some(&example) = failed.first().filter(|_| connected.is_empty() && hosts.len() > 2) {
        let finding = cause(sites, example);
        let summary = format!("none of the {} hosts can reach another: {}", hosts.len(), finding.summary);
        return vec![Finding { summary, ..finding }];
    }
    let mut cuts: BTreeMap<BTreeSet<Party>, (Vec<Party>, _)> = BTreeMap::new();
    for (party, (others, example)) in unreached {
        cuts.entry(others).or_insert((Vec::new(), example)).0.push(party);
    }
    let cuts = cuts.iter().map(|(others, (parties, example))| between(sites, parties, Some(others), *example));
    findings.extend(first_of_a_kind(cuts.collect()));
    findings
}

/// Keeps the first few findings, and has the last of them say how many are left out.
pub fn first_of_a_kind(mut findings: Vec<Finding>) -> Vec<Finding> {
    let rest = findings.split_off(findings.len().min(MOST_OF_A_KIND));
    if let Some(last) = findings.last_mut().filter(|_| !rest.is_empty()) {
        let hosts = first_few(rest.iter().filter_map(|finding| finding.host.as_ref()));
        last.summary += &format!("; and {} like it, on {hosts}", count(rest.len() as u64, "more finding"));
    }
    findings
}

fn host_pair([one, other]: [Place; 2]) -> (usize, usize) {
    (one.host.min(other.host), one.host.max(other.host))
}

fn cause(sites: &[Site], (ends, failure): ([Place; 2], &Failure)) -> Finding {
    link::mismatch(failure, ends.map(|end| sites[end.host].instance_type)).unwrap_or_else(|| match failure {
        _ if link::is_silence(failure) => Finding::problem(
            Id::PeerUnreachable,
            "messages get no answer",
            format!(
                "Put all the interfaces in one security group. Both an inbound rule and an outbound rule \
                 {ALL_TRAFFIC} If that is so, look in dmesg there."
            ),
        ),
        Failure::Data { .. } => Finding::problem(Id::DataCorrupt, failure.to_string(), REPORT_IT),
        _ => Finding::problem(
            Id::CompletionFailed,
            failure.to_string(),
            "Run `efa-doctor` there, and `efa-doctor peer` between two of the hosts.",
        ),
    })
}

/// The finding for `parties` that fail with `others`, or with all.
fn between(
    sites: &[Site],
    parties: &[Party],
    others: Option<&BTreeSet<Party>>,
    example: ([Place; 2], &Failure),
) -> Finding {
    let labels = |parties: &mut dyn Iterator<Item = &Party>| first_few(parties.map(|party| party.label(sites)));
    let others = others.map_or("any other host".to_owned(), |others| labels(&mut others.iter()));
    let (finding, site) = (cause(sites, example), &sites[parties[0].host]);
    let verb = if finding.id == Id::DataCorrupt { "cannot exchange data with" } else { "cannot reach" };
    Finding {
        summary: format!("{} {verb} {others}: {}", labels(&mut parties.iter()), finding.summary),
        device: parties[0].nic.map(|nic| site.nics[nic].to_owned()),
        ..finding.at(site.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The findings for hosts `a`, `b` and so on, with two NICs each, between which `is_cut` says what fails.
    fn summaries(hosts: usize, is_cut: impl Fn(Place, Place) -> bool) -> Vec<String> {
        let site = |name| Site { name, instance_type: None, nics: vec!["0", "1"] };
        let sites: Vec<_> = ["a", "b", "c", "d", "e"][..hosts].iter().copied().map(site).collect();
        let places = || (0..hosts).flat_map(|host| [0, 1].map(|nic| Place { host, nic }));
        let link = |ends @ [one, other]: [Place; 2]| {
            let silence = Failure::Status { what: "a send".into(), status: 15 };
            Link { ends, failure: (is_cut(one, other) || is_cut(other, one)).then_some(silence) }
        };
        let pairs =
            places().flat_map(|one| places().filter(move |other| one.host < other.host).map(move |other| [one, other]));
        let findings = judge(&sites, &pairs.map(link).collect::<Vec<_>>());
        findings.into_iter().map(|finding| finding.summary.replace(": messages get no answer", "")).collect()
    }

    #[test]
    fn the_fewest_parties_are_named() {
        let at = |host, nic| Place { host, nic };
        assert!(summaries(5, |_, _| false).is_empty());
        assert_eq!(summaries(5, |one, _| one.host == 2), ["c cannot reach any other host"]);
        assert_eq!(summaries(5, |one, _| one == at(3, 1)), ["NIC 1 of d cannot reach any other host"]);
        assert_eq!(summaries(2, |one, _| one == at(1, 0)), ["NIC 0 of b cannot reach any other host"]);
        assert_eq!(summaries(5, |one, other| one.host < 2 && other.host >= 2), ["a, b cannot reach c, d, e"]);
        assert_eq!(summaries(4, |one, other| [one.host, other.host] == [1, 3]), ["b cannot reach d"]);
        assert_eq!(
            summaries(3, |one, other| [one, other] == [at(0, 1), at(2, 0)]),
            ["NIC 1 of a cannot reach NIC 0 of c"]
        );
        assert_eq!(summaries(2, |_, _| true), ["a cannot reach b"]);
        assert_eq!(summaries(5, |_, _| true), ["none of the 5 hosts can reach another"]);
    }
}
