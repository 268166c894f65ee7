//! Memory that the device reads or writes, and the barriers around it.
//!
//! No reference or slice is ever formed over device memory, and the send ring and the doorbells are never read.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "x86_64.rs")]
mod arch;
mod completion_ring;
mod counter;
#[cfg(test)]
pub mod fake;
mod mapping;
mod receive_ring;
mod send_ring;
pub mod tracepoint;

pub use completion_ring::{CompletionMemory, CompletionRing, Entry, Run};
pub use counter::CounterWord;
pub use mapping::{DeviceFile, Doorbell};
pub use receive_ring::ReceiveRing;
pub use send_ring::{SendRing, Slot};
