// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a part of the benchmark is.

use anyhow::Result;

use super::{Bench, Report};

/// A part of the benchmark that can run alone.
pub struct Section {
    /// The word that asks for it on the command line.
    pub name: &'static str,
    /// Its line in `--help`.
    pub title: &'static str,
    /// Measures the cases that the filters select.
    pub measure: fn(&Bench) -> Result<Report>,
}
