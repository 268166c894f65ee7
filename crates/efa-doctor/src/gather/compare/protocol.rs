// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What the coordinator asks of the agents and their workers. The lines are framed as those of `efa-doctor peer`, and
//! each answer is a [`trouble::Result`](super::trouble::Result).

use std::time::Duration;

use efa_rs::Address;
use serde::{Deserialize, Serialize};

use super::cases::Case;
use crate::gather::library_file::Implementation;
use crate::gather::transfer::Plan;

/// The hidden commands that run an agent and a worker.
pub const AGENT: &str = "compare-agent";
pub const WORKER: &str = "compare-worker";

/// A request to an agent.
#[derive(Serialize, Deserialize)]
pub struct Errand {
    /// If there is one, the agent first replaces its worker with one on this provider.
    pub start: Option<Implementation>,
    pub order: Order,
    /// How long the worker may take.
    pub limit: Duration,
}

/// The addresses of a worker's links.
pub type Addresses = Vec<[u8; Address::BYTES]>;

/// A request to a worker.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// The first: open the device, check whose code serves it, and give the [`Addresses`] of this many links.
    Open { device: Option<String>, provider: Implementation, links: usize, timeout: Duration },
    /// Lead the links to those of the other worker. One of the two `leads`, and so takes the first turn in all work.
    Connect { addresses: Addresses, leads: bool },
    /// Describe the machine and the provider.
    Describe,
    /// Do these turns of a case, and say what the other provider must see too.
    Exercise { case: Case, plan: Plan, first_turn: usize, turns: usize },
    /// Take each measure over this many laps.
    Time { laps: usize },
    /// Read the device's profile.
    Profile,
    /// Make the experiment with this index.
    Experiment(usize),
    /// The last: destroy everything.
    Close,
}
