// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The device's formats, as values. Everything is little-endian.
//!
//! Their specification is `efa_io_defs.h` and `efa_io_regs_defs.h`, in `providers/efa` of rdma-core. Each type here names
//! the struct that it stands for.

mod buffer;
pub mod cqe;
mod field;
pub(crate) mod receive;
#[cfg(test)]
mod tests;
pub mod wqe;

pub use buffer::Buffer;
pub use receive::DESCRIPTOR_BYTES;
