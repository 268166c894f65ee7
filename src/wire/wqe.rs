//! The send queue entry: 64 bytes, or 128 where the QP needs the room for inline data.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0-1 | request id |
//! | 2 | operation in bits 0-3, has immediate in 4, inline in 5, always set in 7 |
//! | 3 | phase in bit 0; first, last and "completion wanted" in 2-4, always set |
//! | 4-5 | destination QP |
//! | 6-7 | number of buffers, or of inline bytes |
//! | 8-11 | immediate |
//! | 12-13 | AH number |
//! | 14 | processing hints |
//! | 16-19 | qkey |
//! | 26-31 | bits 16-63 of the request id |
//! | 32- | send: two buffers, or inline data; RDMA: the remote buffer, then a local one or inline data |
//!
//! A buffer is a length (4 bytes), a key (4) and an address (8).

use super::LKEY_MASK;
use crate::mem;
use crate::sys::verbs::ibv_sge;

pub const BLOCK_BYTES: usize = 64;
pub const SEND_BUFFERS: u32 = 2;
pub const RDMA_BUFFERS: u32 = 1;
pub const WQE64_INLINE_BYTES: u32 = 32;
pub const WQE128_INLINE_BYTES: u32 = 80;

const KIND: usize = 2;
const CONTROL: usize = 3;
const DESTINATION_QP: usize = 4;
const COUNT: usize = 6;
const IMMEDIATE: usize = 8;
const AH: usize = 12;
const HINTS: usize = 14;
const QKEY: usize = 16;
/// A draft keeps the whole `wr_id` in the word whose upper six bytes carry a 64-bit id.
const WR_ID: usize = 24;
const FIRST_BUFFER: usize = 32;
const SECOND_BUFFER: usize = 48;

const OPERATION: u8 = 0x0f;
const HAS_IMMEDIATE: u8 = 1 << 4;
const INLINE: u8 = 1 << 5;
const META_DESCRIPTOR: u8 = 1 << 7;
const PHASE: u8 = 1 << 0;
const FIRST_LAST_AND_COMPLETION: u8 = 0b111 << 2;
const BURST_HINT: u8 = 1 << 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send = 0,
    RdmaRead = 1,
    RdmaWrite = 2,
}

/// The control byte, which changes only from one lap of the ring to the next, in its place in the first word.
#[derive(Clone, Copy)]
pub struct Control(u64);

impl Control {
    pub const FIRST_LAP: Self = Self((FIRST_LAST_AND_COMPLETION as u64) << (CONTROL * 8));

    #[inline(always)]
    pub fn next_lap(self) -> Self {
        Self(self.0 ^ placed(CONTROL, PHASE))
    }
}

/// A WQE being built in ordinary memory, which starts zeroed. It lacks only its control byte and request id, so a draft
/// can be thrown away with nothing to undo.
pub struct Draft<'a>(pub &'a mut [u8]);

impl Draft<'_> {
    /// The immediate is in host order.
    #[inline(always)]
    pub fn begin(&mut self, operation: Operation, wr_id: u64, immediate: Option<u32>) {
        let has_immediate = if immediate.is_some() { HAS_IMMEDIATE } else { 0 };
        self.put(KIND, [META_DESCRIPTOR | has_immediate | operation as u8]);
        if let Some(immediate) = immediate {
            self.put(IMMEDIATE, immediate.to_le_bytes());
        }
        self.put(WR_ID, wr_id.to_le_bytes());
    }

    #[inline(always)]
    pub fn operation(&self) -> Operation {
        match self.kind() & OPERATION {
            0 => Operation::Send,
            1 => Operation::RdmaRead,
            _ => Operation::RdmaWrite,
        }
    }

    #[inline(always)]
    pub fn set_destination(&mut self, ah: u16, qp_number: u32, qkey: u32) {
        self.put(DESTINATION_QP, (qp_number as u16).to_le_bytes());
        self.put(AH, ah.to_le_bytes());
        self.put(QKEY, qkey.to_le_bytes());
    }

    #[inline(always)]
    pub fn set_burst_hint(&mut self, burst: bool) {
        self.put(HINTS, [if burst { BURST_HINT } else { 0 }]);
    }

    /// For RDMA. The length comes with the local data.
    #[inline(always)]
    pub fn set_remote(&mut self, rkey: u32, address: u64) {
        self.put(FIRST_BUFFER + 4, rkey.to_le_bytes());
        self.put(FIRST_BUFFER + 8, address.to_le_bytes());
    }

    /// For any operation, without a branch. The length is for RDMA's remote buffer; a send overwrites it.
    #[inline(always)]
    pub fn set_buffer(&mut self, buffer: &ibv_sge) {
        let at = if self.operation() == Operation::Send { FIRST_BUFFER } else { SECOND_BUFFER };
        self.set_count(1);
        self.put(FIRST_BUFFER, buffer.length.to_le_bytes());
        self.put_buffer(at, buffer);
    }

    /// At most [`SEND_BUFFERS`].
    #[inline(always)]
    pub fn set_send_buffers(&mut self, buffers: &[ibv_sge]) {
        self.set_count(buffers.len() as u16);
        if let Some(first) = buffers.first() {
            self.put_buffer(FIRST_BUFFER, first);
        }
        if let Some(second) = buffers.get(1) {
            self.put_buffer(SECOND_BUFFER, second);
        }
    }

    #[inline(always)]
    pub fn set_rdma_buffer(&mut self, buffer: Option<&ibv_sge>) {
        self.set_count(buffer.is_some().into());
        self.put(FIRST_BUFFER, buffer.map_or(0, |buffer| buffer.length).to_le_bytes());
        if let Some(buffer) = buffer {
            self.put_buffer(SECOND_BUFFER, buffer);
        }
    }

    /// The pieces add up to `length`, which the caller has checked against the QP's limit.
    #[inline(always)]
    pub fn set_inline<'p>(&mut self, rdma: bool, length: u32, pieces: impl Iterator<Item = &'p [u8]>) {
        self.put(KIND, [self.kind() | INLINE]);
        self.set_count(length as u16);
        let mut at = FIRST_BUFFER;
        if rdma {
            self.put(FIRST_BUFFER, length.to_le_bytes());
            at = SECOND_BUFFER;
        }
        pieces.for_each(|piece| {
            if let Some(room) = self.0.get_mut(at..).and_then(|rest| rest.get_mut(..piece.len())) {
                copy_short(room, piece);
                at += piece.len();
            }
        });
    }

    /// The bytes that the request moves.
    pub fn data_length(&self) -> u32 {
        let length_at = |at: usize| word(self.0, at / 8) as u32;
        let count = (word(self.0, 0) >> (COUNT * 8)) as u32;
        match (self.operation(), count) {
            (Operation::Send, _) if self.kind() & INLINE != 0 => count,
            (Operation::Send, 0) => 0,
            (Operation::Send, 2) => length_at(FIRST_BUFFER).wrapping_add(length_at(SECOND_BUFFER)),
            _ => length_at(FIRST_BUFFER),
        }
    }

    #[inline(always)]
    fn kind(&self) -> u8 {
        u8::from_le_bytes(field(self.0, KIND))
    }

    #[inline(always)]
    fn set_count(&mut self, count: u16) {
        self.put(COUNT, count.to_le_bytes());
    }

    #[inline(always)]
    fn put_buffer(&mut self, at: usize, buffer: &ibv_sge) {
        let length_and_key = u64::from(buffer.length) | (u64::from(buffer.lkey & LKEY_MASK) << 32);
        self.put(at, length_and_key.to_le_bytes());
        self.put(at + 8, buffer.addr.to_le_bytes());
    }

    /// The offsets are constants inside the first block, so the check compiles away.
    #[inline(always)]
    fn put<const N: usize>(&mut self, at: usize, bytes: [u8; N]) {
        if let Some(field) = self.0.get_mut(at..).and_then(<[u8]>::first_chunk_mut) {
            *field = bytes;
        }
    }
}

#[inline(always)]
pub fn wr_id(draft: &[u8]) -> u64 {
    word(draft, WR_ID / 8)
}

/// Word `index` of the WQE that `draft` becomes. A 16-bit id is passed zero-extended.
///
/// `FRESH` changes only the speed. It says that the draft's last stores are still in flight. A load that spans several
/// of them would stall until they had all landed, so each field is loaded at the size at which it was stored.
#[inline(always)]
pub fn sealed_word<const FRESH: bool>(draft: &[u8], index: usize, id: u64, control: Control) -> u64 {
    let byte = |at| placed(at, u8::from_le_bytes(field(draft, at)));
    let half = |at| placed(at, draft.get(at..).and_then(<[u8]>::first_chunk).map_or(0, mem::load_apart));
    let long = |at| placed(at, u32::from_le_bytes(field(draft, at)));
    match index {
        0 if FRESH => byte(KIND) | half(DESTINATION_QP) | half(COUNT) | (id & 0xffff) | control.0,
        0 => word(draft, 0) | (id & 0xffff) | control.0,
        _ if FRESH && index == AH / 8 => long(IMMEDIATE) | half(AH) | byte(HINTS),
        _ if index == QKEY / 8 => long(QKEY),
        _ if index == WR_ID / 8 => id & !0xffff,
        _ => word(draft, index),
    }
}

/// A field at byte `at`, within its word.
#[inline(always)]
fn placed(at: usize, value: impl Into<u64>) -> u64 {
    value.into() << (at % 8 * 8)
}

#[inline(always)]
fn word(draft: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(field(draft, index * 8))
}

#[inline(always)]
fn field<const N: usize>(draft: &[u8], at: usize) -> [u8; N] {
    draft.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

/// Copies up to [`WQE128_INLINE_BYTES`] between slices of one length, with overlapping moves of fixed sizes. A call
/// to `memcpy` would cost more than the copy.
#[inline(always)]
fn copy_short(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        if let (Some(to), Some(from)) = (to.first_chunk_mut::<N>(), from.first_chunk()) {
            *to = *from;
        }
        if let (Some(to), Some(from)) = (to.last_chunk_mut::<N>(), from.last_chunk()) {
            *to = *from;
        }
    }
    match from.len() {
        49.. => both_ends::<48>(to, from),
        33.. => both_ends::<32>(to, from),
        16.. => both_ends::<16>(to, from),
        8.. => both_ends::<8>(to, from),
        4.. => both_ends::<4>(to, from),
        2.. => both_ends::<2>(to, from),
        _ => both_ends::<1>(to, from),
    }
}
