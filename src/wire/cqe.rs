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

pub const CQE_BYTES: u32 = 32;
pub const PHASE_BYTE: usize = 3;

const QUEUE: u8 = 0b11 << 1;
const SEND_QUEUE: u8 = 1 << 1;
const RECEIVE_QUEUE: u8 = 2 << 1;
const HAS_IMMEDIATE: u8 = 1 << 3;
const OPERATION: u8 = 0b111 << 4;
const UNSOLICITED: u8 = 1 << 7;

/// The AH number of a sender for which the receiver has no address handle.
const UNKNOWN_AH: u16 = 0xffff;

/// The first half of an entry. Any bits are possible.
#[derive(Clone, Copy)]
pub struct Cqe(pub [u64; 2]);

/// The second half of an entry.
#[derive(Clone, Copy)]
pub struct CqeTail(pub [u64; 2]);

/// The bits of an entry that say whose it is and whether it is plain: a success that answers a request.
#[derive(Clone, Copy)]
pub struct Signature(pub u32);

impl Signature {
    /// The phase's place, which is always clear.
    pub const SPARE_BIT: u32 = 1 << 8;
    const BITS: u32 = u32::from_le_bytes([0xff, QUEUE | UNSOLICITED, 0xff, 0xff]);

    pub fn of_plain_entries(qp_number: u16, send: bool) -> Self {
        let [low, high] = qp_number.to_le_bytes();
        Self(u32::from_le_bytes([0, if send { SEND_QUEUE } else { RECEIVE_QUEUE }, low, high]))
    }

    #[inline(always)]
    pub fn qp_number(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// For a plain entry.
    #[inline(always)]
    pub fn is_send(self) -> bool {
        self.0 & (u32::from(SEND_QUEUE) << 8) != 0
    }
}

impl Cqe {
    #[inline(always)]
    pub fn signature(self) -> Signature {
        Signature(self.field(2) as u32 & Signature::BITS)
    }

    #[inline(always)]
    fn field(self, byte: usize) -> u64 {
        let [low, high] = self.0;
        (if byte < 8 { low } else { high }) >> (byte % 8 * 8)
    }

    #[inline(always)]
    fn flags(self) -> u8 {
        self.field(PHASE_BYTE) as u8
    }

    #[inline(always)]
    pub fn id(self) -> u16 {
        self.field(0) as u16
    }

    #[inline(always)]
    pub fn wide_id(self) -> u64 {
        let [low, high] = self.0;
        let upper = (low >> 48) | (high << 16);
        (upper << 16) | u64::from(self.id())
    }

    #[inline(always)]
    pub fn status(self) -> u8 {
        self.field(2) as u8
    }

    #[inline(always)]
    pub fn qp_number(self) -> u16 {
        self.field(4) as u16
    }

    /// An entry that names neither queue is treated as a receive.
    #[inline(always)]
    pub fn is_send(self) -> bool {
        self.flags() & QUEUE == SEND_QUEUE
    }

    #[inline(always)]
    pub fn names_receive_queue(self) -> bool {
        self.flags() & QUEUE == RECEIVE_QUEUE
    }

    #[inline(always)]
    pub fn is_rdma_write(self) -> bool {
        self.flags() & OPERATION == (Operation::RdmaWrite as u8) << 4
    }

    #[inline(always)]
    pub fn has_immediate(self) -> bool {
        self.flags() & HAS_IMMEDIATE != 0
    }

    #[inline(always)]
    pub fn is_unsolicited(self) -> bool {
        self.flags() & UNSOLICITED != 0
    }

    #[inline(always)]
    pub fn length(self, tail: impl FnOnce() -> CqeTail) -> u32 {
        let low = u32::from(self.field(6) as u16);
        if self.is_rdma_write() {
            let CqeTail([high, _]) = tail();
            return ((high as u32) << 16) | low;
        }
        low
    }

    #[inline(always)]
    pub fn source_ah(self) -> u16 {
        self.field(8) as u16
    }

    #[inline(always)]
    pub fn source_qp(self) -> u16 {
        self.field(10) as u16
    }

    /// In host order.
    #[inline(always)]
    pub fn immediate(self) -> u32 {
        self.field(12) as u32
    }

    /// The device gives it only for an unknown sender.
    pub fn source_gid(self, CqeTail([low, high]): CqeTail) -> Option<[u8; 16]> {
        (self.source_ah() == UNKNOWN_AH).then(|| ((u128::from(high) << 64) | u128::from(low)).to_le_bytes())
    }
}

/// The CQ's doorbell: entries consumed in bits 0-15, events received in 29-30, and a request for an event in 31.
#[inline(always)]
pub fn doorbell(consumed: u16, events: u8, arm: bool) -> u32 {
    u32::from(consumed) | (u32::from(events & 0b11) << 29) | (u32::from(arm) << 31)
}
