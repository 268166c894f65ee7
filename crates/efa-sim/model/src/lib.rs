// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A model of EFA NICs, and of the fabric between them.
//!
//! ```text
//! front ends   the stand-in kernel          the PCI function
//!                        \                     /
//! device       admin commands, rings, counters and faults
//! fabric       hosts, addresses and links
//! ```
//!
//! A [`Cluster`] holds both layers. A front end plays the driver: it makes objects with the commands
//! in [`admin`], lends the device memory through [`memory::Memory`], and calls [`Cluster::poll`] to
//! move data. Nothing here knows of uverbs or of processes.

#![forbid(unsafe_code)]
pub mod admin;
mod allowance;
mod cluster;
mod config;
mod device;
pub mod fabric;
pub mod fault;
mod hazard;
mod injector;
mod log;
pub mod memory;
mod owner;
pub mod profile;
pub mod report;
mod status;
pub mod table;

pub use allowance::Allowance;
pub use cluster::{Cluster, Doorbell};
pub use config::Config;
pub use device::nic::Health;
pub use device::pass::{Activity, Hurry};
pub use device::reader::tally;
pub use hazard::Hazard;
pub use log::Event;
pub use owner::Owner;
pub use rustix::io::Errno;
pub use status::Status;
