// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The report on a process.

use std::fmt::{self, Display, Formatter};

use super::text::{Text, row, table};
use crate::gather::process::facts::{Cq, Device, Library, Qp, WorkQueue};
use crate::gather::process::ring::{Completion, Queue};
use crate::judge::inspect::Inspection;
use crate::words::{count, name};

/// Without `--verbose`, no more objects of one kind are shown for a device.
const MOST_OBJECTS: usize = 16;
/// Without `--verbose`, no more completions are shown for a CQ.
const MOST_COMPLETIONS: usize = 4;
/// These statistics rise by themselves, or because the others are read.
const ALWAYS_RISING: [&str; 3] = ["keep_alive_rcvd", "submitted_cmds", "completed_cmds"];

impl Display for Text<'_, Inspection> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (process, look) = (&self.report.facts, &self.report.facts.look);
        let rank = process.rank.map_or(String::new(), |rank| format!(", rank {rank}"));
        row(f, "Process", format!("{} {}{rank}", look.pid, look.command))?;
        look.libraries.iter().try_for_each(|found| library(f, found))?;
        row(f, "State", format!("{}: {}", name(process.state).replace('-', " "), activity(process)))?;
        look.devices.iter().try_for_each(|device| self.device(f, device))?;
        self.ending(f)
    }
}

impl Text<'_, Inspection> {
    fn device(&self, f: &mut Formatter<'_>, device: &Device) -> fmt::Result {
        let look = &self.report.facts.look;
        let rises = device.hw_counters_rise.iter().filter(|(name, _)| !ALWAYS_RISING.contains(&name.as_str()));
        let rises: Vec<_> = rises.map(|(name, rise)| format!("{name} +{rise}")).collect();
        let statistics = match (device.hw_counters.is_empty(), rises.is_empty()) {
            (true, _) => "its hw_counters are not in sysfs".to_owned(),
            (false, true) => "its hw_counters show no traffic".to_owned(),
            (false, false) => format!("for all processes: {}", rises.join(", ")),
        };
        writeln!(f)?;
        row(f, &device.name, statistics)?;

        // The objects that a hang is likely to be about come first, in case the list is cut short.
        let mut qps: Vec<_> = look.qps.iter().filter(|qp| qp.device == device.name).collect();
        qps.sort_by_key(|qp| qp.send.outstanding <= Some(0));
        if !qps.is_empty() {
            let header = ["  QP", "Type", "State", "Sends out", "in device", "CQ", "Receives out", "in device", "CQ"];
            table(f, header, qps.iter().take(self.most(MOST_OBJECTS)).map(|qp| qp_cells(qp)))?;
            self.rest(f, qps.len(), "QP")?;
        }
        let mut cqs: Vec<_> = look.cqs.iter().enumerate().filter(|(_, cq)| cq.device == device.name).collect();
        cqs.sort_by_key(|(_, cq)| cq.unpolled <= Some(0));
        cqs.iter().take(self.most(MOST_OBJECTS)).try_for_each(|(index, cq)| self.cq(f, *index, cq))?;
        self.rest(f, cqs.len(), "CQ")?;
        let counters: Vec<_> = look.counters.iter().filter(|counter| counter.device == device.name).collect();
        for counter in counters.iter().take(self.most(MOST_OBJECTS)) {
            let values = format!("completions {}, errors {}", known(counter.completions), known(counter.errors));
            row(f, &format!("  Counter {}", counter.handle), values)?;
        }
        self.rest(f, counters.len(), "counter")
    }

    fn cq(&self, f: &mut Formatter<'_>, index: usize, cq: &Cq) -> fmt::Result {
        let (depth, polled, unpolled) = (known(cq.depth), known(cq.polled), known(cq.unpolled));
        let history = match (cq.readable, cq.recent.is_empty()) {
            (false, _) => "",
            (true, true) => "; nothing has completed yet",
            (true, false) => "; the latest completions:",
        };
        row(
            f,
            &format!("  CQ {index}"),
            format!("depth {depth}, polled {polled}, not yet polled {unpolled}{history}"),
        )?;
        let hidden = cq.recent.len().saturating_sub(self.most(MOST_COMPLETIONS));
        cq.recent.iter().skip(hidden).try_for_each(|found| row(f, "", completion(found)))
    }

    fn most(&self, usual: usize) -> usize {
        if self.verbose { usize::MAX } else { usual }
    }

    fn rest(&self, f: &mut Formatter<'_>, total: usize, noun: &str) -> fmt::Result {
        match total.saturating_sub(self.most(MOST_OBJECTS)) {
            0 => Ok(()),
            more => writeln!(f, "  ...and {}, which --verbose shows", count(more as u64, &format!("more {noun}"))),
        }
    }
}

fn known(value: Option<impl Display>) -> String {
    value.map_or("?".to_owned(), |value| value.to_string())
}

fn library(f: &mut Formatter<'_>, library: &Library) -> fmt::Result {
    let identity =
        [library.implementation.map(name), library.version.clone()].into_iter().flatten().collect::<Vec<_>>();
    let parts = [
        (!identity.is_empty()).then(|| identity.join(" ")),
        library.private_abi.as_ref().map(|abi| format!("private ABI {abi}")),
        Some(library.path.clone()),
        library.bundled.then(|| "bundled".to_owned()),
        library.deleted.then(|| "since removed or replaced".to_owned()),
    ];
    row(f, &name(library.kind), parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
}

fn activity(process: &Inspection) -> String {
    let span = format!("{:.1} s", process.interval_seconds);
    let receives: u64 = process.look.qps.iter().filter_map(|qp| qp.receive.in_device).sum();
    match (process.look.devices.is_empty(), process.moving, receives) {
        (true, ..) => "no device can be seen".to_owned(),
        (_, true, _) => format!("traffic moved in the last {span}"),
        (_, false, 0) => format!("nothing moved in the last {span}"),
        (_, false, _) => {
            format!("nothing moved in the last {span}, and no message came for {}", count(receives, "posted receive"))
        }
    }
}

fn qp_cells(qp: &Qp) -> [String; 9] {
    let cells = |queue: &WorkQueue| {
        [format!("{} of {}", known(queue.outstanding), queue.depth), known(queue.in_device), known(queue.cq)]
    };
    let ([sends, sending, send_cq], [receives, receiving, receive_cq]) = (cells(&qp.send), cells(&qp.receive));
    let (transport, state) = (name(qp.transport).to_uppercase(), known(qp.state.map(name)));
    [format!("  {}", qp.number), transport, state, sends, sending, send_cq, receives, receiving, receive_cq]
}

fn completion(completion: &Completion) -> String {
    let Completion { qp, request_id, vendor_err, .. } = completion;
    let what = match (completion.queue, completion.operation) {
        (Queue::Send, operation) => operation.unwrap_or("request"),
        (Queue::Receive, Some("rdma-write")) => "receive of an RDMA write",
        (Queue::Receive, _) => "receive",
    };
    let outcome =
        match (vendor_err, completion.length.zip(completion.source_qp), completion.status.zip(completion.cause)) {
            (0, Some((length, source)), _) => format!("{} from QP {source}", count(length.into(), "byte")),
            (0, None, _) => "ok".to_owned(),
            (_, _, Some((status, cause))) => format!("status {vendor_err} ({status}): {cause}"),
            (_, _, None) => format!("status {vendor_err}"),
        };
    let waiting = if completion.polled == Some(false) { " (not yet polled)" } else { "" };
    format!("QP {qp} {what} {request_id:#06x}{waiting}: {outcome}")
}
