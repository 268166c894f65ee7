//! A model of the EFA kernel driver and NIC.
//!
//! A [`Machine`] is one host's worth of devices on one fabric. Programs reach its `kernel` half
//! through the requests in [`protocol`]; its `nic` half moves data in each [`Machine::poll`].

#![deny(unsafe_code)]

mod arena;
mod device;
pub mod fault;
pub mod identity;
mod kernel;
mod machine;
pub mod maps;
mod memory;
mod nic;
mod pool;
pub mod profile;
pub mod protocol;
pub mod report;

pub use machine::{Config, Machine};
pub use memory::Process;
pub use nic::{Activity, Status};
pub use rustix::io::{Errno, Result};
