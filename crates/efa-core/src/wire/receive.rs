// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The receive descriptor: one buffer of a receive request.

use super::Buffer;

/// The size of a descriptor in the ring.
pub const DESCRIPTOR_BYTES: u32 = size_of::<Descriptor>() as u32;

const FIRST: u64 = 1 << 62;
const LAST: u64 = 1 << 63;

/// An `efa_io_rx_desc`, as the two words in which it is stored. The first is the address. The second has the request id
/// (2 bytes), the length (2), the key (3) and the flags.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Descriptor(pub [u64; 2]);

impl Descriptor {
    /// Describes `buffer`. One that is too long for the length field is offered in part, since no message is that long.
    #[inline(always)]
    pub fn new(buffer: &Buffer) -> Self {
        let length = buffer.length.min(u16::MAX.into());
        Self([buffer.addr, u64::from(length << 16) | (u64::from(buffer.key()) << 32)])
    }

    /// Marks the descriptor as its request's first, which is the one that carries the 16-bit `id`.
    #[inline(always)]
    pub fn first(self, id: u64) -> Self {
        self.with(FIRST | id)
    }

    /// Marks the descriptor as its request's last.
    #[inline(always)]
    pub fn last(self) -> Self {
        self.with(LAST)
    }

    #[inline(always)]
    fn with(self, bits: u64) -> Self {
        let [address, rest] = self.0;
        Self([address, rest | bits])
    }
}
