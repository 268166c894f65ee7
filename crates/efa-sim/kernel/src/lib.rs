// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A stand-in for Linux's uverbs core and EFA driver: the front end of the device model that
//! ordinary processes use.
//!
//! The preloaded library turns a program's system calls into the requests in [`protocol`]. A
//! [`Kernel`] answers them, with admin commands to the model's NICs.

#![deny(unsafe_code)]
mod arena;
mod channel;
mod context;
mod driver;
pub mod identity;
mod kernel;
pub mod maps;
mod netlink;
mod pins;
mod privilege;
mod process;
pub mod protocol;
mod uverbs;

pub use kernel::Kernel;
pub use process::Process;
pub use rustix::io::{Errno, Result};
pub use uverbs::commands::names as command_names;
