// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The parts of the benchmark.

mod device;
mod instructions;
mod libfabric;
mod listing;
mod sharing;
mod time;

use anyhow::Result;

use super::{Bench, Report};

/// A part of the benchmark that can run alone.
pub struct Section {
    /// The word that asks for it on the command line.
    pub name: &'static str,
    /// Its line in `--help`.
    pub title: &'static str,
    /// What it measures and how, in Markdown. This stands above its tables in the docs.
    pub method: &'static str,
    /// Measures the cases that the filters select.
    pub measure: fn(&Bench) -> Result<Report>,
}

/// The sections that run by default, in the order of the docs.
pub const SECTIONS: &[Section] = &[
    time::TIME,
    instructions::INSTRUCTIONS,
    libfabric::LIBFABRIC,
    time::COLD,
    sharing::SUB_CQS,
    sharing::THREADS,
    sharing::SCALING,
    device::DEVICE,
];

/// The sections that run only when they are named, and that the docs leave out.
pub const ON_REQUEST: &[Section] = &[listing::LISTING];
