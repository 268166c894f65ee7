// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The userspace driver of the Elastic Fabric Adapter, as a libibverbs provider.
//!
//! | Module | | Job |
//! |---|---|---|
//! | [`entry`] | unsafe | Every function that C calls: decode, one call, encode |
//! | [`verbs`] | safe | The objects and their rules |
//! | [`ibverbs`] | unsafe | The safe interface of libibverbs, whichever release it is |
//! | [`loader`] | unsafe | Finds libibverbs at load time, or stands aside for the stock provider |
//! | [`os`] | unsafe | Mappings, thread cancellation, tracepoints and the log's file |
//! | [`error`] | safe | An errno with its explanation |
//! | [`sys`] | | C declarations |
//!
//! A module uses only those below it, and [`efa_core`], which is the data path. `docs/design.md` gives the reasons.

#![cfg_attr(not(test), no_std)]
// A panic would abort somebody else's process, so no input may cause one.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]

#[cfg(not(target_os = "linux"))]
compile_error!("libefa is a provider for Linux's libibverbs");

extern crate alloc;

mod entry;
#[forbid(unsafe_code)]
mod error;
mod ibverbs;
mod loader;
mod os;
#[cfg(not(test))]
mod runtime;
mod sys;
#[cfg(test)]
mod test_log;
#[forbid(unsafe_code)]
mod verbs;
