//! Two QPs of one device, and a checked batch of transfers between them.

use std::array;
use std::time::Duration;

use super::wait_for;
use crate::device;
use crate::failure::{Failure, Result};
use crate::verbs::{Ah, Channel, Completion, Cq, Device, Operation, Qp, QpShape, Region, Request, Transport};

/// The transfers in flight at once.
pub const BATCH: usize = 4;
const DEPTH: u32 = 16;
/// Several packets, yet little enough for a small limit on locked memory.
const LONGEST_TRANSFER: u32 = 16 << 10;
/// What a UD receive leaves free at the start of its buffer.
const UD_PREFIX: usize = 40;
/// Bytes after a transfer's end that it must leave alone.
const GUARD: usize = 8;
/// Makes a request's id need all of its 64 bits.
const ID_BASE: u64 = 0xefad_0c70_0000_0000;

pub struct Link<'d> {
    pub initiator: Qp<'d>,
    pub target: Qp<'d>,
    initiator_cq: Cq<'d>,
    pub target_cq: Cq<'d>,
    ah: Ah<'d>,
    /// Each has a slot for each transfer of a batch.
    source: Region<'d>,
    sink: Region<'d>,
    slot_bytes: usize,
    operation: Operation,
    prefix: usize,
    inline_bytes: usize,
    lengths: [usize; BATCH],
    patience: Duration,
}

impl<'d> Link<'d> {
    /// The QPs are left in RESET. `channel` gets the target's events.
    pub fn new(
        device: &'d Device,
        transport: Transport,
        operation: Operation,
        channel: Option<Channel>,
        patience: Duration,
    ) -> Result<Self> {
        let limits = device::limits(device)?;
        let inline_bytes = device.efa_attributes()?.inline_buf_size.into();
        let (longest, prefix) = match (transport, operation) {
            (Transport::Ud, _) => (limits.mtu_bytes.min(limits.message_bytes), UD_PREFIX),
            (_, Operation::Send) => (limits.message_bytes.min(LONGEST_TRANSFER), 0),
            _ => (limits.rdma_bytes.min(LONGEST_TRANSFER), 0),
        };
        let lengths = [1, inline_bytes, 1001, longest].map(|n| n.min(longest).max(1) as usize);
        let slot_bytes = prefix + lengths[BATCH - 1] + GUARD;

        let depth = DEPTH.min(limits.send_depth).min(limits.receive_depth);
        let create_cq = |channel| match (transport, channel) {
            (Transport::Srd, None) => device.create_extended_cq(depth),
            _ => device.create_cq(depth, channel),
        };
        let pd = device.create_pd()?;
        let (initiator_cq, target_cq) = (create_cq(None)?, create_cq(channel)?);
        let shape = QpShape { transport, operation, depth, inline_bytes };
        Ok(Self {
            initiator: pd.create_qp(initiator_cq, &shape)?,
            target: pd.create_qp(target_cq, &shape)?,
            initiator_cq,
            target_cq,
            ah: pd.create_loopback_ah()?,
            source: pd.register(BATCH * slot_bytes, operation)?,
            sink: pd.register(BATCH * slot_bytes, operation)?,
            slot_bytes,
            operation,
            prefix,
            inline_bytes: inline_bytes as usize,
            lengths,
            patience,
        })
    }

    pub fn make_ready(&self) -> Result<()> {
        self.initiator.make_ready()?;
        self.target.make_ready()
    }

    pub fn longest(&self) -> usize {
        self.lengths[BATCH - 1]
    }

    /// Transfers a batch whose bytes depend on `round`, and checks each completion and each byte.
    pub fn exchange(&self, round: usize) -> Result<()> {
        self.sink.write(&vec![0; BATCH * self.slot_bytes]);
        let requests: [_; BATCH] = array::from_fn(|index| self.prepare(round, index));
        if self.operation != Operation::Read {
            for slot in 0..BATCH {
                let buffer = self.sink.part(slot * self.slot_bytes, self.slot_bytes);
                self.target.post_receive(id(round, slot), buffer)?;
            }
        }
        self.initiator.post(&requests, self.ah, self.target)?;

        let what = match self.operation {
            Operation::Send => "a send",
            Operation::Read => "an RDMA read",
            Operation::Write => "an RDMA write",
        };
        self.collect(self.initiator_cq, round, what)?;
        if self.operation == Operation::Read {
            return (0..BATCH).try_for_each(|index| self.check_data(round, index, index));
        }
        // SRD keeps no order, so the immediate data says which transfer took which receive.
        let mut awaited = Awaited::batch(round);
        for (slot, receive) in self.collect(self.target_cq, round, "a receive")? {
            let immediate = receive.immediate.ok_or_else(|| wrong("has no immediate data"))?;
            let index = awaited.take(ID_BASE | u64::from(immediate));
            let index = index.ok_or_else(|| wrong(&format!("has immediate data {immediate:#x}")))?;
            self.check_receive(&receive, index)?;
            self.check_data(round, index, if self.operation == Operation::Send { slot } else { index })?;
        }
        Ok(())
    }

    fn prepare(&self, round: usize, index: usize) -> Request<'d> {
        let (offset, length) = (index * self.slot_bytes, self.lengths[index]);
        let (source, sink) = (self.source.part(offset, length), self.sink.part(offset, length));
        source.write(&pattern(round, index, length));
        let (local, remote) = match self.operation {
            Operation::Read => (sink, source),
            _ => (source, sink),
        };
        let wr_id = id(round, index);
        let inline = self.operation == Operation::Send && length <= self.inline_bytes && round % 2 == 1;
        Request { wr_id, immediate: wr_id as u32, local, remote, inline }
    }

    /// The completions of a batch, each with its request's place in the batch.
    fn collect(&self, cq: Cq, round: usize, what: &'static str) -> Result<Vec<(usize, Completion)>> {
        let mut awaited = Awaited::batch(round);
        let next = |_| {
            let completion =
                wait_for(self.patience, || cq.poll())?.ok_or(Failure::NoCompletion { what, waited: self.patience })?;
            let Completion { wr_id, error, .. } = completion;
            match (error, awaited.take(wr_id)) {
                (Some(status), _) => Err(Failure::Status { what, status }),
                (None, Some(index)) => Ok((index, completion)),
                (None, None) => Err(Failure::WrongCompletion(format!(
                    "{what} completed with the id {wr_id:#x}, which is not in flight"
                ))),
            }
        };
        (0..BATCH).map(next).collect()
    }

    fn check_receive(&self, receive: &Completion, index: usize) -> Result<()> {
        let (length, sender) = (self.prefix + self.lengths[index], self.initiator.number());
        if receive.length as usize != length {
            return Err(wrong(&format!("has length {}, not {length}", receive.length)));
        }
        if receive.source_qp != sender {
            return Err(wrong(&format!("is from QP {}, not {sender}", receive.source_qp)));
        }
        Ok(())
    }

    fn check_data(&self, round: usize, index: usize, slot: usize) -> Result<()> {
        let length = self.lengths[index];
        let found = self.sink.part(slot * self.slot_bytes + self.prefix, length + GUARD).read();
        let expected = pattern(round, index, length).into_iter().chain([0; GUARD]);
        match found.into_iter().zip(expected).position(|(found, expected)| found != expected) {
            Some(offset) => Err(Failure::Data { length, offset }),
            None => Ok(()),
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

/// Never zero, so that a byte that did not arrive is always noticed.
fn pattern(round: usize, index: usize, length: usize) -> Vec<u8> {
    let seed = (round * BATCH + index) << 16;
    let byte = |offset: usize| (((seed + offset) as u32).wrapping_mul(0x9e37_79b1) >> 24) as u8;
    (0..length).map(|offset| byte(offset).max(1)).collect()
}
