// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Follows the waits of one process from look to look.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::activity::{Activity, Trace};
use super::facts::Look;
use super::rank::{Environment, Rank};
use super::signs::{self, BlindSpot, Key, SHORTEST_SILENCE, Sign, Symptom};
use crate::gather::sysfs::HwCounters;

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

/// One watched process.
pub struct Subject {
    rank: Option<Rank>,
    pub look: Look,
    /// Why it can no longer be read.
    pub error: Option<String>,
    /// When the latest look was taken, if there has been one.
    seen: Option<Instant>,
    /// The time from the first look to that one.
    watched: Duration,
    /// The signs of that look, each with the time for which it has lasted.
    signs: Vec<(Sign, Duration)>,
    /// For how long no request has succeeded.
    still: Duration,
    /// For each thing that it has done since then, what `still` was when it last did.
    activities: BTreeMap<Activity, Duration>,
    /// Its stacks are read only while it stands still.
    pub trace: Option<Trace>,

    // The rest is of the present observation.
    span: Duration,
    first_counters: HashMap<String, HwCounters>,
    has_moved: bool,
    /// Whether some look has left no doubt.
    pub was_clear: bool,
}

impl Subject {
    /// A process that has yet to be looked at.
    pub fn new(pid: i32) -> Self {
        Self {
            rank: Environment::of(pid).rank(),
            look: Look { pid, ..Look::default() },
            error: None,
            seen: None,
            watched: Duration::ZERO,
            signs: Vec::new(),
            still: Duration::ZERO,
            activities: BTreeMap::new(),
            trace: None,
            span: Duration::ZERO,
            first_counters: HashMap::new(),
            has_moved: false,
            was_clear: false,
        }
    }

    /// Starts an observation. Waits keep the ages that they have.
    pub fn begin(&mut self) {
        (self.span, self.has_moved, self.was_clear) = (Duration::ZERO, false, false);
        self.first_counters =
            self.look.devices.iter().map(|device| (device.name.clone(), device.hw_counters.clone())).collect();
    }

    /// Takes in a look, and what the samples before it showed.
    pub fn note(&mut self, mut look: Look, activity: Activity, trace: Option<Trace>) {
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
            (self.still, self.has_moved, self.activities) = (Duration::ZERO, true, BTreeMap::new());
        } else if earlier.is_some() {
            self.still += step;
            self.trace = Some(trace.unwrap_or_default());
        }
        self.activities.insert(activity, self.still);
        self.look = look;
        self.span += step;
        self.watched += step;
    }

    /// A busy machine may give a process no turn between two looks, so one sighting counts for a while.
    fn activity(&self) -> Activity {
        let recent = self.activities.iter().find(|&(_, &seen)| seen >= self.still / 2);
        recent.map_or(Activity::Sleeping, |(&activity, _)| activity)
    }

    /// Whether its standing still may be a hang. Any other process is simply idle.
    fn should_move(&self) -> bool {
        !self.look.devices.is_empty() && (self.rank.is_some() || self.activity() != Activity::Sleeping)
    }

    /// Whether a further look could change the verdict.
    pub fn is_in_doubt(&self, timeout: Duration) -> bool {
        let is_young = |age: Duration, grace| !age.is_zero() && age < grace;
        let is_wait = |(sign, age): &(Sign, Duration)| match sign.symptom {
            // A keep-alive has come during this watch, and the next is not yet overdue.
            Symptom::Silent if *age < self.watched.min(SHORTEST_SILENCE / 2) => false,
            // Requests that only fail bring a new wait at each look, so until one succeeds even a new wait counts.
            symptom if !self.has_moved => *age < symptom.grace(timeout),
            symptom => is_young(*age, symptom.grace(timeout)),
        };
        let waits = self.signs.iter().any(is_wait);
        // Lists that keep changing can be read whole at another moment.
        let is_unseen = self.span.is_zero() || (self.look.partial && self.span < timeout);
        self.error.is_none() && (waits || is_unseen || (self.should_move() && is_young(self.still, timeout)))
    }

    /// Whether it has stood still, or something in it has waited, for the whole of `timeout`.
    pub fn is_troubled(&self, timeout: Duration) -> bool {
        let has_outlasted = |(sign, age): &(Sign, Duration)| *age >= timeout && !sign.symptom.grace(timeout).is_zero();
        (self.should_move() && self.still >= timeout) || self.signs.iter().any(has_outlasted)
    }

    /// Sums up the looks since [`Self::begin`].
    pub fn observation(&self, timeout: Duration) -> Observation {
        let has_lasted = |(sign, age): &&(Sign, Duration)| {
            matches!(sign.symptom, Symptom::Failed { .. }) || (!age.is_zero() && *age >= sign.symptom.grace(timeout))
        };
        let lasting =
            |(sign, age): &(Sign, Duration)| Lasting { device: sign.device.clone(), symptom: sign.symptom, age: *age };
        let still = (!self.has_moved || self.still >= timeout).then_some(self.still);
        Observation {
            pid: self.look.pid,
            command: self.look.command.clone(),
            rank: self.rank.clone(),
            span: self.span,
            still,
            is_held_up: still.is_some() && self.error.is_none() && self.should_move(),
            activity: self.activity(),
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
