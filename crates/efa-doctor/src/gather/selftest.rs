// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The self-tests. Each runs in a worker of its own, between two QPs of one device.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::device::{self, Capability, Counted, Description};
use super::transfer::{BATCH, Destination, Endpoint, Plan, wait_for};
use crate::failure::{Failure, Result};
use crate::verbs::{Channel, Device, Operation, QpShape, Transport};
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

/// Two QPs of one device, and the transfers that go between them.
struct Loopback<'d> {
    initiator: Endpoint<'d>,
    target: Endpoint<'d>,
    destination: Destination<'d>,
    plan: Plan,
}

impl<'d> Loopback<'d> {
    /// The QPs are left in RESET. `channel` gets the target's events.
    fn new(
        device: &'d Device,
        transport: Transport,
        operation: Operation,
        channel: Option<Channel>,
        timeout: Duration,
    ) -> Result<Self> {
        let limits = device::limits(device)?;
        let inline_bytes = device.efa_attributes()?.inline_buf_size.into();
        let plan = Plan::new(transport, operation, inline_bytes, &[&limits]);
        let depth = DEPTH.min(limits.send_depth).min(limits.receive_depth);
        let shape = QpShape { transport, operations: &[operation], depth, inline_bytes };
        let pd = device.create_pd()?;
        let endpoint = |channel| {
            let cq = match (transport, channel) {
                (Transport::Srd, None) => device.create_extended_cq(depth)?,
                _ => device.create_cq(depth, channel)?,
            };
            Endpoint::new(pd, cq, &shape, plan.buffer_bytes(), timeout)
        };
        let (initiator, target) = (endpoint(None)?, endpoint(channel)?);
        let ah = pd.create_ah(device.gid()?)?;
        let destination = Destination { ah, qp: target.qp.number(), buffer: target.buffer.remote() };
        Ok(Self { initiator, target, destination, plan })
    }

    fn make_ready(&self) -> Result<()> {
        self.initiator.qp.make_ready()?;
        self.target.qp.make_ready()
    }

    fn exchange(&self, round: usize) -> Result<()> {
        self.target.expect(&self.plan, round)?;
        self.initiator.initiate(&self.plan, round, &self.destination)?;
        self.target.verify(&self.plan, round, self.initiator.qp.number())
    }
}

/// Runs a test, and returns what was checked, in words.
pub fn run(device: &Device, test: Test, timeout: Duration) -> Result<String> {
    let loopback = |transport, operation| Loopback::new(device, transport, operation, None, timeout);
    match test {
        Test::SendUd => transfers(loopback(Transport::Ud, Operation::Send)?),
        Test::SendSrd => transfers(loopback(Transport::Srd, Operation::Send)?),
        Test::RdmaRead => transfers(loopback(Transport::Srd, Operation::Read)?),
        Test::RdmaWrite => transfers(loopback(Transport::Srd, Operation::Write)?),
        Test::Events => events(device, timeout),
        Test::Counters => counters(device, timeout),
    }
}

fn transfers(loopback: Loopback) -> Result<String> {
    loopback.make_ready()?;
    for round in 0..ROUNDS {
        loopback.exchange(round)?;
    }
    let longest = Bytes(loopback.plan.longest() as u64);
    Ok(format!("{} transfers of up to {longest}, data checked", ROUNDS * BATCH))
}

fn events(device: &Device, timeout: Duration) -> Result<String> {
    let channel = device.create_channel()?;
    let loopback = Loopback::new(device, Transport::Srd, Operation::Send, Some(channel), timeout)?;
    loopback.make_ready()?;
    for round in 0..EVENTS {
        loopback.target.cq.arm()?;
        loopback.exchange(round)?;
        if !channel.take_event(timeout)? {
            return Err(Failure::NoEvent { waited: timeout });
        }
    }
    Ok(format!("{EVENTS} events, each after arming the CQ"))
}

fn counters(device: &Device, timeout: Duration) -> Result<String> {
    let unsupported = Failure::call("ibv_query_comp_cntr_caps", libc::EOPNOTSUPP);
    let caps = device::counters(device)?.ok_or(unsupported)?;
    let expect = |what: &str, read: &dyn Fn() -> Result<u64>, count: u64| {
        let expected = caps.max_value.checked_add(1).map_or(count, |modulus| count % modulus);
        // A counter may lag behind its completions and commands.
        match wait_for(timeout, || Ok((read()? == expected).then_some(())))? {
            Some(()) => Ok(()),
            None => Err(Failure::Counter { what: what.to_owned(), value: read()?, expected }),
        }
    };

    let counter = device.create_counter()?;
    let completions = || counter.completions();
    let mut checked = Vec::new();
    let mut total = 0;
    for (operation, at_initiator, at_target) in [
        (Operation::Send, Counted::Send, Some(Counted::Receive)),
        // Whether the target of a write with immediate data counts a receive too is not documented.
        (Operation::Write, Counted::Write, None),
        (Operation::Read, Counted::Read, Some(Counted::RemoteRead)),
    ] {
        let loopback = match Loopback::new(device, Transport::Srd, operation, None, timeout) {
            Err(failure) if failure.is_unsupported() => continue,
            loopback => loopback?,
        };
        for (qp, counted) in [(loopback.initiator.qp, Some(at_initiator)), (loopback.target.qp, at_target)] {
            if let Some(counted) = counted.filter(|counted| caps.operations.contains(counted)) {
                counter.attach(qp, counted.bit())?;
                checked.push(words::name(counted));
                total += BATCH as u64;
            }
        }
        loopback.make_ready()?;
        loopback.exchange(0)?;
        expect("the count of completed requests", &completions, total)?;
    }
    expect("the count of errors", &|| counter.errors(), 0)?;
    counter.set(1)?;
    expect("a counter that was set", &completions, 1)?;
    counter.add(2)?;
    expect("a counter that was added to", &completions, 3)?;
    checked.extend(["set", "add"].map(String::from));
    Ok(checked.join(", "))
}
