// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The completion queue entry (CQE), and the CQ's doorbell.
//!
//! ```
//! # use efa_core::wire::cqe::Cqe;
//! let mut bytes = [0; 32];
//! // Request 9 of QP 17 has received 100 bytes.
//! bytes[..8].copy_from_slice(&[9, 0, 0, 0b101, 17, 0, 100, 0]);
//! let cqe = Cqe(bytes);
//! assert_eq!((cqe.flags().is_send(), cqe.qp_number(), cqe.length()), (false, 17, 100));
//! ```

use super::field::{Field, fields};
use super::wqe::Operation;

/// The size of an entry.
pub const CQE_BYTES: u32 = 32;
/// The byte of an entry whose lowest bit is the phase bit.
pub(crate) const PHASE_BYTE: usize = FLAGS.offset;

// The fields of `efa_io_rx_cdesc_ex`. The first four are `efa_io_cdesc_common`, with which a send's entry starts too.
fields! {
    /// Bits 0-15 of the request id.
    ID: u16 = 0,
    STATUS: u8 = 2,
    FLAGS: u8 = 3,
    QP_NUMBER: u16 = 4,
    /// Bits 0-15 of the length.
    LENGTH: u16 = 6,
    SOURCE_AH: u16 = 8,
    SOURCE_QP: u16 = 10,
    IMMEDIATE: u32 = 12,
    /// The sender's address, if `SOURCE_AH` is `UNKNOWN_AH`.
    SOURCE_GID: u128 = 16,
}
/// An RDMA write has bits 16-31 of its length in place of the GID.
const LENGTH_HIGH: Field<u16> = Field::at(SOURCE_GID.offset);
/// A send's `efa_io_tx_cdesc` has bits 16-63 of its request id in the first six of these bytes.
const ID_HIGH: Field<u64> = Field::at(QP_NUMBER.end());

// The bits of `FLAGS`, above the phase bit.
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cqe(pub [u8; CQE_BYTES as usize]);

impl Cqe {
    /// Gives the flags, which say what kind of entry this is.
    #[inline(always)]
    pub fn flags(&self) -> Flags {
        Flags(FLAGS.get(&self.0))
    }

    /// Gives a send's 64-bit request id, which is its `wr_id`.
    #[inline(always)]
    pub fn id64(&self) -> u64 {
        (ID_HIGH.get(&self.0) << 16) | u64::from(ID.get(&self.0))
    }

    /// Gives the device's status, which is 0 for success.
    #[inline(always)]
    pub fn status(&self) -> u8 {
        STATUS.get(&self.0)
    }

    /// Gives the number of the local QP.
    #[inline(always)]
    pub fn qp_number(&self) -> u16 {
        QP_NUMBER.get(&self.0)
    }

    /// Gives the length of a receive that is known not to be an RDMA write.
    #[inline(always)]
    pub fn short_length(&self) -> u16 {
        LENGTH.get(&self.0)
    }

    /// Gives the length of any receive.
    #[inline(always)]
    pub fn length(&self) -> u32 {
        let low = u32::from(self.short_length());
        if self.flags().is_rdma_write() { (u32::from(LENGTH_HIGH.get(&self.0)) << 16) | low } else { low }
    }

    /// Gives the receiver's AH number for the sender.
    #[inline(always)]
    pub fn source_ah(&self) -> u16 {
        SOURCE_AH.get(&self.0)
    }

    /// Gives the sender's QP number.
    #[inline(always)]
    pub fn source_qp(&self) -> u16 {
        SOURCE_QP.get(&self.0)
    }

    /// Gives the immediate data, in host order.
    #[inline(always)]
    pub fn immediate(&self) -> u32 {
        IMMEDIATE.get(&self.0)
    }

    /// Gives the sender's GID, which the device reports only if the receiver has no address handle for it.
    pub fn source_gid(&self) -> Option<[u8; 16]> {
        (self.source_ah() == UNKNOWN_AH).then(|| SOURCE_GID.get(&self.0).to_le_bytes())
    }
}

/// The first word of an entry, which has all that decides whose it is.
#[derive(Clone, Copy)]
pub(crate) struct Head(pub u64);

impl Head {
    /// Gives the 16-bit request id.
    #[inline(always)]
    pub fn id(self) -> u16 {
        ID.get(&self.0.to_le_bytes())
    }

    /// Gives the flags, which say what kind of entry this is.
    #[inline(always)]
    pub fn flags(self) -> Flags {
        Flags(FLAGS.get(&self.0.to_le_bytes()))
    }

    /// Tests one of the two bits of [`Flags::is_send`]. Comparing the [`Signature`] tests the other.
    #[inline(always)]
    pub fn may_be_send(self) -> bool {
        self.flags().0 & SEND_QUEUE != 0
    }

    /// Gives the number of the local QP.
    #[inline(always)]
    pub fn qp_number(self) -> u16 {
        QP_NUMBER.get(&self.0.to_le_bytes())
    }

    /// Keeps the bits that make up the signature.
    #[inline(always)]
    pub fn signature(self) -> Signature {
        Signature(self.0 & Signature::of(u16::MAX, u8::MAX, QUEUE | UNSOLICITED, u16::MAX).0)
    }
}

/// The bits of a [`Head`] that give its request id, status, queue and QP, and say whether it is unsolicited. One
/// comparison of signatures checks them all.
///
/// ```text
///  63       48 47       32 31 30  27 26 25 24 23    16 15           0
/// |     0     | QP number | U |  0  |queue| 0 | status | request id  |     U: unsolicited
/// ```
#[derive(Clone, Copy)]
pub(crate) struct Signature(pub u64);

impl Signature {
    /// A bit that no entry's signature has.
    pub const IMPOSSIBLE: u64 = 1 << 63;

    /// The bit by which an unsolicited entry's signature differs from a receive's, apart from the id.
    pub const UNSOLICITED: u64 = (UNSOLICITED as u64) << (FLAGS.offset * 8);

    /// Gives the signature of the entry that reports the success of the request with this id.
    pub fn of_success(qp_number: u16, send: bool, id: u16) -> Self {
        Self::of(id, 0, if send { SEND_QUEUE } else { RECEIVE_QUEUE }, qp_number)
    }

    #[inline(always)]
    fn of(id: u16, status: u8, flags: u8, qp_number: u16) -> Self {
        let mut head = [0; 8];
        ID.set(&mut head, id);
        STATUS.set(&mut head, status);
        FLAGS.set(&mut head, flags);
        QP_NUMBER.set(&mut head, qp_number);
        Self(u64::from_le_bytes(head))
    }
}

/// The byte of an entry that says what kind it is.
#[derive(Clone, Copy)]
pub struct Flags(pub u8);

impl Flags {
    /// Tells whether the entry is a send queue's. One that names neither queue is treated as a receive, as in C.
    #[inline(always)]
    pub const fn is_send(self) -> bool {
        self.0 & QUEUE == SEND_QUEUE
    }

    /// Tells whether the entry is for a message that has no immediate data and is not RDMA.
    #[inline(always)]
    pub fn is_bare_message(self) -> bool {
        self.0 & (OPERATION | HAS_IMMEDIATE) == 0
    }

    /// Tells whether the entry is a receive queue's.
    #[inline(always)]
    pub fn names_receive_queue(self) -> bool {
        self.0 & QUEUE == RECEIVE_QUEUE
    }

    /// Tells whether the entry is for an RDMA write, at either end.
    #[inline(always)]
    pub const fn is_rdma_write(self) -> bool {
        self.0 & OPERATION == (Operation::RdmaWrite as u8) << 4
    }

    /// Tells whether the entry has immediate data.
    #[inline(always)]
    pub fn has_immediate(self) -> bool {
        self.0 & HAS_IMMEDIATE != 0
    }

    /// Tells whether the entry is for an RDMA write with immediate data that took no receive request.
    #[inline(always)]
    pub fn is_unsolicited(self) -> bool {
        self.0 & UNSOLICITED != 0
    }
}

/// Gives the value for the CQ's doorbell (`EFA_IO_REGS_CQ_DB`): the entries consumed in bits 0-15, the events received in 29-30, and a
/// request for another event in 31.
#[inline(always)]
pub(crate) fn doorbell(consumed: u16, events: u32, arm: bool) -> u32 {
    u32::from(consumed) | events | (u32::from(arm) << 31)
}

/// Counts an event in the `events` argument of [`doorbell`], which starts at 0.
pub(crate) fn one_more_event(events: u32) -> u32 {
    events.wrapping_add(1 << 29) & (0b11 << 29)
}
