// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor agent`: uses one host's NICs and watches its processes as the coordinator asks, over standard input and output.

use std::io::{self, BufRead, Write};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use efa_rs::{Device, Domain};
use rustix::system::uname;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::facts::{Nic, PeerHost, UnusableNic};
use super::measure;
use super::probe::{self, Prober};
use super::protocol::{Address, Arrivals, Greeting, HostWatch, PROTOCOL, Probe, REPLY, REQUEST, Request, Setup, Step};
use crate::failure::{self, Failure};
use crate::gather::device;
use crate::gather::memlock::Memlock;
use crate::gather::process::watch::Watch;
use crate::gather::sysfs::{self, Sysfs};
use crate::gather::transfer::{Destination, Endpoint, Shape, Transport};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// How long to wait for the first request, which brings the real time limit.
pub const FIRST_TIME_LIMIT: Duration = Duration::from_secs(120);

/// Answers requests until standard input ends, and then ends the process.
pub fn serve() -> Result<()> {
    greet()?;
    let requests = Requests::listen();
    let (mut request, mut watch) = (requests.next_within(FIRST_TIME_LIMIT)?, None);
    loop {
        match request {
            Request::Describe { only, time_limit } => {
                end_after(time_limit);
                reply(describe_host(&only).map_err(|error| error.to_string()))?;
            }
            Request::Watch { options, limit, time_limit } => {
                end_after(time_limit);
                let processes = watch.get_or_insert_with(|| Watch::new(options, None)).observe(limit, || ());
                reply(HostWatch { name: host_name(), instance_type: Sysfs::locate().instance_type(), processes })?;
            }
            Request::OpenAll { nics, peers } => serve_probe(&requests, &nics, peers)?,
            Request::Open(setup) => match Device::open(&setup.nic) {
                Ok(device) => {
                    let outcome = serve_pair(&requests, &device, &setup)?;
                    // The coordinator may end the agent as soon as it has the last reply.
                    close(device);
                    reply(outcome)?;
                }
                Err(error) => reply(Err::<(), Failure>(error.into()))?,
            },
        }
        request = requests.next()?;
    }
}

/// A connection can break without ending the input, and the agent must not stay behind.
fn end_after(limit: Duration) {
    thread::spawn(move || {
        thread::sleep(limit.saturating_add(Duration::from_secs(5)));
        end_now()
    });
}

fn end_now() -> ! {
    // SAFETY: no library's exit handler runs, so none can race with a verb in another thread. The kernel cleans up.
    unsafe { libc::_exit(0) }
}

/// The requests on standard input.
pub struct Requests(Receiver<String>);

impl Requests {
    /// Reads in a thread of its own, so that the end of the input ends the process even while a verb hangs.
    pub fn listen() -> Self {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            for line in io::stdin().lock().lines().map_while(io::Result::ok) {
                if let Some((_, request)) = line.split_once(REQUEST) {
                    let _ = sender.send(request.to_owned());
                }
            }
            end_now()
        });
        Self(receiver)
    }

    /// Waits for the next request.
    pub fn next<T: DeserializeOwned>(&self) -> Result<T> {
        self.next_within(Duration::MAX)
    }

    /// The same, with a limit on the wait.
    pub fn next_within<T: DeserializeOwned>(&self, limit: Duration) -> Result<T> {
        serde_json::from_str(&self.0.recv_timeout(limit)?).context("an unexpected request")
    }
}

/// Sends an agent's first message.
pub fn greet() -> Result<()> {
    reply(Greeting { protocol: PROTOCOL, version: VERSION.to_owned() })
}

/// Answers a request.
pub fn reply(message: impl Serialize) -> Result<()> {
    // A login script or a library may have left a line unfinished.
    let line = format!("\n{REPLY}{}\n", serde_json::to_string(&message)?);
    Ok(io::stdout().write_all(line.as_bytes())?)
}

fn describe_host(only: &[String]) -> Result<PeerHost> {
    let adapters = sysfs::choose(Sysfs::locate().adapters(), only)?;
    let adapters: Vec<_> = adapters.into_iter().map(|adapter| (adapter.try_node(), adapter)).collect();
    let may_lack_some = only.is_empty() && adapters.iter().any(|(access, _)| access.is_usable());
    let (mut devices, mut unusable) = (Vec::new(), Vec::new());
    for (access, adapter) in adapters.into_iter().filter(|(access, _)| !(may_lack_some && access.is_withheld())) {
        let described = match access.is_usable() {
            true => device::with(&adapter.name, device::describe).map_err(|failure| failure.to_string()),
            false => Err("its device node does not open".to_owned()),
        };
        match described {
            Ok(attributes) => {
                devices.push(Nic { name: adapter.name, pci_device_id: adapter.pci_device_id, attributes })
            }
            Err(reason) => unusable.push(UnusableNic { name: adapter.name, reason }),
        }
    }
    let instance_type = Sysfs::locate().instance_type();
    Ok(PeerHost {
        name: host_name(),
        instance_type,
        version: VERSION.to_owned(),
        memlock: Memlock::read(),
        devices,
        unusable,
    })
}

/// The hosts of `efa-sim` share the machine's name, and have their own in a variable.
fn host_name() -> String {
    env::var("EFA_SIM_HOST").unwrap_or_else(|_| uname().nodename().to_string_lossy().into_owned())
}

/// Creates a QP in RTS.
fn open(device: &Device, setup: &Setup, buffer_bytes: usize) -> failure::Result<(Endpoint, Address)> {
    let &Setup { ref operations, depth, timeout, .. } = setup;
    let transport = Transport::Srd;
    let shape = Shape { transport, operations, depth, inline_bytes: 0, buffer_bytes, events: false, counters: &[] };
    let endpoint = Endpoint::new(&Domain::new(device)?, &shape, timeout)?;
    let address = Address { gid: device.gid(), qp: endpoint.number(), buffer: endpoint.remote() };
    Ok((endpoint, address))
}

/// An agent closes a device after a failure too, unlike `device::with`, because it goes on to other pairs.
fn close(device: Device) {
    // What cannot be destroyed stays until the process ends. The self-test is what checks destruction.
    let _ = device.close();
}

fn serve_probe(requests: &Requests, setups: &[Setup], peers: usize) -> Result<()> {
    let devices: Vec<_> = setups.iter().map(|setup| Device::open(&setup.nic).map_err(Failure::from)).collect();
    let (mut probers, mut addresses) = (Vec::new(), Vec::new());
    for (device, setup) in devices.iter().zip(setups) {
        let opened = (device.as_ref().map_err(Failure::clone))
            .and_then(|device| open(device, setup, probe::BUFFER_BYTES))
            .and_then(|(endpoint, address)| Ok((Prober::new(endpoint, peers)?, address)));
        addresses.push(opened.as_ref().map(|(_, address)| *address).map_err(Failure::clone));
        probers.push(opened.ok().map(|(prober, _)| prober));
    }
    reply(addresses)?;

    let Probe(peers) = requests.next()?;
    for ((index, prober), peers) in (0..).zip(&mut probers).zip(&peers) {
        prober.iter_mut().for_each(|prober| prober.send(index, peers));
    }
    let start = Instant::now();
    let results = probers.iter_mut().map(|prober| prober.as_mut().map_or(Vec::new(), |prober| prober.results(start)));
    reply(results.collect::<Vec<_>>())?;

    let Arrivals = requests.next()?;
    let arrivals: Vec<_> = probers.into_iter().map(|prober| prober.map_or(Vec::new(), Prober::arrivals)).collect();
    devices.into_iter().flatten().for_each(close);
    reply(arrivals)
}

/// Returns the last reply, which answers either a [`Step::Close`] or a [`Request::Open`] that failed.
fn serve_pair(requests: &Requests, device: &Device, setup: &Setup) -> Result<failure::Result<()>> {
    let (mut endpoint, address) = match open(device, setup, measure::BUFFER_BYTES as usize) {
        Ok(opened) => opened,
        Err(failure) => return Ok(Err(failure)),
    };
    reply(failure::Result::Ok(address))?;
    let mut destination = None;
    loop {
        let peer = destination.as_ref().context("a request came before the peer's address");
        match requests.next()? {
            Step::Connect(Address { gid, qp, buffer }) => {
                reply(Destination::new(&endpoint, gid, qp, buffer).map(|target| destination = Some(target)))
            }
            Step::Expect(plan, round) => reply(endpoint.expect(&plan, round)),
            Step::Initiate(plan, round) => reply(endpoint.initiate(&plan, round, peer?)),
            Step::Verify(plan, round) => reply(endpoint.verify(&plan, round, peer?.peer.address().qp.into())),
            Step::PostReceives => reply(measure::post_receives(&mut endpoint, setup.depth)),
            Step::RoundTrip => reply(measure::round_trip(&mut endpoint, peer?, setup.depth)),
            Step::Bandwidth(operation, length) => {
                reply(measure::bandwidth(&mut endpoint, peer?, setup.depth, operation, length))
            }
            Step::Close => return Ok(Ok(())),
        }?;
    }
}
