// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What one look at a process finds out. `None` stands for what cannot be known.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::ring::{Completion, Queue};
use crate::gather::library_file::{Implementation, Kind};
use crate::gather::sysfs::HwCounters;
use crate::gather::transfer::Transport;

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
    /// Whether objects may be missing, because the provider's lists kept changing, are damaged or are too large.
    pub partial: bool,
    /// If a signal or a debugger has stopped it, a count that changes whenever it has run, as it does under `strace`.
    #[serde(skip)]
    pub stop: Option<u64>,
    /// The folder of its host under `efa-sim`, if efa-doctor does not run on that host and so cannot see its sysfs.
    #[serde(skip)]
    pub other_simulated_host: Option<PathBuf>,
    /// Whether it has its devices only from a `fork`, so that its counts are stale copies of its parent's.
    #[serde(skip)]
    pub is_forked_copy: bool,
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
    /// Whether it is a libibverbs with which libefa-rs has registered.
    #[serde(skip)]
    pub is_served_by_ours: bool,
}

/// A NIC that the process has open.
#[derive(Clone, Serialize)]
pub struct Device {
    pub name: String,
    /// Whether libefa-rs describes its objects. Otherwise only the CQ rings can be found.
    pub described: bool,
    pub hw_counters: HwCounters,
    /// By how much each statistic rose since the first look, if it did.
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
    /// The sends in an open session, of which the device has not been told.
    pub unposted: Option<u64>,
    /// Tells it from an earlier QP of the same number, and from itself before a reset.
    #[serde(skip)]
    pub serial: u64,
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
    /// Whether the device has written over completions that had not been polled.
    pub overrun: bool,
    /// Tells it from an earlier CQ at the same address.
    #[serde(skip)]
    pub serial: u64,
    /// Changes with each poll. It is `polled`, or the 16 bits of that count which libfabric keeps.
    #[serde(skip)]
    pub cursor: Option<u64>,
    /// Changes when requests succeed, and stays the same while they only fail or nobody polls them.
    #[serde(skip)]
    pub progress: Option<u64>,
    /// What the latest and the unpolled completions say of each work queue, by its QP's number.
    #[serde(skip)]
    pub tallies: BTreeMap<(u32, Queue), Tally>,
    /// Whether the tallies count every completion since the CQ was created.
    #[serde(skip)]
    pub is_whole_history: bool,
}

/// The completions of one work queue in a CQ's rings.
#[derive(Clone, Default)]
pub struct Tally {
    pub written: u64,
    pub unpolled: u64,
    pub latest_status: u8,
    /// Whether the latest was of an RDMA read or write.
    pub is_rdma: bool,
    /// The position in its ring of the latest one that succeeded.
    pub latest_success: Option<u64>,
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
    /// Finds a QP by its number.
    pub fn find_qp(&self, device: &str, number: u32) -> Option<&Qp> {
        let index = self.qps.binary_search_by_key(&(device, number), |qp| (&qp.device, qp.number));
        self.qps.get(index.ok()?)
    }

    /// The CQ that gets a queue's completions.
    pub fn cq_of(&self, queue: &WorkQueue) -> Option<&Cq> {
        self.cqs.get(queue.cq?)
    }
}
