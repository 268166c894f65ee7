// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What `efa-doctor inspect` finds out. `None` stands for what cannot be known.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Serialize, Serializer};

use super::ring::{Completion, Queue};
use crate::gather::library_file::{Implementation, Kind};
use crate::gather::sysfs::HwCounters;
use crate::verbs::Transport;

/// Two looks at a process, a moment apart.
#[derive(Serialize)]
pub struct Process {
    #[serde(flatten)]
    pub now: Look,
    #[serde(skip)]
    pub before: Look,
    #[serde(rename = "interval_seconds", serialize_with = "as_seconds")]
    pub interval: Duration,
    /// Whether any request was posted, completed or polled between the looks, or any RDMA reached one of its NICs.
    pub moving: bool,
}

fn as_seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}

/// A process at one moment.
#[derive(Clone, Default, Serialize)]
pub struct Look {
    pub pid: i32,
    pub command: String,
    pub libraries: Vec<Library>,
    pub devices: Vec<Device>,
    /// In order of device and number.
    pub qps: Vec<Qp>,
    pub cqs: Vec<Cq>,
    pub counters: Vec<Counter>,
    /// Whether objects may be missing, because the provider's lists kept changing or are damaged.
    pub partial: bool,
    /// Whether a signal or a debugger has stopped it.
    #[serde(skip)]
    pub is_stopped: bool,
    /// The folder of its host under `efa-sim`, if efa-doctor does not run on that host and so cannot see its sysfs.
    #[serde(skip)]
    pub other_simulated_host: Option<PathBuf>,
    /// The index in `cqs` for each [`Cq::address`].
    #[serde(skip)]
    pub cq_indexes: HashMap<u64, usize>,
}

/// A libibverbs, libefa or libfabric that the process has mapped.
#[derive(Clone, Serialize)]
pub struct Library {
    pub kind: Kind,
    pub path: String,
    pub version: Option<String>,
    /// For a libefa, whose it is.
    pub implementation: Option<Implementation>,
    /// For a libibverbs, the name of its private ABI.
    pub private_abi: Option<String>,
    /// Whether its name is that of a copy in a Python wheel.
    pub bundled: bool,
    /// Whether the file has been removed or replaced since it was mapped.
    pub deleted: bool,
}

/// A NIC that the process has open.
#[derive(Clone, Serialize)]
pub struct Device {
    pub name: String,
    /// Whether libefa-rs describes its objects. Otherwise only the CQ rings can be found.
    pub described: bool,
    pub hw_counters: HwCounters,
    /// By how much each statistic rose since the previous look, if it did.
    pub hw_counters_rise: HwCounters,
}

/// A queue pair.
#[derive(Clone, Serialize)]
pub struct Qp {
    pub device: String,
    pub number: u32,
    pub transport: Transport,
    pub state: Option<QpState>,
    pub send: WorkQueue,
    pub receive: WorkQueue,
}

/// `enum ibv_qp_state`, in its order.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum QpState {
    Reset,
    Init,
    Rtr,
    Rts,
    Sqd,
    Sqe,
    Err,
}

/// The send or receive side of a QP.
#[derive(Clone, Default, Serialize)]
pub struct WorkQueue {
    pub depth: u32,
    /// The index in [`Look::cqs`] of the CQ that gets its completions.
    pub cq: Option<usize>,
    /// Whether the program has the ring and has posted nothing through the verbs, as on libfabric's direct path.
    pub direct: bool,
    /// The requests posted since the QP was created or reset.
    pub posted: Option<u64>,
    /// Of those, the ones whose completions have not been polled.
    pub outstanding: Option<u64>,
    /// Of those, the ones that the device has not completed.
    pub in_device: Option<u64>,
}

/// A completion queue.
#[derive(Clone, Serialize)]
pub struct Cq {
    pub device: String,
    /// The entries in each of its rings.
    pub depth: Option<u32>,
    /// Whether the program has the ring and has polled nothing through the verbs, as on libfabric's direct path.
    pub direct: bool,
    /// Whether its rings could be read. One in a GPU's memory cannot.
    pub readable: bool,
    /// The completions polled since it was created.
    pub polled: Option<u64>,
    /// The completions that wait to be polled.
    pub unpolled: Option<u64>,
    /// The latest completions of each ring, the oldest first.
    pub recent: Vec<Completion>,
    /// An address that identifies it from one look to the next.
    #[serde(skip)]
    pub address: u64,
    /// Where the device is in each ring. It shows progress even when all the completions look alike.
    #[serde(skip)]
    pub positions: Vec<u64>,
    /// What the rings hold for each work queue, by its QP's number.
    #[serde(skip)]
    pub tallies: BTreeMap<(u32, Queue), Tally>,
    /// Whether the rings still hold every completion since the CQ was created.
    #[serde(skip)]
    pub is_whole_history: bool,
}

/// The completions of one work queue in a CQ's rings.
#[derive(Clone, Default)]
pub struct Tally {
    pub written: u64,
    pub unpolled: u64,
    pub latest_status: u8,
}

/// A completion counter.
#[derive(Clone, PartialEq, Serialize)]
pub struct Counter {
    pub device: String,
    /// The kernel's handle.
    pub handle: u32,
    pub completions: Option<u64>,
    pub errors: Option<u64>,
}

impl Look {
    /// Finds a QP of another look in this one.
    pub fn same_qp(&self, qp: &Qp) -> Option<&Qp> {
        self.find_qp(&qp.device, qp.number)
    }

    /// Finds a QP by its number.
    pub fn find_qp(&self, device: &str, number: u32) -> Option<&Qp> {
        let index = self.qps.binary_search_by_key(&(device, number), |qp| (&qp.device, qp.number));
        self.qps.get(index.ok()?)
    }

    /// Finds a CQ of another look in this one.
    pub fn same_cq(&self, cq: &Cq) -> Option<&Cq> {
        self.cqs.get(*self.cq_indexes.get(&cq.address)?)
    }
}

impl WorkQueue {
    /// The requests that the device has completed.
    pub fn completed(&self) -> Option<u64> {
        self.posted?.checked_sub(self.in_device?)
    }
}
