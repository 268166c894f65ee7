// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What the coordinator and an agent say to each other.
//!
//! Each message is one line: a marker and some JSON. Any other line, such as a login's banner or a terminal's echo, is
//! not part of the protocol. The agent greets first, and then answers each request once.

use std::net::Ipv6Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::gather::process::observation::Observation;
use crate::gather::process::watch;
use crate::gather::transfer::{Operation, Plan, RemoteRegion};

/// Raise it on any change to a message other than the [`Greeting`], which must never change.
pub const PROTOCOL: u32 = 3;
/// Precedes each of the coordinator's messages.
pub const REQUEST: &str = "efa-doctor request: ";
/// Precedes each of an agent's messages.
pub const REPLY: &str = "efa-doctor reply: ";

/// An agent's first message.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub protocol: u32,
    /// The version of efa-doctor.
    pub version: String,
}

/// A request while no NIC is open.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Describe the host and the named NICs, or all. End after `time_limit`, whatever happens to the connection.
    Describe { only: Vec<String>, time_limit: Duration },
    /// Observe every process that has an EFA open, for up to `limit`, and give a [`HostWatch`]. A later request goes
    /// on from the earlier one. End after `time_limit`, whatever happens to the connection.
    Watch { options: watch::Options, limit: Duration, time_limit: Duration },
    /// Open all of these NICs, ready for a message from each of `peers` others, and give their addresses. A [`Probe`]
    /// follows, and then an [`Arrivals`].
    OpenAll { nics: Vec<Setup>, peers: usize },
    /// Open one NIC, and give its address. If that succeeds, [`Step`]s follow.
    Open(Setup),
}

/// A host, and what its agent has observed of its processes.
#[derive(Default, Serialize, Deserialize)]
pub struct HostWatch {
    pub name: String,
    pub instance_type: Option<String>,
    pub processes: Vec<Observation>,
}

/// Send one message from each open NIC to each address in its list, and say how each send ended. A peer that did not
/// open is `None`.
#[derive(Serialize, Deserialize)]
pub struct Probe(pub Vec<Vec<Option<Address>>>);

/// Say whose messages reached each NIC, and close them all.
#[derive(Serialize, Deserialize)]
pub struct Arrivals;

/// A request while one NIC is open.
#[derive(Serialize, Deserialize)]
pub enum Step {
    /// Create an address handle for the other NIC of the pair. It comes before any traffic.
    Connect(Address),
    /// The three steps of a checked batch of transfers.
    Expect(Plan, usize),
    Initiate(Plan, usize),
    Verify(Plan, usize),
    /// Post receives for all that the other end sends while it measures.
    PostReceives,
    /// Measure the round trip.
    RoundTrip,
    /// Measure the bandwidth, with requests of this kind and length.
    Bandwidth(Operation, u32),
    Close,
}

/// How to open a NIC.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub nic: String,
    pub operations: Vec<Operation>,
    /// The depth of each of the QP's queues.
    pub depth: u32,
    /// How long to wait for each completion.
    pub timeout: Duration,
}

/// How to reach an open NIC.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Address {
    pub gid: Ipv6Addr,
    pub qp: u32,
    pub buffer: RemoteRegion,
}
