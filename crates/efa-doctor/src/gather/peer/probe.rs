// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The first message between each pair of NICs. All are sent at once, so that hosts which cannot reach each other cost
//! one timeout in all, rather than one for each pair.

use std::thread;
use std::time::{Duration, Instant};

use efa_rs::wait_for;

use super::protocol::Address;
use crate::failure::{Failure, Result};
use crate::gather::transfer::{Destination, Endpoint, Operation, describe, outcome};

/// The length of the message, and the memory that each NIC registers.
pub const BUFFER_BYTES: usize = 8;

/// The id of every receive. That of a send is the index of its peer.
const RECEIVE_ID: u64 = u64::MAX;

/// The pause before each poll. A probe measures nothing, so it leaves the processors to a job that may be running.
const NAP: Duration = Duration::from_millis(10);

/// One NIC's part in the probe.
pub struct Prober {
    endpoint: Endpoint,
    /// How the send to each peer ended, or `None` while it has not.
    sends: Vec<Option<Result<()>>>,
    /// The indexes of the peers whose messages have arrived.
    arrivals: Vec<u32>,
}

impl Prober {
    /// Posts a receive for each of the other host's NICs.
    pub fn new(mut endpoint: Endpoint, peers: usize) -> Result<Self> {
        endpoint.queues.receive_all((0..peers).map(|_| (RECEIVE_ID, endpoint.buffer.part(..))))?;
        Ok(Self { endpoint, sends: Vec::new(), arrivals: Vec::new() })
    }

    /// Posts a send to each peer that is open. It carries `index`, which is this NIC's place among its host's.
    pub fn send(&mut self, index: u32, peers: &[Option<Address>]) {
        let endpoint = &mut self.endpoint;
        let mut post = |id, peer: &Address| {
            let target = Destination::new(endpoint, peer.gid, peer.qp, peer.buffer)?;
            let request = target.request(Operation::Send, endpoint.buffer.part(..), 0);
            Ok(endpoint.queues.post(request.id(id).immediate(index))?)
        };
        let start = |(id, peer): (u64, &Option<Address>)| match peer {
            Some(peer) => post(id, peer).err().map(Err),
            None => Some(Ok(())),
        };
        self.sends = (0..).zip(peers).map(start).collect();
    }

    /// Says how the send to each peer ended. It waits until the timeout has passed since `start`.
    pub fn results(&mut self, start: Instant) -> Vec<Result<()>> {
        let waited = self.endpoint.timeout;
        let remaining: Duration = waited.saturating_sub(start.elapsed());
        let polled = wait_for(remaining, || {
            thread::sleep(NAP);
            self.drain().map(|()| self.sends.iter().all(Option::is_some).then_some(()))
        });
        let unfinished =
            polled.err().unwrap_or(Failure::NoCompletion { what: describe(Operation::Send).into(), waited });
        self.sends.iter().map(|result| result.clone().unwrap_or_else(|| Err(unfinished.clone()))).collect()
    }

    /// The indexes of the peers whose messages have arrived by now.
    pub fn arrivals(mut self) -> Vec<u32> {
        // Arrivals only refine the diagnosis of a failed send, so those seen before an error will do.
        let _ = self.drain();
        self.arrivals
    }

    fn drain(&mut self) -> Result<()> {
        while let Some(completion) = self.endpoint.queues.poll_one()? {
            match self.sends.get_mut(completion.id as usize) {
                Some(result) => *result = Some(outcome(&completion, describe(Operation::Send))),
                None => self.arrivals.extend(completion.immediate()),
            }
        }
        Ok(())
    }
}
