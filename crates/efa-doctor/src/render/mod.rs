// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Writes each report as text for people. The JSON comes from the reports' own types.

mod compare;
mod fleet;
mod glossary;
mod host;
mod job;
mod peer;
mod process;
pub mod text;
