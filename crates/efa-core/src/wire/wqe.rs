// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The work queue entry (WQE) of a send queue: 64 bytes, or 128 where the QP needs the room for inline data.
//!
//! These are `efa_io_tx_wqe` and `efa_io_tx_wqe_128`. Bytes that the lists of fields below do not name are reserved,
//! and zero.
//!
//! ```
//! # use efa_core::wire::{Buffer, wqe::{Operation, Wqe}};
//! let mut wqe = Wqe::<1>::ZEROED;
//! let mut draft = wqe.draft();
//! draft.begin(Operation::RdmaWrite, 42, None);
//! draft.set_destination(3, 17, 0x1111);
//! draft.set_remote(0x77, 0x2000);
//! draft.set_rdma_buffer(Some(&Buffer { addr: 0x1000, length: 512, lkey: 5 }));
//! assert_eq!((draft.data_length(), wqe.wr_id()), (512, 42));
//! ```

use super::Buffer;
use super::field::{Field, fields};

/// The unit in which WQEs are sized and stored. A WQE is one block or two.
pub const BLOCK_BYTES: usize = 64;
/// The most buffers that a send can gather.
pub const SEND_BUFFERS: u32 = 2;
/// The most local buffers that an RDMA request can have.
pub const RDMA_BUFFERS: u32 = 1;
/// The most inline bytes in a WQE of one block.
pub const WQE64_INLINE_BYTES: u32 = 32;
/// The most inline bytes in a WQE of two blocks.
pub const WQE128_INLINE_BYTES: u32 = 80;

// The fields of `efa_io_tx_meta_desc`.
fields! {
    /// Bits 0-15 of the request id, the operation, the flags that say how to read the other fields, and the phase bit.
    CONTROL: u32 = 0,
    DESTINATION_QP: u16 = 4,
    /// The number of buffers, or of inline bytes.
    COUNT: u16 = 6,
    IMMEDIATE: u32 = 8,
    AH: u16 = 12,
    HINTS: u8 = 14,
    QKEY: u32 = 16,
    /// Bits 16-63 of the request id, above two reserved bytes. A draft keeps its whole `wr_id` here.
    ID_HIGH: u64 = 24,
}

fields! {
    /// A send's first buffer or the start of its inline data; or the remote buffer of an RDMA request.
    FIRST_BUFFER: u128 = 32,
    /// A send's second buffer; or the local buffer of an RDMA request, or the start of its inline data.
    SECOND_BUFFER: u128 = 48,
}

// The fields of `efa_io_tx_buf_desc` and of `efa_io_remote_mem_addr`, counted from a buffer's own start.
fields! {
    LENGTH: u32 = 0,
    KEY: u32 = 4,
    ADDRESS: u64 = 8,
}

// The bits of `CONTROL`.
const ID_LOW: u64 = 0xffff;
const OPERATION_SHIFT: u32 = 16;
const OPERATION: u32 = 0x0f << OPERATION_SHIFT;
const HAS_IMMEDIATE: u32 = 1 << 20;
const INLINE: u32 = 1 << 21;
const META_DESCRIPTOR: u32 = 1 << 23;
const PHASE: u32 = 1 << 24;
const FIRST_LAST_AND_COMPLETION: u32 = 0b111 << 26;
// The bits of `HINTS`.
const BURST_HINT: u8 = 1 << 0;

/// What a WQE asks the device to do: an `efa_io_send_op_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Sends a message.
    Send = 0,
    /// Reads the peer's memory.
    RdmaRead = 1,
    /// Writes the peer's memory.
    RdmaWrite = 2,
}

/// Works out the phase bit, which tells the device one lap of a ring from the next. It is 0 on the first lap.
#[derive(Clone, Copy)]
pub(crate) struct Laps {
    /// Multiplying a WQE's number by this moves its bit that counts laps to the place of `PHASE`.
    scale: u32,
}

impl Laps {
    /// `depth` is a power of two.
    pub fn of(depth: u16) -> Self {
        Self { scale: PHASE >> depth.trailing_zeros() }
    }

    pub fn depth(self) -> u16 {
        (PHASE >> self.scale.trailing_zeros()) as u16
    }

    /// Gives the phase bit of the WQE with this number, at its place in the first word.
    #[inline(always)]
    pub fn phase(self, number: u64) -> u32 {
        (number as u32).wrapping_mul(self.scale) & PHASE
    }
}

/// The bytes of a WQE of `BLOCKS` blocks, in ordinary memory.
#[derive(Clone, Copy)]
pub struct Wqe<const BLOCKS: usize>(pub [[u8; BLOCK_BYTES]; BLOCKS]);

impl<const BLOCKS: usize> Wqe<BLOCKS> {
    /// What a draft starts from.
    pub const ZEROED: Self = Self([[0; BLOCK_BYTES]; BLOCKS]);

    /// Gives the setters of the fields.
    #[inline(always)]
    pub fn draft(&mut self) -> Draft<'_> {
        Draft::over(&mut self.0)
    }

    /// Gives a copy in which all that comes before the buffers or the inline data is zero.
    #[inline(always)]
    pub fn data_only(mut self) -> Self {
        self.0.as_flattened_mut().iter_mut().take(FIRST_BUFFER.offset).for_each(|byte| *byte = 0);
        self
    }

    /// Gives the `wr_id` with which a draft was begun.
    #[inline(always)]
    pub fn wr_id(&self) -> u64 {
        ID_HIGH.get(self.0.as_flattened())
    }

    /// Gives the 8-byte word with this index.
    #[inline(always)]
    pub fn word(&self, index: usize) -> u64 {
        Field::at(index * 8).get(self.0.as_flattened())
    }
}

/// As [`Wqe::word`], for a draft whose last stores may still be on their way to the cache. A load that spanned several of
/// them would wait for them all, so the header's fields are loaded at the sizes at which they were stored. That saves about
/// a tenth of a session of one request with 64-bit ids.
#[inline(always)]
pub(crate) fn word_just_built<const BLOCKS: usize>(draft: &[[u8; BLOCK_BYTES]; BLOCKS], index: usize) -> u64 {
    let bytes = draft.as_flattened();
    match index {
        0 => CONTROL.share_of_word(bytes) | DESTINATION_QP.share_of_word(bytes) | COUNT.share_of_word(bytes),
        1 => IMMEDIATE.share_of_word(bytes) | AH.share_of_word(bytes) | HINTS.share_of_word(bytes),
        2 => QKEY.share_of_word(bytes),
        _ => Wqe(*draft).word(index),
    }
}

/// Turns the word of a draft with this index into what the device reads. Unless `ID64`, `id` has 16 bits.
#[inline(always)]
pub(crate) fn seal<const ID64: bool>(word: u64, index: usize, id: u64, phase: u32) -> u64 {
    let (low, high) = if ID64 { (id & ID_LOW, id & !ID_LOW) } else { (id, 0) };
    match index {
        0 => word | low | u64::from(phase),
        _ if index == ID_HIGH.offset / 8 => high,
        _ => word,
    }
}

/// A WQE that is being built. It has no request id or phase bit yet, so throwing it away leaves nothing to undo.
pub struct Draft<'a>(&'a mut [u8]);

impl<'a> Draft<'a> {
    /// Builds in `blocks`, which were zero before [`Self::begin`].
    #[inline(always)]
    pub fn over<const BLOCKS: usize>(blocks: &'a mut [[u8; BLOCK_BYTES]; BLOCKS]) -> Self {
        Self(blocks.as_flattened_mut())
    }

    /// Starts a request. The immediate is in host order.
    #[inline(always)]
    pub fn begin(&mut self, operation: Operation, wr_id: u64, immediate: Option<u32>) {
        let has_immediate = if immediate.is_some() { HAS_IMMEDIATE } else { 0 };
        let control =
            META_DESCRIPTOR | FIRST_LAST_AND_COMPLETION | has_immediate | ((operation as u32) << OPERATION_SHIFT);
        // Storing whole words leaves the rest of the draft to be cleared by aligned stores.
        Field::at(CONTROL.offset).set(self.0, u64::from(control));
        Field::at(IMMEDIATE.offset).set(self.0, u64::from(immediate.unwrap_or(0)));
        ID_HIGH.set(self.0, wr_id);
    }

    /// Gives the operation with which the draft was begun.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        match (CONTROL.get(self.0) & OPERATION) >> OPERATION_SHIFT {
            0 => Operation::Send,
            1 => Operation::RdmaRead,
            _ => Operation::RdmaWrite,
        }
    }

    /// Tells whether the operation is a send, which keeps its data where RDMA keeps the remote buffer.
    #[inline(always)]
    pub fn is_send(&self) -> bool {
        CONTROL.get(self.0) & OPERATION == (Operation::Send as u32) << OPERATION_SHIFT
    }

    /// Says where the request goes.
    #[inline(always)]
    pub fn set_destination(&mut self, ah: u16, qp_number: u32, qkey: u32) {
        DESTINATION_QP.set(self.0, qp_number as u16);
        AH.set(self.0, ah);
        QKEY.set(self.0, qkey);
    }

    /// Says whether the request is part of a burst of small ones.
    #[inline(always)]
    pub fn set_burst_hint(&mut self, burst: bool) {
        HINTS.set(self.0, if burst { BURST_HINT } else { 0 });
    }

    /// Names the remote buffer of an RDMA request. Its length comes with the local data.
    #[inline(always)]
    pub fn set_remote(&mut self, rkey: u32, address: u64) {
        KEY.set(self.from(FIRST_BUFFER), rkey);
        ADDRESS.set(self.from(FIRST_BUFFER), address);
    }

    /// Gives a send its buffers, of which there are at most [`SEND_BUFFERS`].
    #[inline(always)]
    pub fn set_send_buffers(&mut self, buffers: &[Buffer]) {
        COUNT.set(self.0, buffers.len() as u16);
        if let Some(first) = buffers.first() {
            self.set_local(FIRST_BUFFER, first);
        }
        if let Some(second) = buffers.get(1) {
            self.set_local(SECOND_BUFFER, second);
        }
    }

    /// Gives an RDMA request its local buffer, whose length is also that of the remote one.
    #[inline(always)]
    pub fn set_rdma_buffer(&mut self, buffer: Option<&Buffer>) {
        COUNT.set(self.0, buffer.is_some().into());
        self.set_remote_length(buffer.map_or(0, |buffer| buffer.length));
        if let Some(buffer) = buffer {
            self.set_local(SECOND_BUFFER, buffer);
        }
    }

    /// Says that the request has `length` bytes of inline data.
    #[inline(always)]
    pub fn set_inline_length(&mut self, rdma: bool, length: u8) {
        CONTROL.set(self.0, CONTROL.get(self.0) | INLINE);
        COUNT.set(self.0, length.into());
        if rdma {
            self.set_remote_length(length.into());
        }
    }

    /// Copies in a piece of inline data, after the `offset` bytes of those before it. It is within the QP's limit.
    #[inline(always)]
    pub fn copy_inline(&mut self, rdma: bool, offset: usize, piece: &[u8]) {
        let room = self.from(if rdma { SECOND_BUFFER } else { FIRST_BUFFER });
        if let Some(place) = room.get_mut(offset..offset + piece.len()) {
            copy_short(place, piece);
        }
    }

    /// Adds up the bytes that the request moves.
    pub fn data_length(&self) -> u32 {
        let length = |buffer: Field<u128>| LENGTH.get(self.0.get(buffer.offset..).unwrap_or_default());
        match (self.is_send(), COUNT.get(self.0)) {
            (true, count) if CONTROL.get(self.0) & INLINE != 0 => count.into(),
            (true, 0) => 0,
            (true, 2) => length(FIRST_BUFFER).wrapping_add(length(SECOND_BUFFER)),
            _ => length(FIRST_BUFFER),
        }
    }

    #[inline(always)]
    fn set_local(&mut self, place: Field<u128>, buffer: &Buffer) {
        self.set_length_and_key(place, buffer.length, buffer.key());
        ADDRESS.set(self.from(place), buffer.addr);
    }

    #[inline(always)]
    fn set_remote_length(&mut self, length: u32) {
        let key = KEY.share_of_word(self.from(FIRST_BUFFER)) >> (KEY.offset * 8);
        self.set_length_and_key(FIRST_BUFFER, length, key as u32);
    }

    /// Makes one store of both, which the load that copies this word to the ring can then take as it is.
    #[inline(always)]
    fn set_length_and_key(&mut self, place: Field<u128>, length: u32, key: u32) {
        Field::at(LENGTH.offset).set(self.from(place), u64::from(length) | (u64::from(key) << (KEY.offset * 8)));
    }

    /// The bytes from the start of `buffer` to the end of the WQE.
    #[inline(always)]
    fn from(&mut self, buffer: Field<u128>) -> &mut [u8] {
        self.0.get_mut(buffer.offset..).unwrap_or_default()
    }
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
        16..=32 => both_ends::<16>(to, from),
        8..16 => both_ends::<8>(to, from),
        33..=64 => both_ends::<32>(to, from),
        65.. => both_ends::<48>(to, from),
        4..8 => both_ends::<4>(to, from),
        2..4 => both_ends::<2>(to, from),
        _ => both_ends::<1>(to, from),
    }
}
