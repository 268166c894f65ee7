// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The commands of the uverbs core and the EFA driver: everything that a program reaches by ioctl.
//!
//! `ioctl` finds a command in the table in `commands`, and `call` fetches its attributes. The
//! handlers, one file for each kind of object, work on a `command::Command`.

mod abi;
mod call;
mod command;
pub mod commands;
mod counter;
mod cq;
mod domain;
mod ioctl;
mod qp;
mod query;

pub use ioctl::Ioctl;
