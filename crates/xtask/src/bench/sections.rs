// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The parts of the benchmark.
//!
//! A new section is a file here with a [`Section`], a line in [`SECTIONS`], a line in `tests.rs` and a row in
//! `docs/performance.md`. `device.rs` shows one that runs a program of its own, and `cold.rs` ones that time cases.

mod cold;
mod device;
mod doctor;
mod efa_rs;
mod instructions;
mod libfabric;
mod listing;
mod sharing;
mod start_up;
mod time;

use super::section::Section;

/// The sections that run by default, in the order of the summary.
pub const SECTIONS: &[Section] = &[
    time::TIME,
    efa_rs::EFA_RS,
    cold::COLD,
    cold::FIRST,
    cold::EVICTED,
    sharing::SHARED_CQ,
    sharing::THREADS,
    libfabric::TIME,
    libfabric::INSTRUCTIONS,
    device::DEVICE,
    start_up::START_UP,
    doctor::DOCTOR,
];

/// The tools for tuning, which run only when they are named.
pub const ON_REQUEST: &[Section] = &[instructions::INSTRUCTIONS, listing::LISTING];
