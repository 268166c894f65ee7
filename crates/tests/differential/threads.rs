// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Many threads on shared queues, plain and under each checker, and memory over many cycles.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use testbed::{CProgram, CommandExt, Missing, RdmaCore, artefacts, cargo, debian};

use crate::{Figures, Runner, program, source, survive};
use testbed::shape::DATA_PATHS;

/// This limit is only there to end a hang.
const LONG_TIME_LIMIT: Duration = Duration::from_secs(4 * 3600);

/// What watches the program and the provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checker {
    Valgrind,
    AddressSanitizer,
    ThreadSanitizer,
}

/// Runs the threads briefly with no checker, then a few cycles of creating and destroying QPs.
pub fn quick() -> Result<()> {
    let rdma = RdmaCore::latest()?;
    run_threads(&Runner::new(&rdma, &threads_program())?, 4_000_000)?;
    run_cycles(&Runner::new(&rdma, &cycles_program())?, 2_000)
}

/// Posts `requests` work requests from many threads, shared among the provider's four data paths.
pub fn stress(requests: u64, checker: Option<Checker>) -> Result<()> {
    let rdma = RdmaCore::latest()?;
    run_threads(&long_runner(&rdma, threads_program(), checker)?, requests)?;
    // A stray access on the heap, which has no guard pages, shows only here.
    if let Some(Checker::AddressSanitizer | Checker::Valgrind) = checker {
        survive::tell_lies(&long_runner(&rdma, survive::lies_program()?, checker)?, 2)?;
    }
    Ok(())
}

/// Creates and destroys `cycles` QPs with the CQ polled, and as many on each of two CQs that are never polled.
pub fn memory(cycles: u64) -> Result<()> {
    let runner = long_runner(&RdmaCore::latest()?, cycles_program(), None)?;
    run_cycles(&runner, cycles)
}

fn threads_program() -> CProgram {
    program("threads").source(source("threads.c"))
}

fn cycles_program() -> CProgram {
    program("cycles").source(source("cycles.c"))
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

fn long_runner(rdma: &RdmaCore, program: CProgram, checker: Option<Checker>) -> Result<Runner> {
    let mut runner = match checker {
        None => Runner::new(rdma, &program)?,
        Some(Checker::Valgrind) => under_valgrind(Runner::new(rdma, &program)?)?,
        Some(Checker::AddressSanitizer) => sanitized(rdma, program, "address", "asan")?,
        Some(Checker::ThreadSanitizer) => sanitized(rdma, program, "thread", "tsan")?,
    };
    runner.time_limit = LONG_TIME_LIMIT;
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

/// `core` and `alloc` need no rebuilding: what the provider shares between threads or reaches
/// through pointers, it does with generic code, which is compiled and instrumented here.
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
