// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What waits in a process at one look, and what that look cannot see.
//!
//! A healthy program shows most of these signs for a moment. Each comes with a mark that changes when its object makes
//! progress, so that later looks can tell how long the same wait has lasted.

use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::facts::{Cq, Device, Look, Qp, QpState};
use super::ring::Queue;
use crate::gather::transfer::Transport;

/// The status of a request that its QP's end cancelled, which is no failure of its own.
const FLUSHED: u8 = 1;
/// The status of a send that found no receive.
pub const RNR: u8 = 10;
/// A NIC sends a keep-alive each second, so a shorter silence proves nothing.
pub const SHORTEST_SILENCE: Duration = Duration::from_secs(3);

/// One thing that waits, or has gone wrong. A `cq` is an index in [`Look::cqs`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Symptom {
    /// A signal or a debugger has stopped the process.
    Stopped,
    /// The NIC sends no keep-alive, and completes nothing.
    Silent,
    Overrun {
        cq: usize,
    },
    /// `is_needed` says that it holds receives, or the completions that would make room in a full send queue.
    Unpolled {
        cq: usize,
        count: u64,
        is_needed: bool,
    },
    /// Sends were built, but the device has not been told of them.
    Session {
        qp: u32,
        count: u64,
    },
    /// Sends are in the device. `is_rdma` goes by the QP's latest completion. `may_be_lost` says that the NIC has
    /// completed as many requests as were posted, and that these would have overrun the CQ by two whole laps.
    Sending {
        qp: u32,
        count: u64,
        is_rdma: bool,
        may_be_lost: bool,
    },
    /// The latest completion of a queue has an error status.
    Failing {
        qp: u32,
        status: u8,
    },
    /// An earlier one has.
    Failed {
        qp: u32,
        status: u8,
    },
    /// A QP that may be sent to has no receives. `is_used_up` says that it once had some.
    NoReceives {
        qp: u32,
        is_datagram: bool,
        is_used_up: bool,
    },
    QpInError {
        qp: u32,
    },
}

impl Symptom {
    /// How long a healthy program may show this, if a completion may take as long as `timeout`.
    pub fn grace(self, timeout: Duration) -> Duration {
        match self {
            Self::Silent => timeout.max(SHORTEST_SILENCE),
            Self::Unpolled { .. } | Self::Session { .. } | Self::Sending { .. } | Self::Failing { .. } => timeout,
            _ => Duration::ZERO,
        }
    }
}

/// A symptom of one object.
#[derive(Clone)]
pub struct Sign {
    pub device: Option<String>,
    pub symptom: Symptom,
    /// The object's serial number, and then counts that change when it makes progress.
    mark: [u64; 3],
}

/// Is equal for two looks at the same wait.
pub type Key = (Option<String>, Discriminant<Symptom>, [u64; 3]);

impl Sign {
    /// Identifies this wait from one look to the next.
    pub fn key(&self) -> Key {
        (self.device.clone(), discriminant(&self.symptom), self.mark)
    }
}

/// Lists the signs of a look.
pub fn signs(look: &Look) -> Vec<Sign> {
    let mut all = Vec::new();
    let mut add = |device: Option<&String>, found: Vec<(Symptom, [u64; 3])>| {
        all.extend(found.into_iter().map(|(symptom, mark)| Sign { device: device.cloned(), symptom, mark }));
    };
    add(None, look.stop.map(|switches| (Symptom::Stopped, [0, switches, 0])).into_iter().collect());
    if !look.is_forked_copy {
        look.devices.iter().for_each(|device| add(Some(&device.name), silence(look, device).into_iter().collect()));
        look.cqs.iter().enumerate().for_each(|(index, cq)| add(Some(&cq.device), of_cq(look, index, cq)));
        look.qps.iter().for_each(|qp| add(Some(&qp.device), of_qp(look, qp)));
    }
    all
}

fn silence(look: &Look, device: &Device) -> Option<(Symptom, [u64; 3])> {
    let cqs = look.cqs.iter().filter(|cq| cq.device == device.name);
    let progress = cqs.filter_map(|cq| cq.progress).fold(0, u64::wrapping_add);
    Some((Symptom::Silent, [0, *device.hw_counters.get("keep_alive_rcvd")?, progress]))
}

fn of_cq(look: &Look, index: usize, cq: &Cq) -> Vec<(Symptom, [u64; 3])> {
    let (mut found, mark) = (Vec::new(), [cq.serial, cq.cursor.unwrap_or(0), 0]);
    if cq.overrun {
        found.push((Symptom::Overrun { cq: index }, mark));
    }
    if let Some(count @ 1..) = cq.unpolled {
        let senders = cq.tallies.iter().filter(|((_, queue), _)| *queue == Queue::Send);
        let is_full = |&(number, _): &(u32, Queue)| {
            look.find_qp(&cq.device, number).is_some_and(|qp| qp.send.outstanding >= Some(qp.send.depth.into()))
        };
        let only_sends = senders.clone().map(|(_, tally)| tally.unpolled).sum::<u64>() == count;
        let is_needed = !only_sends || senders.map(|(key, _)| key).any(is_full);
        found.push((Symptom::Unpolled { cq: index, count, is_needed }, mark));
    }
    let is_described = look.devices.iter().any(|device| device.name == cq.device && device.described);
    for (&(qp, queue), tally) in cq.tallies.iter().filter(|(_, tally)| tally.latest_status > FLUSHED) {
        if !is_described || look.find_qp(&cq.device, qp).is_some() {
            let mark = [cq.serial, (u64::from(qp) << 1) | queue as u64, tally.latest_success.unwrap_or(u64::MAX)];
            found.push((Symptom::Failing { qp, status: tally.latest_status }, mark));
        }
    }
    // libfabric relies on RNR for flow control, so RNR matters only while it lasts.
    let failures = cq.recent.iter().filter(|completion| !matches!(completion.vendor_err, 0 | FLUSHED | RNR));
    found.extend(failures.map(|failure| (Symptom::Failed { qp: failure.qp, status: failure.vendor_err }, [0; 3])));
    found
}

fn of_qp(look: &Look, qp: &Qp) -> Vec<(Symptom, [u64; 3])> {
    let (mut found, number, send_cq) = (Vec::new(), qp.number, look.cq_of(&qp.send));
    let (posted, sent) = (qp.send.posted.unwrap_or(0), send_cq.and_then(|cq| cq.tallies.get(&(number, Queue::Send))));
    if let Some(count @ 1..) = qp.unposted {
        found.push((Symptom::Session { qp: number, count }, [qp.serial, posted, count]));
    }
    if let Some(count @ 1..) = qp.send.in_device {
        let is_lapped = send_cq.and_then(|cq| cq.depth).is_some_and(|depth| count >= 2 * u64::from(depth));
        let may_be_lost = is_lapped && completed_by_nic(look, &qp.device) >= posted;
        let symptom =
            Symptom::Sending { qp: number, count, is_rdma: sent.is_some_and(|tally| tally.is_rdma), may_be_lost };
        found.push((symptom, [qp.serial, posted.wrapping_sub(count), 0]));
    }
    let only_sends = qp.receive.posted == Some(0) && (posted > 0 || sent.is_some());
    match qp.state {
        Some(QpState::Rtr | QpState::Rts | QpState::Sqd) if qp.receive.in_device == Some(0) && !only_sends => {
            let (is_datagram, receives) = (qp.transport == Transport::Ud, qp.receive.posted.unwrap_or(0));
            found.push((
                Symptom::NoReceives { qp: number, is_datagram, is_used_up: receives > 0 },
                [qp.serial, receives, 0],
            ));
        }
        Some(QpState::Err | QpState::Sqe) => found.push((Symptom::QpInError { qp: number }, [qp.serial, 0, 0])),
        _ => {}
    }
    found
}

/// The requests that a NIC has completed for all processes.
fn completed_by_nic(look: &Look, name: &str) -> u64 {
    let counters = look.devices.iter().filter(|device| device.name == name).flat_map(|device| &device.hw_counters);
    let requests =
        counters.filter(|(name, _)| ["send_wrs", "rdma_read_wrs", "rdma_write_wrs"].contains(&name.as_str()));
    requests.map(|(_, &count)| count).fold(0, u64::saturating_add)
}

/// Is equal for two looks if no request succeeded between them.
pub fn progress(look: &Look) -> Vec<(u64, u64)> {
    let cqs = look.cqs.iter().filter_map(|cq| Some((cq.serial, cq.progress?)));
    let counters = look.counters.iter().filter_map(|counter| Some((counter.handle.into(), counter.completions?)));
    cqs.chain(counters).collect()
}

/// Why a look cannot show that a process is well.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum BlindSpot {
    /// It could not be read, for this reason.
    Unreadable(String),
    /// It runs on the host of `efa-sim` with this folder, and efa-doctor does not.
    OtherSimulatedHost(String),
    NoDevice,
    ForkedCopy,
    StockProvider,
    /// It drives rings itself, and is not a libfabric of a known layout.
    UnknownDriver,
    UnreadableRing,
    Partial,
    /// The time limit ended the watch while a wait in it was younger than its grace.
    CutShort,
}

/// Lists what a look could not see.
pub fn blind_spots(look: &Look) -> Vec<BlindSpot> {
    let is_driven_unseen = look.qps.iter().any(|qp| qp.send.direct && qp.send.posted.is_none())
        || look.cqs.iter().any(|cq| cq.direct && cq.readable && !cq.overrun && cq.unpolled.is_none());
    let elsewhere = look.other_simulated_host.as_ref().map(|folder| folder.display().to_string());
    let all = [
        (look.devices.is_empty() && elsewhere.is_none(), BlindSpot::NoDevice),
        (look.is_forked_copy, BlindSpot::ForkedCopy),
        (look.devices.iter().any(|device| !device.described), BlindSpot::StockProvider),
        (is_driven_unseen, BlindSpot::UnknownDriver),
        (look.cqs.iter().any(|cq| !cq.readable) && !look.partial && !look.is_forked_copy, BlindSpot::UnreadableRing),
        (look.partial, BlindSpot::Partial),
    ];
    let found = all.into_iter().filter_map(|(applies, spot)| applies.then_some(spot));
    elsewhere.map(BlindSpot::OtherSimulatedHost).into_iter().chain(found).collect()
}
