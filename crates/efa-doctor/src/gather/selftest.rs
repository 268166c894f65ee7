// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The self-tests. Each runs in a worker of its own, between two QPs of one device.

use std::mem::ManuallyDrop;
use std::time::Duration;

use efa_rs::{Counted, Counter, CounterLimits, Device, Domain, wait_for};
use serde::{Deserialize, Serialize};

use super::device::{self, Capability, Description};
use super::transfer::{BATCH, Destination, Endpoint, Operation, Plan, Shape, Transport};
use crate::failure::{Failure, Result};
use crate::words::{self, Bytes};

/// The depth of each queue.
const DEPTH: u32 = 16;
/// Enough to go round every ring more than twice, since a ring's phase changes with each lap.
const ROUNDS: usize = 24;
/// More than 4, so that the 2-bit count of events in the doorbell that arms a CQ wraps.
const EVENTS: usize = 6;

/// A self-test. `efa-doctor peer` runs the three for SRD between hosts.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Test {
    SendUd,
    SendSrd,
    RdmaRead,
    RdmaWrite,
    Events,
    Counters,
}

impl Test {
    /// The tests, in the order in which they run.
    pub const ALL: [Self; 6] =
        [Self::SendUd, Self::SendSrd, Self::RdmaRead, Self::RdmaWrite, Self::Events, Self::Counters];

    /// Why the test cannot run on such a device.
    pub fn obstacle(self, device: &Description) -> Option<&'static str> {
        let needed = match self {
            Self::SendUd | Self::SendSrd => return None,
            Self::RdmaRead => Capability::RdmaRead,
            Self::RdmaWrite => Capability::RdmaWrite,
            Self::Events => Capability::Events,
            Self::Counters => {
                let reason = "the device or its driver lacks them, or libibverbs is older than 65";
                return device.counters.is_none().then_some(reason);
            }
        };
        (!device.has(needed)).then_some("the device, its driver or this provider lacks it")
    }
}

/// What a [`Loopback`] is for.
#[derive(Clone, Copy)]
struct Setup<'a> {
    transport: Transport,
    operation: Operation,
    /// Whether the target has events.
    events: bool,
    /// The counters of the initiator, and those of the target.
    counters: [&'a [(&'a Counter, Counted)]; 2],
    timeout: Duration,
}

/// Two QPs of one device, and the transfers that go between them.
struct Loopback {
    initiator: Endpoint,
    target: Endpoint,
    destination: Destination,
    plan: Plan,
}

impl Loopback {
    /// Makes one for a piece of work. It is destroyed only if that succeeds, because after a failure that might hang too.
    fn with<T>(device: &Device, setup: Setup, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let Setup { transport, operation, events, counters, timeout } = setup;
        let (limits, inline_bytes) = (device::limits(device), device.limits().inline_bytes);
        let plan = Plan::new(transport, operation, inline_bytes, &[&limits]);
        let depth = DEPTH.min(limits.send_depth).min(limits.receive_depth).min(limits.cq_depth / 2);
        let (domain, operations, buffer_bytes) = (Domain::new(device)?, &[operation], plan.buffer_bytes());
        let endpoint = |events, counters| {
            let shape = Shape { transport, operations, depth, inline_bytes, buffer_bytes, events, counters };
            Endpoint::new(&domain, &shape, timeout)
        };
        let (initiator, target) = (endpoint(false, counters[0])?, endpoint(events, counters[1])?);
        let destination = Destination::new(&initiator, device.gid(), target.number(), target.remote())?;
        let mut this = ManuallyDrop::new(Self { initiator, target, destination, plan });
        work(&mut this).inspect(|_| drop(ManuallyDrop::into_inner(this)))
    }

    fn exchange(&mut self, round: usize) -> Result<()> {
        self.target.expect(&self.plan, round)?;
        self.initiator.initiate(&self.plan, round, &self.destination)?;
        self.target.verify(&self.plan, round, self.initiator.number())
    }
}

/// Runs a test, and returns what was checked, in words.
pub fn run(device: &Device, test: Test, timeout: Duration) -> Result<String> {
    let send =
        Setup { transport: Transport::Srd, operation: Operation::Send, events: false, counters: [&[]; 2], timeout };
    match test {
        Test::SendUd => Loopback::with(device, Setup { transport: Transport::Ud, ..send }, transfers),
        Test::SendSrd => Loopback::with(device, send, transfers),
        Test::RdmaRead => Loopback::with(device, Setup { operation: Operation::Read, ..send }, transfers),
        Test::RdmaWrite => Loopback::with(device, Setup { operation: Operation::Write, ..send }, transfers),
        Test::Events => Loopback::with(device, Setup { events: true, ..send }, events),
        Test::Counters => counters(device, send),
    }
}

fn transfers(loopback: &mut Loopback) -> Result<String> {
    for round in 0..ROUNDS {
        loopback.exchange(round)?;
    }
    let longest = Bytes(loopback.plan.longest() as u64);
    Ok(format!("{} transfers of up to {longest}, data checked", ROUNDS * BATCH))
}

fn events(loopback: &mut Loopback) -> Result<String> {
    let timeout = loopback.target.timeout;
    for round in 0..EVENTS {
        loopback.target.queues.arm()?;
        loopback.exchange(round)?;
        if !loopback.target.queues.take_event(timeout)? {
            return Err(Failure::NoEvent { waited: timeout });
        }
    }
    Ok(format!("{EVENTS} events, each after arming the CQ"))
}

fn counters(device: &Device, setup: Setup) -> Result<String> {
    let unsupported = Failure::call("ibv_query_comp_cntr_caps", libc::EOPNOTSUPP);
    let caps = CounterLimits::of(device)?.ok_or(unsupported)?;
    let wrapped = |count: u64| caps.max_value.checked_add(1).map_or(count, |modulus| count % modulus);
    let expect = |what: &str, read: &dyn Fn() -> efa_rs::Result<u64>, count: u64| {
        let expected = wrapped(count);
        // A counter may lag behind its completions and commands.
        match wait_for(setup.timeout, || read().map(|value| (value == expected).then_some(())))? {
            Some(()) => Ok(()),
            None => Err(Failure::Counter { what: what.to_owned(), value: read()?, expected }),
        }
    };

    let mut counter = Counter::new(device)?;
    let mut checked = Vec::new();
    for (operation, needed, at_initiator, at_target) in [
        (Operation::Send, None, Counted::Send, Some(Counted::Receive)),
        // Whether the target of a write with immediate data counts a receive too is not documented.
        (Operation::Write, Some(efa_rs::Capability::RdmaWrite), Counted::Write, None),
        (Operation::Read, Some(efa_rs::Capability::RdmaRead), Counted::Read, Some(Counted::RemoteRead)),
    ] {
        if needed.is_some_and(|needed| !device.has(needed)) {
            continue;
        }
        let attached = [Some(at_initiator), at_target].map(|counted| {
            counted.filter(|counted| caps.operations.contains(counted)).map(|counted| (&counter, counted))
        });
        checked.extend(attached.iter().flatten().map(|&(_, counted)| words::name(device::Counted::from(counted))));
        let counters = attached.each_ref().map(Option::as_slice);
        Loopback::with(device, Setup { operation, counters, ..setup }, |loopback| {
            loopback.exchange(0)?;
            expect("the count of completed requests", &|| counter.value(), (checked.len() * BATCH) as u64)
        })?;
    }
    expect("the count of errors", &|| counter.errors(), 0)?;
    match counter.set(wrapped(1), Duration::ZERO) {
        Ok(()) | Err(efa_rs::Error::TimedOut(_)) => expect("a counter that was set", &|| counter.value(), 1)?,
        Err(error) => return Err(error.into()),
    }
    counter.add(2)?;
    expect("a counter that was added to", &|| counter.value(), 3)?;
    checked.extend(["set", "add"].map(String::from));
    Ok(checked.join(", "))
}
