//! `cargo xtask test`: every check, as a list of named steps.

use std::time::Instant;
use std::{env, fs};

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use testbed::{CommandExt, RdmaCore, SKIP_LOG_VARIABLE, artefacts, cargo, or_skip};

use crate::{bench, lint, oldest_rust, subject};

/// A step's name, its line in `--help`, and its work.
struct Step(&'static str, &'static str, fn() -> Result<()>);

/// In the order in which they run. The release build is up to date before the first.
#[rustfmt::skip]
const STEPS: &[Step] = &[
    Step("fmt", "rustfmt", lint::rustfmt),
    Step("check", "cargo check of what users build", lint::check),
    Step("clippy", "clippy on all targets, warnings denied", lint::clippy),
    Step("shellcheck", "shellcheck on every script", lint::shellcheck),
    Step("unit", "The provider's unit and property tests", unit),
    Step("sim", "efa-sim, under the C provider", || subject::test("sim", &[])),
    Step("bench", "The benchmark, on a few cases of each section", || cargo_test(&["--package=xtask", "--bin=xtask", "bench::"])),
    Step("differential", "Seeded call sequences, compared with the C provider", || differential("differential")),
    Step("failures", "Each command, mapping and allocation failed in turn", || differential("failures")),
    Step("lies", "Arbitrary completions, absurd replies and every inlen", || differential("lies")),
    Step("threads", "Many threads on shared queues, and flat memory", || differential("threads")),
    Step("ordering", "Loads, stores and barriers of the x86-64 build", || differential("ordering")),
    Step("ordering-aarch64", "The same of the aarch64 build, under qemu-user", || differential("ordering-aarch64")),
    Step("packaging", "The header, the manual pages and the CMake install", || subject::test("packaging", &[])),
    Step("instructions", "Instruction counts against their baseline", bench::guard::check),
    Step("conformance", "The C cases on both providers", conformance),
    Step("programs", "Stock programs and the example, on both providers", || subject::test("programs", &[])),
    Step("applications", "perftest, libfabric, UCX, MPI and pyverbs, on both providers", || subject::test("applications", &[])),
    Step("library", "Exports, size, and the refusal of unknown layouts", || subject::test("loading", &[])),
    Step("releases", "The C cases on each release of libibverbs", || subject::test("conformance-releases", &[])),
    Step("diagnostics", "The provider's logs and tracepoints", || subject::test("diagnostics", &[])),
    Step("doctor", "efa-doctor, on each fault that it diagnoses", doctor),
    Step("oldest-rust", "The library built with Rust 1.85 and no libibverbs; its clippy", oldest_rust::check),
    Step("aarch64", "Unit tests, C cases and a ping-pong under qemu-user", aarch64),
    Step("set-up", "These commands on a machine without conda", || cargo_test(&["--package=xtask", "--test=without_conda"])),
];

#[derive(clap::Args)]
pub struct Args {
    /// The steps to run [default: all]
    #[arg(value_name = "STEP", value_parser = step_names())]
    steps: Vec<String>,
}

fn step_names() -> PossibleValuesParser {
    PossibleValuesParser::new(STEPS.iter().map(|Step(name, help, _)| PossibleValue::new(name).help(help)))
}

/// Runs `cargo test` with `arguments`.
pub fn cargo_test(arguments: &[&str]) -> Result<()> {
    cargo().args(["test", "--locked", "--quiet"]).args(arguments).run()
}

fn unit() -> Result<()> {
    // The tests never call libibverbs, but Cargo links them as it links the library.
    RdmaCore::system()?;
    cargo_test(&["--package=libefa"])
}

fn differential(check: &str) -> Result<()> {
    subject::command("differential").args(["--check", check]).run()
}

fn conformance() -> Result<()> {
    subject::test("conformance", &[])?;
    subject::test("conformance-docs", &[])
}

fn doctor() -> Result<()> {
    cargo_test(&["--package=efa-doctor"])?;
    subject::test("doctor", &[])
}

fn aarch64() -> Result<()> {
    testbed::aarch64::cargo("test")?
        .args(["--quiet", "--package=libefa", "--lib"])
        // Emulation is slow, and the native run has tried the full number.
        .env("PROPTEST_CASES", "16")
        .run()?;
    subject::test("conformance-aarch64", &[])
}

pub fn run(args: &Args) -> Result<()> {
    let start = Instant::now();
    artefacts::build()?;
    let mut summary = vec![summary_line("build", "ok", start)];

    let skip_log = tempfile::NamedTempFile::new()?;
    // SAFETY: this program has started no thread that could be reading the environment.
    unsafe { env::set_var(SKIP_LOG_VARIABLE, skip_log.path()) };

    let mut failed = Vec::new();
    for &Step(name, help, work) in STEPS {
        if !args.steps.is_empty() && !args.steps.iter().any(|step| step == name) {
            continue;
        }
        eprintln!("\n== {name}: {help}");
        let step_start = Instant::now();
        let outcome = match or_skip(name, work()) {
            Ok(Some(())) => "ok",
            Ok(None) => "skipped",
            Err(error) => {
                eprintln!("error: {error:#}");
                failed.push(name);
                "FAILED"
            }
        };
        summary.push(summary_line(name, outcome, step_start));
    }

    summary.push(summary_line("total", if failed.is_empty() { "ok" } else { "FAILED" }, start));
    eprintln!("\n{}", summary.join("\n"));
    eprint!("{}", fs::read_to_string(skip_log)?);
    ensure!(failed.is_empty(), "to repeat what failed: cargo xtask test {}", failed.join(" "));
    Ok(())
}

fn summary_line(name: &str, outcome: &str, start: Instant) -> String {
    format!("{name:<16} {outcome:<8} {:>6.1} s", start.elapsed().as_secs_f64())
}
