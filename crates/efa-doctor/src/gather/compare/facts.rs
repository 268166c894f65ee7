// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What `efa-doctor compare` finds out. All that is serialised may be posted in public.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use super::noise::Ratio;
use super::profile::Profile;
use super::trouble::Trouble;
use crate::gather::device::{Capability, Counters, Limits};
use crate::gather::library_file::Implementation;
use crate::gather::peer::facts::Both;

/// The word for `IBV_WC_GENERAL_ERR` in a detail. Old stock providers give that where later ones name the error.
pub const GENERAL_ERROR: &str = "general";

/// One of the two providers.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rival {
    Stock,
    /// libefa-rs, or in a control the stock provider again.
    Ours,
}

impl Rival {
    /// The two, with the reference first.
    pub const BOTH: [Self; 2] = [Self::Stock, Self::Ours];
}

/// A value for each [`Rival`].
#[derive(Clone, Default, Serialize)]
pub struct Rivals<T> {
    pub stock: T,
    pub ours: T,
}

impl<T> Index<Rival> for Rivals<T> {
    type Output = T;

    fn index(&self, rival: Rival) -> &T {
        if rival == Rival::Stock { &self.stock } else { &self.ours }
    }
}

impl<T> IndexMut<Rival> for Rivals<T> {
    fn index_mut(&mut self, rival: Rival) -> &mut T {
        if rival == Rival::Stock { &mut self.stock } else { &mut self.ours }
    }
}

/// The whole comparison.
#[derive(Serialize)]
pub struct Comparison {
    /// Whether the stock provider ran in the place of ours too.
    pub control: bool,
    /// The text by which the checks were chosen, if not all were run.
    pub only: Option<String>,
    /// Whether the remote end was started through a command.
    pub through_command: bool,
    pub hosts: Both<Machine>,
    /// What served each end. Ours is `None` if it could not open the devices.
    pub providers: Rivals<Option<Both<Provider>>>,
    pub checks: Vec<Check>,
    pub speed: Vec<Figure>,
    /// The local device, as a profile of `efa-sim`.
    pub profile: Option<Profile>,
    pub experiments: Vec<Experiment>,
    /// Why the run ended early.
    #[serde(skip)]
    pub interruption: Option<Trouble>,
}

/// The host of one end.
#[derive(Serialize, Deserialize)]
pub struct Machine {
    pub instance_type: Option<String>,
    pub processor: Option<String>,
    pub architecture: String,
    pub kernel: String,
    /// The version of the kernel's driver. The one in Linux's own tree has none.
    pub driver: Option<String>,
    pub firmware: String,
    pub pci_device_id: u32,
    /// Whether the device says that it is one of `efa-sim run`.
    pub simulated: bool,
    pub efa_doctor: String,
}

/// The provider of one end, and what it offers.
#[derive(Serialize, Deserialize)]
pub struct Provider {
    pub implementation: Implementation,
    pub version: Option<String>,
    /// The release of libibverbs.
    pub libibverbs: Option<String>,
    pub limits: Limits,
    /// The longest inline message in a request of the ordinary size.
    pub narrow_inline_bytes: u32,
    pub capabilities: Vec<Capability>,
    pub counters: Option<Counters>,
    pub thread_domains: bool,
    pub inline_writes: bool,
}

/// One piece of work, and how it went on each provider.
#[derive(Serialize)]
pub struct Check {
    pub name: String,
    #[serde(flatten)]
    pub outcomes: Rivals<Outcome>,
}

impl Check {
    /// Whether both providers passed, but did not see the same.
    pub fn ends_differently(&self) -> bool {
        let Rivals { stock, ours } = &self.outcomes;
        let [expected, seen] = [stock, ours].map(|outcome| outcome.detail.split(' ').collect::<Vec<_>>());
        let agree = |(expected, seen): (&&str, &&str)| expected == seen || *expected == GENERAL_ERROR;
        let is_same = expected.len() == seen.len() && expected.iter().zip(&seen).all(agree);
        [stock.result, ours.result] == [Grade::Passed; 2] && !is_same
    }
}

/// How a piece of work went on one provider.
#[derive(Clone, Default, Serialize)]
pub struct Outcome {
    pub result: Grade,
    /// The transfers that were checked.
    pub transfers: u64,
    /// The attempts that were made again because a datagram was lost.
    pub losses: u64,
    /// What went wrong or is lacking. After a pass, it is what the other provider must have seen too.
    pub detail: String,
    #[serde(skip)]
    pub log: Vec<String>,
}

/// The result of a [`Check`] on one provider.
#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Grade {
    Passed,
    Failed,
    /// The device, the driver or this provider does not offer it.
    Lacking,
    #[default]
    NotRun,
}

impl Outcome {
    /// Records a failure, and keeps the count of the transfers before it.
    pub fn fail(&mut self, trouble: Trouble) {
        (self.result, self.detail, self.log) = (Grade::Failed, trouble.summary, trouble.log);
    }
}

/// What is timed.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Measure {
    /// From posting a batch until the other end's batch has come back.
    RoundTrip,
    /// From one message of a stream to the next.
    MessageRate,
    /// The time in the calls that post and poll one send and one receive.
    ProcessorTime,
}

/// One measure on both providers.
#[derive(Serialize)]
pub struct Figure {
    pub measure: Measure,
    /// The requests to a doorbell.
    pub batch: u32,
    /// The median of each provider's turns.
    pub nanoseconds: Rivals<f64>,
    /// The stock provider's time over ours.
    pub speedup: Ratio,
}

/// One of `efa-sim`'s guesses, beside the device's answer.
#[derive(Serialize)]
pub struct Experiment {
    /// The row of the table in `docs/efa-sim.md`.
    pub topic: &'static str,
    pub question: &'static str,
    pub model: &'static str,
    /// `None` if it could not be found out, for the reason in `obstacle`.
    pub device: Option<String>,
    pub obstacle: Option<String>,
}

impl Experiment {
    /// Whether the device has answered, and not as the model does.
    pub fn differs(&self) -> bool {
        self.device.as_ref().is_some_and(|answer| answer != self.model)
    }
}
