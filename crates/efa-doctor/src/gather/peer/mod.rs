// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor peer`: traffic between each NIC of this host and each NIC of another.
//!
//! ```text
//!                 ┌── pipes ──> local agent ──> this host's NICs
//! coordinator ────┤                                  ↕ EFA
//!                 └── COMMAND ─> remote agent ─> the other host's NICs
//! ```
//!
//! Both agents are `efa-doctor agent`, and do one small step for each request. The coordinator uses no device, so it
//! outlives whatever happens to them.

pub mod agent;
pub(super) mod connection;
pub mod coordinator;
pub mod facts;
pub(super) mod interrupt;
mod measure;
mod probe;
pub(super) mod protocol;
