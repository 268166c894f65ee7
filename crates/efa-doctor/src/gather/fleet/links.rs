// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! One message each way between every two hosts. All hosts send at once, so the time grows only as their number does.

use super::agents::{Agent, at_once};
use crate::failure::{self, Failure};
use crate::gather::peer::coordinator::Clock;
use crate::gather::peer::protocol::{Address, Arrivals, Probe, Request, Setup};
use crate::gather::transfer::Operation;

/// The most peers that a NIC has at one time. Each takes an address handle, of which a running job needs the rest.
const WAVE: usize = 64;
/// In a large fleet, a host is tested on every NIC with so many neighbours on either side.
const NEIGHBOURS: usize = 2;

/// A NIC, by its host's index and its own index in that host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub host: usize,
    pub nic: usize,
}

/// A path that was tested in both directions.
pub struct Link {
    pub ends: [Place; 2],
    pub failure: Option<Failure>,
}

/// What a probe found.
#[derive(Default)]
pub struct Links {
    pub tested: Vec<Link>,
    /// The NICs on which no QP could be made, and whose links are therefore not among the tested ones.
    pub unopened: Vec<(Place, Failure)>,
}

/// Chooses the links between hosts that have so many NICs. A small fleet gets every pair of NICs. In a larger one,
/// neighbours get a link on each rail, and other hosts one link on a rail that changes from pair to pair.
fn choose(nics: &[usize]) -> Vec<[Place; 2]> {
    let (hosts, is_small) = (nics.len(), nics.iter().sum::<usize>() <= WAVE);
    let mut links = Vec::new();
    for (one, other) in (0..hosts).flat_map(|other| (0..other).map(move |one| (one, other))) {
        let mut add = |nic, far_nic| links.push([Place { host: one, nic }, Place { host: other, nic: far_nic }]);
        let rails = nics[one].min(nics[other]);
        if is_small {
            (0..nics[one]).for_each(|nic| (0..nics[other]).for_each(|far_nic| add(nic, far_nic)));
        } else if (other - one).min(hosts + one - other) <= NEIGHBOURS {
            (0..rails).for_each(|rail| add(rail, rail));
        } else if let Some(rail) = (one + other).checked_rem(rails) {
            add(rail, rail);
        }
    }
    links
}

/// The wave in which a link is tested. For one host, each other host gives another sum, so no wave has too many.
fn wave([one, other]: &[Place; 2], hosts: usize) -> usize {
    (one.host + other.host) % hosts / WAVE
}

/// Tests the links between the NICs that `nics` names for each agent.
pub fn probe(agents: &mut [Agent], nics: &[Vec<String>], clock: Clock) -> Links {
    let (all, mut found) = (choose(&nics.iter().map(Vec::len).collect::<Vec<_>>()), Links::default());
    for number in 0..nics.len().div_ceil(WAVE) {
        let links: Vec<_> = all.iter().filter(|link| wave(link, nics.len()) == number).collect();
        probe_wave(agents, nics, &links, clock, &mut found);
    }
    found.unopened.sort_by_key(|&(place, _)| place);
    found.unopened.dedup_by_key(|&mut (place, _)| place);
    found
}

fn probe_wave(agents: &mut [Agent], nics: &[Vec<String>], links: &[&[Place; 2]], clock: Clock, found: &mut Links) {
    let mut peers: Vec<Vec<Vec<Place>>> = nics.iter().map(|names| vec![Vec::new(); names.len()]).collect();
    for &&[one, other] in links {
        peers[one.host][one.nic].push(other);
        peers[other.host][other.nic].push(one);
    }

    let opened: Vec<Vec<failure::Result<Address>>> = at_once(agents.iter_mut().enumerate(), |(host, agent)| {
        let peers = peers[host].iter().map(Vec::len).max().unwrap_or(0);
        let (operations, depth, timeout) = (vec![Operation::Send], peers.max(1) as u32, clock.timeout);
        let setup = |nic: &String| Setup { nic: nic.clone(), operations: operations.clone(), depth, timeout };
        let request = Request::OpenAll { nics: nics[host].iter().map(setup).collect(), peers };
        agent.ask(&request, clock.time_to_answer()).unwrap_or_default()
    });
    let address = |place: &Place| opened[place.host].get(place.nic)?.as_ref().ok().copied();
    let sends: Vec<Vec<Vec<failure::Result<()>>>> = at_once(agents.iter_mut().zip(&peers), |(agent, peers)| {
        let request = Probe(peers.iter().map(|places| places.iter().map(address).collect()).collect());
        agent.ask(&request, clock.time_to_answer()).unwrap_or_default()
    });
    at_once(agents.iter_mut(), |agent| agent.ask::<Vec<Vec<u32>>>(&Arrivals, clock.time_to_answer()));

    for (host, results) in opened.iter().enumerate() {
        let failed = |(nic, result): (_, &failure::Result<_>)| Some((Place { host, nic }, result.clone().err()?));
        found.unopened.extend((0..nics[host].len()).zip(results).filter_map(failed));
    }
    let send = |from: Place, to: Place| {
        address(&to)?;
        let index = peers[from.host][from.nic].iter().position(|&peer| peer == to)?;
        sends[from.host].get(from.nic)?.get(index).cloned()
    };
    for &&ends @ [one, other] in links {
        if let Some((out, back)) = send(one, other).zip(send(other, one)) {
            found.tested.push(Link { ends, failure: out.and(back).err() });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn every_two_hosts_and_every_nic_are_tested_in_waves_that_fit() {
        for (hosts, nics) in [(2, 32), (3, 32), (4, 1), (64, 1), (65, 1), (200, 4)] {
            let links = choose(&vec![nics; hosts]);
            let pairs: BTreeSet<_> = links.iter().map(|link| link.map(|end| end.host)).collect();
            let ends: BTreeSet<_> = links.iter().flatten().collect();
            assert_eq!([pairs.len(), ends.len()], [hosts * (hosts - 1) / 2, hosts * nics]);
            let mut loads = BTreeMap::<_, usize>::new();
            for link in &links {
                link.iter().for_each(|end| *loads.entry((wave(link, hosts), end)).or_default() += 1);
            }
            assert!(loads.iter().all(|(&(wave, _), &load)| load <= WAVE && wave < hosts.div_ceil(WAVE)));
        }
    }
}
