// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor inspect`: reads a live process from outside, without stopping it.
//!
//! The process is not trusted, and changes while it is read. So every length and count from it is bounded, every list
//! is checked for circles, and each look has a time limit.

pub mod facts;
mod libraries;
pub mod look;
mod memory;
mod records;
pub mod ring;
