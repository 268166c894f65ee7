// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! A QP of its own over which two workers keep in step and swap addresses, much faster than through the coordinator.

use std::collections::VecDeque;
use std::time::Duration;

use efa_rs::{Address, Buffer, Domain, Endpoint, Kind, Options, Peer, Remote, Request, Verbs, Way};

use super::trouble::{self, Result, Trouble};

/// The other end is at most one note ahead, and may then give up.
const RECEIVES: usize = 4;
/// A note starts with its number, so that a lost or repeated one is noticed.
const NUMBER_BYTES: usize = 8;
const NOTE_BYTES: usize = NUMBER_BYTES + Address::BYTES + Remote::BYTES;
/// The number of the note of an end that has failed.
const GIVING_UP: u64 = u64::MAX;

/// One end of a link.
pub struct Link {
    queues: Endpoint,
    peer: Option<Peer>,
    spare: Vec<Buffer>,
    inbox: VecDeque<Vec<u8>>,
    notes: u64,
    /// Whether this end takes the first turn.
    pub leads: bool,
    /// How long to wait for each completion.
    pub timeout: Duration,
}

/// The options of a small endpoint that goes through the provider, which is what is being compared.
pub fn options<'a>(depth: u32) -> Options<'a> {
    Options { send_depth: depth, receive_depth: depth, way: Way::Verbs(Verbs::default()), ..Options::default() }
}

impl Link {
    /// Creates an end that is ready to receive.
    pub fn new(domain: &Domain, timeout: Duration) -> Result<Self> {
        let mut queues = Endpoint::new(domain, &options(RECEIVES as u32))?;
        let mut spare = Buffer::many(domain, RECEIVES + 2, NOTE_BYTES)?;
        queues.receive_all(spare.drain(..RECEIVES).map(|buffer| (0, buffer)))?;
        Ok(Self { queues, peer: None, spare, inbox: VecDeque::new(), notes: 0, leads: false, timeout })
    }

    /// The domain in which the work is done.
    pub fn domain(&self) -> &Domain {
        self.queues.domain()
    }

    /// Where the other end reaches this one.
    pub fn address(&self) -> Address {
        self.queues.address()
    }

    /// Leads the link to the other end.
    pub fn connect(&mut self, address: Address, leads: bool) -> Result<()> {
        (self.peer, self.leads) = (Some(Peer::new(self.domain(), address)?), leads);
        Ok(())
    }

    /// Returns once the other end has come as far.
    pub fn meet(&mut self) -> Result<()> {
        self.swap(&[]).map(drop)
    }

    /// Tells the other end of a QP and a region, and gives those that it tells of.
    pub fn introduce(&mut self, qp: Address, region: Remote) -> Result<(Peer, Remote)> {
        let note = self.swap(&[&qp.to_bytes()[..], &region.to_bytes()].concat())?;
        let parts = note.split_first_chunk().and_then(|(address, region)| Some((*address, region.try_into().ok()?)));
        let (address, region) = parts.ok_or_else(garbled)?;
        Ok((Peer::new(self.domain(), Address::from_bytes(address))?, Remote::from_bytes(region)))
    }

    /// Spares the other end its wait, if the device still works.
    pub fn give_up(&mut self) {
        let _the_other_end_times_out = self.send(GIVING_UP, &[]);
    }

    fn send(&mut self, number: u64, text: &[u8]) -> Result<()> {
        let (Some(peer), Some(mut buffer)) = (&self.peer, self.spare.pop()) else {
            return Err(Trouble::new(trouble::Kind::Fault, "a completion did not give its buffer back"));
        };
        buffer.set_len(NUMBER_BYTES + text.len());
        buffer.copy_from_slice(&[&number.to_le_bytes(), text].concat());
        Ok(self.queues.post(Request::send(peer, buffer))?)
    }

    fn swap(&mut self, text: &[u8]) -> Result<Vec<u8>> {
        self.notes += 1;
        self.send(self.notes, text)?;
        let mut is_sent = false;
        while !is_sent || self.inbox.is_empty() {
            let done = self.queues.wait(self.timeout).and_then(|done| done.result().map(|()| done));
            let done = done.map_err(|error| deserted(&format!("the other end does not answer: {error}")))?;
            if done.kind() == Kind::Request {
                is_sent = true;
                self.spare.extend(done.buffer);
            } else {
                self.inbox.push_back(done.message().ok_or_else(garbled)?.to_vec());
                self.queues.receive_all(done.buffer.map(|buffer| (0, buffer)))?;
            }
        }
        let note = self.inbox.pop_front().unwrap_or_default();
        match note.split_first_chunk().map(|(number, text)| (u64::from_le_bytes(*number), text)) {
            Some((GIVING_UP, _)) => Err(deserted("the other end gave up")),
            Some((number, theirs)) if number == self.notes && theirs.len() == text.len() => Ok(theirs.to_vec()),
            _ => Err(garbled()),
        }
    }
}

fn deserted(summary: &str) -> Trouble {
    Trouble::new(trouble::Kind::Deserted, summary)
}

fn garbled() -> Trouble {
    Trouble::new(trouble::Kind::Fault, "a message that keeps the two ends in step arrived wrong")
}
