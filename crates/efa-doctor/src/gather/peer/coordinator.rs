// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Leads the two agents through the tests, and collects what they report.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::connection::{Connection, NoReply};
use super::facts::{Both, Interruption, Nic, Pair, PeerHost, Peers, Side};
use super::protocol::{Address, Arrivals, Probe, Request, Setup, Step};
use super::{interrupt, measure};
use crate::failure::{self, Failure};
use crate::gather::child;
use crate::gather::host::{TestReport, Verdict};
use crate::gather::selftest::Test;
use crate::gather::transfer::{BATCH, Operation, Plan, Transport};
use crate::words::{Bytes, count, name};

/// The checked transfers that run in each direction.
const TESTS: [(Test, Operation); 3] =
    [(Test::SendSrd, Operation::Send), (Test::RdmaRead, Operation::Read), (Test::RdmaWrite, Operation::Write)];
/// The depth of each queue, unless a NIC allows less.
const DEPTH: u32 = 256;
/// The least time between two lines on one step's progress.
pub const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// What the user asked for.
pub struct Options {
    /// Runs a program on the other host.
    pub command: Vec<OsString>,
    /// The NICs to test on each host, or none for all.
    pub only: Both<Vec<String>>,
    pub clock: Clock,
}

/// The time limits of a run on several hosts.
#[derive(Clone, Copy)]
pub struct Clock {
    /// How long to wait for each completion.
    pub timeout: Duration,
    /// How long the whole run may take.
    pub time_limit: Duration,
    pub start: Instant,
}

impl Clock {
    /// What is left of the time limit.
    pub fn remaining(&self) -> Duration {
        self.time_limit.saturating_sub(self.start.elapsed())
    }

    /// How long an agent may now take to start, or to answer a request.
    pub fn time_to_answer(&self) -> Duration {
        child::time_to_answer(self.timeout).min(self.remaining())
    }
}

/// Tests every pair of NICs. An error means that the two hosts could not even be described.
pub fn run(options: &Options) -> anyhow::Result<Peers> {
    interrupt::guarded(|| start_and_test(options))
}

fn start_and_test(options: &Options) -> anyhow::Result<Peers> {
    let clock = options.clock;
    let time_to_start = clock.time_to_answer();
    progress("Starting efa-doctor on the other host...");
    let mut remote = Connection::remote(&options.command, time_to_start)?;
    let connections = Both { remote: &mut remote, local: &mut Connection::local(time_to_start)? };
    let mut agents = Agents { connections, clock, request_bytes: measure::BUFFER_BYTES };
    let hosts = Both::try_from_fn(|side| agents.describe(side, &options.only[side]))?;

    let places = places(hosts.local.devices.len(), hosts.remote.devices.len());
    let untested = |place: &Both<usize>| Pair::untested(Both::from_fn(|side| &hosts[side].devices[place[side]]));
    let mut pairs: Vec<_> = places.iter().map(untested).collect();
    let interruption = agents.test_all(&hosts, &places, &mut pairs).err();
    Ok(Peers { hosts, pairs, interruption })
}

/// Every pair of indexes, in an order that takes in each NIC of both hosts as early as possible.
fn places(local: usize, remote: usize) -> Vec<Both<usize>> {
    let (more, fewer) = (local.max(remote), local.min(remote));
    let place = |index: usize, shift: usize| match local >= remote {
        true => Both { local: index, remote: (index + shift) % fewer },
        false => Both { local: (index + shift) % fewer, remote: index },
    };
    (0..fewer).flat_map(|shift| (0..more).map(move |index| place(index, shift))).collect()
}

/// Tells the user what is going on.
pub fn progress(text: impl Display) {
    // The report matters even if nobody reads this.
    let _ = writeln!(io::stderr(), "{text}");
}

/// Why the tests of one pair ended early.
enum Stop {
    Failed(Side, Failure),
    Interrupted(Interruption),
}

impl From<Interruption> for Stop {
    fn from(interruption: Interruption) -> Self {
        Self::Interrupted(interruption)
    }
}

/// The agents of two hosts.
pub struct Agents<'a> {
    pub connections: Both<&'a mut Connection>,
    pub clock: Clock,
    /// The length of each request that measures bandwidth, unless a NIC allows less.
    pub request_bytes: u32,
}

impl Agents<'_> {
    fn receive<T: DeserializeOwned>(&mut self, side: Side) -> Result<T, Interruption> {
        let connection = &mut self.connections[side];
        connection.receive(self.clock.time_to_answer()).map_err(|reason| match reason {
            NoReply::Silent(_) if self.clock.remaining().is_zero() => Interruption::OutOfTime(self.clock.time_limit),
            reason => Interruption::Lost(side, connection.explain(&reason)),
        })
    }

    fn ask<T: DeserializeOwned>(&mut self, side: Side, request: &impl Serialize) -> Result<T, Interruption> {
        self.connections[side].send(request);
        self.receive(side)
    }

    /// Has both agents work at the same time.
    fn ask_both<T: DeserializeOwned, R: Serialize>(
        &mut self,
        request: impl Fn(Side) -> R,
    ) -> Result<Both<T>, Interruption> {
        Side::BOTH.into_iter().for_each(|side| self.connections[side].send(&request(side)));
        Both::try_from_fn(|side| self.receive(side))
    }

    /// Asks for a step that may fail on the device.
    fn step<T: DeserializeOwned>(&mut self, side: Side, step: Step) -> Result<T, Stop> {
        self.ask::<failure::Result<T>>(side, &step)?.map_err(|failure| Stop::Failed(side, failure))
    }

    fn describe(&mut self, side: Side, only: &[String]) -> anyhow::Result<PeerHost> {
        let request = Request::Describe { only: only.to_vec(), time_limit: self.clock.time_limit };
        match self.ask::<Result<PeerHost, String>>(side, &request) {
            Ok(host) => host.map_err(|error| anyhow!("on the {} host, {}", name(side), error.escape_debug())),
            Err(Interruption::OutOfTime(limit)) => bail!("the time limit of {limit:?} was reached before any test"),
            Err(Interruption::Lost(Side::Local, how)) => bail!("the local agent {how}. Run `efa-doctor` to see why"),
            Err(Interruption::Lost(Side::Remote, how)) => bail!(
                "efa-doctor started on the other host, but then {how}. The command must start it once and pass \
                 standard input on, as `kubectl exec -i` and `srun -n1` do. If it does, run `efa-doctor` there"
            ),
        }
    }

    fn setup(&self, nic: &Nic, partners: &[&Nic], operations: Vec<Operation>) -> Setup {
        let limits = partners.iter().chain([&nic]).map(|nic| &nic.attributes.limits);
        let depth = limits.map(|max| max.send_depth.min(max.receive_depth).min(max.cq_depth / 2)).fold(DEPTH, u32::min);
        Setup { nic: nic.name.clone(), operations, depth, timeout: self.clock.timeout }
    }

    fn test_all(
        &mut self,
        hosts: &Both<PeerHost>,
        places: &[Both<usize>],
        pairs: &mut [Pair],
    ) -> Result<(), Interruption> {
        if pairs.is_empty() {
            return Ok(());
        }
        let total = count(pairs.len() as u64, "pair");
        progress(format_args!("Sending a first message each way between {total} of NICs..."));
        self.probe(hosts, places, pairs)?;
        let mut last_progress: Option<Instant> = None;
        for (done, (place, pair)) in places.iter().zip(pairs).enumerate() {
            if pair.result == Verdict::Failed {
                continue;
            }
            if last_progress.is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL) {
                progress(format_args!("Checking data and speed: {done} of {total} done..."));
                last_progress = Some(Instant::now());
            }
            self.test_pair(Both::from_fn(|side| &hosts[side].devices[place[side]]), pair)?;
        }
        Ok(())
    }

    /// Marks as failed each pair between which a first message does not pass both ways.
    fn probe(
        &mut self,
        hosts: &Both<PeerHost>,
        places: &[Both<usize>],
        pairs: &mut [Pair],
    ) -> Result<(), Interruption> {
        let setups = Both::from_fn(|side| {
            hosts[side].devices.iter().map(|nic| self.setup(nic, &[], vec![Operation::Send])).collect::<Vec<_>>()
        });
        let opened: Both<Vec<failure::Result<Address>>> =
            self.ask_both(|side| Request::OpenAll { nics: setups[side].clone(), peers: setups[side.other()].len() })?;
        let sends: Both<Vec<Vec<failure::Result<()>>>> = self.ask_both(|side| {
            Probe(vec![opened[side.other()].iter().map(|address| address.clone().ok()).collect(); setups[side].len()])
        })?;
        let arrivals: Both<Vec<Vec<usize>>> = self.ask_both(|_| Arrivals)?;

        for (place, pair) in places.iter().zip(pairs) {
            for side in Side::BOTH {
                let (own, peer) = (place[side], place[side.other()]);
                let failure = match opened[side].get(own) {
                    Some(Err(failure)) => Some(failure),
                    _ => sends[side].get(own).and_then(|sends| sends.get(peer)?.as_ref().err()),
                };
                pair.from[side].arrived =
                    arrivals[side.other()].get(peer).is_some_and(|senders| senders.contains(&own));
                if let Some(failure) = failure {
                    let detail = failure.to_string();
                    pair.from[side].tests.push(TestReport { name: Test::SendSrd, result: Verdict::Failed, detail });
                    pair.failures.push((side, failure.clone()));
                    pair.result = Verdict::Failed;
                }
            }
        }
        Ok(())
    }

    /// Checks the data and measures the speed between two NICs. Each pair gets new QPs, so that no request left over
    /// from a failure can disturb the next one.
    pub fn test_pair(&mut self, nics: Both<&Nic>, pair: &mut Pair) -> Result<(), Interruption> {
        let is_shared = |test: &Test| Side::BOTH.iter().all(|&side| test.obstacle(&nics[side].attributes).is_none());
        let operations: Vec<_> = TESTS.iter().filter(|(test, _)| is_shared(test)).map(|&(_, shared)| shared).collect();
        let setups = Both::from_fn(|side| self.setup(nics[side], &[nics[side.other()]], operations.clone()));
        let opened: Both<failure::Result<Address>> = self.ask_both(|side| Request::Open(setups[side].clone()))?;

        let outcome = Both::try_from_fn(|side| opened[side].clone().map_err(|failure| Stop::Failed(side, failure)))
            .and_then(|addresses| {
                Both::try_from_fn(|side| self.step::<()>(side, Step::Connect(addresses[side.other()])))
            })
            .and_then(|_| self.check_data(nics, &operations, pair))
            .and_then(|()| self.measure(nics, &operations, pair));
        pair.result = match outcome {
            Ok(()) => Verdict::Passed,
            Err(Stop::Interrupted(interruption)) => return Err(interruption),
            Err(Stop::Failed(side, failure)) => {
                pair.failures.push((side, failure));
                Verdict::Failed
            }
        };
        for side in Side::BOTH.into_iter().filter(|&side| opened[side].is_ok()) {
            self.ask::<IgnoredAny>(side, &Step::Close)?;
        }
        Ok(())
    }

    fn check_data(&mut self, nics: Both<&Nic>, operations: &[Operation], pair: &mut Pair) -> Result<(), Stop> {
        let limits = [&nics.local.attributes.limits, &nics.remote.attributes.limits];
        let cases = TESTS.into_iter().flat_map(|test| Side::BOTH.map(|side| (test, side)));
        for (round, ((test, operation), side)) in cases.enumerate() {
            let mut record = |result, detail| pair.from[side].tests.push(TestReport { name: test, result, detail });
            if !operations.contains(&operation) {
                record(Verdict::Skipped, "at least one of the two NICs lacks it".to_owned());
                continue;
            }
            let plan = Plan::new(Transport::Srd, operation, 0, &limits);
            let outcome = (self.step(side.other(), Step::Expect(plan, round)))
                .and_then(|()| self.step(side, Step::Initiate(plan, round)))
                .and_then(|()| self.step(side.other(), Step::Verify(plan, round)));
            match &outcome {
                Ok(()) => {
                    let longest = Bytes(plan.longest() as u64);
                    record(Verdict::Passed, format!("{BATCH} transfers of up to {longest}, data checked"));
                }
                Err(Stop::Failed(_, failure)) => record(Verdict::Failed, failure.to_string()),
                Err(Stop::Interrupted(_)) => {}
            }
            outcome?;
        }
        Ok(())
    }

    fn measure(&mut self, nics: Both<&Nic>, operations: &[Operation], pair: &mut Pair) -> Result<(), Stop> {
        // The operations are in order of speed, and sending is always among them.
        let operation = operations.last().copied().unwrap_or(Operation::Send);
        let allowed = Side::BOTH.map(|side| match operation {
            Operation::Send => nics[side].attributes.limits.message_bytes,
            Operation::Read | Operation::Write => nics[side].attributes.limits.rdma_bytes,
        });
        let length = allowed.into_iter().fold(self.request_bytes, u32::min);
        for side in Side::BOTH {
            self.step::<()>(side.other(), Step::PostReceives)?;
            let round_trip: Duration = self.step(side, Step::RoundTrip)?;
            pair.from[side].round_trip_us = Some(round_trip.as_nanos() as f64 / 1000.0);
            // The data of a read flows towards its initiator.
            let initiator = if operation == Operation::Read { side.other() } else { side };
            pair.from[side].bytes_per_second = Some(self.step(initiator, Step::Bandwidth(operation, length))?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_pair_comes_once_and_each_nic_comes_early() {
        for (local, remote) in [(0, 3), (1, 1), (4, 4), (2, 5), (6, 4)] {
            let places = places(local, remote);
            let distinct: BTreeSet<_> = places.iter().map(|place| (place.local, place.remote)).collect();
            assert_eq!([places.len(), distinct.len()], [local * remote; 2]);
            let early = |side| places.iter().take(local.max(remote)).map(|place| place[side]).collect::<BTreeSet<_>>();
            assert!(local == 0 || [early(Side::Local).len(), early(Side::Remote).len()] == [local, remote]);
        }
    }
}
