// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The faults in force, and the choice of what each one hits.

use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::io::Errno;

use crate::fabric::{NicId, NicSet};
use crate::fault::{Choice, Fault, Moment};
use crate::status::Status;

/// What the faults do to one work request.
#[derive(Clone, Copy, Default)]
pub struct Fate {
    pub status: Option<Status>,
    pub lost: bool,
    pub loses_ack: bool,
    pub delay: Duration,
}

struct Active {
    fault: Fault,
    /// The NICs whose events the fault counts, or `None` for all.
    scope: Option<NicSet>,
    /// How many events it could have hit so far.
    seen: u64,
    /// When its clock started, once it has.
    since: Option<Instant>,
}

impl Active {
    fn applies_to(&self, nic: NicId) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.contains(nic))
    }

    /// The NICs that a `Fault::FirmwareHang` with this index stops.
    fn victims(&self, index: Option<usize>) -> Vec<NicId> {
        let Some(scope) = &self.scope else { return vec![NicId(index.unwrap_or(0))] };
        scope.iter().skip(index.unwrap_or(0)).take(index.map_or(usize::MAX, |_| 1)).collect()
    }
}

fn hits(choice: Choice, seen: &mut u64, rng: &mut Rng) -> bool {
    *seen += 1;
    match choice {
        Choice::Nth(nth) => *seen == nth,
        Choice::Share(share) => rng.f64() < share,
    }
}

/// Decides which commands and requests the active faults hit.
pub struct Injector {
    faults: Vec<Active>,
    command_rng: Rng,
    /// Whether there has been a fault whose hits the seed decides.
    pub has_drawn: bool,
    /// The NICs whose moment has come, for the cluster to stop.
    pub failing: Vec<NicId>,
}

impl Injector {
    /// Starts with `faults` active on every NIC.
    pub fn new(faults: &[Fault], seed: u64) -> Self {
        let mut injector =
            Self { faults: Vec::new(), command_rng: Rng::with_seed(seed), has_drawn: false, failing: Vec::new() };
        faults.iter().for_each(|fault| injector.add(fault.clone(), None, None));
        injector
    }

    /// Activates a fault on the NICs of `scope`, or on all. A fault with a time counts it from `since`.
    pub fn add(&mut self, fault: Fault, scope: Option<NicSet>, since: Option<Instant>) {
        self.has_drawn |= fault.is_random();
        self.faults.push(Active { fault, scope, seen: 0, since });
    }

    /// How many faults are in force.
    pub fn count(&self) -> usize {
        self.faults.len()
    }

    /// Ends every fault. What they have already done stays done.
    pub fn clear(&mut self) {
        self.faults.clear();
    }

    /// Starts the time of each fault that has no start yet.
    pub fn start_clocks(&mut self) {
        self.faults.iter_mut().for_each(|active| _ = active.since.get_or_insert_with(Instant::now));
    }

    /// What the faults do to one request. Each QP brings its own generator, so that its fate does not depend on how
    /// QPs interleave.
    pub fn on_request(&mut self, nic: NicId, datagram: bool, rng: &mut Rng) -> Fate {
        let mut fate = Fate::default();
        for active in self.faults.iter_mut().filter(|active| active.applies_to(nic)) {
            let seen = &mut active.seen;
            match active.fault {
                Fault::Status(status, choice) if hits(choice, seen, rng) => fate.status = Some(status),
                Fault::UdLoss(choice) if datagram && hits(choice, seen, rng) => fate.lost = true,
                Fault::AckLoss(choice) if !datagram && hits(choice, seen, rng) => fate.loses_ack = true,
                Fault::Delay(time, choice) if hits(choice, seen, rng) => fate.delay += time,
                Fault::FirmwareHang(index, Moment::Request(nth)) if hits(Choice::Nth(nth), seen, rng) => {
                    self.failing.extend(active.victims(index));
                }
                _ => {}
            }
        }
        fate
    }

    /// The errno with which a fault makes the command `name` fail, if one does.
    pub fn on_command(&mut self, nic: NicId, name: &str) -> Option<Errno> {
        let (mut failure, rng) = (None, &mut self.command_rng);
        for active in self.faults.iter_mut().filter(|active| active.applies_to(nic)) {
            let seen = &mut active.seen;
            match active.fault {
                Fault::Command(errno, ref only, choice)
                    if only.as_ref().is_none_or(|only| only == name) && hits(choice, seen, rng) =>
                {
                    failure = Some(errno);
                }
                Fault::FirmwareHang(index, Moment::Command(nth)) if hits(Choice::Nth(nth), seen, rng) => {
                    self.failing.extend(active.victims(index));
                }
                _ => {}
            }
        }
        failure
    }

    /// Fires the faults whose time has come. Returns whether another is still waiting for its time.
    pub fn on_time(&mut self, now: Instant) -> bool {
        let mut waiting = false;
        self.faults.retain(|active| {
            let (&Fault::FirmwareHang(index, Moment::After(time)), Some(since)) = (&active.fault, active.since) else {
                return true;
            };
            let early = now < since + time;
            if !early {
                self.failing.extend(active.victims(index));
            }
            waiting |= early;
            early
        });
        waiting
    }

    /// How long a NIC's counters take to reach memory.
    pub fn counter_lag(&self, nic: NicId) -> Duration {
        let lag = |active: &Active| match active.fault {
            Fault::CounterLag(time) if active.applies_to(nic) => time,
            _ => Duration::ZERO,
        };
        self.faults.iter().map(lag).sum()
    }
}
