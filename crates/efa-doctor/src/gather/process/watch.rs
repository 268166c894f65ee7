// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Looks at processes again and again, until each wait in them has either ended or outlasted its grace.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::activity::{self, Activity, Trace};
use super::facts::Look;
use super::rank::{Environment, Rank};
use super::signs::{self, BlindSpot, Key, SHORTEST_SILENCE, Sign, Symptom};
use super::{holders, look};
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

/// What several looks at a process have shown.
#[derive(Clone, Serialize, Deserialize)]
pub struct Observation {
    pub pid: i32,
    pub command: String,
    pub rank: Option<Rank>,
    /// The time from the first look to the last.
    pub span: Duration,
    /// For how long no request has succeeded, unless some have within the timeout.
    pub still: Option<Duration>,
    /// Whether it is `still` though it is a rank or uses a processor, and so is not simply idle.
    pub is_held_up: bool,
    pub activity: Activity,
    /// The signs that have outlasted their grace, and the failures.
    pub signs: Vec<Lasting>,
    pub blind_spots: Vec<BlindSpot>,
    /// For each device that it has open, the statistics that rose.
    pub rises: BTreeMap<String, HwCounters>,
}

/// A symptom, and for how long it has been seen.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lasting {
    pub device: Option<String>,
    pub symptom: Symptom,
    pub age: Duration,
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
                return self.subjects.values().map(|subject| subject.observation(timeout)).collect();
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

/// One watched process.
struct Subject {
    rank: Option<Rank>,
    look: Look,
    /// Why it can no longer be read.
    error: Option<String>,
    /// When the latest look was taken, if there has been one.
    seen: Option<Instant>,
    /// The time from the first look to that one.
    watched: Duration,
    /// The signs of that look, each with the time for which it has lasted.
    signs: Vec<(Sign, Duration)>,
    /// For how long no request has succeeded.
    still: Duration,
    activity: Activity,
    /// The time since it was last seen to poll in vain.
    since_polling: Option<Duration>,
    /// Its stacks are read only while it stands still.
    trace: Option<Trace>,

    // The rest is of the present observation.
    span: Duration,
    first_counters: HashMap<String, HwCounters>,
    has_moved: bool,
    was_clear: bool,
}

impl Subject {
    fn new(pid: i32) -> Self {
        Self {
            rank: Environment::of(pid).rank(),
            look: Look { pid, ..Look::default() },
            error: None,
            seen: None,
            watched: Duration::ZERO,
            signs: Vec::new(),
            still: Duration::ZERO,
            activity: Activity::Sleeping,
            since_polling: None,
            trace: None,
            span: Duration::ZERO,
            first_counters: HashMap::new(),
            has_moved: false,
            was_clear: false,
        }
    }

    fn begin(&mut self) {
        (self.span, self.has_moved, self.was_clear) = (Duration::ZERO, false, false);
        self.first_counters =
            self.look.devices.iter().map(|device| (device.name.clone(), device.hw_counters.clone())).collect();
    }

    fn note(&mut self, mut look: Look, activity: Activity, trace: Option<Trace>) {
        let earlier = self.seen.replace(Instant::now());
        let step = earlier.map_or(Duration::ZERO, |earlier| earlier.elapsed());
        for device in &mut look.devices {
            let first = self.first_counters.entry(device.name.clone()).or_insert_with(|| device.hw_counters.clone());
            let risen = |(name, value): (&String, &u64)| Some((name.clone(), value.checked_sub(*first.get(name)?)?));
            device.hw_counters_rise =
                device.hw_counters.iter().filter_map(risen).filter(|&(_, rise)| rise != 0).collect();
        }
        let ages: HashMap<Key, _> =
            mem::take(&mut self.signs).into_iter().map(|(sign, age)| (sign.key(), age + step)).collect();
        let age = |sign: &Sign| ages.get(&sign.key()).copied().unwrap_or_default();
        self.signs = signs::signs(&look).into_iter().map(|sign| (sign.clone(), age(&sign))).collect();

        if earlier.is_some() && signs::progress(&look) != signs::progress(&self.look) {
            (self.still, self.has_moved, self.since_polling) = (Duration::ZERO, true, None);
        } else if earlier.is_some() {
            self.still += step;
            self.trace = Some(trace.unwrap_or_default());
            self.since_polling = match activity {
                Activity::Polling => Some(Duration::ZERO),
                _ => self.since_polling.map(|time| time + step),
            };
        }
        (self.look, self.activity) = (look, activity);
        self.span += step;
        self.watched += step;
    }

    /// Whether its standing still may be a hang. Any other process is simply idle.
    fn should_move(&self) -> bool {
        !self.look.devices.is_empty() && (self.rank.is_some() || self.activity != Activity::Sleeping)
    }

    fn is_in_doubt(&self, timeout: Duration) -> bool {
        let is_young = |age: Duration, grace| !age.is_zero() && age < grace;
        let is_wait = |(sign, age): &(Sign, Duration)| match sign.symptom {
            // A keep-alive has come during this watch, and the next is not yet overdue.
            Symptom::Silent if *age < self.watched.min(SHORTEST_SILENCE / 2) => false,
            symptom => is_young(*age, symptom.grace(timeout)),
        };
        let waits = self.signs.iter().any(is_wait);
        // Lists that keep changing can be read whole at another moment.
        let is_unseen = self.span.is_zero() || (self.look.partial && self.span < timeout);
        self.error.is_none() && (waits || is_unseen || (self.should_move() && is_young(self.still, timeout)))
    }

    fn is_troubled(&self, timeout: Duration) -> bool {
        let has_outlasted = |(sign, age): &(Sign, Duration)| *age >= timeout && !sign.symptom.grace(timeout).is_zero();
        (self.should_move() && self.still >= timeout) || self.signs.iter().any(has_outlasted)
    }

    fn observation(&self, timeout: Duration) -> Observation {
        let has_lasted = |(sign, age): &&(Sign, Duration)| {
            matches!(sign.symptom, Symptom::Failed { .. }) || (!age.is_zero() && *age >= sign.symptom.grace(timeout))
        };
        let lasting =
            |(sign, age): &(Sign, Duration)| Lasting { device: sign.device.clone(), symptom: sign.symptom, age: *age };
        // A busy machine may give a process no turn between two looks, so one sighting counts for a while.
        let is_polling = self.since_polling.is_some_and(|time| time <= self.still / 2);
        let still = (!self.has_moved || self.still >= timeout).then_some(self.still);
        Observation {
            pid: self.look.pid,
            command: self.look.command.clone(),
            rank: self.rank.clone(),
            span: self.span,
            still,
            is_held_up: still.is_some() && self.error.is_none() && self.should_move(),
            activity: if is_polling { Activity::Polling } else { self.activity },
            signs: self.signs.iter().filter(|_| self.error.is_none()).filter(has_lasted).map(lasting).collect(),
            blind_spots: match &self.error {
                Some(error) => vec![BlindSpot::Unreadable(error.clone())],
                None => signs::blind_spots(&self.look),
            },
            rises: self
                .look
                .devices
                .iter()
                .map(|device| (device.name.clone(), device.hw_counters_rise.clone()))
                .collect(),
        }
    }
}
