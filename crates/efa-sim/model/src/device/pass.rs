// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What one pass of the NICs works with, and how it records finished work.

use std::cell::RefMut;
use std::time::{Duration, Instant};

use super::counter::{Change, Publisher};
use super::cq::Cq;
use super::nic::{Health, Nic};
use super::qp::{Qp, QpState};
use super::schedule::Schedule;
use super::wire::{Completion, Violation};
use crate::allowance::Allowance;
use crate::config::Config;
use crate::fabric::{Fabric, NicId};
use crate::hazard::{Kind, Subject};
use crate::injector::Injector;
use crate::log::Log;
use crate::owner::Owner;
use crate::report::PortCounters;
use crate::status::Status;

/// RDMA moves in pieces of this size, which stay in the processor's cache between the two copies.
pub const CHUNK: usize = 256 << 10;

/// How soon the NICs want another pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// Not until the next command or delivered doorbell.
    Off,
    /// There are doorbells or timers to watch.
    Idle,
    /// Something happened, so more is likely to.
    Worked,
    /// At once: work is left over.
    Backlog,
}

/// Whose held requests a pass lets go at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hurry {
    /// Each QP waits for its program to pause.
    Nobody,
    /// Those of this owner's QPs.
    Owner(Owner),
    /// All.
    Everybody,
}

/// What the NICs share, and keep from one pass to the next.
pub struct Engine {
    pub schedule: Schedule,
    pub publisher: Publisher,
    pub passes: u64,
    /// The time for pauses in the middle of a payload.
    pub pauses: Allowance,
    /// The time for which overtaken requests lag.
    pub lags: Allowance,
    /// Whether the seed has decided the order of any requests.
    pub has_shuffled: bool,
    staging: Vec<u8>,
}

impl Default for Engine {
    fn default() -> Self {
        Self {
            schedule: Schedule::default(),
            publisher: Publisher::default(),
            passes: 0,
            pauses: Allowance::new(Duration::from_millis(20), 10),
            lags: Allowance::new(Duration::from_millis(20), 10),
            has_shuffled: false,
            staging: Vec::new(),
        }
    }
}

impl Engine {
    /// Room for payload on its way from one memory to another. It starts half-way through a page:
    /// some processors copy many times slower between addresses a few bytes apart in their pages,
    /// and programs' buffers mostly start at or just after a page boundary.
    pub fn staging(&mut self, length: usize) -> &mut [u8] {
        const PERIOD: usize = 4096;
        self.staging.resize(CHUNK + PERIOD, 0);
        let start = (PERIOD / 2).wrapping_sub(self.staging.as_ptr().addr()) % PERIOD;
        &mut self.staging[start..start + length]
    }
}

/// The kinds of work that are counted, in the order of the counters' operation bits.
#[derive(Clone, Copy)]
pub enum Work {
    Send,
    Recv,
    Read,
    RemoteRead,
    Write,
    RemoteWrite,
}

/// One round in which the NICs do the work that is due.
pub struct Pass<'a> {
    pub config: &'a Config,
    pub fabric: &'a Fabric,
    pub nics: &'a [Nic],
    pub engine: &'a mut Engine,
    pub injector: &'a mut Injector,
    pub log: &'a mut Log,
    pub now: Instant,
    pub hurry: Hurry,
    pub activity: Activity,
}

impl<'a> Pass<'a> {
    /// Records that the next pass is wanted at least as soon as `activity` says.
    pub fn note(&mut self, activity: Activity) {
        self.activity = self.activity.max(activity);
    }

    /// The NIC with this id.
    pub fn nic(&self, id: NicId) -> &'a Nic {
        &self.nics[id.0]
    }

    /// The counters of a NIC's port, for changing.
    pub fn port(&self, id: NicId) -> RefMut<'a, PortCounters> {
        self.nic(id).port.borrow_mut()
    }

    /// Looks at a CQ's doorbell, in case software has armed it.
    pub fn watch(&mut self, cq: &mut Cq) {
        if self.nic(cq.nic).health == Health::Up {
            cq.poll_doorbell(self.log);
        }
    }

    /// Reports a broken rule, and fails the QP so that its software is not left waiting.
    pub fn violation(&mut self, qp: &mut Qp, rule: &Violation) {
        self.log.violation(qp.owner, format!("{qp}: {rule}"));
        qp.state = QpState::Error;
        self.note(Activity::Backlog);
    }

    /// Reports a hazard. `deed` completes a sentence that starts with the request.
    pub(super) fn hazard(&mut self, kind: Kind, subject: Subject, address: u64, deed: &str) {
        self.log.hazard(self.fabric, kind, subject, address, deed);
    }

    /// How many packets carry a payload of this size.
    pub fn packets(&self, bytes: u32) -> u64 {
        bytes.div_ceil(self.config.profile.max_message_size).max(1).into()
    }

    /// Enters finished work in the statistics of the QP and its port, and in its completion counters.
    pub fn account(&mut self, qp: &mut Qp, work: Work, status: Status, bytes: u32) {
        self.note(Activity::Worked);
        let (stats, port) = (&mut qp.stats, &mut *self.port(qp.nic));
        let (traffic, port_bytes, port_requests, port_errors) = match work {
            Work::Send => (&mut stats.send, &mut port.send_bytes, Some(&mut port.send_wrs), None),
            Work::Recv => (&mut stats.recv, &mut port.recv_bytes, Some(&mut port.recv_wrs), None),
            Work::Read => {
                let errors = Some(&mut port.rdma_read_wr_err);
                (&mut stats.read, &mut port.rdma_read_bytes, Some(&mut port.rdma_read_wrs), errors)
            }
            Work::Write => {
                let errors = Some(&mut port.rdma_write_wr_err);
                (&mut stats.write, &mut port.rdma_write_bytes, Some(&mut port.rdma_write_wrs), errors)
            }
            Work::RemoteRead => (&mut stats.remote_read, &mut port.rdma_read_resp_bytes, None, None),
            Work::RemoteWrite => (&mut stats.remote_write, &mut port.rdma_write_recv_bytes, None, None),
        };
        let failed = status != Status::OK;
        if failed {
            *stats.errors.entry(status.to_string()).or_default() += 1;
        } else {
            traffic.messages += 1;
            traffic.packets += self.packets(bytes);
            traffic.bytes += u64::from(bytes);
            *port_bytes += u64::from(bytes);
        }
        if let Some(count) = if failed { port_errors } else { port_requests } {
            *count += 1;
        }
        if let Some(counter) = &qp.counters[usize::from(failed)][work as usize] {
            self.engine.publisher.change(counter, Change::Add(1), self.injector.counter_lag(qp.nic));
        }
    }

    /// Writes a completion to the CQ of the queue that it belongs to, and reports an overrun.
    pub fn write_completion(&mut self, qp: &mut Qp, completion: &Completion) {
        self.log.trace(format_args!("{qp} cqe {completion}"));
        let ring = if completion.arrival.is_some() { &mut qp.rq } else { &mut qp.sq };
        let evidence = (self.engine.passes, self.config.strict_cq);
        let pushed = ring.cq.borrow_mut().push(ring.sub_cq, completion, evidence, self.log);
        ring.last_entry = ring.cq.borrow().written;
        if let Err(rule) = pushed {
            self.log.violation(qp.owner, format!("{qp}: {rule}"));
        }
    }
}
