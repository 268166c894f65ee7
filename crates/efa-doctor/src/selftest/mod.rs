//! The self-tests. Each runs in a worker of its own, between two QPs of one device.

mod link;

use std::time::{Duration, Instant};
use std::{fmt, thread};

use serde::{Deserialize, Serialize};

use crate::device::{self, Capability, Counted, Description};
use crate::failure::{Failure, Result};
use crate::render::{self, Bytes};
use crate::verbs::{Device, Operation, Transport};
use link::{BATCH, Link};

/// Enough to go round every ring more than twice, since a ring's phase changes with each lap.
const ROUNDS: usize = 24;
/// The doorbell that arms a CQ numbers its events modulo 4.
const EVENTS: usize = 6;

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

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&render::name(self))
    }
}

/// Returns what was checked, in words.
pub fn run(device: &Device, test: Test, patience: Duration) -> Result<String> {
    let link = |transport, operation| Link::new(device, transport, operation, None, patience);
    match test {
        Test::SendUd => transfers(link(Transport::Ud, Operation::Send)?),
        Test::SendSrd => transfers(link(Transport::Srd, Operation::Send)?),
        Test::RdmaRead => transfers(link(Transport::Srd, Operation::Read)?),
        Test::RdmaWrite => transfers(link(Transport::Srd, Operation::Write)?),
        Test::Events => events(device, patience),
        Test::Counters => counters(device, patience),
    }
}

fn transfers(link: Link) -> Result<String> {
    link.make_ready()?;
    for round in 0..ROUNDS {
        link.exchange(round)?;
    }
    let longest = Bytes(link.longest() as u64);
    Ok(format!("{} transfers of up to {longest}, data checked", ROUNDS * BATCH))
}

fn events(device: &Device, patience: Duration) -> Result<String> {
    let channel = device.create_channel()?;
    let link = Link::new(device, Transport::Srd, Operation::Send, Some(channel), patience)?;
    link.make_ready()?;
    for round in 0..EVENTS {
        link.target_cq.arm()?;
        link.exchange(round)?;
        if !channel.take_event(patience)? {
            return Err(Failure::NoEvent { waited: patience });
        }
    }
    Ok(format!("{EVENTS} events, each after arming the CQ"))
}

fn counters(device: &Device, patience: Duration) -> Result<String> {
    let unsupported = Failure::Call { verb: "ibv_query_comp_cntr_caps", errno: libc::EOPNOTSUPP };
    let caps = device::counters(device)?.ok_or(unsupported)?;
    let expect = |what, read: &dyn Fn() -> Result<u64>, count: u64| {
        let expected = caps.max_value.checked_add(1).map_or(count, |modulus| count % modulus);
        // A counter may lag behind its completions and commands.
        match wait_for(patience, || Ok((read()? == expected).then_some(())))? {
            Some(()) => Ok(()),
            None => Err(Failure::Counter { what, value: read()?, expected }),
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
        let link = match Link::new(device, Transport::Srd, operation, None, patience) {
            Err(failure) if failure.is_unsupported() => continue,
            link => link?,
        };
        for (qp, counted) in [(link.initiator, Some(at_initiator)), (link.target, at_target)] {
            if let Some(counted) = counted.filter(|counted| caps.operations.contains(counted)) {
                counter.attach(qp, counted.bit())?;
                checked.push(render::name(counted));
                total += BATCH as u64;
            }
        }
        link.make_ready()?;
        link.exchange(0)?;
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

/// Repeats `attempt` until it gives something, or the time is up.
fn wait_for<T>(patience: Duration, attempt: impl Fn() -> Result<Option<T>>) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let is_last_try = start.elapsed() >= patience;
        match attempt()? {
            None if !is_last_try => thread::sleep(Duration::from_micros(20)),
            outcome => return Ok(outcome),
        }
    }
}
