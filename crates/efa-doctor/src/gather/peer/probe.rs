// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The first message between each pair of NICs. All are sent at once, so that hosts which cannot reach each other cost
//! one timeout in all, rather than one for each pair.

use std::time::{Duration, Instant};

use super::protocol::Address;
use crate::failure::{Failure, Result};
use crate::gather::transfer::{Endpoint, describe, wait_for};
use crate::verbs::{Completion, Operation, Request};

/// The length of the message, and the memory that each NIC registers.
pub const BUFFER_BYTES: usize = 8;

/// The `wr_id` of every receive. That of a send is the index of its peer.
const RECEIVE_ID: u64 = u64::MAX;

/// One NIC's part in the probe.
pub struct Prober<'d> {
    endpoint: Endpoint<'d>,
    /// How the send to each peer ended, or `None` while it has not.
    sends: Vec<Option<Result<()>>>,
    /// The indexes of the peers whose messages have arrived.
    arrivals: Vec<u32>,
}

impl<'d> Prober<'d> {
    /// Posts a receive for each of the other host's NICs.
    pub fn new(endpoint: Endpoint<'d>, peers: usize) -> Result<Self> {
        (0..peers).try_for_each(|_| endpoint.qp.post_receive(RECEIVE_ID, endpoint.buffer))?;
        Ok(Self { endpoint, sends: Vec::new(), arrivals: Vec::new() })
    }

    /// Posts a send to each peer that is open. It carries `index`, which is this NIC's place among its host's.
    pub fn send(&mut self, index: u32, peers: &[Option<Address>]) {
        let Endpoint { pd, qp, buffer, .. } = self.endpoint;
        let post = |wr_id, peer: &Address| {
            let (operation, immediate) = (Operation::Send, Some(index));
            let request = Request { operation, wr_id, immediate, local: buffer, remote: peer.buffer, inline: false };
            qp.post(&[request], pd.create_ah(peer.gid)?, peer.qp)
        };
        let start = |(wr_id, peer): (u64, &Option<Address>)| match peer {
            Some(peer) => post(wr_id, peer).err().map(Err),
            None => Some(Ok(())),
        };
        self.sends = (0..).zip(peers).map(start).collect();
    }

    /// Says how the send to each peer ended. It waits until the timeout has passed since `start`.
    pub fn results(&mut self, start: Instant) -> Vec<Result<()>> {
        let waited = self.endpoint.timeout;
        let remaining: Duration = waited.saturating_sub(start.elapsed());
        let polled =
            wait_for(remaining, || self.drain().map(|()| self.sends.iter().all(Option::is_some).then_some(())));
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
        while let Some(Completion { wr_id, error, immediate, .. }) = self.endpoint.cq.poll()? {
            match self.sends.get_mut(wr_id as usize) {
                Some(result) => {
                    let failed = |status| Err(Failure::Status { what: describe(Operation::Send).into(), status });
                    *result = Some(error.map_or(Ok(()), failed));
                }
                None => self.arrivals.extend(immediate.filter(|_| error.is_none())),
            }
        }
        Ok(())
    }
}
