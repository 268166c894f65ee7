// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor peer --hosts`: probes the links between all hosts, and then checks the data and the speed of each NIC
//! with its two neighbours in a ring.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use super::agents::{self, Agent, at_once};
use super::hosts::Target;
use super::links::{self, Links, Place};
use crate::gather::host::Verdict;
use crate::gather::peer::coordinator::{Agents, Clock, PROGRESS_INTERVAL, progress};
use crate::gather::peer::facts::{Both, Interruption, Pair, PeerHost, Side};
use crate::gather::peer::interrupt;
use crate::words::count;

/// How many pairs of hosts measure at one time. More would disturb each other's figures.
const PAIRS_AT_ONCE: usize = 8;
/// A fleet has many NICs to measure, so its bursts are shorter than those between two hosts.
const REQUEST_BYTES: u32 = 32 << 10;

/// What the tests of a fleet found.
#[derive(Serialize)]
pub struct Fleet {
    pub hosts: Vec<Member>,
    #[serde(skip)]
    pub links: Links,
    pub pairs: Vec<Neighbours>,
    /// The time limit, if it was reached.
    #[serde(skip)]
    pub out_of_time: Option<Duration>,
}

/// One host of a fleet.
#[derive(Serialize)]
pub struct Member {
    /// As the user gave it.
    pub host: String,
    /// How it was lost.
    pub error: Option<String>,
    #[serde(flatten)]
    pub description: Option<PeerHost>,
}

/// The traffic between NICs of two hosts that follow each other in the list.
#[derive(Serialize)]
pub struct Neighbours {
    pub hosts: Both<String>,
    #[serde(flatten)]
    pub pair: Pair,
    #[serde(skip)]
    pub ends: [Place; 2],
}

/// Tests the NICs that `only` names on each host, or all of them.
pub fn run(targets: &[Target], only: &[String], clock: Clock) -> Result<Fleet> {
    interrupt::guarded(|| {
        agents::allow_many();
        progress(format_args!("Starting efa-doctor on {}...", count(targets.len() as u64, "host")));
        let (mut agents, hosts): (Vec<_>, Vec<_>) =
            at_once(targets, |target| start(target, only, clock)).into_iter().unzip();
        let names =
            |host: &Option<PeerHost>| host.iter().flat_map(|host| &host.devices).map(|nic| nic.name.clone()).collect();
        progress("Sending a first message between every two hosts...");
        let links = links::probe(&mut agents, &hosts.iter().map(names).collect::<Vec<_>>(), clock);
        let pairs = test_ring(&mut agents, &hosts, &links, clock);

        let out_of_time = clock.remaining().is_zero().then_some(clock.time_limit);
        let member = |((host, error), description)| Member { host, error, description };
        let hosts = at_once(agents, Agent::end).into_iter().zip(hosts).map(member).collect();
        Ok(Fleet { hosts, links, pairs, out_of_time })
    })
}

fn start(target: &Target, only: &[String], clock: Clock) -> (Agent, Option<PeerHost>) {
    let mut agent = Agent::start(target, clock);
    let host = agent.describe(only, clock);
    (agent, host)
}

fn test_ring(agents: &mut [Agent], hosts: &[Option<PeerHost>], links: &Links, clock: Clock) -> Vec<Neighbours> {
    // A NIC that no probe reached is already known to be bad, and each test of it would wait for the timeout.
    let reached: HashSet<_> =
        links.tested.iter().filter(|link| link.failure.is_none()).flat_map(|link| link.ends).collect();
    let failed = links.tested.iter().filter(|link| link.failure.is_some());
    let cut: HashSet<_> = failed.clone().flat_map(|link| [link.ends, [link.ends[1], link.ends[0]]]).collect();
    let unopened = links.unopened.iter().map(|&(place, _)| place);
    let bad: HashSet<_> =
        failed.flat_map(|link| link.ends).filter(|end| !reached.contains(end)).chain(unopened).collect();
    let is_sound = |ends: &[Place; 2]| !cut.contains(ends) && !ends.iter().any(|end| bad.contains(end));

    let is_reached = |host| reached.iter().any(|place| place.host == host);
    let members = agents.iter_mut().zip(hosts).enumerate().filter(|&(index, _)| is_reached(index));
    let mut ring: Vec<_> = members.filter_map(|(index, (agent, host))| Some((index, agent, host.as_ref()?))).collect();
    let (total, mut done, mut pairs) = (if ring.len() == 2 { 1 } else { ring.len() }, HashSet::new(), Vec::new());
    let mut last_progress: Option<Instant> = None;
    // An agent tests with one neighbour at a time. The third turn closes a ring of odd length.
    for turn in [0, 1, ring.len().saturating_sub(2)] {
        let turn = turn.min(ring.len());
        ring.rotate_left(turn);
        let mut couples = ring.chunks_exact_mut(2).peekable();
        while couples.peek().is_some() {
            if last_progress.is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL) {
                progress(format_args!("Checking data and speed: {} of {total} pairs of hosts done...", done.len()));
                last_progress = Some(Instant::now());
            }
            let is_new = |two: &&mut [RingMember]| done.insert((two[0].0.min(two[1].0), two[0].0.max(two[1].0)));
            let batch = couples.by_ref().filter(is_new).take(PAIRS_AT_ONCE);
            pairs.extend(at_once(batch, |two| test_neighbours(two, &is_sound, clock)).into_iter().flatten());
        }
    }
    pairs
}

/// A host's index, its agent and its description.
type RingMember<'a> = (usize, &'a mut Agent, &'a PeerHost);

/// Tests each NIC of two hosts with the NIC on the same rail of the other.
fn test_neighbours(two: &mut [RingMember], is_sound: &impl Fn(&[Place; 2]) -> bool, clock: Clock) -> Vec<Neighbours> {
    let [(one, local, local_host), (other, remote, remote_host)] = two else { return Vec::new() };
    let (names, mut pairs) = (Both { local: local.name.clone(), remote: remote.name.clone() }, Vec::new());
    let counts = [local_host.devices.len(), remote_host.devices.len()];
    for rail in 0..counts[0].max(counts[1]) {
        let ends = [Place { host: *one, nic: rail % counts[0] }, Place { host: *other, nic: rail % counts[1] }];
        let nics = Both { local: &local_host.devices[ends[0].nic], remote: &remote_host.devices[ends[1].nic] };
        let mut pair = Pair::untested(nics);
        let can_run = is_sound(&ends) && !clock.remaining().is_zero();
        if let (true, Ok(near), Ok(far)) = (can_run, &mut local.connection, &mut remote.connection) {
            let mut agents =
                Agents { connections: Both { local: near, remote: far }, clock, request_bytes: REQUEST_BYTES };
            if let Err(Interruption::Lost(side, how)) = agents.test_pair(nics, &mut pair) {
                let (lost, partner) =
                    if side == Side::Local { (&mut *local, &mut *remote) } else { (&mut *remote, &mut *local) };
                lost.connection = Err(format!("efa-doctor {how}"));
                partner.recover(clock);
                pair.result = Verdict::Skipped;
            }
        }
        pairs.push(Neighbours { hosts: names.clone(), pair, ends });
    }
    pairs
}
