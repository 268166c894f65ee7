// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The userspace driver of the Elastic Fabric Adapter, as a libibverbs provider.
//!
//! | Module | | Job |
//! |---|---|---|
//! | [`entry`] | unsafe | Every function that C calls: decode, one call, encode |
//! | [`verbs`] | safe | The objects and their rules |
//! | [`queue`] | safe | The data path; knows nothing of libibverbs |
//! | [`wire`] | safe | The device's formats, as values |
//! | [`ibverbs`] | unsafe | The safe interface of libibverbs, whichever release it is |
//! | [`loader`] | unsafe | Finds libibverbs at load time, or stands aside for the stock provider |
//! | [`hw`] | unsafe | Device memory and barriers |
//! | [`mem`] | unsafe | Locks and containers |
//! | [`os`] | unsafe | Thread cancellation and the log's file |
//! | [`sys`] | | C declarations |
//!
//! A module uses only those below it. `docs/design.md` gives the reasons. On the control path, `#[inline(never)]` is
//! there to keep the library small.

#![cfg_attr(not(test), no_std)]
// A panic would abort somebody else's process, so no input may cause one.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing))]

#[cfg(not(all(
    target_os = "linux",
    target_endian = "little",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!(
    "libefa supports Linux on x86-64 and aarch64 only: EFA exists nowhere else, and the barriers in src/hw are per architecture"
);

extern crate alloc;

mod entry;
#[forbid(unsafe_code)]
mod error;
mod hw;
mod ibverbs;
mod loader;
mod mem;
mod os;
#[forbid(unsafe_code)]
mod queue;
#[cfg(not(test))]
mod runtime;
mod sys;
#[forbid(unsafe_code)]
mod verbs;
#[forbid(unsafe_code)]
mod wire;

/// Tells the optimiser that the enclosing branch is rare.
#[cold]
#[inline]
fn rarely() {}

/// Marks the slow form of an operation. It gives the fast form's results, so only this lets a test tell that common
/// traffic stays out of it.
#[inline(always)]
fn on_slow_path() {
    #[cfg(test)]
    entry::tests::SLOW_PATHS.set(entry::tests::SLOW_PATHS.get() + 1);
}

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
