// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Work on many hosts at once, each of which has an agent. A host that fails is set aside, and holds up no other.

pub mod agents;
pub mod hosts;
pub mod job;
pub mod links;
pub mod survey;
