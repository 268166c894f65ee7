// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor compare`: the same work on the stock provider and on libefa-rs, and a study of the device.
//!
//! ```text
//!                 ┌── pipes ────────────> agent ──> libefa-run ──> worker
//! coordinator ────┤                                                  ↕ EFA
//!                 └── pipes or COMMAND ─> agent ──> libefa-run ──> worker
//! ```
//!
//! A process keeps its provider for life, so each turn of a provider gets a new pair of workers. The agents outlive
//! them, and so the user's command runs only once. Within an order, the workers keep in step over a [`link`] of their own.

pub mod agent;
mod cases;
pub mod coordinator;
mod ends;
mod exercise;
mod experiments;
pub mod facts;
mod link;
pub mod noise;
pub mod profile;
mod protocol;
mod sharing;
mod timing;
pub mod trouble;
pub mod worker;
