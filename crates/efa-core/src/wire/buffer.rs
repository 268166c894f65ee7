// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A range of registered memory, as a request names it.

/// One scatter/gather element. It has the layout of the verbs API's, so a list of those needs no copying.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    /// The address by which the device knows the first byte.
    pub addr: u64,
    /// The number of bytes.
    pub length: u32,
    /// The local key of the region that holds them.
    pub lkey: u32,
}

impl Buffer {
    /// Gives the 24 bits of `lkey` that a descriptor has room for. The rest of its word is reserved, or holds flags.
    #[inline(always)]
    pub(super) fn key(&self) -> u32 {
        self.lkey & 0x00ff_ffff
    }
}
