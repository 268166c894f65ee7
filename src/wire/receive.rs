//! The receive descriptor: one buffer of a receive request.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0-7 | address |
//! | 8-9 | request id |
//! | 10-11 | length |
//! | 12-15 | lkey in bits 0-23, first in bit 30, last in bit 31 |

use super::LKEY_MASK;
use crate::sys::verbs::ibv_sge;

pub const DESCRIPTOR_BYTES: u32 = 16;

const FIRST: u64 = 1 << 62;
const LAST: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub struct Descriptor([u64; 2]);

impl Descriptor {
    /// A buffer longer than the field can say is offered in part: no message is that long.
    #[inline(always)]
    pub fn new(buffer: &ibv_sge) -> Self {
        let length = buffer.length.min(u16::MAX.into());
        Self([buffer.addr, (u64::from(length) << 16) | (u64::from(buffer.lkey & LKEY_MASK) << 32)])
    }

    /// Only a request's first descriptor carries its id.
    #[inline(always)]
    pub fn first(self, id: u16) -> Self {
        self.with(FIRST | u64::from(id))
    }

    #[inline(always)]
    pub fn last(self) -> Self {
        self.with(LAST)
    }

    #[inline(always)]
    pub fn words(self) -> [u64; 2] {
        self.0
    }

    #[inline(always)]
    fn with(self, bits: u64) -> Self {
        let [address, rest] = self.0;
        Self([address, rest | bits])
    }
}
