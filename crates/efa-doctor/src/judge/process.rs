// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Judges what was observed of a process: is it working, waiting or stuck?

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use super::advice::{REPORT_IT, SECURITY_GROUP};
use super::finding::{Finding, Id, health};
use super::hw_counters::{self, DROPS, TIMEOUTS};
use super::status::Status;
use crate::gather::process::activity::Activity;
use crate::gather::process::observation::Observation;
use crate::gather::process::signs::{BlindSpot, RNR, Symptom};
use crate::gather::sysfs::HwCounters;
use crate::words::{Seconds, count, first_few, quoted};

/// The verdict on a process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Stuck,
    CannotTell,
    /// Nothing moves, and nothing in it is at fault.
    Waiting,
    Working,
}

impl State {
    /// The verdict that a process's findings give.
    pub fn of(process: &Observation, findings: &[Finding]) -> Self {
        match health(findings) {
            Some(false) => Self::Stuck,
            None => Self::CannotTell,
            Some(true) if is_moving(process) => Self::Working,
            Some(true) => Self::Waiting,
        }
    }
}

/// What is known of the other ranks of a process's job.
#[derive(Clone, Copy, PartialEq)]
pub enum Others {
    /// Some are seen to wait, so a rank that sleeps on its completions holds them up.
    Wait,
    /// All sleep, as they do while a job writes a checkpoint.
    Sleep,
    Unknown,
}

/// Whether requests succeeded. The target of RDMA sees nothing of it in its queues, so the NIC's statistics count too,
/// except for a rank, whose NIC has the traffic of other ranks.
pub fn is_moving(process: &Observation) -> bool {
    let is_target = |rises: &HwCounters| {
        ["rdma_write_recv_bytes", "rdma_read_resp_bytes"].iter().any(|&name| rises.contains_key(name))
    };
    process.still.is_none() || (process.rank.is_none() && process.rises.values().any(is_target))
}

/// The findings on a process, with those that are causes before those that may be their effects.
pub fn findings(process: &Observation, others: Others) -> Vec<Finding> {
    let mut findings = Vec::new();
    if process.signs.iter().any(|sign| matches!(sign.symptom, Symptom::Stopped)) {
        let fix = format!("Resume it with `kill -CONT {}`, or in the debugger.", process.pid);
        findings.push(Finding::problem(Id::ProcessStopped, "the process was stopped by a signal or a debugger", fix));
    }
    for (device, rises) in &process.rises {
        let judge = DeviceJudge { process, device, rises };
        // Nothing completes on a silent NIC, which explains all that waits on it.
        let found = judge.silence().map_or_else(|| judge.queues(others), |silence| vec![silence]);
        findings.extend(found.into_iter().map(|finding| finding.on(device)));
    }
    findings.extend(process.blind_spots.iter().map(|spot| blind_spot(spot, process.pid)));
    findings
}

/// The finding for a process that should move and does not, where nothing else explains that.
pub fn stillness(process: &Observation) -> Option<Finding> {
    // The NIC's statistics may be another process's, so they cannot clear this one.
    let still = Seconds(process.still.filter(|_| process.is_held_up)?);
    let doing = match process.activity {
        Activity::Polling => "it polls, but nothing arrives",
        Activity::Computing => "it computes, or spins on an empty CQ",
        Activity::Sleeping => "it sleeps",
    };
    Some(Finding::warning(
        Id::CannotTell,
        format!("nothing has moved for {still}, and {doing}. It may be waiting for a peer that is stuck"),
        "`efa-doctor job` looks at its peers too. If the program may pause for so long, raise --timeout.",
    ))
}

fn blind_spot(spot: &BlindSpot, pid: i32) -> Finding {
    let (summary, fix) = match spot {
        BlindSpot::Unreadable(reason) => (&**reason, "Run efa-doctor again, with what it lacked.".to_owned()),
        BlindSpot::OtherSimulatedHost(folder) => {
            let host = quoted(Path::new(folder).file_name().unwrap_or_default());
            (
                "it runs on a host of efa-sim, outside which its hw_counters and the stock provider's devices cannot be seen",
                format!("Run `efa-sim run --join {} --host {host} -- efa-doctor inspect {pid}`.", quoted(folder)),
            )
        }
        BlindSpot::NoDevice => (
            "it has no EFA device open",
            "If it is a launcher, `efa-doctor job` finds the processes that it started.".to_owned(),
        ),
        BlindSpot::ForkedCopy => (
            "it has only inherited its devices, so its counts are those of its parent at the fork",
            "Inspect its parent.".to_owned(),
        ),
        BlindSpot::StockProvider => (
            "its provider does not describe its objects, so what it has posted and polled is unknown",
            "Start the program with `libefa-run COMMAND`, since libefa-rs describes them.".to_owned(),
        ),
        BlindSpot::UnknownDriver => (
            "it drives rings itself, and not as libfabric 2.3 to 2.6 do, so what it has sent and polled is unknown",
            "If that is libfabric, start the program with FI_EFA_USE_DATA_PATH_DIRECT=0.".to_owned(),
        ),
        BlindSpot::UnreadableRing => (
            "a CQ's ring cannot be read, as one in a GPU's memory cannot",
            "Only a CQ in the host's memory shows what has completed.".to_owned(),
        ),
        BlindSpot::Partial => (
            "some of its objects were not read: the provider's lists kept changing, are damaged, or lead to over 1 GiB",
            "Look again, at one device at a time with --device.".to_owned(),
        ),
        BlindSpot::CutShort => (
            "something waits in it, and the time limit left no time to see whether that lasts",
            "Raise --time-limit to at least four times --timeout.".to_owned(),
        ),
    };
    Finding::warning(Id::CannotTell, summary, fix)
}

/// The diagnoses for the objects on one device. Each names all the objects that it fits, in one finding.
struct DeviceJudge<'a> {
    process: &'a Observation,
    device: &'a String,
    rises: &'a HwCounters,
}

impl DeviceJudge<'_> {
    fn symptoms(&self) -> impl Iterator<Item = (Symptom, Duration)> {
        let signs = self.process.signs.iter().filter(|sign| sign.device.as_ref() == Some(self.device));
        signs.map(|sign| (sign.symptom, sign.age))
    }

    /// Lists the objects that `name` gives a name to, with the shortest time that any of them has waited.
    fn list(&self, name: impl Fn(Symptom) -> Option<String>) -> Option<(String, Seconds)> {
        let (names, ages): (Vec<_>, Vec<_>) =
            self.symptoms().filter_map(|(symptom, age)| Some((name(symptom)?, age))).unzip();
        Some((first_few(names), Seconds(ages.into_iter().min()?)))
    }

    fn has(&self, is_it: impl Fn(Symptom) -> bool) -> bool {
        self.symptoms().any(|(symptom, _)| is_it(symptom))
    }

    fn queues(&self, others: Others) -> Vec<Finding> {
        let sends = self.stuck_sends();
        let receives = self.missing_receives(sends.as_ref().is_some_and(|finding| finding.id == Id::SendsStuck));
        let first = [self.overruns(), self.open_sessions()].into_iter().flatten().chain(self.unpolled_cqs(others));
        first.chain(sends).chain(receives).chain(self.failed_completions()).chain(self.qps_in_error()).collect()
    }

    fn silence(&self) -> Option<Finding> {
        let (nic, age) = self.list(|symptom| matches!(symptom, Symptom::Silent).then(|| self.device.clone()))?;
        Some(Finding::problem(
            Id::FirmwareSilent,
            format!("NIC {nic} has stopped: its firmware has sent no keep-alive and completed nothing for {age}"),
            "Look in dmesg. Reload the efa module or stop and start the instance, and report it to AWS if it recurs.",
        ))
    }

    fn overruns(&self) -> Option<Finding> {
        let (what, _) = self.list(|symptom| match symptom {
            Symptom::Overrun { cq } => Some(format!("CQ {cq} was overrun")),
            Symptom::Sending { qp, count, may_be_lost: true, .. } => {
                Some(format!("the CQ of QP {qp} is too small for its {count} requests, and seems overrun"))
            }
            _ => None,
        })?;
        Some(Finding::problem(
            Id::CqOverrun,
            format!("{what}, so completions are lost"),
            "Make the CQ as deep as all its queues together, or poll it before more requests than that are outstanding.",
        ))
    }

    fn open_sessions(&self) -> Option<Finding> {
        let (qps, age) = self.list(|symptom| match symptom {
            Symptom::Session { qp, count: requests } => Some(format!("QP {qp} ({})", count(requests, "request"))),
            _ => None,
        })?;
        Some(Finding::problem(
            Id::SessionOpen,
            format!("a send session has been open for {age} on {qps}, and the device has not been told of it"),
            "End each session with ibv_wr_complete. In libfabric, post the last request of a batch without FI_MORE.",
        ))
    }

    /// A healthy program may compute for any time while completions wait. For one that sleeps, the others decide.
    fn unpolled_cqs(&self, others: Others) -> Vec<Finding> {
        let Some((cqs, age)) = self.list(|symptom| match symptom {
            Symptom::Unpolled { cq, count: waiting, .. } => {
                Some(format!("CQ {cq} ({} waiting)", count(waiting, "completion")))
            }
            _ => None,
        }) else {
            return Vec::new();
        };
        let is_needed = self.has(|symptom| matches!(symptom, Symptom::Unpolled { is_needed: true, .. }));
        let is_cause = match (self.process.activity, others) {
            _ if self.process.still.is_none() => false,
            (Activity::Polling, _) | (Activity::Sleeping, Others::Unknown) => is_needed,
            (Activity::Sleeping, Others::Wait) => true,
            (Activity::Computing, _) | (Activity::Sleeping, Others::Sleep) => false,
        };
        let fix = "Find out with gdb or py-spy what the thread that should poll is doing. A CQ must be polled even when \
            counters are used. If the program may pause for so long, raise --timeout.";
        let neglect = Finding::problem_if(is_cause, Id::CqNotPolled, format!("nobody has polled {cqs} for {age}"), fix);
        let doubt = (is_needed && self.process.still.is_none()).then(|| {
            let summary = "a peer may be waiting for the completions that are not polled, though other traffic moves";
            Finding::warning(Id::CannotTell, summary, "`efa-doctor job` looks at its peers too.")
        });
        [neglect].into_iter().chain(doubt).collect()
    }

    fn stuck_sends(&self) -> Option<Finding> {
        let (qps, age) = self.list(|symptom| match symptom {
            Symptom::Sending { qp, count: requests, may_be_lost: false, .. } => {
                Some(format!("QP {qp} ({})", count(requests, "request")))
            }
            _ => None,
        })?;
        let summary = format!("sends wait on {qps}, and none has completed in {age}");
        if let Some(timeouts) = hw_counters::nonzero(self.rises, TIMEOUTS) {
            return Some(Finding::problem(
                Id::PeerSilent,
                format!("the peer does not answer: {summary}, while the NIC counted {timeouts}"),
                format!("Check that the peer's process and host are alive. If it has never answered: {SECURITY_GROUP}"),
            ));
        }
        let cause = match self.has(|symptom| matches!(symptom, Symptom::Sending { is_rdma: false, .. })) {
            true => "Most likely the peer has no receive posted, since by default a send then retries for ever",
            false => "Its latest requests were RDMA, which needs a receive only for a write with immediate data",
        };
        Some(Finding::problem(
            Id::SendsStuck,
            summary,
            format!("{cause}. `efa-doctor job` looks at the peer, and tests the path to it."),
        ))
    }

    /// A QP needs no receives if it is idle or only the target of RDMA, so there must be evidence of messages for it.
    fn missing_receives(&self, has_stuck_sends: bool) -> Option<Finding> {
        let drops = hw_counters::nonzero(self.rises, DROPS);
        let finding = |is_problem: bool| {
            let (qps, _) = self.list(|symptom| match symptom {
                Symptom::NoReceives { qp, is_datagram, is_used_up } => {
                    let is_sent_to = if is_datagram { drops.is_some() } else { has_stuck_sends };
                    (is_sent_to || (is_used_up && !is_problem)).then(|| format!("QP {qp}"))
                }
                _ => None,
            })?;
            let evidence = drops.as_ref().map_or(String::new(), |drops| format!(", and the NIC counted {drops}"));
            let fix = "If a peer sends to it, post receives, and post a new one for each that completes. A QP that only \
                sends, or is only the target of RDMA, needs none.";
            Some(Finding::problem_if(
                is_problem,
                Id::NoReceives,
                format!("no receives are posted on {qps}{evidence}"),
                fix,
            ))
        };
        finding(true).or_else(|| finding(false))
    }

    /// A failure is a problem while it stays the last thing that happened on a live queue, and a warning otherwise.
    fn failed_completions(&self) -> Vec<Finding> {
        // For each status, the QPs on which it is an earlier completion's, and those on which it is the latest's.
        let mut statuses: BTreeMap<u8, [BTreeSet<u32>; 2]> = BTreeMap::new();
        for (symptom, _) in self.symptoms() {
            if let Symptom::Failing { qp, status } | Symptom::Failed { qp, status } = symptom {
                statuses.entry(status).or_default()[usize::from(matches!(symptom, Symptom::Failing { .. }))].insert(qp);
            }
        }
        let finding = |(status, [earlier, latest]): (u8, [BTreeSet<u32>; 2])| match latest.is_empty() {
            true => failed_with(status, &earlier, false),
            false => failed_with(status, &latest, true),
        };
        statuses.into_iter().map(finding).collect()
    }

    fn qps_in_error(&self) -> Option<Finding> {
        let (qps, _) = self.list(|symptom| match symptom {
            Symptom::QpInError { qp } => Some(format!("QP {qp}")),
            _ => None,
        })?;
        Some(Finding::warning(
            Id::QpInError,
            format!("nothing can be sent on {qps}, whose state is an error state"),
            "That is normal just before a QP is destroyed. To use it again, move it to RESET and back to RTS.",
        ))
    }
}

fn failed_with(status: u8, qps: &BTreeSet<u32>, is_latest: bool) -> Finding {
    let qps = first_few(qps.iter().map(|number| format!("QP {number}")));
    let (id, meaning) = match status {
        RNR => (Id::PeerNoReceives, "the peer has no receives posted: "),
        13 | 15 => (Id::PeerSilent, if is_latest { "the peer does not answer: " } else { "a peer did not answer: " }),
        _ => (Id::CompletionFailed, ""),
    };
    let (explanation, fix) = match Status::of(status) {
        Some(Status { name, cause, fix, .. }) => (format!(" ({name}): {cause}"), fix),
        None => (String::new(), REPORT_IT),
    };
    let which = if is_latest { "the latest" } else { "an earlier" };
    Finding::problem_if(
        is_latest,
        id,
        format!("{meaning}{which} completion on {qps} has status {status}{explanation}"),
        fix,
    )
}
