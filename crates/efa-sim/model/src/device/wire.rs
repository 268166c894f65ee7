// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What lies in the rings: WQEs, receive descriptors and completion entries, as 32-bit words.

use std::fmt;

use zerocopy::IntoBytes;

use crate::fabric::Gid;
use crate::status::Status;

/// The bytes in one descriptor of a receive ring.
pub const RECEIVE_DESCRIPTOR_SIZE: u32 = 16;
/// The AH number in a completion when the receiver has no AH for the sender.
pub const UNKNOWN_AH: u16 = 0xffff;
const KEY_MASK: u32 = 0xff_ffff;

/// Says which rule of the ring interface was broken.
pub type Violation = String;

fn rule(holds: bool, broken: &str) -> Result<(), Violation> {
    if holds { Ok(()) } else { Err(broken.to_owned()) }
}

fn join(low: u32, high: u32) -> u64 {
    (u64::from(high) << 32) | u64::from(low)
}

/// What a WQE asks for. The order is that of the opcodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    Read,
    Write,
}

/// A range of registered memory, as a descriptor names it.
#[derive(Clone, Copy, Default)]
pub struct Buffer {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}+{}/{:#x}", self.address, self.length, self.key)
    }
}

/// A copy of a send WQE. A 64-byte one leaves the second half zero.
#[derive(Clone)]
pub struct Wqe(pub [u32; 32]);

impl Wqe {
    const HAS_IMMEDIATE: u32 = 1 << 20;
    const INLINE: u32 = 1 << 21;
    const EXTENSION: u32 = 1 << 22;
    const META: u32 = 1 << 23;
    const PHASE: u32 = 1 << 24;
    const FIRST_AND_LAST: u32 = 3 << 26;
    const SIGNALLED: u32 = 1 << 28;
    const RESERVED_CONTROL: u32 = 0xe2 << 24;
    const DATA: usize = 8;

    fn has(&self, bits: u32) -> bool {
        self.0[0] & bits == bits
    }

    /// The request id, of 16 or 64 bits, that the completion will echo.
    pub fn id(&self) -> u64 {
        (join(self.0[6], self.0[7]) & !0xffff) | u64::from(self.0[0] as u16)
    }

    fn opcode(&self) -> usize {
        (self.0[0] >> 16) as usize & 0xf
    }

    /// What the request does, unless its opcode is unknown.
    pub fn operation(&self) -> Option<Operation> {
        [Operation::Send, Operation::Read, Operation::Write].get(self.opcode()).copied()
    }

    /// Whether it is an RDMA read or write.
    pub fn is_rdma(&self) -> bool {
        matches!(self.operation(), Some(Operation::Read | Operation::Write))
    }

    /// Whether a success is to be reported with a completion.
    pub fn is_signalled(&self) -> bool {
        self.has(Self::SIGNALLED)
    }

    /// The number of the QP that the request is for.
    pub fn destination(&self) -> u16 {
        self.0[1] as u16
    }

    /// The number of inline bytes, or else of buffers.
    fn count(&self) -> usize {
        (self.0[1] >> 16) as usize
    }

    /// The immediate data, if there is any.
    pub fn immediate(&self) -> Option<u32> {
        self.has(Self::HAS_IMMEDIATE).then_some(self.0[2])
    }

    /// The number of the address handle.
    pub fn ah(&self) -> u16 {
        self.0[3] as u16
    }

    /// Who the request is for: its AH and the destination QP.
    pub fn flow(&self) -> (u16, u16) {
        (self.ah(), self.destination())
    }

    /// The key that the destination QP must have.
    pub fn qkey(&self) -> u32 {
        self.0[4]
    }

    /// What follows the header and, for RDMA, the remote buffer.
    fn data(&self) -> &[u32] {
        &self.0[Self::DATA + if self.is_rdma() { 4 } else { 0 }..]
    }

    fn buffer(words: &[u32]) -> Buffer {
        Buffer { length: words[0], key: words[1], address: join(words[2], words[3]) }
    }

    /// The peer's buffer, if the request is RDMA.
    pub fn remote(&self) -> Buffer {
        Self::buffer(&self.0[Self::DATA..])
    }

    /// The data that the WQE itself holds, if it is an inline one.
    pub fn inline(&self) -> Option<&[u8]> {
        let bytes = self.data().as_bytes();
        self.has(Self::INLINE).then(|| &bytes[..self.count().min(bytes.len())])
    }

    /// The local buffers. An inline WQE has none.
    pub fn buffers(&self) -> impl Iterator<Item = Buffer> {
        let count = if self.has(Self::INLINE) { 0 } else { self.count() };
        self.data().chunks_exact(4).take(count).map(Self::buffer)
    }

    /// How many bytes the request moves.
    pub fn length(&self) -> u64 {
        self.inline()
            .map_or_else(|| self.buffers().map(|buffer| u64::from(buffer.length)).sum(), |bytes| bytes.len() as u64)
    }

    /// Checks every rule that a WQE can break on its own.
    pub fn check(&self, phase: bool, limits: &WqeLimits) -> Result<(), Violation> {
        let words = &self.0;
        if self.has(Self::PHASE) != phase {
            return Err(format!("bad phase bit: this lap needs {}", u8::from(phase)));
        }
        rule(self.has(Self::META), "the meta-descriptor bit is clear")?;
        rule(self.has(Self::FIRST_AND_LAST), "the first and last bits are not both set")?;
        rule(
            words[0] & (Self::EXTENSION | Self::RESERVED_CONTROL) == 0 && words[3] >> 18 == 0,
            "a reserved bit is set in the control fields",
        )?;
        rule(words[5] == 0 && words[6] as u16 == 0, "a reserved bit is set after the qkey")?;
        rule(limits.id64 || self.id() >> 16 == 0, "a reserved bit is set: the QP has no 64-bit request ids")?;
        if self.operation().is_none() {
            return Ok(());
        }
        if self.has(Self::INLINE) {
            let header = size_of_val(words) - size_of_val(self.data());
            let room = (limits.wqe_size as usize - header).min(limits.inline as usize);
            rule(self.count() <= room, "more inline data than the WQE holds")?;
            rule(self.operation() != Some(Operation::Read), "an RDMA read has inline data")?;
            rule(!self.is_rdma() || limits.wqe_size == 128, "an inline RDMA write needs a 128-byte WQE")?;
        } else {
            let most = if self.is_rdma() { limits.rdma_buffers } else { limits.send_buffers };
            rule(self.count() <= most.into(), "more buffers than the device takes")?;
            rule(self.buffers().all(|buffer| buffer.key & !KEY_MASK == 0), "a reserved bit is set in an lkey")?;
        }
        rule(!self.is_rdma() || self.length() == u64::from(self.remote().length), "the local and remote lengths differ")
    }
}

/// What the device and the QP allow in a WQE.
pub struct WqeLimits {
    pub wqe_size: u32,
    pub id64: bool,
    pub inline: u32,
    pub send_buffers: u16,
    pub rdma_buffers: u16,
}

impl fmt::Display for Wqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.operation() {
            Some(operation) => write!(f, "op={operation}")?,
            None => write!(f, "op={}", self.opcode())?,
        }
        write!(
            f,
            " id={:#x} ah={} dest={} qkey={:#x} length={}",
            self.id(),
            self.ah(),
            self.destination(),
            self.qkey(),
            self.length()
        )?;
        self.immediate().map_or(Ok(()), |immediate| write!(f, " imm={immediate:#x}"))?;
        self.inline().map_or(Ok(()), |_| write!(f, " inline"))?;
        self.buffers().try_for_each(|buffer| write!(f, " local={buffer}"))?;
        if self.is_rdma() {
            write!(f, " remote={}", self.remote())?;
        }
        match (self.0[3] >> 16) & 3 {
            0 => Ok(()),
            hints => write!(f, " hints={hints:#x}"),
        }
    }
}

impl Operation {
    /// The word for it in traces and hazards.
    pub fn name(self) -> &'static str {
        ["send", "read", "write"][self as usize]
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One buffer of a receive work request.
pub struct ReceiveDescriptor {
    pub id: u16,
    pub buffer: Buffer,
    pub first: bool,
    pub last: bool,
}

impl ReceiveDescriptor {
    /// Reads a descriptor from its four words, unless it breaks a rule.
    pub fn decode([low, high, id_and_length, control]: [u32; 4]) -> Result<Self, Violation> {
        rule(control & 0x3f00_0000 == 0, "a reserved bit is set in a receive descriptor")?;
        Ok(Self {
            id: id_and_length as u16,
            buffer: Buffer { address: join(low, high), length: id_and_length >> 16, key: control & KEY_MASK },
            first: control & (1 << 30) != 0,
            last: control & (1 << 31) != 0,
        })
    }
}

/// The content of a completion entry.
pub struct Completion {
    pub id: u64,
    pub qp: u16,
    pub status: Status,
    pub operation: Operation,
    /// Present on the receive side.
    pub arrival: Option<Arrival>,
}

/// What a receive completion says about the request that arrived.
#[derive(Clone, Copy, Default)]
pub struct Arrival {
    pub length: u32,
    pub ah: u16,
    pub source_qp: u16,
    pub source_gid: Gid,
    pub immediate: Option<u32>,
    pub unsolicited: bool,
}

impl Completion {
    /// Gives the words of the entry, with this lap's `phase`.
    pub fn encode(&self, phase: bool, with_sgid: bool) -> [u32; 8] {
        const SEND_QUEUE: u32 = 1 << 1;
        const RECEIVE_QUEUE: u32 = 2 << 1;
        let mut words = [0_u32; 8];
        let mut flags = u32::from(phase) | ((self.operation as u32) << 4);
        match &self.arrival {
            None => {
                flags |= SEND_QUEUE;
                (words[1], words[2]) = (self.id as u32 & !0xffff, (self.id >> 32) as u32);
            }
            Some(arrival) => {
                flags |= RECEIVE_QUEUE
                    | (u32::from(arrival.immediate.is_some()) << 3)
                    | (u32::from(arrival.unsolicited) << 7);
                words[1] = arrival.length << 16;
                words[2] = u32::from(arrival.ah) | (u32::from(arrival.source_qp) << 16);
                words[3] = arrival.immediate.unwrap_or(0);
                if self.operation == Operation::Write {
                    words[4] = arrival.length >> 16;
                } else if with_sgid && arrival.ah == UNKNOWN_AH {
                    words[4..].as_mut_bytes().copy_from_slice(&arrival.source_gid);
                }
            }
        }
        words[0] = u32::from(self.id as u16) | (u32::from(self.status.0) << 16) | (flags << 24);
        words[1] |= u32::from(self.qp);
        words
    }
}

impl fmt::Display for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queue = if self.arrival.is_some() { "recv" } else { "send" };
        write!(f, "queue={queue} op={} id={:#x} status={}", self.operation, self.id, self.status)?;
        let Some(arrival) = self.arrival else {
            return Ok(());
        };
        write!(f, " length={} ah={} source={}", arrival.length, arrival.ah, arrival.source_qp)?;
        arrival.immediate.map_or(Ok(()), |immediate| write!(f, " imm={immediate:#x}"))?;
        f.write_str(if arrival.unsolicited { " unsolicited" } else { "" })
    }
}
