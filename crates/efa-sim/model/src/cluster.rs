// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! All the NICs and their fabric, as a front end drives them.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::net::Ipv6Addr;
use std::time::Instant;

use rustix::io::Errno;

use crate::config::Config;
use crate::device::Shared;
use crate::device::cq::Cq;
use crate::device::flight::Poster;
use crate::device::nic::{Health, Nic};
use crate::device::pass::{Activity, Engine, Hurry, Pass};
use crate::device::qp::Qp;
use crate::device::schedule::Watched;
use crate::fabric::{Fabric, NicId, NicSet};
use crate::fault::{Fault, MAX_FAULTS};
use crate::injector::Injector;
use crate::log::{Event, Log};
use crate::memory::Window;
use crate::owner::Owner;
use crate::profile::Profile;
use crate::report::{NicStats, PortCounters, QpStats, Stats};

/// One of a NIC's doorbells, by the number of its QP or CQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doorbell {
    /// The doorbell of a QP's send queue.
    Send(u16),
    /// The doorbell of a QP's receive queue.
    Receive(u16),
    /// The doorbell of a CQ.
    Completion(u16),
}

/// The NICs of every host, and the fabric between them.
///
/// It has no thread and no timer of its own: it works only inside [`poll`](Self::poll) and the admin
/// commands. After either, the front end should take what [`next_event`](Self::next_event) has.
pub struct Cluster {
    pub(crate) config: Config,
    pub(crate) fabric: Fabric,
    pub(crate) nics: Vec<Nic>,
    pub(crate) engine: Engine,
    pub(crate) injector: Injector,
    pub(crate) log: Log,
    /// The statistics of destroyed QPs, the oldest first.
    history: VecDeque<QpStats>,
}

impl Cluster {
    /// A cluster with no objects. Each command, WQE and CQE is written to `trace` as a line.
    pub fn new(config: Config, trace: Option<Box<dyn Write>>) -> Self {
        let fabric = Fabric::new(config.hosts.clone(), config.devices, config.identities.clone(), config.fabric_id);
        Self {
            nics: fabric.nics().map(|_| Nic::new(&config.profile)).collect(),
            fabric,
            engine: Engine::default(),
            injector: Injector::new(&config.faults, config.seed),
            log: Log::new(trace, config.strict),
            history: VecDeque::new(),
            config,
        }
    }

    /// The settings that the cluster started with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The shape of every NIC.
    pub fn profile(&self) -> &Profile {
        &self.config.profile
    }

    /// The hosts, addresses and links.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// The fabric, so that its links can be changed.
    pub fn fabric_mut(&mut self) -> &mut Fabric {
        &mut self.fabric
    }

    /// Whether a NIC works, and if not, why.
    pub fn health(&self, nic: NicId) -> Health {
        self.nics[nic.0].health
    }

    /// Makes one pass: looks at the doorbells that are due, and does a bounded amount of work.
    pub fn poll(&mut self) -> Activity {
        self.poll_hurrying(Hurry::Nobody)
    }

    /// Makes a pass that lets some of the requests go that are held for reordering. A front end does
    /// so before whatever would take far longer than a request on real hardware, such as a command.
    pub fn poll_hurrying(&mut self, hurry: Hurry) -> Activity {
        let now = Instant::now();
        let fault_waits = self.injector.on_time(now);
        self.stop_failing_nics();
        let activity = if self.config.passive { Activity::Off } else { self.serve_due_queues(now, hurry) };
        self.stop_failing_nics();
        let counter_waits = self.engine.publisher.publish_due(now);
        if fault_waits || counter_waits { activity.max(Activity::Idle) } else { activity }
    }

    fn serve_due_queues(&mut self, now: Instant, hurry: Hurry) -> Activity {
        let due = self.engine.schedule.take_due(now);
        let mut pass = Pass { hurry, ..self.pass(now) };
        if pass.engine.schedule.is_watching() {
            pass.note(Activity::Idle);
        }
        for queue in &due {
            match queue {
                Watched::Cq(cq) => pass.watch(&mut cq.borrow_mut()),
                Watched::Qp(qp) => pass.serve(qp),
            }
        }
        pass.activity
    }

    pub(crate) fn pass(&mut self, now: Instant) -> Pass<'_> {
        self.engine.passes += 1;
        let Self { config, fabric, nics, engine, injector, log, .. } = self;
        Pass { config, fabric, nics, engine, injector, log, now, hurry: Hurry::Nobody, activity: Activity::Off }
    }

    /// The oldest event that the front end has not taken.
    pub fn next_event(&mut self) -> Option<Event> {
        self.log.events.pop_front()
    }

    fn working_qp(&self, nic: NicId, number: u16) -> Option<Shared<Qp>> {
        self.nics[nic.0].qp(number).filter(|_| self.health(nic) == Health::Up).cloned()
    }

    fn working_cq(&self, nic: NicId, number: u16) -> Option<Shared<Cq>> {
        self.nics[nic.0].cqs.get(number.into()).filter(|_| self.health(nic) == Health::Up).cloned()
    }

    /// Delivers one store to a doorbell. The work that it announces is done by the next pass.
    /// A store to the doorbell of a queue that does not exist is ignored.
    pub fn ring(&mut self, nic: NicId, doorbell: Doorbell, value: u32) {
        match doorbell {
            Doorbell::Send(number) | Doorbell::Receive(number) => {
                let Some(shared) = self.working_qp(nic, number) else { return };
                let mut qp = shared.borrow_mut();
                if doorbell == Doorbell::Receive(number) {
                    qp.rq.deliver(value);
                } else if let Err(rule) = qp.deliver_send_doorbell(value, self.config.profile.max_tx_batch) {
                    self.pass(Instant::now()).violation(&mut qp, &rule);
                }
                self.engine.schedule.wake(&shared, &mut qp);
            }
            Doorbell::Completion(number) => {
                if let Some(cq) = self.working_cq(nic, number) {
                    cq.borrow_mut().deliver_doorbell(value, &mut self.log);
                }
            }
        }
    }

    /// Makes the next pass look at a QP's polled doorbells, however many other queues there are.
    pub fn attend(&mut self, nic: NicId, qp: u16) {
        if let Some(qp) = self.working_qp(nic, qp).filter(|_| !self.config.passive) {
            self.engine.schedule.wake(&qp, &mut qp.borrow_mut());
        }
    }

    /// Says that software has just armed a CQ's polled doorbell, so the device looks at it now.
    pub fn expect_arming(&mut self, nic: NicId, cq: u16) {
        if let Some(cq) = self.working_cq(nic, cq) {
            cq.borrow_mut().expect_arming(&mut self.log);
        }
    }

    /// Says that software may arm a CQ's polled doorbell and overwrite it before the device looks.
    /// From now on the CQ counts as armed whenever its last event has been received.
    pub fn assume_arming(&mut self, nic: NicId, cq: u16) {
        if let Some(cq) = self.working_cq(nic, cq) {
            cq.borrow_mut().assumes_arming = true;
        }
    }

    /// Says that a program has just posted to a QP, and waits, so that the device can see its buffers as
    /// they were posted. The first 8 bytes of `resumed` change once the program runs again.
    pub fn watch_post(&mut self, nic: NicId, qp: u16, resumed: Window) {
        let Some(shared) = self.working_qp(nic, qp) else { return };
        let (mut pass, qp) = (self.pass(Instant::now()), &mut *shared.borrow_mut());
        pass.take_wqes(qp);
        pass.watch_post(qp);
        qp.flight.poster = (!qp.flight.held.is_empty()).then(|| Poster::new(resumed)).flatten();
        self.engine.schedule.wake(&shared, qp);
    }

    /// Lends the device a CQ's [`tally`](crate::tally), or says that it no longer counts every poll.
    pub fn set_tally(&mut self, nic: NicId, cq: u16, tally: Option<Window>) {
        if let Some(cq) = self.working_cq(nic, cq) {
            cq.borrow_mut().reader.set_tally(tally);
        }
    }

    /// Says that a program is about to be given completions that the tally does not count yet, and waits.
    pub fn watch_poll(&mut self, nic: NicId, cq: u16) {
        if let Some(cq) = self.working_cq(nic, cq) {
            self.pass(Instant::now()).watch_poll(&mut cq.borrow_mut());
        }
    }

    /// Whether the seed has decided anything so far.
    pub fn has_used_seed(&self) -> bool {
        self.engine.has_shuffled || self.injector.has_drawn
    }

    /// Stops a QP whose owner has died. Its requests get no completions, and its peers find no such QP.
    pub fn abandon_qp(&mut self, nic: NicId, qp: u16) {
        if let Some(qp) = self.nics[nic.0].qp(qp) {
            qp.borrow_mut().abandoned = true;
        }
    }

    /// Resets a NIC: its objects are dropped, its counters are zeroed, and it works again.
    pub fn reset(&mut self, nic: NicId) {
        let old = std::mem::replace(&mut self.nics[nic.0], Nic::new(&self.config.profile));
        self.engine.schedule.forget_nic(nic);
        old.live_qps().for_each(|qp| self.remember(&qp.borrow()));
    }

    /// Switches a NIC off, as when its host dies. It is silent until it is [`reset`](Self::reset).
    pub fn switch_off(&mut self, nic: NicId) {
        self.nics[nic.0].health = Health::Off;
    }

    /// Adds a fault that has passed [`Fault::check`], on some NICs or on all. Its clock starts now.
    pub fn inject(&mut self, fault: Fault, scope: Option<NicSet>) -> Result<(), String> {
        if self.injector.count() == MAX_FAULTS {
            return Err(format!("there can be {MAX_FAULTS} faults at most: `clear-faults` removes them"));
        }
        self.injector.add(fault, scope, Some(Instant::now()));
        Ok(())
    }

    /// Removes every fault. A NIC that has already stopped stays so.
    pub fn clear_faults(&mut self) {
        self.injector.clear();
    }

    /// Starts the clocks of the initial faults, unless they are running.
    pub fn start_clock(&mut self) {
        self.injector.start_clocks();
    }

    /// Counts a front end's command for the faults, and returns the error that it is to fail with.
    /// The NIC's health may change.
    pub fn command_fault(&mut self, nic: NicId, name: &str) -> Option<Errno> {
        let failure = self.injector.on_command(nic, name);
        self.stop_failing_nics();
        failure
    }

    fn stop_failing_nics(&mut self) {
        while let Some(nic) = self.injector.failing.pop() {
            if self.health(nic) == Health::Up {
                self.nics[nic.0].health = Health::Hung;
                self.log.trace(format_args!("{} hung", self.fabric.full_name(nic)));
            }
        }
    }

    /// Whether there is a trace to write to.
    pub fn is_tracing(&self) -> bool {
        self.log.is_tracing()
    }

    /// Adds a line of the front end's to the trace.
    pub fn trace(&mut self, line: fmt::Arguments<'_>) {
        self.log.trace(line);
    }

    /// Records a rule that the front end saw broken. It comes back as an event.
    pub fn violation(&mut self, owner: Owner, message: String) {
        self.log.violation(owner, message);
    }

    /// A NIC's port counters, whether or not it still works.
    pub fn port_counters(&self, nic: NicId) -> PortCounters {
        *self.nics[nic.0].port.borrow()
    }

    /// Keeps the statistics of a QP that is going away.
    pub(crate) fn remember(&mut self, qp: &Qp) {
        self.history.push_back(qp.stats.clone());
        if self.history.len() > self.config.history {
            self.history.pop_front();
        }
    }

    /// The statistics as they are now.
    pub fn stats(&self) -> Stats {
        let live = self.nics.iter().flat_map(Nic::live_qps).map(|qp| qp.borrow().stats.clone());
        let mut qps: Vec<_> = self.history.iter().cloned().chain(live).collect();
        qps.sort_by_key(|qp| qp.pid);
        let fabric = &self.fabric;
        let nics = fabric.nics().map(|nic| NicStats {
            host: fabric.host_name(fabric.host_of(nic)).into(),
            device: fabric.name(nic),
            gid: Ipv6Addr::from(fabric.gid(nic)).to_string(),
            state: self.health(nic).name(),
            counters: self.port_counters(nic),
        });
        Stats {
            version: 1,
            seed: self.config.seed,
            hazards: self.log.hazards.clone(),
            processes: Vec::new(),
            qps,
            nics: nics.collect(),
            violations: self.log.violations.clone(),
        }
    }
}
