// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `cargo xtask test`: every check, as a list of named steps.

use std::num::NonZeroUsize;
use std::thread;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser};
use testbed::{CommandExt, cargo, or_skip};

use crate::runner::{self, Planned, Turn};
use crate::{bench, lint, oldest_rust, subject};

/// A step's name, its line in `--help`, and its work.
struct Step(&'static str, &'static str, fn() -> Result<()>);

/// The steps start in this order, once the release build is up to date. Long ones come early, so that no processor is
/// idle at the end.
#[rustfmt::skip]
const STEPS: &[Step] = &[
    Step("fmt", "rustfmt", lint::rustfmt),
    Step("crates", "efa-sim shares no code with the provider, and `cargo test` covers every product", lint::crates),
    Step("clippy", "clippy on all targets, warnings denied", lint::clippy),
    Step("unit", "Plain `cargo test`: the unit tests and doctests of every product", || cargo_test(&[])),
    Step("packaging", "The header, the manual pages, CMake, the portable packages and the pytest plugin", || subject::test("packaging", &[])),
    Step("vm", "Cases, programs and the stand-in's answers on Linux's own driver", || subject::test("vm", &[])),
    Step("aarch64", "Unit tests, C cases and a ping-pong under qemu-user", aarch64),
    Step("releases", "The C cases on each release of libibverbs", || subject::test("conformance-releases", &[])),
    Step("loading", "Exports, loading, standing aside and NIXL", || subject::test("loading", &[])),
    Step("sim", "efa-sim, under the C provider", || subject::test("sim", &[])),
    Step("doctor", "efa-doctor, on each fault that it diagnoses", doctor),
    Step("interleavings", "Calls stopped at each instruction while another runs", || subject::test("interleavings", &[])),
    Step("differential", "Seeded call sequences, compared with the C provider", || subject::test("differential", &[])),
    Step("process", "What the provider does to its process, beside the C provider", || subject::test("process", &[])),
    Step("bench", "The benchmark, on a few cases of each section", || cargo_test(&["--package=xtask", "--bin=xtask", "bench::"])),
    Step("instructions", "Instruction counts against their baseline", bench::guard::check),
    Step("rust", "efa-rs, on each way to the device and on both providers", || subject::test("rust", &[])),
    Step("diagnostics", "The provider's logs and tracepoints", || subject::test("diagnostics", &[])),
    Step("oldest-rust", "The library built with Rust 1.85 and no libibverbs", oldest_rust::check),
    Step("conformance", "The C cases on both providers", conformance),
    Step("set-up", "These commands, on a machine without conda or root", set_up),
    Step("programs", "Stock programs and the example, on both providers", || subject::test("programs", &[])),
    Step("failures", "Each command, mapping and allocation failed in turn", || subject::test("robustness", &["failures"])),
    Step("lies", "Arbitrary completions and absurd replies", || subject::test("robustness", &["lies"])),
    Step("threads", "Many threads on shared queues, and flat memory", || subject::test("robustness", &["threads"])),
    Step("ordering", "Loads, stores and barriers of the x86-64 build", || subject::test("ordering", &["x86_64"])),
    Step("ordering-aarch64", "The same of the aarch64 build, under qemu-user", || subject::test("ordering", &["aarch64"])),
    Step("python", "ruff on all Python, and mypy on the wheel's", lint::python),
    Step("shellcheck", "shellcheck on every script", lint::shellcheck),
    Step("actionlint", "actionlint on the GitHub workflow", lint::actionlint),
    Step("applications", "perftest, libfabric, UCX, MPI, NIXL, Mooncake and pyverbs, on both providers", || subject::test("applications", &[])),
    Step("loom", "The provider's shared memory under the loom model checker", loom),
    Step("oldest-clippy", "Rust 1.85's clippy on all targets", lint::oldest_clippy),
];

/// These steps run last, one at a time. Their programs spin, so each needs a processor of its own.
const ALONE: &[&str] = &["applications"];
/// These steps have no time limit and share no output folder, so they can live on what those of `ALONE` leave idle.
const BACKGROUND: &[&str] = &["loom", "oldest-clippy"];

/// The arguments of `cargo xtask test`.
#[derive(clap::Args)]
pub struct Args {
    /// The steps to run [default: all]
    #[arg(value_name = "STEP", value_parser = step_names())]
    steps: Vec<String>,

    /// How many steps to run at once [default: one more than the CPUs, up to 5]
    #[arg(long, short)]
    jobs: Option<NonZeroUsize>,
}

fn step_names() -> PossibleValuesParser {
    PossibleValuesParser::new(STEPS.iter().map(|Step(name, help, _)| PossibleValue::new(name).help(help)))
}

/// Runs `cargo test` with `arguments`.
pub fn cargo_test(arguments: &[&str]) -> Result<()> {
    cargo().args(["test", "--locked", "--quiet"]).args(arguments).run()
}

/// The flag changes every crate, so this build has a folder of its own. It is the only one that sees the models, so it
/// also denies their warnings.
fn loom() -> Result<()> {
    let cargo = |subcommand| {
        let mut cargo = cargo();
        cargo.args([subcommand, "--locked", "--quiet", "--package=efa-core", "--lib", "--profile=test"]);
        // No property test runs here, so optimising its crate would only cost time.
        cargo.arg("--config=profile.dev.package.proptest.opt-level=0");
        cargo.env("RUSTFLAGS", "--cfg loom").env("CARGO_TARGET_DIR", testbed::artefacts::target_dir().join("loom"));
        cargo
    };
    cargo("test").arg("interleavings").run()?;
    cargo("clippy").args(["--", "-D", "warnings"]).run()
}

/// Most of these tests wait for a timeout, so more of them run at once than there are processors.
fn doctor() -> Result<()> {
    let threads = thread::available_parallelism().map_or(1, usize::from) + 4;
    subject::command("doctor").args(["--quiet", &format!("--test-threads={threads}")]).run()
}

fn conformance() -> Result<()> {
    subject::test("conformance", &[])?;
    subject::test("conformance-docs", &[])
}

fn set_up() -> Result<()> {
    // These tests run the xtask program. As in `.cargo/config.toml`, unwinding lets it use the crates that are built.
    cargo_test(&["--package=testbed", "--package=xtask", "--config=profile.dev.panic='unwind'", "--", "--skip=bench::"])
}

fn aarch64() -> Result<()> {
    testbed::aarch64::cargo("test")?
        .args(["--quiet", "--package=libefa", "--package=efa-core", "--lib"])
        // Emulation is slow, and the native run has tried the full number.
        .env("PROPTEST_CASES", "16")
        .run()?;
    subject::test("conformance-aarch64", &[])
}

/// Runs the chosen steps.
pub fn run(args: &Args) -> Result<()> {
    let chosen = STEPS.iter().filter(|step| args.steps.is_empty() || args.steps.iter().any(|name| name == step.0));
    let turn = |name| match name {
        _ if ALONE.contains(&name) => Turn::Alone,
        _ if BACKGROUND.contains(&name) => Turn::Background,
        _ => Turn::Together,
    };
    let plan = chosen.map(|&Step(name, help, _)| Planned { name, help, turn: turn(name) });
    // The extra job has the processor while another waits for a download, a lock or a guest.
    let default_jobs = || thread::available_parallelism().map_or(1, |cpus| cpus.get().min(4) + 1);
    runner::run(&plan.collect::<Vec<_>>(), args.jobs.map_or_else(default_jobs, usize::from))
}

/// Does the work of one step in this process.
pub fn run_step(name: &str) -> Result<()> {
    let Step(_, _, work) = STEPS.iter().find(|step| step.0 == name).context("no such step")?;
    or_skip(name, work()).map(drop)
}
