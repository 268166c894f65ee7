//! The receive descriptor: one buffer of a receive request.

use static_assertions::const_assert_eq;

use super::LKEY_MASK;
use crate::sys::verbs::ibv_sge;

pub const DESCRIPTOR_BYTES: u32 = size_of::<Descriptor>() as u32;
const_assert_eq!(DESCRIPTOR_BYTES, 16);

const FIRST: u32 = 1 << 30;
const LAST: u32 = 1 << 31;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Descriptor {
    pub address: u64,
    pub id: u16,
    pub length: u16,
    pub key_and_flags: u32,
}

impl Descriptor {
    /// A buffer longer than the field can say is offered in part: no message is that long.
    #[inline(always)]
    pub fn new(buffer: &ibv_sge) -> Self {
        let length = buffer.length.try_into().unwrap_or(u16::MAX);
        Self { address: buffer.addr, id: 0, length, key_and_flags: buffer.lkey & LKEY_MASK }
    }

    /// Only a request's first descriptor carries its id.
    #[inline(always)]
    pub fn first(self, id: u16) -> Self {
        Self { id, key_and_flags: self.key_and_flags | FIRST, ..self }
    }

    #[inline(always)]
    pub fn last(self) -> Self {
        Self { key_and_flags: self.key_and_flags | LAST, ..self }
    }
}
