// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! One end's part in the measurements, with SRD messages of 8 bytes through the extended verbs. No data is checked here.

use std::time::{Duration, Instant};

use efa_rs::{Access, Endpoint, Kind, Peer, Region, Request, wait_for};

use super::facts::Measure;
use super::link::{self, Link};
use super::noise::median;
use super::trouble::Result;

/// Each measure, with each number of requests to a doorbell.
pub const TRIALS: [(Measure, u32); 6] = [
    (Measure::RoundTrip, 1),
    (Measure::RoundTrip, 16),
    (Measure::MessageRate, 1),
    (Measure::MessageRate, 16),
    (Measure::ProcessorTime, 1),
    (Measure::ProcessorTime, 16),
];
/// The depth of each queue, which leaves a receive for every message in flight.
pub const DEPTH: u32 = 4 * WINDOW;
/// The messages of a lap, for all but the round trip.
const WINDOW: u32 = 64;
/// The windows of a stream that may be unanswered.
const WINDOWS_AHEAD: usize = 2;
const MESSAGE: [u8; 8] = *b"efa-ping";

/// Gives the nanoseconds of each of the [`TRIALS`]. Those of the leading end are the result.
pub fn run(link: &mut Link, laps: usize) -> Result<Vec<f64>> {
    let queues = Endpoint::new(link.domain(), &link::options(DEPTH))?;
    let region = Region::new(link.domain(), MESSAGE.len(), Access::Local)?;
    let (peer, _) = link.introduce(queues.address(), region.remote())?;
    let is_inline = link.domain().device().limits().inline_bytes as usize >= MESSAGE.len();
    let source = (!is_inline).then(|| Region::new(link.domain(), MESSAGE.len(), Access::Local)).transpose()?;
    let mut bench = Bench { queues, peer, region, source, batch: 1, sending: 0, arrived: 0, timeout: link.timeout };
    bench.replenish(DEPTH)?;
    let mut times = Vec::new();
    for (measure, batch) in TRIALS {
        bench.batch = batch;
        link.meet()?;
        times.push(match measure {
            Measure::RoundTrip => bench.round_trip(link.leads, laps)?,
            Measure::MessageRate => bench.stream(link.leads, laps)?,
            Measure::ProcessorTime => bench.processor_time(link, laps)?,
        });
        bench.until(|bench| bench.sending == 0)?;
    }
    link.meet().map(|()| times)
}

struct Bench {
    queues: Endpoint,
    peer: Peer,
    /// Where every message lands.
    region: Region,
    /// Where messages come from, if the device cannot take them inline.
    source: Option<Region>,
    batch: u32,
    /// The sends that have not completed.
    sending: u32,
    /// The messages that have come and have not been taken.
    arrived: u32,
    timeout: Duration,
}

fn nanoseconds(since: Instant) -> f64 {
    since.elapsed().as_nanos().max(1) as f64
}

impl Bench {
    fn round_trip(&mut self, leads: bool, laps: usize) -> Result<f64> {
        let (batch, mut times) = (self.batch, Vec::with_capacity(laps));
        for _ in 0..laps {
            let start = Instant::now();
            if leads {
                self.send(batch).and_then(|()| self.take(batch))?;
            } else {
                self.take(batch).and_then(|()| self.send(batch))?;
            }
            times.push(nanoseconds(start));
            self.replenish(batch)?;
        }
        Ok(median(&mut times))
    }

    /// The other end answers each window once it has posted its receives again, so no message ever waits for one.
    fn stream(&mut self, leads: bool, laps: usize) -> Result<f64> {
        let start = Instant::now();
        for lap in 0..laps + WINDOWS_AHEAD {
            if leads && lap >= WINDOWS_AHEAD {
                self.take(1).and_then(|()| self.replenish(1))?;
            }
            if leads && lap < laps {
                self.send(WINDOW)?;
            } else if lap < laps {
                self.take(WINDOW).and_then(|()| self.replenish(WINDOW)).and_then(|()| self.send(1))?;
            }
        }
        Ok(nanoseconds(start) / (laps as f64 * f64::from(WINDOW)))
    }

    /// A program that polls is always busy, so only the posts count, and the polls that find something.
    fn processor_time(&mut self, link: &mut Link, laps: usize) -> Result<f64> {
        let mut times = Vec::with_capacity(laps);
        for _ in 0..laps {
            let start = Instant::now();
            self.send(WINDOW)?;
            let mut spent = nanoseconds(start);
            // Two round trips let the completions gather, so that reading the clock adds little to each.
            link.meet().and_then(|()| link.meet())?;
            let emptied = wait_for(self.timeout, || {
                let start = Instant::now();
                spent += if self.poll()? == 0 { 0.0 } else { nanoseconds(start) };
                Result::Ok((self.sending == 0 && self.arrived >= WINDOW).then_some(()))
            });
            emptied?.ok_or(efa_rs::Error::TimedOut(self.timeout))?;
            let start = Instant::now();
            self.take(WINDOW).and_then(|()| self.replenish(WINDOW))?;
            times.push((spent + nanoseconds(start)) / f64::from(WINDOW));
        }
        Ok(median(&mut times))
    }

    fn send(&mut self, count: u32) -> Result<()> {
        self.until(|bench| bench.sending + count <= DEPTH)?;
        self.sending += count;
        let Self { queues, peer, source, batch, .. } = self;
        let request = |_| match &*source {
            None => Request::send(peer, &MESSAGE),
            Some(source) => Request::send(peer, source.part(..)),
        };
        for _ in 0..count.div_ceil(*batch) {
            queues.post_all((0..count.min(*batch)).map(request))?;
        }
        Ok(())
    }

    fn replenish(&mut self, count: u32) -> Result<()> {
        for _ in 0..count.div_ceil(self.batch) {
            self.queues.receive_all((0..count.min(self.batch)).map(|_| (0, self.region.part(..))))?;
        }
        Ok(())
    }

    fn take(&mut self, count: u32) -> Result<()> {
        self.until(|bench| bench.arrived >= count)?;
        self.arrived -= count;
        Ok(())
    }

    fn until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        if !is_done(self) {
            let done = wait_for(self.timeout, || self.poll().map(|_| is_done(self).then_some(())))?;
            done.ok_or(efa_rs::Error::TimedOut(self.timeout))?;
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<usize> {
        let mut failure = None;
        let count = self.queues.poll(WINDOW as usize, |done| {
            failure = failure.or(done.failure());
            match done.kind() {
                Kind::Request => self.sending -= 1,
                Kind::Receive | Kind::RemoteWrite => self.arrived += 1,
            }
        })?;
        failure.map_or(Ok(count), |status| Err(efa_rs::Error::Failed(status).into()))
    }
}
