// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What `efa-doctor peer` finds out.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::gather::device::Description;
use crate::gather::host::{TestReport, Verdict};
use crate::gather::memlock::Memlock;

/// One of the two hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Side {
    /// The one on which the user ran efa-doctor.
    Local,
    /// The one that the user's command leads to.
    Remote,
}

impl Side {
    /// The two sides, the local one first.
    pub const BOTH: [Self; 2] = [Self::Local, Self::Remote];

    /// The opposite side.
    pub fn other(self) -> Self {
        match self {
            Self::Local => Self::Remote,
            Self::Remote => Self::Local,
        }
    }
}

/// A value for each [`Side`].
#[derive(Clone, Copy, Default, Serialize)]
pub struct Both<T> {
    pub local: T,
    pub remote: T,
}

impl<T> Both<T> {
    /// Makes the local value and then the remote one.
    pub fn from_fn(mut make: impl FnMut(Side) -> T) -> Self {
        Self { local: make(Side::Local), remote: make(Side::Remote) }
    }

    /// The same, for values that may fail to be made.
    pub fn try_from_fn<E>(mut make: impl FnMut(Side) -> Result<T, E>) -> Result<Self, E> {
        Ok(Self { local: make(Side::Local)?, remote: make(Side::Remote)? })
    }
}

impl<T> Index<Side> for Both<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        match side {
            Side::Local => &self.local,
            Side::Remote => &self.remote,
        }
    }
}

impl<T> IndexMut<Side> for Both<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        match side {
            Side::Local => &mut self.local,
            Side::Remote => &mut self.remote,
        }
    }
}

/// The two hosts, and the traffic between them.
#[derive(Serialize)]
pub struct Peers {
    #[serde(flatten)]
    pub hosts: Both<PeerHost>,
    /// Every pair of usable NICs. The first few pairs take in each NIC once.
    pub pairs: Vec<Pair>,
    /// Why the later pairs were skipped.
    #[serde(skip)]
    pub interruption: Option<Interruption>,
}

/// One host, as its agent describes it.
#[derive(Serialize, Deserialize)]
pub struct PeerHost {
    pub name: String,
    pub instance_type: Option<String>,
    /// The version of its efa-doctor.
    pub version: String,
    pub memlock: Memlock,
    pub devices: Vec<Nic>,
    pub unusable: Vec<UnusableNic>,
}

/// A NIC that could be opened and queried.
#[derive(Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub pci_device_id: Option<u16>,
    pub attributes: Description,
}

/// A NIC that could not.
#[derive(Serialize, Deserialize)]
pub struct UnusableNic {
    pub name: String,
    pub reason: String,
}

/// The traffic between one NIC of each host.
#[derive(Serialize)]
pub struct Pair {
    /// The names of the two NICs.
    #[serde(flatten)]
    pub nics: Both<String>,
    pub result: Verdict,
    /// The traffic that each of the two starts.
    pub from: Both<Direction>,
    /// What went wrong, and on which side it showed.
    #[serde(skip)]
    pub failures: Vec<(Side, Failure)>,
}

impl Pair {
    /// A pair that has yet to be tested.
    pub fn untested(nics: Both<&Nic>) -> Self {
        let nics = Both::from_fn(|side| nics[side].name.clone());
        Self { nics, result: Verdict::Skipped, from: Both::default(), failures: Vec::new() }
    }
}

/// The traffic that one NIC of a pair starts.
#[derive(Default, Serialize)]
pub struct Direction {
    pub tests: Vec<TestReport>,
    /// The median time from posting a small send to its completion, which waits for the peer's acknowledgement.
    pub round_trip_us: Option<f64>,
    /// How fast data flows from this NIC to the other, in the best of a few bursts.
    pub bytes_per_second: Option<u64>,
    /// Whether its first message reached the other NIC, which it may have even if no acknowledgement came back.
    #[serde(skip)]
    pub arrived: bool,
}

/// Why the run ended before every pair was tested.
pub enum Interruption {
    /// The run's time limit was reached.
    OutOfTime(Duration),
    /// An agent ended, hung or spoke nonsense, as the text describes.
    Lost(Side, String),
}
