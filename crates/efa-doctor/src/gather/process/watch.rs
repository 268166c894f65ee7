// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Looks at processes again and again, until each wait in them has either ended or outlasted its grace.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::facts::Look;
use super::observation::{Observation, Subject};
use super::signs::{BlindSpot, SHORTEST_SILENCE};
use super::{activity, holders, look};
use crate::gather::child;
use crate::gather::sysfs::{Adapter, HwCounters, Sysfs};

/// How long a NIC's firmware may take to give its statistics, before the watch goes on without them.
const TIME_FOR_STATISTICS: Duration = Duration::from_secs(3);

/// What the user asked for.
#[derive(Clone, Serialize, Deserialize)]
pub struct Options {
    /// The devices to look at, or none for all.
    pub only: Vec<String>,
    /// The time between two looks.
    pub interval: Duration,
    /// How long a healthy program may take over a completion.
    pub timeout: Duration,
}

impl Options {
    /// The longest that an observation is drawn out: time for a wait to begin, and then to outlast its grace.
    pub fn longest(&self) -> Duration {
        2 * self.timeout.max(SHORTEST_SILENCE)
    }
}

/// Some processes of this host, and what earlier looks have shown of them.
pub struct Watch {
    options: Options,
    sysfs: Sysfs,
    adapters: Vec<Adapter>,
    subjects: BTreeMap<i32, Subject>,
    /// The NICs whose firmware did not give its statistics in time.
    mute: Vec<String>,
    /// Whether to take in every process that opens an EFA.
    is_of_all: bool,
}

impl Watch {
    /// Takes a first look at one process, or at all that have an EFA open.
    pub fn new(options: Options, pid: Option<i32>) -> Self {
        let sysfs = Sysfs::locate();
        let (adapters, subjects) = (sysfs.adapters(), pid.map(|pid| (pid, Subject::new(pid))).into_iter().collect());
        let mut watch = Self { options, sysfs, adapters, subjects, mute: Vec::new(), is_of_all: pid.is_none() };
        watch.admit_newcomers();
        watch.look_at_all(Duration::ZERO);
        watch
    }

    /// The latest look at a process, unless it has ended.
    pub fn latest(&self, pid: i32) -> Option<Result<&Look>> {
        let subject = self.subjects.get(&pid)?;
        Some(subject.error.as_ref().map_or(Ok(&subject.look), |error| Err(anyhow!("{error}"))))
    }

    /// Looks after the interval, and again while there is doubt, for up to `limit`. `on_doubt` is called before each
    /// further look. Processes that have ended are left out.
    pub fn observe(&mut self, limit: Duration, mut on_doubt: impl FnMut()) -> Vec<Observation> {
        let (start, timeout) = (Instant::now(), self.options.timeout);
        self.subjects.values_mut().for_each(Subject::begin);
        loop {
            self.look_at_all(self.options.interval);
            self.subjects.values_mut().for_each(|subject| subject.was_clear |= !subject.is_in_doubt(timeout));
            // The ranks of a healthy job need not all move between the same two looks. If one is in trouble, though,
            // the others may have stopped since they were last seen to move.
            let is_troubled = self.subjects.values().any(|subject| subject.is_troubled(timeout));
            let is_open = |subject: &Subject| subject.is_in_doubt(timeout) && (is_troubled || !subject.was_clear);
            if start.elapsed() >= limit || !(self.subjects.values().any(is_open) || self.admit_newcomers()) {
                let observation = |subject: &Subject| {
                    let mut observation = subject.observation(timeout);
                    if limit < self.options.longest() && is_open(subject) {
                        observation.blind_spots.push(BlindSpot::CutShort);
                    }
                    observation
                };
                return self.subjects.values().map(observation).collect();
            }
            on_doubt();
        }
    }

    /// Returns whether there were any.
    fn admit_newcomers(&mut self) -> bool {
        let (known, only) = (self.subjects.len(), &self.options.only);
        if self.is_of_all {
            let wanted = self.adapters.iter().filter(|adapter| only.is_empty() || only.contains(&adapter.name));
            for pid in holders::find(&wanted.cloned().collect::<Vec<_>>()) {
                self.subjects.entry(pid).or_insert_with(|| Subject::new(pid));
            }
        }
        self.subjects.len() > known
    }

    /// Samples each process for `interval`, and then looks at it. A read can block for ever, on a page of a hung file
    /// system for one, so each process gets a thread that can be left behind.
    fn look_at_all(&mut self, interval: Duration) {
        let limit = child::time_to_answer(self.options.timeout);
        let (deadline, mut pending) = (Instant::now() + interval + limit, Vec::new());
        for (&pid, subject) in self.subjects.iter_mut().filter(|(_, subject)| subject.error.is_none()) {
            let (only, adapters, mut trace) = (self.options.only.clone(), self.adapters.clone(), subject.trace.take());
            let work = move || {
                let activity = activity::sample(pid, interval, trace.as_mut());
                (activity, trace, look::look(pid, &only, &adapters))
            };
            pending.push((pid, in_background(work)));
        }
        let mut statistics = HashMap::new();
        for (pid, result) in pending {
            let Some(mut subject) = self.subjects.remove(&pid) else { continue };
            match result.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok((activity, trace, Ok(Some(mut look)))) if !(self.is_of_all && look.devices.is_empty()) => {
                    for device in look.devices.iter_mut().filter(|_| look.other_simulated_host.is_none()) {
                        let known =
                            statistics.entry(device.name.clone()).or_insert_with(|| self.statistics(&device.name));
                        device.hw_counters.clone_from(known);
                    }
                    subject.note(look, activity, trace);
                }
                Ok((.., Ok(_))) => continue,
                Ok((.., Err(error))) => subject.error = Some(format!("{error:#}")),
                Err(_) => {
                    subject.error =
                        Some(format!("process {pid} could not be read within {limit:?}; try a larger --timeout"))
                }
            }
            self.subjects.insert(pid, subject);
        }
    }

    fn statistics(&mut self, name: &str) -> HwCounters {
        let Some(adapter) = self.adapters.iter().find(|adapter| adapter.name == name).cloned() else {
            return HwCounters::new();
        };
        let (sysfs, mut counters) = (self.sysfs.clone(), self.sysfs.driver_counters(&adapter));
        if !self.mute.contains(&adapter.name) {
            match in_background(move || sysfs.port_counters(&adapter)).recv_timeout(TIME_FOR_STATISTICS) {
                Ok(port) => counters.extend(port),
                Err(_) => self.mute.push(name.to_owned()),
            }
        }
        counters
    }
}

fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> mpsc::Receiver<T> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(work()).is_ok());
    receiver
}
