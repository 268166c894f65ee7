// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The device's formats, as values. Everything is little-endian.

pub mod cqe;
mod field;
pub mod receive;
#[cfg(test)]
mod tests;
pub mod wqe;

pub use efa_abi::status;

/// A memory key has 24 bits in a descriptor. The rest of its word is reserved, or holds flags.
const LKEY_MASK: u32 = 0x00ff_ffff;
