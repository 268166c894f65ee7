// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! A batch of transfers between two QPs, with every completion and every byte checked.
//!
//! The QPs may be on different hosts, so each end does its own steps: the target [expects](Endpoint::expect) the
//! batch, the initiator [initiates](Endpoint::initiate) it, and the target [verifies](Endpoint::verify) it.

use std::time::{Duration, Instant};
use std::{array, thread};

use serde::{Deserialize, Serialize};

use super::device::Limits;
use crate::failure::{Failure, Result};
use crate::verbs::{Ah, Completion, Cq, Operation, Pd, Qp, QpShape, Region, RemoteRegion, Request, Transport};

/// The transfers in flight at once.
pub const BATCH: usize = 4;
/// Several packets, yet little enough for a small limit on locked memory.
const LONGEST_TRANSFER: u32 = 16 << 10;
/// What a UD receive leaves free at the start of its buffer.
const UD_PREFIX: usize = 40;
/// Bytes after a transfer's end that it must leave alone.
const GUARD: usize = 8;
/// Is added to each `wr_id`, so that a provider that loses the upper bits fails the test.
const ID_BASE: u64 = 0xefad_0c70_0000_0000;

/// What the two ends of a batch agree on.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    operation: Operation,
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
            lengths: [1, inline_bytes, 1001, longest].map(|n| n.min(longest).max(1) as usize),
            prefix: if transport == Transport::Ud { UD_PREFIX } else { 0 },
            inline_bytes: inline_bytes as usize,
        }
    }

    /// The length of the longest transfer.
    pub fn longest(&self) -> usize {
        self.lengths[BATCH - 1]
    }

    /// The memory that each end needs, which has a slot for each transfer.
    pub fn buffer_bytes(&self) -> usize {
        BATCH * self.slot_bytes()
    }

    fn slot_bytes(&self) -> usize {
        self.prefix + self.longest() + GUARD
    }
}

/// One end of the transfers: a QP with its CQ and its registered memory.
pub struct Endpoint<'d> {
    pub pd: Pd<'d>,
    pub qp: Qp<'d>,
    pub cq: Cq<'d>,
    pub buffer: Region<'d>,
    /// How long to wait for each completion.
    pub timeout: Duration,
}

/// The target, as the initiator addresses it.
#[derive(Clone, Copy)]
pub struct Destination<'d> {
    pub ah: Ah<'d>,
    pub qp: u32,
    pub buffer: RemoteRegion,
}

impl<'d> Endpoint<'d> {
    /// Creates the QP, which is left in RESET, and registers the memory.
    pub fn new(pd: Pd<'d>, cq: Cq<'d>, shape: &QpShape, buffer_bytes: usize, timeout: Duration) -> Result<Self> {
        Ok(Self { pd, qp: pd.create_qp(cq, shape)?, cq, buffer: pd.register(buffer_bytes, shape.operations)?, timeout })
    }

    /// Makes the target ready for a batch, whose bytes depend on `round`.
    pub fn expect(&self, plan: &Plan, round: usize) -> Result<()> {
        if plan.operation == Operation::Read {
            self.fill(plan, round);
            return Ok(());
        }
        self.clear(plan);
        (0..BATCH).try_for_each(|slot| self.qp.post_receive(id(round, slot), self.slot(plan, slot)))
    }

    /// Posts a batch and waits for it. The bytes of a read are checked here.
    pub fn initiate(&self, plan: &Plan, round: usize, target: &Destination) -> Result<()> {
        let operation = plan.operation;
        match operation {
            Operation::Read => self.clear(plan),
            Operation::Send | Operation::Write => self.fill(plan, round),
        }
        let requests: [_; BATCH] = array::from_fn(|index| {
            let (wr_id, length) = (id(round, index), plan.lengths[index]);
            let address = target.buffer.address + (index * plan.slot_bytes()) as u64;
            Request {
                operation,
                wr_id,
                immediate: Some(wr_id as u32),
                local: self.slot(plan, index).part(0, length),
                remote: RemoteRegion { address, ..target.buffer },
                inline: operation == Operation::Send && length <= plan.inline_bytes && round % 2 == 1,
            }
        });
        self.qp.post(&requests, target.ah, target.qp)?;
        self.collect(round, describe(operation))?;
        if operation == Operation::Read {
            (0..BATCH).try_for_each(|index| self.check_data(plan, round, index, index))?;
        }
        Ok(())
    }

    /// Checks at the target what a batch of sends or writes from the QP `sender` has left.
    pub fn verify(&self, plan: &Plan, round: usize, sender: u32) -> Result<()> {
        if plan.operation == Operation::Read {
            return Ok(());
        }
        // SRD keeps no order, so the immediate data says which transfer took which receive.
        let mut awaited = Awaited::batch(round);
        for (slot, receive) in self.collect(round, "a receive")? {
            let immediate = receive.immediate.ok_or_else(|| wrong("has no immediate data"))?;
            let index = awaited.take(ID_BASE | u64::from(immediate));
            let index = index.ok_or_else(|| wrong(&format!("has immediate data {immediate:#x}")))?;
            let length = plan.prefix + plan.lengths[index];
            if receive.length as usize != length {
                return Err(wrong(&format!("has length {}, not {length}", receive.length)));
            }
            if receive.source_qp != sender {
                return Err(wrong(&format!("is from QP {}, not {sender}", receive.source_qp)));
            }
            self.check_data(plan, round, index, if plan.operation == Operation::Send { slot } else { index })?;
        }
        Ok(())
    }

    /// Waits for the next completion, which must be a success. `what` names its request in a failure.
    pub fn next_success(&self, what: &str) -> Result<Completion> {
        match wait_for(self.timeout, || self.cq.poll())? {
            None => Err(Failure::NoCompletion { what: what.to_owned(), waited: self.timeout }),
            Some(Completion { error: Some(status), .. }) => Err(Failure::Status { what: what.to_owned(), status }),
            Some(completion) => Ok(completion),
        }
    }

    fn slot(&self, plan: &Plan, slot: usize) -> Region<'d> {
        self.buffer.part(slot * plan.slot_bytes(), plan.slot_bytes())
    }

    fn clear(&self, plan: &Plan) {
        self.buffer.part(0, plan.buffer_bytes()).write(&vec![0; plan.buffer_bytes()]);
    }

    fn fill(&self, plan: &Plan, round: usize) {
        for (index, length) in plan.lengths.into_iter().enumerate() {
            self.slot(plan, index).part(0, length).write(&pattern(round, index, length));
        }
    }

    /// The completions of a batch, each with its request's place in the batch.
    fn collect(&self, round: usize, what: &str) -> Result<Vec<(usize, Completion)>> {
        let mut awaited = Awaited::batch(round);
        let next = |_| {
            let completion = self.next_success(what)?;
            let wr_id = completion.wr_id;
            let unknown = || format!("{what} completed with the id {wr_id:#x}, which is not in flight");
            Ok((awaited.take(wr_id).ok_or_else(|| Failure::WrongCompletion(unknown()))?, completion))
        };
        (0..BATCH).map(next).collect()
    }

    fn check_data(&self, plan: &Plan, round: usize, index: usize, slot: usize) -> Result<()> {
        let length = plan.lengths[index];
        let found = self.slot(plan, slot).part(plan.prefix, length + GUARD).read();
        let expected = pattern(round, index, length).into_iter().chain([0; GUARD]);
        match found.into_iter().zip(expected).position(|(found, expected)| found != expected) {
            Some(offset) => Err(Failure::Data { length, offset }),
            None => Ok(()),
        }
    }
}

/// A request of this kind, in words.
pub fn describe(operation: Operation) -> &'static str {
    match operation {
        Operation::Send => "a send",
        Operation::Read => "an RDMA read",
        Operation::Write => "an RDMA write",
    }
}

/// Repeats `attempt` until it gives something, or the time is up.
pub fn wait_for<T>(timeout: Duration, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    /// A sleep takes longer than a round trip, so a wait starts without any.
    const SPIN: Duration = Duration::from_micros(200);
    let start = Instant::now();
    loop {
        let waited = start.elapsed();
        match attempt()? {
            None if waited < SPIN.min(timeout) => {}
            None if waited < timeout => thread::sleep(Duration::from_micros(20)),
            outcome => return Ok(outcome),
        }
    }
}

fn wrong(fault: &str) -> Failure {
    Failure::WrongCompletion(format!("the completion of a receive {fault}"))
}

fn id(round: usize, index: usize) -> u64 {
    ID_BASE + (round * BATCH + index) as u64
}

/// The ids of a batch, each of which must come exactly once.
struct Awaited([Option<u64>; BATCH]);

impl Awaited {
    fn batch(round: usize) -> Self {
        Self(array::from_fn(|index| Some(id(round, index))))
    }

    fn take(&mut self, id: u64) -> Option<usize> {
        let index = self.0.iter().position(|&awaited| awaited == Some(id))?;
        self.0[index] = None;
        Some(index)
    }
}

/// The bytes of a transfer. None is zero, so that a byte that did not arrive is always noticed.
fn pattern(round: usize, index: usize, length: usize) -> Vec<u8> {
    let seed = (round * BATCH + index) << 16;
    let byte = |offset: usize| (((seed + offset) as u32).wrapping_mul(0x9e37_79b1) >> 24) as u8;
    (0..length).map(|offset| byte(offset).max(1)).collect()
}
