// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The settings of a cluster.

use std::time::Duration;

use crate::fabric::{Host, NicIdentity};
use crate::fault::Fault;
use crate::profile::Profile;

/// Everything that is chosen before a cluster starts.
#[derive(Clone)]
pub struct Config {
    /// The shape of every NIC.
    pub profile: Profile,
    /// The hosts. There is at least one.
    pub hosts: Vec<Host>,
    /// How many NICs each host has.
    pub devices: usize,
    /// Their names and GUIDs, if the hosts are of an instance type.
    pub identities: Vec<NicIdentity>,
    /// Part of every address, so that one cluster's addresses mean nothing in another.
    pub fabric_id: u32,
    /// The NICs answer admin commands, but never read a doorbell or write a ring.
    pub passive: bool,
    /// How long a QP waits for more SRD requests to shuffle with those that it has. With zero,
    /// requests and their bytes arrive in order.
    pub reorder: Duration,
    /// A hazard is also a violation.
    pub strict: bool,
    /// The consumer index in a CQ's doorbell is taken to be up to date.
    pub strict_cq: bool,
    /// The seed for reordering, and for faults that hit a share of their events.
    pub seed: u64,
    /// The faults that apply from the start. Each must have passed [`Fault::check`].
    pub faults: Vec<Fault>,
    /// How many destroyed QPs keep their place in the statistics.
    pub history: usize,
}

impl Config {
    /// One host with this many NICs, on which nothing goes wrong.
    pub fn new(profile: Profile, devices: usize) -> Self {
        Self {
            profile,
            hosts: vec![Host::default()],
            devices,
            identities: Vec::new(),
            fabric_id: 0,
            passive: false,
            reorder: Duration::ZERO,
            strict: false,
            strict_cq: false,
            seed: 0,
            faults: Vec::new(),
            history: 0,
        }
    }
}
