//! The NICs and the fabric between them.
//!
//! Doorbells are plain stores, so the NICs work in passes: each looks at every doorbell, takes the
//! new WQEs, and moves the requests that are due.

mod batch;
mod channel;
mod counter;
mod cq;
mod qp;
mod requester;
mod responder;
mod status;
mod wire;

use std::time::{Duration, Instant};

pub use channel::Channel;
pub use counter::{Change, Counter, Entry};
pub use cq::{Cq, CqRing, CqShape};
pub use qp::{Qp, QpShape, Ring, State, Transport};
pub use status::Status;
pub use wire::RECEIVE_DESCRIPTOR_SIZE;

use self::counter::Publisher;
use self::wire::{Completion, Violation};
use crate::device::Device;
use crate::fault::Injector;
use crate::machine::{Config, Machine};
use crate::report::Log;

/// RDMA moves in pieces of this size, which stay in the processor's cache between the two copies.
const CHUNK: usize = 256 << 10;

/// How soon the NICs want another pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// Not until the next command.
    Off,
    /// There are doorbells or timers to watch.
    Idle,
    /// Something happened, so more is likely to.
    Worked,
    /// At once: work is left over.
    Backlog,
}

/// What lasts from one pass to the next.
pub struct Nic {
    pub counters: Publisher,
    staging: Vec<u8>,
    passes: u64,
}

impl Nic {
    pub fn new(counter_lag: Duration) -> Self {
        Self { counters: Publisher::new(counter_lag), staging: Vec::new(), passes: 0 }
    }

    /// Room for payload on its way from one process to another. It starts half-way through a page:
    /// some processors copy many times slower between addresses a few bytes apart in their pages,
    /// and programs' buffers mostly start at or just after a page boundary.
    fn staging(&mut self, length: usize) -> &mut [u8] {
        const PERIOD: usize = 4096;
        self.staging.resize(CHUNK + PERIOD, 0);
        let start = (PERIOD / 2).wrapping_sub(self.staging.as_ptr().addr()) % PERIOD;
        &mut self.staging[start..start + length]
    }
}

/// The kinds of work that are counted, in the order of the counters' operation bits.
#[derive(Clone, Copy)]
enum Work {
    Send,
    Recv,
    Read,
    RemoteRead,
    Write,
    RemoteWrite,
}

struct Pass<'a> {
    config: &'a Config,
    devices: &'a [Device],
    nic: &'a mut Nic,
    injector: &'a mut Injector,
    log: &'a mut Log,
    now: Instant,
    activity: Activity,
}

impl Machine {
    pub(crate) fn run_nics(&mut self, now: Instant) -> Activity {
        self.nic.passes += 1;
        for device in &mut self.devices {
            device.cqs_with_channels.retain(|cq| cq.strong_count() > 0);
        }
        let mut pass = Pass {
            config: &self.config,
            devices: &self.devices,
            nic: &mut self.nic,
            injector: &mut self.injector,
            log: &mut self.log,
            now,
            activity: Activity::Off,
        };
        for device in self.devices.iter().filter(|device| !device.vanished) {
            for cq in device.cqs_with_channels.iter().filter_map(|cq| cq.upgrade()) {
                pass.note(Activity::Idle);
                let mut cq = cq.borrow_mut();
                if let Err(rule) = cq.read_doorbell() {
                    pass.log.violation(format!("pid {} {}: {rule}", cq.pid, device.id.name()));
                }
            }
            for qp in device.qps.values() {
                pass.note(Activity::Idle);
                pass.serve(qp);
            }
        }
        pass.activity
    }

    pub(crate) fn expect_arming(&self, context: u64, user_handle: u64) {
        let Some(context) = self.contexts.get(&context) else {
            return;
        };
        for cq in self.devices[context.device.0].cqs_with_channels.iter().filter_map(|cq| cq.upgrade()) {
            let mut cq = cq.borrow_mut();
            if (cq.pid, cq.user_handle) == (context.owner.pid, user_handle) {
                cq.expect_arming();
            }
        }
    }
}

impl Pass<'_> {
    fn note(&mut self, activity: Activity) {
        self.activity = self.activity.max(activity);
    }

    /// Reports a broken rule, and fails the QP so that its program is not left waiting.
    fn violation(&mut self, qp: &mut Qp, rule: &Violation) {
        self.log.violation(format!("{qp}: {rule}"));
        qp.state = State::Error;
        self.note(Activity::Backlog);
    }

    /// Enters finished work in the QP's statistics and completion counters.
    fn account(&mut self, qp: &mut Qp, work: Work, status: Status, bytes: u32) {
        self.note(Activity::Worked);
        let stats = &mut qp.stats;
        let entry = if status == Status::OK {
            let traffic = match work {
                Work::Send => &mut stats.send,
                Work::Recv => &mut stats.recv,
                Work::Read => &mut stats.read,
                Work::RemoteRead => &mut stats.remote_read,
                Work::Write => &mut stats.write,
                Work::RemoteWrite => &mut stats.remote_write,
            };
            traffic.messages += 1;
            traffic.packets += u64::from(bytes.div_ceil(self.config.profile.max_message_size).max(1));
            traffic.bytes += u64::from(bytes);
            Entry::Completions
        } else {
            *stats.errors.entry(status.to_string()).or_default() += 1;
            Entry::Errors
        };
        if let Some(counter) = &qp.counters[work as usize] {
            self.nic.counters.change(counter, entry, Change::Add(1));
        }
    }

    fn write_completion(&mut self, qp: &Qp, completion: &Completion) {
        let ring = if completion.arrival.is_some() { &qp.rq } else { &qp.sq };
        self.log.trace(format_args!("{qp} cqe {completion}"));
        let pushed = ring.cq.borrow_mut().push(ring.sub_cq, completion, self.nic.passes, self.config.strict_cq);
        if let Err(rule) = pushed {
            self.log.violation(format!("{qp}: {rule}"));
        }
    }
}
