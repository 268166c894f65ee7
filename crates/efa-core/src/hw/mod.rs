// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Memory that the device reads or writes, and the barriers around it.
//!
//! No reference or slice is ever formed over device memory, and the send ring and the doorbells are never read. Each
//! ring masks a position where it uses it, so no sequence of calls can reach outside its memory.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod completion_ring;
mod counter;
mod memory;
mod receive_ring;
mod send_ring;
#[cfg(not(target_arch = "aarch64"))]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use aarch64 as arch;
pub(crate) use completion_ring::{CompletionRing, Front};
pub use completion_ring::{CompletionRings, Entry};
pub use counter::CounterWord;
pub use memory::{DeviceMemory, Doorbell, InDmabuf, Readable, Release, Writable};
pub use receive_ring::ReceiveRing;
pub use send_ring::SendRing;
#[cfg(not(target_arch = "aarch64"))]
use x86_64 as arch;
