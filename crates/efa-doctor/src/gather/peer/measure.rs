// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Measures the round trip and the bandwidth between two NICs. No data is checked here.

use std::time::{Duration, Instant};

use crate::failure::Result;
use crate::gather::transfer::{Destination, Endpoint, Operation, describe};

/// The memory that each end registers, and so the longest request.
pub const BUFFER_BYTES: u32 = 256 << 10;

/// The receives that the other end posts serve this many windows of sends: one for the round trip, and the rest for the
/// bandwidth of a NIC that has no RDMA.
const SEND_WINDOWS: u32 = 4;
const RDMA_BURSTS: u32 = 8;
/// A measurement takes no new sample after this time, so a slow link does not hold up the run.
const ENOUGH: Duration = Duration::from_millis(30);
/// With fewer samples than this, one delay by the scheduler could spoil the result.
const FEWEST_SAMPLES: usize = 3;

const REQUEST_ID: u64 = 1;
const RECEIVE_ID: u64 = 2;

/// Fills the receive queue, whose depth is given.
pub fn post_receives(endpoint: &mut Endpoint, depth: u32) -> Result<()> {
    let Endpoint { queues, buffer, .. } = endpoint;
    Ok(queues.receive_all((0..depth).map(|_| (RECEIVE_ID, buffer.part(..))))?)
}

/// The median time that a small send takes to complete.
pub fn round_trip(endpoint: &mut Endpoint, peer: &Destination, depth: u32) -> Result<Duration> {
    let times = sample(window(depth), || burst(endpoint, peer, Operation::Send, 8, 1))?;
    Ok(times[times.len() / 2])
}

/// The bytes per second of the fastest of a few bursts of requests.
pub fn bandwidth(
    endpoint: &mut Endpoint,
    peer: &Destination,
    depth: u32,
    operation: Operation,
    length: u32,
) -> Result<u64> {
    let bursts = if operation == Operation::Send { SEND_WINDOWS - 1 } else { RDMA_BURSTS };
    let times = sample(bursts, || burst(endpoint, peer, operation, length, window(depth)))?;
    Ok((f64::from(length) * f64::from(window(depth)) / times[0].as_secs_f64()) as u64)
}

/// How many requests are in flight in a burst.
fn window(depth: u32) -> u32 {
    (depth / SEND_WINDOWS).max(1)
}

/// Times `work` at least once and at most `most` times. The shortest time comes first.
fn sample(most: u32, mut work: impl FnMut() -> Result<()>) -> Result<Vec<Duration>> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < most as usize && (times.len() < FEWEST_SAMPLES || start.elapsed() < ENOUGH) {
        let before = Instant::now();
        work()?;
        times.push(before.elapsed());
    }
    times.sort();
    Ok(times)
}

/// Posts `count` requests at once, and waits for them all.
fn burst(endpoint: &mut Endpoint, peer: &Destination, operation: Operation, length: u32, count: u32) -> Result<()> {
    let local = endpoint.buffer.part(..length.min(BUFFER_BYTES) as usize);
    endpoint.queues.post_all((0..count).map(|_| peer.request(operation, local, 0).id(REQUEST_ID)))?;
    for _ in 0..count {
        // The CQ may still hold the receives from the other end's turn.
        while endpoint.next_success(describe(operation))?.id != REQUEST_ID {}
    }
    Ok(())
}
