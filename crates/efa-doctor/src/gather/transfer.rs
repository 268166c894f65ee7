// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! A batch of transfers between two QPs, with every completion and every byte checked.
//!
//! The QPs may be on different hosts, so each end does its own steps: the target [expects](Endpoint::expect) the
//! batch, the initiator [initiates](Endpoint::initiate) it, and the target [verifies](Endpoint::verify) it.

use std::array;
use std::net::Ipv6Addr;
use std::time::Duration;

use efa_rs::{
    Access, Address, Buffer, Calls, Completion, Counted, Counter, Domain, Options, Part, Peer, Region, Remote,
};
use efa_rs::{Message, Request, Status, UD_PREFIX, Verbs, Way, wait_for};
use serde::{Deserialize, Serialize};

use super::device::Limits;
use crate::failure::{Failure, Result};

/// The transfers in flight at once.
pub const BATCH: usize = 4;
/// Several packets, yet little enough for a small limit on locked memory.
const LONGEST_TRANSFER: u32 = 16 << 10;
/// Bytes after a transfer's end that it must leave alone.
const GUARD: usize = 8;
const QKEY: u32 = 0x0efa_d0c7;

/// What a request does.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    Send,
    Read,
    Write,
}

/// How the sends or writes of a batch are made.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    /// With immediate data.
    Immediate,
    /// Without. The target can then verify writes only once it knows that they have completed.
    Bare,
    /// Sends with immediate data, from two buffers that are registered for the batch.
    Gathered,
    /// Writes with immediate data, between QPs on which those take no receive.
    Unsolicited,
}

/// The type of a QP.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Transport {
    Ud,
    Srd,
}

/// What a peer needs in order to reach an [`Endpoint`]'s memory by RDMA.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RemoteRegion {
    pub address: u64,
    pub rkey: u32,
}

/// What the two ends of a batch agree on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    operation: Operation,
    form: Form,
    /// The length of each transfer. The last is the longest.
    lengths: [usize; BATCH],
    /// How far into its buffer a received message starts.
    prefix: usize,
    inline_bytes: usize,
}

impl Plan {
    /// Plans transfers from one byte up to the most that all of the `devices` allow.
    pub fn new(transport: Transport, operation: Operation, inline_bytes: u32, devices: &[&Limits]) -> Self {
        let allowed = devices.iter().map(|limits| match (transport, operation) {
            (Transport::Ud, _) => limits.mtu_bytes.min(limits.message_bytes),
            (_, Operation::Send) => limits.message_bytes,
            _ => limits.rdma_bytes,
        });
        let longest = allowed.fold(LONGEST_TRANSFER, u32::min);
        Self {
            operation,
            form: Form::Immediate,
            lengths: [1, inline_bytes, 1001, longest].map(|n| n.min(longest).max(1) as usize),
            prefix: if transport == Transport::Ud { UD_PREFIX } else { 0 },
            inline_bytes: inline_bytes as usize,
        }
    }

    /// Changes how the requests are made.
    pub fn in_form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    /// Changes the length of the longest transfer.
    pub fn up_to(mut self, longest: u32) -> Self {
        self.lengths[BATCH - 1] = longest as usize;
        Self { lengths: self.lengths.map(|length| length.min(longest as usize)), ..self }
    }

    /// Gives the shorter transfers lengths that depend on `round`: one that fits inline, one just above, and any other.
    /// They all differ, which is how bare sends are told apart.
    pub fn varied(self, round: usize) -> Self {
        const SMALL: usize = 128;
        let (longest, inline) = (self.longest(), self.inline_bytes.max(8));
        let pick = |above: usize, most: usize| {
            let random = (round as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
            (above + 1 + random as usize % most.saturating_sub(above).max(1)).min(longest)
        };
        let first = if round % 3 == 0 { inline.min(longest) } else { pick(0, inline) };
        Self { lengths: [first, pick(inline, inline + SMALL), pick(inline + SMALL, longest - 1), longest], ..self }
    }

    /// The longest send that may go inline.
    pub fn inline_bytes(&self) -> u32 {
        self.inline_bytes as u32
    }

    /// The length of the longest transfer.
    pub fn longest(&self) -> usize {
        self.lengths[BATCH - 1]
    }

    /// The memory that each end needs, which has a slot for each transfer.
    pub fn buffer_bytes(&self) -> usize {
        self.start_of(BATCH)
    }

    /// Whether the transfers leave no completion at the target, though they change its memory.
    pub fn is_bare_write(&self) -> bool {
        (self.operation, self.form) == (Operation::Write, Form::Bare)
    }

    fn start_of(&self, slot: usize) -> usize {
        slot * (self.prefix + self.longest() + GUARD)
    }
}

/// What an [`Endpoint`] is created with.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub transport: Transport,
    /// What peers may do to its memory.
    pub operations: &'a [Operation],
    /// The depth of each of its two queues.
    pub depth: u32,
    pub inline_bytes: u32,
    pub buffer_bytes: usize,
    pub events: bool,
    pub counters: &'a [(&'a Counter, Counted)],
}

/// One end of the transfers: a QP with its CQ and its registered memory.
pub struct Endpoint {
    pub queues: efa_rs::Endpoint,
    pub buffer: Region,
    /// How long to wait for each completion.
    pub timeout: Duration,
}

/// The target, as the initiator addresses it.
pub struct Destination {
    pub peer: Peer,
    pub buffer: Remote,
}

impl Destination {
    /// Posts nothing, but has the domain of `initiator` know the target's device.
    pub fn new(initiator: &Endpoint, gid: Ipv6Addr, qp: u32, buffer: RemoteRegion) -> Result<Self> {
        let peer = Peer::new(initiator.queues.domain(), Address { gid, qp: qp as u16, qkey: QKEY })?;
        Ok(Self { peer, buffer: Remote { address: buffer.address, key: buffer.rkey } })
    }

    /// Makes a request that moves `local`. RDMA starts at `offset` in the target's memory.
    pub fn request<'a>(&'a self, operation: Operation, local: Part<'a>, offset: usize) -> Request<'a> {
        match operation {
            Operation::Send => Request::send(&self.peer, local),
            Operation::Read => Request::read(&self.peer, self.buffer.at(offset), local),
            Operation::Write => Request::write(&self.peer, local, self.buffer.at(offset)),
        }
    }
}

impl Endpoint {
    /// Creates the queues and registers the memory. It always goes through the provider, which is what is being tested.
    pub fn new(domain: &Domain, shape: &Shape, timeout: Duration) -> Result<Self> {
        let &Shape { transport, operations, depth, inline_bytes, buffer_bytes, events, counters } = shape;
        // Between them, the tests use both generations of the verbs.
        let (transport, post, poll) = match (transport, events) {
            (Transport::Ud, _) => (efa_rs::Transport::Ud, Calls::Plain, Calls::Plain),
            (Transport::Srd, true) => (efa_rs::Transport::Srd, Calls::Extended, Calls::Plain),
            (Transport::Srd, false) => (efa_rs::Transport::Srd, Calls::Extended, Calls::Extended),
        };
        let options = Options {
            transport,
            send_depth: depth,
            receive_depth: depth,
            inline_bytes: Some(inline_bytes),
            unsolicited_writes: 0,
            events,
            counters,
            qkey: Some(QKEY),
            way: Way::Verbs(Verbs { post, poll, thread_domain: false }),
        };
        let access = match [Operation::Read, Operation::Write].map(|operation| operations.contains(&operation)) {
            [false, false] => Access::Local,
            [true, false] => Access::RemoteRead,
            [false, true] => Access::RemoteWrite,
            [true, true] => Access::RemoteReadWrite,
        };
        let queues = efa_rs::Endpoint::new(domain, &options)?;
        Ok(Self { queues, buffer: Region::new(domain, buffer_bytes, access)?, timeout })
    }

    /// The QP number, by which peers address it.
    pub fn number(&self) -> u32 {
        self.queues.address().qp.into()
    }

    /// The memory, as a peer addresses it.
    pub fn remote(&self) -> RemoteRegion {
        let Remote { address, key } = self.buffer.remote();
        RemoteRegion { address, rkey: key }
    }

    /// Makes the target ready for a batch, whose bytes depend on `round`.
    pub fn expect(&mut self, plan: &Plan, round: usize) -> Result<()> {
        if plan.operation == Operation::Read {
            self.fill(plan, round);
            return Ok(());
        }
        self.clear(plan);
        if plan.is_bare_write() || plan.form == Form::Unsolicited {
            return Ok(());
        }
        let receive = |slot| (slot as u64, self.buffer.part(plan.start_of(slot)..plan.start_of(slot + 1)));
        Ok(self.queues.receive_all((0..BATCH).map(receive))?)
    }

    /// Posts a batch and waits for it. The bytes of a read are checked here.
    pub fn initiate(&mut self, plan: &Plan, round: usize, target: &Destination) -> Result<()> {
        let operation = plan.operation;
        match operation {
            Operation::Read => self.clear(plan),
            Operation::Send | Operation::Write => self.fill(plan, round),
        }
        let inline: [_; BATCH] = array::from_fn(|index| {
            let length = plan.lengths[index];
            let is_inline = operation == Operation::Send && length <= plan.inline_bytes && round % 2 == 1;
            is_inline.then(|| pattern(round, index, length))
        });
        let mut gathered = if plan.form == Form::Gathered { self.gather(plan, round)? } else { Vec::new() }.into_iter();
        let request = |index: usize| {
            let start = plan.start_of(index);
            let request = match (gathered.next(), &inline[index]) {
                (Some(message), _) => Request::send(&target.peer, message),
                (None, Some(bytes)) => Request::send(&target.peer, &bytes[..]),
                (None, None) => target.request(operation, self.buffer.part(start..start + plan.lengths[index]), start),
            };
            let is_bare = operation == Operation::Read || plan.form == Form::Bare;
            if is_bare { request } else { request.immediate(immediate(round, index)) }
        };
        self.queues.post_all((0..BATCH).map(request))?;
        self.collect(describe(operation))?;
        if operation == Operation::Read {
            (0..BATCH).try_for_each(|index| self.check_data(plan, round, index, index))?;
        }
        Ok(())
    }

    /// Checks at the target what a batch of sends or writes from the QP `sender` has left.
    pub fn verify(&mut self, plan: &Plan, round: usize, sender: u32) -> Result<()> {
        if plan.operation == Operation::Read {
            return Ok(());
        }
        if plan.is_bare_write() {
            return (0..BATCH).try_for_each(|index| self.check_data(plan, round, index, index));
        }
        // SRD keeps no order, so the immediate data says which transfer took which receive. Each must come once.
        let mut awaited: [_; BATCH] = array::from_fn(|index| Some(immediate(round, index)));
        for receive in self.collect("a receive")? {
            let immediate = match (receive.immediate(), plan.form == Form::Bare) {
                (Some(immediate), false) => immediate,
                (None, false) => return Err(wrong("has no immediate data")),
                (Some(_), true) => return Err(wrong("has immediate data, though none was sent")),
                (None, true) => {
                    let is_it = |&index: &usize| awaited[index].is_some() && plan.lengths[index] == receive.length();
                    let index =
                        (0..BATCH).find(is_it).ok_or_else(|| wrong(&format!("has length {}", receive.length())))?;
                    immediate(round, index)
                }
            };
            if (receive.kind() == efa_rs::Kind::RemoteWrite) != (plan.operation == Operation::Write) {
                return Err(wrong("is of the wrong operation"));
            }
            let index = awaited.iter().position(|&awaited| awaited == Some(immediate));
            let index = index.ok_or_else(|| wrong(&format!("has immediate data {immediate:#x}")))?;
            awaited[index] = None;
            let (found, length) = (plan.prefix + receive.length(), plan.prefix + plan.lengths[index]);
            if found != length {
                return Err(wrong(&format!("has length {found}, not {length}")));
            }
            let source = receive.source().map(|source| u32::from(source.qp));
            if source != Some(sender) {
                let source = source.map_or("nobody".to_owned(), |source| format!("QP {source}"));
                return Err(wrong(&format!("is from {source}, not {sender}")));
            }
            let slot = if plan.operation == Operation::Send { receive.id as usize } else { index };
            self.check_data(plan, round, index, slot)?;
        }
        Ok(())
    }

    /// Waits for the next completion, which must be a success. `what` names its request in a failure.
    pub fn next_success(&mut self, what: &str) -> Result<Completion> {
        // It polls even if the CQ has events, which the test of those takes by itself.
        let completion = wait_for(self.timeout, || self.queues.poll_one())?;
        let completion =
            completion.ok_or_else(|| Failure::NoCompletion { what: what.to_owned(), waited: self.timeout })?;
        outcome(&completion, what).map(|()| completion)
    }

    fn clear(&self, plan: &Plan) {
        self.buffer.write(0, &vec![0; plan.buffer_bytes()]);
    }

    fn fill(&self, plan: &Plan, round: usize) {
        for (index, length) in plan.lengths.into_iter().enumerate() {
            self.buffer.write(plan.start_of(index), &pattern(round, index, length));
        }
    }

    /// The bytes of each transfer, cut in two.
    fn gather<'a>(&self, plan: &Plan, round: usize) -> Result<Vec<Message<'a>>> {
        let mut buffers = Buffer::many(self.queues.domain(), 2 * BATCH, plan.longest())?;
        let mut filled = |bytes: &[u8]| {
            let mut buffer = buffers.swap_remove(0);
            buffer.set_len(bytes.len());
            buffer.copy_from_slice(bytes);
            buffer
        };
        let message = |(index, length): (usize, usize)| {
            let bytes = pattern(round, index, length);
            let (header, body) = bytes.split_at(length.div_ceil(3));
            Message::WithHeader(filled(header), filled(body))
        };
        Ok(plan.lengths.into_iter().enumerate().map(message).collect())
    }

    /// The completions of a batch. `efa_rs` has checked that each has the whole id of a request in flight.
    fn collect(&mut self, what: &str) -> Result<Vec<Completion>> {
        (0..BATCH).map(|_| self.next_success(what)).collect()
    }

    fn check_data(&self, plan: &Plan, round: usize, index: usize, slot: usize) -> Result<()> {
        let length = plan.lengths[index];
        let mut found = vec![0; length + GUARD];
        self.buffer.read(plan.start_of(slot) + plan.prefix, &mut found);
        let expected = pattern(round, index, length).into_iter().chain([0; GUARD]);
        match found.into_iter().zip(expected).position(|(found, expected)| found != expected) {
            Some(offset) => Err(Failure::Data { length, offset }),
            None => Ok(()),
        }
    }
}

/// Says how the request that `what` names has ended.
pub fn outcome(completion: &Completion, what: &str) -> Result<()> {
    completion
        .failure()
        .map_or(Ok(()), |Status(status)| Err(Failure::Status { what: what.to_owned(), status: status.into() }))
}

/// A request of this kind, in words.
pub fn describe(operation: Operation) -> &'static str {
    match operation {
        Operation::Send => "a send",
        Operation::Read => "an RDMA read",
        Operation::Write => "an RDMA write",
    }
}

fn wrong(fault: &str) -> Failure {
    Failure::WrongCompletion(format!("the completion of a receive {fault}"))
}

fn immediate(round: usize, index: usize) -> u32 {
    (round * BATCH + index) as u32
}

/// The bytes of a transfer. None is zero, so that a byte that did not arrive is always noticed.
fn pattern(round: usize, index: usize, length: usize) -> Vec<u8> {
    let seed = (round * BATCH + index) << 16;
    let byte = |offset: usize| (((seed + offset) as u32).wrapping_mul(0x9e37_79b1) >> 24) as u8;
    (0..length).map(|offset| byte(offset).max(1)).collect()
}
