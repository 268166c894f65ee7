// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Judges two looks at a process: what is it waiting for?

use std::collections::BTreeMap;

use super::advice::{ONE_INSTALLATION, REPORT_IT, SECURITY_GROUP};
use super::finding::{Finding, Id, Report, Severity};
use super::hw_counters::{self, DROPS, TIMEOUTS};
use super::status::Status;
use crate::gather::library_file::{Implementation, Kind};
use crate::gather::process::facts::{Cq, Device, Library, Look, Process, Qp, QpState};
use crate::gather::process::ring::Queue;
use crate::words::{count, first_few};

const FLUSHED: u8 = 1;
const RNR: u8 = 10;

/// Adds the findings to the facts.
pub fn judge(process: Process) -> Report<Process> {
    let mut findings: Vec<_> = stopped(&process).into_iter().chain(library_conflicts(&process.now)).collect();
    for device in &process.now.devices {
        let judge = DeviceJudge { process: &process, device, span: format!("{:.1} s", process.interval.as_secs_f64()) };
        let all = (judge.unpolled_cqs().into_iter().chain(judge.stuck_sends()))
            .chain(judge.missing_receives())
            .chain(judge.failed_completions())
            .chain(judge.qps_in_error());
        findings.extend(all.map(|finding| finding.on(&device.name)));
    }
    let rises: Vec<_> =
        process.now.devices.iter().map(|device| (device.name.as_str(), &device.hw_counters_rise)).collect();
    findings.extend(hw_counters::judge(&rises, "between the two looks"));
    Report::new(process, findings)
}

fn stopped(Process { before, now, .. }: &Process) -> Option<Finding> {
    (before.is_stopped && now.is_stopped).then(|| {
        let fix = format!("Resume it with `kill -CONT {}`, or in the debugger.", now.pid);
        Finding::problem(Id::ProcessStopped, "the process was stopped at both looks, by a signal or a debugger", fix)
    })
}

fn library_conflicts(look: &Look) -> Vec<Finding> {
    let conflict = |(kind, name, harm): (Kind, &str, &str)| {
        let copies: Vec<_> = look.libraries.iter().filter(|library| library.kind == kind).collect();
        // libefa-rs loads the stock provider when it stands aside, and libibverbs may load it as an idle plugin.
        let is_ours = |library: &Library| library.implementation == Some(Implementation::LibefaRs);
        let is_fallback =
            |library: &Library| library.implementation == Some(Implementation::RdmaCore) && !library.bundled;
        let is_expected = matches!(copies[..], [a, b] if is_ours(a) && is_fallback(b) || is_fallback(a) && is_ours(b));
        (copies.len() > 1 && !is_expected).then(|| {
            let paths = first_few(copies.iter().map(|library| &library.path));
            let summary = format!("the process has {} copies of {name}: {paths}. {harm}", copies.len());
            let fix = match copies.iter().any(|library| library.bundled) {
                true => {
                    "A Python wheel brought its own copy. If EFA is not found or not used, install a build of that \
                    package that uses the system's libraries."
                }
                false if kind == Kind::Libfabric => {
                    "Point every plug-in and MPI at one libfabric, with LD_LIBRARY_PATH."
                }
                false => ONE_INSTALLATION,
            };
            Finding::warning(Id::LibraryConflict, summary, fix)
        })
    };
    let kinds = [
        (Kind::Libibverbs, "libibverbs", "A provider works with only one of them, so the other may see no EFA device"),
        (Kind::Libefa, "libefa", "The efadv calls of one fail on a device that the other drives"),
        (Kind::Libfabric, "libfabric", "They may differ in whether they support EFA, and a call may reach either"),
    ];
    kinds.into_iter().filter_map(conflict).collect()
}

/// The diagnoses for the objects on one device. Each names all the objects that it fits, in one finding.
struct DeviceJudge<'a> {
    process: &'a Process,
    device: &'a Device,
    /// The time between the looks, in words.
    span: String,
}

impl DeviceJudge<'_> {
    /// Each QP that both looks saw, as it was and as it is.
    fn qps(&self) -> impl Iterator<Item = (&Qp, &Qp)> {
        let qps = self.process.now.qps.iter().filter(|qp| qp.device == self.device.name);
        qps.filter_map(|qp| Some((self.process.before.same_qp(qp)?, qp)))
    }

    /// Each CQ that both looks saw, with its index.
    fn cqs(&self) -> impl Iterator<Item = (usize, &Cq, &Cq)> {
        let cqs = self.process.now.cqs.iter().enumerate().filter(|(_, cq)| cq.device == self.device.name);
        cqs.filter_map(|(index, cq)| Some((index, self.process.before.same_cq(cq)?, cq)))
    }

    fn unpolled_cqs(&self) -> Option<Finding> {
        let neglected = self.cqs().filter(|(_, was, cq)| was.unpolled > Some(0) && was.polled == cq.polled);
        let cqs = list(neglected.map(|(index, was, cq)| {
            format!("CQ {index} ({} waiting)", count(cq.unpolled.or(was.unpolled).unwrap_or(0), "completion"))
        }))?;
        Some(Finding::problem(
            Id::CqNotPolled,
            format!("nobody has polled {cqs} for {}", self.span),
            "Find out with gdb or py-spy what the thread that should poll is doing. A CQ must be polled even when \
             counters are used. If the program is only busy computing, look again with a longer --interval.",
        ))
    }

    fn stuck_sends(&self) -> Option<Finding> {
        let stuck =
            self.qps().filter(|(was, qp)| was.send.in_device > Some(0) && was.send.completed() == qp.send.completed());
        let qps = list(
            stuck.map(|(_, qp)| format!("QP {} ({})", qp.number, count(qp.send.in_device.unwrap_or(0), "request"))),
        )?;
        let summary = format!("sends wait on {qps}, and none has completed in {}", self.span);
        Some(match hw_counters::nonzero(&self.device.hw_counters_rise, TIMEOUTS) {
            Some(timeouts) => Finding::problem(
                Id::PeerSilent,
                format!("the peer does not answer: {summary}, while the NIC counted {timeouts}"),
                format!("Check that the peer's process and host are alive. If it has never answered: {SECURITY_GROUP}"),
            ),
            None => Finding::problem(
                Id::SendsStuck,
                summary,
                "Most likely the peer has no receive posted, since by default a send then retries for ever. Run \
                 `efa-doctor inspect` on the peer's process, and `efa-doctor peer` between the two hosts.",
            ),
        })
    }

    /// A QP may rightly have no receives, if it only sends or is only the target of RDMA. So this is a problem only if
    /// the NIC drops packets or the whole process stands still, and never for a QP that has only ever sent.
    fn missing_receives(&self) -> Vec<Finding> {
        let drops = hw_counters::nonzero(&self.device.hw_counters_rise, DROPS);
        let severity = |(was, qp): (&Qp, &Qp)| {
            let can_receive = matches!(qp.state, Some(QpState::Rtr | QpState::Rts | QpState::Sqd));
            let stays_empty =
                [was, qp].iter().all(|qp| qp.receive.in_device == Some(0)) && was.receive.posted == qp.receive.posted;
            let only_sends = qp.receive.posted == Some(0) && self.has_sent(qp);
            match (only_sends, self.process.moving) {
                _ if !can_receive || !stays_empty => None,
                (true, true) => None,
                (true, false) => Some(Severity::Warning),
                (false, true) if drops.is_none() => Some(Severity::Warning),
                (false, _) => Some(Severity::Problem),
            }
        };
        let finding = |wanted| {
            let qps = self.qps().filter(|&pair| severity(pair) == Some(wanted));
            let qps = list(qps.map(|(_, qp)| format!("QP {}", qp.number)))?;
            let evidence = drops.as_ref().map_or(String::new(), |drops| format!(", and the NIC counted {drops}"));
            let fix = "If a peer sends to it, post receives, and post a new one for each that completes. A QP that only \
                sends, or is only the target of RDMA, needs none.";
            let summary = format!("no receives are posted on {qps}{evidence}");
            Some(Finding { severity: wanted, ..Finding::problem(Id::NoReceives, summary, fix) })
        };
        [Severity::Problem, Severity::Warning].into_iter().filter_map(finding).collect()
    }

    fn has_sent(&self, qp: &Qp) -> bool {
        let cq = qp.send.cq.and_then(|index| self.process.now.cqs.get(index));
        qp.send.posted > Some(0) || cq.is_some_and(|cq| cq.tallies.contains_key(&(qp.number, Queue::Send)))
    }

    /// A failure is a problem while it is the last thing that happened on a live queue, and a warning after that.
    fn failed_completions(&self) -> Vec<Finding> {
        // For each status, the QPs that had it, and whether it is still the latest on each.
        let mut statuses: BTreeMap<u8, BTreeMap<u32, bool>> = BTreeMap::new();
        for (_, was, cq) in self.cqs() {
            // libfabric relies on RNR for flow control, so RNR matters only if it lasts.
            for completion in cq.recent.iter().filter(|completion| completion.vendor_err != RNR) {
                statuses.entry(completion.vendor_err).or_default().entry(completion.qp).or_default();
            }
            for (key @ &(qp, _), tally) in &cq.tallies {
                let is_live = !self.device.described || self.process.now.find_qp(&cq.device, qp).is_some();
                let was_rnr = was.tallies.get(key).is_some_and(|tally| tally.latest_status == RNR);
                if is_live && (tally.latest_status != RNR || was_rnr) {
                    statuses.entry(tally.latest_status).or_default().insert(qp, true);
                }
            }
        }
        statuses.retain(|status, _| !matches!(*status, 0 | FLUSHED));
        statuses.into_iter().map(|(status, qps)| failed_with(status, &qps)).collect()
    }

    fn qps_in_error(&self) -> Option<Finding> {
        let failed = self.qps().filter(|(_, qp)| matches!(qp.state, Some(QpState::Err | QpState::Sqe)));
        let qps = list(failed.map(|(_, qp)| format!("QP {}", qp.number)))?;
        Some(Finding::warning(
            Id::QpInError,
            format!("nothing can be sent on {qps}, whose state is an error state"),
            "That is normal just before a QP is destroyed. To use it again, move it to RESET and back to RTS.",
        ))
    }
}

fn failed_with(status: u8, qps: &BTreeMap<u32, bool>) -> Finding {
    let is_current = qps.values().any(|&is_latest| is_latest);
    let named = qps.iter().filter(|&(_, &is_latest)| is_latest == is_current);
    let qps = first_few(named.map(|(number, _)| format!("QP {number}")));
    let (id, meaning) = match status {
        RNR => (Id::PeerNoReceives, "the peer has no receives posted: "),
        13 | 15 => (Id::PeerSilent, if is_current { "the peer does not answer: " } else { "a peer did not answer: " }),
        _ => (Id::CompletionFailed, ""),
    };
    let (explanation, fix) = match Status::of(status) {
        Some(Status { name, cause, fix, .. }) => (format!(" ({name}): {cause}"), fix),
        None => (String::new(), REPORT_IT),
    };
    match is_current {
        true => Finding::problem(
            id,
            format!("{meaning}the latest completion on {qps} has status {status}{explanation}"),
            fix,
        ),
        false => Finding::warning(
            id,
            format!("{meaning}an earlier completion on {qps} has status {status}{explanation}"),
            fix,
        ),
    }
}

/// The first few items as text, if there are any.
fn list(items: impl Iterator<Item = String>) -> Option<String> {
    Some(first_few(items)).filter(|text| !text.is_empty())
}
