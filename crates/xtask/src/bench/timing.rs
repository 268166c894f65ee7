// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Times requests on each contender in turn.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::process::Command;

use anyhow::{Result, ensure};

use super::statistics::median;
use super::worker::{Device, Worker};
use super::{Bench, Contender};

/// Something to measure.
pub struct Job<Setup = Device> {
    /// What the tables call it, and what the filters see.
    pub name: String,
    /// Jobs with the same set-up share their processes.
    pub setup: Setup,
    /// The line that a program gets, but for its last word, the number of rounds.
    pub request: String,
}

/// How many samples to take of each job.
#[derive(Clone, Copy)]
pub struct Effort {
    /// Each launch has new processes, and so a new layout of the address space.
    pub launches: usize,
    /// Samples per launch. A pass takes one of every job, so a slow spell spreads over them all.
    pub passes: usize,
    /// Timed rounds in a sample.
    pub rounds: usize,
}

/// A job's samples.
#[derive(Clone)]
pub struct Timing {
    /// The job's name.
    pub name: String,
    /// Nanoseconds per operation. The samples at one index were taken back to back.
    pub samples: BTreeMap<Contender, Vec<f64>>,
}

impl Timing {
    /// The contenders that were timed.
    pub fn contenders(&self) -> impl Iterator<Item = Contender> {
        self.samples.keys().copied()
    }

    /// The median time of `contender`.
    pub fn nanoseconds(&self, contender: Contender) -> f64 {
        median(self.samples[&contender].iter().copied())
    }

    /// The C provider's time over that of `contender`, in each pass.
    pub fn ratios(&self, contender: Contender) -> Vec<f64> {
        self.samples[&Contender::Stock].iter().zip(&self.samples[&contender]).map(|(stock, own)| stock / own).collect()
    }

    /// The median of [`Self::ratios`]. A busy neighbour slows adjacent samples alike, so this is steadier than the
    /// ratio of the medians.
    pub fn speed_up(&self, contender: Contender) -> f64 {
        median(self.ratios(contender))
    }
}

impl Bench {
    /// Samples each job of the verbs program on each provider.
    pub(super) fn time_verbs(&self, jobs: &[Job], effort: Effort) -> Result<Vec<Timing>> {
        self.time(jobs, &self.providers(), effort, |contender, device| self.verbs_command(contender, device, &[]))
    }

    /// Samples each job on each contender, in the program that `command` gives. A quick run takes less than `effort`.
    pub(super) fn time<Setup: Copy + Ord>(
        &self,
        jobs: &[Job<Setup>],
        contenders: &[Contender],
        mut effort: Effort,
        command: impl Fn(Contender, Setup) -> Result<Command>,
    ) -> Result<Vec<Timing>> {
        if self.quick {
            effort = Effort { launches: effort.launches.div_ceil(3), rounds: effort.rounds / 2, ..effort };
        }
        let mut timings: Vec<_> =
            jobs.iter().map(|job| Timing { name: job.name.clone(), samples: BTreeMap::new() }).collect();
        let mut order = contenders.to_vec();
        for _ in 0..effort.launches {
            let mut workers = BTreeMap::new();
            for _ in 0..effort.passes {
                order.rotate_left(1);
                for (job, timing) in jobs.iter().zip(&mut timings) {
                    for &contender in &order {
                        let worker = match workers.entry((job.setup, contender)) {
                            Entry::Occupied(running) => running.into_mut(),
                            Entry::Vacant(place) => place.insert(Worker::start(command(contender, job.setup)?)?),
                        };
                        let nanoseconds = worker.ask(&format!("{} {}", job.request, effort.rounds))?.figure;
                        ensure!(nanoseconds > 0.0, "the clock is too coarse to time {}", job.name);
                        timing.samples.entry(contender).or_default().push(nanoseconds);
                    }
                }
            }
            workers.into_values().try_for_each(Worker::finish)?;
        }
        Ok(timings)
    }
}
