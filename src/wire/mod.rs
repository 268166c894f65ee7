//! The device's formats, as values. Everything is little-endian.

pub mod cqe;
pub mod receive;
#[cfg(test)]
mod tests;
pub mod wqe;

pub use efa_abi::status;

/// A memory key has 24 bits in a descriptor; the rest of its word is reserved or flags.
const LKEY_MASK: u32 = 0x00ff_ffff;
