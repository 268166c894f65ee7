// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Gathers facts, from sysfs, from the libraries and from traffic on the devices. Nothing here says what they mean.

mod child;
pub mod compare;
pub mod device;
pub mod fleet;
pub mod host;
pub mod libraries;
pub mod library_file;
mod maps;
pub mod memlock;
pub mod peer;
pub mod process;
pub mod selftest;
mod stat;
pub mod sysfs;
mod transfer;
pub mod worker;
