// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The objects of the verbs API, and their rules.
//!
//! Where a request breaks several rules, the order of the checks decides the errno, and it is the C provider's.

pub mod context;
pub mod counter;
pub mod cq;
pub mod cq_rules;
pub mod diagnostics;
pub mod domain;
pub mod limits;
pub mod memory;
pub mod poll;
pub mod post;
pub mod post_rules;
pub mod qp;
mod qp_rules;
pub mod qp_states;
pub mod refusals;
pub mod session;
pub mod sizing;
pub mod trace;
pub mod work_completion;
