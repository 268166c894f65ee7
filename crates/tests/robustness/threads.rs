// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Many threads on shared queues, plain and under each checker, and memory over many cycles.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use testbed::shape::DATA_PATHS;
use testbed::{CProgram, CommandExt, Missing, RdmaCore, artefacts, cargo, debian};
use tests::Figures;

use crate::faults;
use crate::runner::Runner;

/// What watches the program and the provider.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Checker {
    Valgrind,
    Asan,
    Tsan,
}

/// Posts `requests` work requests from many threads, shared among the provider's four data paths.
pub fn stress(requests: u64, checker: Option<Checker>) -> Result<()> {
    let rdma = RdmaCore::latest()?;
    let time_limit = time_limit(requests, if checker.is_some() { 100 } else { 10_000 });
    run_threads(&runner(&rdma, program("threads"), checker, time_limit)?, requests)?;
    // A stray access on the heap, which has no guard pages, shows only here.
    if let Some(Checker::Asan | Checker::Valgrind) = checker {
        faults::tell_lies(&runner(&rdma, faults::lies_program()?, checker, time_limit)?, 2)?;
    }
    Ok(())
}

/// Creates and destroys `cycles` QPs with the CQ polled, and as many on each of two CQs that are never polled.
pub fn cycles(cycles: u64) -> Result<()> {
    let runner = runner(&RdmaCore::latest()?, program("cycles"), None, time_limit(cycles, 100))?;
    run_cycles(&runner, cycles)
}

/// The limit only has to end a hang, so `per_second` is far below any real rate.
fn time_limit(count: u64, per_second: u64) -> Duration {
    Duration::from_secs(300 + count / per_second)
}

fn program(name: &str) -> CProgram {
    CProgram::new(name).puppet().random().source(format!("crates/tests/robustness/c/{name}.c"))
}

fn run_threads(runner: &Runner, requests: u64) -> Result<()> {
    let share = requests.div_ceil(DATA_PATHS.len() as u64);
    let mut figures = Figures::default();
    for shape in DATA_PATHS {
        eprintln!("{share} requests on the device {}", shape.name);
        let arguments = [share, shape.sub_cqs.into()].map(|number| number.to_string());
        figures.run(runner.command(shape)?.args(arguments))?;
    }
    figures.print();
    Ok(())
}

/// Runs the three modes side by side.
fn run_cycles(runner: &Runner, cycles: u64) -> Result<()> {
    let mut children = Vec::new();
    for (shape, mode) in DATA_PATHS.into_iter().zip(["polled", "unpolled", "unpolled-single-threaded"]) {
        let mut command = runner.command(shape)?;
        command
            .args([cycles, shape.sub_cqs.into()].map(|number| number.to_string()))
            .arg(mode)
            // malloc counts the freed blocks in this cache as used.
            .env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        children.push((mode, command.spawn()?));
    }
    let mut failed = Vec::new();
    for (mode, mut child) in children {
        if !child.wait()?.success() {
            failed.push(mode);
        }
    }
    ensure!(failed.is_empty(), "the cycles failed with the CQ {failed:?}");
    Ok(())
}

fn runner(rdma: &RdmaCore, program: CProgram, checker: Option<Checker>, time_limit: Duration) -> Result<Runner> {
    let mut runner = match checker {
        None => Runner::new(rdma, &program)?,
        Some(Checker::Valgrind) => under_valgrind(Runner::new(rdma, &program)?)?,
        Some(Checker::Asan) => sanitized(rdma, program, "address", "asan")?,
        Some(Checker::Tsan) => sanitized(rdma, program, "thread", "tsan")?,
    };
    runner.time_limit = time_limit;
    Ok(runner)
}

fn under_valgrind(mut runner: Runner) -> Result<Runner> {
    debian::ensure_program("valgrind", "valgrind")?;
    // Without fair scheduling, a thread that spins on a lock can starve its holder.
    let words = "valgrind --quiet --error-exitcode=1 --fair-sched=yes --leak-check=full \
        --errors-for-leak-kinds=definite --show-leak-kinds=definite";
    runner.wrapper = words.split(' ').map(Into::into).collect();
    Ok(runner)
}

/// Builds the program and the provider with a sanitizer. Both use rustc's runtime for it.
fn sanitized(rdma: &RdmaCore, program: CProgram, sanitizer: &str, short: &str) -> Result<Runner> {
    let program = program
        .flag(format!("-fsanitize={sanitizer}"))
        .library("-fno-sanitize=all")
        .library("-Wl,--whole-archive")
        .library(sanitizer_runtime(short)?)
        .library("-Wl,--no-whole-archive")
        .library("-rdynamic")
        .library("-lm");
    let mut runner = Runner::new(rdma, &program)?;
    runner.provider = Some(build_sanitized_provider(sanitizer, short)?);
    Ok(runner)
}

fn ask_rustc(option: &str) -> Result<String> {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let answer = Command::new(rustc).arg(option).stdout_text()?;
    Ok(answer.trim().to_owned())
}

fn sanitizer_runtime(short: &str) -> Result<PathBuf> {
    for entry in fs::read_dir(ask_rustc("--print=target-libdir")?)? {
        let path = entry?.path();
        if path.to_string_lossy().ends_with(&format!("_rt.{short}.a")) {
            return Ok(path);
        }
    }
    bail!(Missing(format!("install Rust with rustup: this one has no {short} runtime")))
}

/// `core` and `alloc` need no rebuilding. Their atomics and pointer accesses are generic or inline, and so are
/// instrumented as part of the provider.
fn build_sanitized_provider(sanitizer: &str, short: &str) -> Result<PathBuf> {
    let (host, dir) = (ask_rustc("--print=host-tuple")?, artefacts::target_dir().join(short));
    let mut flags = format!("-Zsanitizer={sanitizer} -Zexternal-clangrt -Cdebuginfo=1");
    // Newer compilers refuse to mix crates with and without a sanitizer, unless told to.
    if ask_rustc("-Chelp")?.contains("unsafe-allow-abi-mismatch") {
        flags += " -Cunsafe-allow-abi-mismatch=sanitizer";
    }
    cargo()
        .args(["build", "--release", "--locked", "--package=libefa", "--target", &host])
        .arg("--target-dir")
        .arg(&dir)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("RUSTFLAGS", flags)
        .run()?;
    let provider = dir.join(host).join("release/libefa.so").canonicalize()?;
    check_instrumented(&provider, short)?;
    Ok(provider)
}

fn check_instrumented(provider: &Path, short: &str) -> Result<()> {
    let bytes = fs::read(provider).context("no sanitized provider")?;
    let hook = format!("__{short}_init");
    let found = bytes.windows(hook.len()).any(|window| window == hook.as_bytes());
    ensure!(found, "{} is not instrumented", provider.display());
    Ok(())
}
