//! The completion entry, and the CQ's doorbell.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0-1 | request id |
//! | 2 | status |
//! | 3 | phase in bit 0, queue in 1-2, has immediate in 3, operation in 4-6, unsolicited in 7 |
//! | 4-5 | QP number |
//! | 6-11 | send: bits 16-63 of the request id |
//! | 6-15 | receive: length, AH number, source QP (2 bytes each), immediate (4) |
//! | 16-31 | receive: bits 16-31 of an RDMA write's length, or the source GID |

use super::wqe::Operation;
use crate::rarely;

pub const CQE_BYTES: u32 = 32;
pub const PHASE_BYTE: usize = 3;
pub const QP_NUMBER_BYTE: usize = 4;

const QUEUE: u8 = 0b11 << 1;
const SEND_QUEUE: u8 = 1 << 1;
const RECEIVE_QUEUE: u8 = 2 << 1;
const HAS_IMMEDIATE: u8 = 1 << 3;
const OPERATION: u8 = 0b111 << 4;
const UNSOLICITED: u8 = 1 << 7;

/// The AH number of a sender for which the receiver has no address handle.
const UNKNOWN_AH: u16 = 0xffff;

/// A copy of an entry. Any bytes are possible.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct Cqe(pub [u8; CQE_BYTES as usize]);

/// The bits of an entry's first word that say whose it is, and whether it is plain: a success that answers a request.
#[derive(Clone, Copy)]
pub struct Signature(pub u64);

impl Signature {
    /// Above the id, and always clear.
    pub const SPARE_BIT: u64 = 1 << 63;
    const BITS: u64 = u64::from_le_bytes([0xff, 0xff, 0xff, QUEUE | UNSOLICITED, 0xff, 0xff, 0, 0]);

    pub fn of_plain_entry(qp_number: u16, send: bool, id: u16) -> Self {
        let ([id_low, id_high], [low, high]) = (id.to_le_bytes(), qp_number.to_le_bytes());
        Self(u64::from_le_bytes([id_low, id_high, 0, if send { SEND_QUEUE } else { RECEIVE_QUEUE }, low, high, 0, 0]))
    }

    pub fn qp_number(self) -> u16 {
        Head(self.0).qp_number()
    }
}

/// The first word of an entry.
#[derive(Clone, Copy)]
pub struct Head(pub u64);

impl Head {
    #[inline(always)]
    pub fn id(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub fn flags(self) -> Flags {
        Flags((self.0 >> (PHASE_BYTE * 8)) as u8)
    }

    /// One bit of [`Flags::is_send`]. The signature has the other.
    #[inline(always)]
    pub fn may_be_send(self) -> bool {
        self.flags().0 & SEND_QUEUE != 0
    }

    #[inline(always)]
    pub fn qp_number(self) -> u16 {
        (self.0 >> (QP_NUMBER_BYTE * 8)) as u16
    }

    #[inline(always)]
    pub fn signature(self) -> Signature {
        Signature(self.0 & Signature::BITS)
    }
}

impl Cqe {
    #[inline(always)]
    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        self.0.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
    }

    #[inline(always)]
    fn half_word(&self, at: usize) -> u16 {
        u16::from_le_bytes(self.field(at))
    }

    #[inline(always)]
    pub fn flags(&self) -> Flags {
        Flags(u8::from_le_bytes(self.field(PHASE_BYTE)))
    }

    #[inline(always)]
    pub fn id64(&self) -> u64 {
        (u64::from_le_bytes(self.field(6)) << 16) | u64::from(self.half_word(0))
    }

    #[inline(always)]
    pub fn status(&self) -> u8 {
        u8::from_le_bytes(self.field(2))
    }

    #[inline(always)]
    pub fn qp_number(&self) -> u16 {
        self.half_word(QP_NUMBER_BYTE)
    }

    /// All of the length, unless this is an RDMA write.
    #[inline(always)]
    pub fn short_length(&self) -> u16 {
        self.half_word(6)
    }

    #[inline(always)]
    pub fn length(&self) -> u32 {
        let low = u32::from(self.short_length());
        if self.flags().is_rdma_write() {
            rarely();
            return (u32::from(self.half_word(16)) << 16) | low;
        }
        low
    }

    #[inline(always)]
    pub fn source_ah(&self) -> u16 {
        self.half_word(8)
    }

    #[inline(always)]
    pub fn source_qp(&self) -> u16 {
        self.half_word(10)
    }

    /// In host order.
    #[inline(always)]
    pub fn immediate(&self) -> u32 {
        u32::from_le_bytes(self.field(12))
    }

    /// The device gives it only for an unknown sender.
    pub fn source_gid(&self) -> Option<[u8; 16]> {
        (self.source_ah() == UNKNOWN_AH).then(|| self.field(16))
    }
}

#[derive(Clone, Copy)]
pub struct Flags(pub u8);

impl Flags {
    /// An entry that names neither queue is treated as a receive.
    #[inline(always)]
    pub const fn is_send(self) -> bool {
        self.0 & QUEUE == SEND_QUEUE
    }

    /// Neither RDMA nor an immediate.
    #[inline(always)]
    pub fn is_bare_message(self) -> bool {
        self.0 & (OPERATION | HAS_IMMEDIATE) == 0
    }

    #[inline(always)]
    pub fn is_received_send(self) -> bool {
        self.0 & (QUEUE | OPERATION) == RECEIVE_QUEUE
    }

    #[inline(always)]
    pub fn names_receive_queue(self) -> bool {
        self.0 & QUEUE == RECEIVE_QUEUE
    }

    #[inline(always)]
    pub const fn is_rdma_write(self) -> bool {
        self.0 & OPERATION == (Operation::RdmaWrite as u8) << 4
    }

    #[inline(always)]
    pub fn has_immediate(self) -> bool {
        self.0 & HAS_IMMEDIATE != 0
    }

    #[inline(always)]
    pub fn is_unsolicited(self) -> bool {
        self.0 & UNSOLICITED != 0
    }
}

/// The CQ's doorbell: entries consumed in bits 0-15, events received in 29-30, and a request for an event in 31.
#[inline(always)]
pub fn doorbell(consumed: u16, events: u32, arm: bool) -> u32 {
    u32::from(consumed) | events | (u32::from(arm) << 31)
}

/// The doorbell's `events`, which start at 0, after one more.
pub fn one_more_event(events: u32) -> u32 {
    events.wrapping_add(1 << 29) & (0b11 << 29)
}
