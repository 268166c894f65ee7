// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Says what the gathered facts mean, and what to do about them. Nothing here reads a file or uses a device.

mod advice;
mod blame;
pub mod compare;
mod failure;
pub mod finding;
pub mod fleet;
pub mod host;
mod hw_counters;
pub mod inspect;
pub mod job;
mod libraries;
mod link;
mod memlock;
pub mod peer;
pub mod process;
mod ranks;
pub mod status;
