// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Reads live processes from outside, without stopping them.
//!
//! [`look`] reads one process at one moment, [`signs`] says what waits in it, and [`watch`] looks again until each
//! wait has ended or has lasted. A process is not trusted, and changes while it is read. So every length and count
//! from it is bounded, every list is checked for circles, and each look has a time limit.

pub mod activity;
pub mod facts;
mod holders;
mod libfabric;
mod libraries;
mod look;
mod memory;
pub mod observation;
pub mod rank;
mod records;
pub mod ring;
pub mod signs;
pub mod watch;
