// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Times requests on both providers in turn.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Result, ensure};
use testbed::Provider;

use crate::bench::Bench;
use crate::bench::statistics::{median, spread};
use crate::bench::worker::{Device, Worker};

/// Something to measure. Its requests lack their last word, the number of rounds.
pub struct Job {
    pub device: Device,
    /// The request that measures a provider.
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

/// A job's samples, in nanoseconds per operation. Those at one index were taken back to back.
#[derive(Clone, Default)]
pub struct Timing {
    stock: Vec<f64>,
    ours: Vec<f64>,
}

impl Timing {
    /// The median time on the C provider.
    pub fn stock(&self) -> f64 {
        median(self.stock.iter().copied())
    }

    /// The median time on this provider.
    pub fn ours(&self) -> f64 {
        median(self.ours.iter().copied())
    }

    /// The C provider's time over this one's.
    ///
    /// A busy neighbour slows both samples of a pair alike, so the median of the pairs' ratios is steadier than
    /// the ratio of the medians.
    pub fn speed_up(&self) -> f64 {
        median(self.pairs())
    }

    /// The speed-up in each pair of samples.
    pub fn pairs(&self) -> Vec<f64> {
        self.stock.iter().zip(&self.ours).map(|(stock, ours)| stock / ours).collect()
    }

    fn noise(&self) -> f64 {
        spread(&self.pairs())
    }

    /// The speed-up and its noise, for a table.
    pub fn verdict(&self) -> String {
        format!("{:.2}× ±{:.0}%", self.speed_up(), 100.0 * self.noise())
    }
}

impl Bench {
    /// The names that the filters select, each with a job for its request.
    pub(crate) fn select_jobs(&self, requests: &[(&'static str, Device, &str)]) -> (Vec<&'static str>, Vec<Job>) {
        let job = |device, request: &str| Job { device, request: request.to_owned() };
        requests
            .iter()
            .filter(|(name, ..)| self.selects(name))
            .map(|&(name, device, request)| (name, job(device, request)))
            .unzip()
    }

    /// Samples each job on both providers. A quick run takes less than `effort`.
    pub(crate) fn time(&self, jobs: &[Job], mut effort: Effort) -> Result<Vec<Timing>> {
        if self.quick {
            effort.launches = effort.launches.min(3);
            effort.passes = effort.passes.min(2);
            effort.rounds /= 2;
        }
        let mut timings = vec![Timing::default(); jobs.len()];
        for launch in 0..effort.launches {
            let mut workers = BTreeMap::new();
            for job in jobs {
                if let Entry::Vacant(entry) = workers.entry(job.device) {
                    let start = |provider| Worker::start(self.verbs_command(provider, job.device, &[])?);
                    entry.insert([start(Provider::Stock)?, start(Provider::Ours)?]);
                }
            }
            for pass in 0..effort.passes {
                for (job, timing) in jobs.iter().zip(&mut timings) {
                    let pair = workers.get_mut(&job.device).expect("started above");
                    sample(pair, job, effort.rounds, (launch + pass) % 2 == 0, timing)?;
                }
            }
            workers.into_values().flatten().try_for_each(Worker::finish)?;
        }
        Ok(timings)
    }
}

fn sample(
    [stock, ours]: &mut [Worker; 2],
    job: &Job,
    rounds: usize,
    stock_first: bool,
    timing: &mut Timing,
) -> Result<()> {
    let time = |worker: &mut Worker, request: &str| {
        let nanoseconds = worker.ask(&format!("{request} {rounds}"))?.figure;
        ensure!(nanoseconds > 0.0, "the clock is too coarse to time `{request}`");
        Ok(nanoseconds)
    };
    let mut turns = [(stock, &mut timing.stock), (ours, &mut timing.ours)];
    if !stock_first {
        turns.reverse();
    }
    for (worker, samples) in &mut turns {
        samples.push(time(worker, &job.request)?);
    }
    Ok(())
}
