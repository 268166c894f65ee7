// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The report on a process.

use std::fmt::{self, Display, Formatter};
use std::path::Path;

use super::text::{Text, row, table};
use crate::gather::process::facts::{Cq, Device, Library, Look, Process, Qp, WorkQueue};
use crate::gather::process::ring::{Completion, Queue};
use crate::words::{count, name, quoted};

/// Without `--verbose`, no more objects of one kind are shown for a device.
const MOST_OBJECTS: usize = 16;
/// Without `--verbose`, no more completions are shown for a CQ.
const MOST_COMPLETIONS: usize = 4;
/// These statistics rise by themselves, or because the others are read.
const ALWAYS_RISING: [&str; 3] = ["keep_alive_rcvd", "submitted_cmds", "completed_cmds"];

impl Display for Text<'_, Process> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (process, look) = (&self.report.facts, &self.report.facts.now);
        row(f, "Process", format!("{} {}", look.pid, look.command))?;
        look.libraries.iter().try_for_each(|found| library(f, found))?;
        row(f, "Activity", activity(process))?;
        unknowns(look).into_iter().try_for_each(|text| row(f, "Unknown", text))?;
        if let Some(folder) = &look.other_simulated_host {
            row(f, "Unknown", out_of_sight(folder, look.pid))?;
        }
        look.devices.iter().try_for_each(|device| self.device(f, device))?;
        self.ending(f)
    }
}

impl Text<'_, Process> {
    fn device(&self, f: &mut Formatter<'_>, device: &Device) -> fmt::Result {
        let look = &self.report.facts.now;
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

fn activity(process: &Process) -> String {
    let span = format!("{:.1} s", process.interval.as_secs_f64());
    let receives: u64 = process.now.qps.iter().filter_map(|qp| qp.receive.in_device).sum();
    match (process.now.devices.is_empty(), process.moving, receives) {
        (true, ..) if process.now.other_simulated_host.is_some() => "none that can be seen from here".to_owned(),
        (true, ..) => "it has no EFA device open. If it is a launcher, inspect a process that it started".to_owned(),
        (_, true, _) => format!("traffic moved in the last {span}"),
        (_, false, 0) => format!("nothing moved in the last {span}"),
        (_, false, _) => {
            format!("nothing moved in the last {span}, and no message came for {}", count(receives, "posted receive"))
        }
    }
}

fn out_of_sight(host_folder: &Path, pid: i32) -> String {
    let [folder, host] = [host_folder.as_os_str(), host_folder.file_name().unwrap_or_default()].map(quoted);
    format!(
        "It runs on a host of efa-sim, outside which its hw_counters and the stock provider's devices cannot be seen. \
         Run `efa-sim run --join {folder} --host {host} -- efa-doctor inspect {pid}`."
    )
}

fn unknowns(look: &Look) -> Vec<&'static str> {
    let is_direct = look.qps.iter().any(|qp| qp.send.direct) || look.cqs.iter().any(|cq| cq.direct);
    let all = [
        (
            look.devices.iter().any(|device| !device.described),
            "This provider does not describe its objects as libefa-rs does, so the QPs, the counters and what has been \
             polled are unknown. The CQs' rings still show the latest completions.",
        ),
        (
            is_direct,
            "The program drives rings itself, as libfabric does unless FI_EFA_USE_DATA_PATH_DIRECT=0. Its outstanding \
             sends and what it has polled are unknown, and so are its receives once a ring has wrapped, or if the \
             kernel lets nobody read the receive ring.",
        ),
        (look.cqs.iter().any(|cq| !cq.readable), "A CQ's ring cannot be read. It may be in a GPU's memory."),
        (look.partial, "Some objects may be missing: the provider's lists kept changing, or are damaged."),
    ];
    all.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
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
