// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The data path of the Elastic Fabric Adapter. It knows nothing of libibverbs or the kernel: its user creates the
//! device's queues, and hands over their memory.
//!
//! | Module | Job |
//! |---|---|
//! | [`queue`] | Posting and polling: credit, request ids, and QPs that come and go |
//! | [`hw`] | Rings, doorbells and barriers |
//! | [`wire`] | The device's formats, as values |
//! | [`mem`] | The lock, and containers whose allocation can fail |
//!
//! Each module uses only those below it. [`queue`] has an example of a whole request.
//!
//! No safe function here can cause undefined behaviour or panic, whatever the device writes. Posting and polling
//! neither allocate nor free.

#![cfg_attr(not(test), no_std)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]

#[cfg(not(all(
    target_endian = "little",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("EFA exists on x86-64 and aarch64 only, and the barriers in `hw` are written for each");

extern crate alloc;

mod error;
pub mod hw;
pub mod mem;
pub mod queue;
#[forbid(unsafe_code)]
pub mod wire;

pub use error::{Error, Result};

/// Tells the optimiser that the enclosing branch is rare.
#[cold]
#[inline]
pub fn rarely() {}

/// Property tests draw the same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(0xefa), ..config },
        RngSeed::Fixed(_) => config,
    }
}
