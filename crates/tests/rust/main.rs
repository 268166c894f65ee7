// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-rs`, on each way to the device, on both providers, and on several devices and releases.
//!
//! Each test starts this program again under `efa-sim --strict`, where it runs the cases of `cases.rs`.

mod cases;
mod fixture;
mod fresh_crate;

use std::env;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, ensure};
use libtest_mimic::Arguments;
use testbed::{CProgram, CommandExt, Provider, RdmaCore, Sim, artefacts, or_skip, shape};
use tests::trial;

use crate::fixture::WAYS;

/// Shapes of device, with the profile keys that are added to them, and whether the direct way can drive them.
const DEVICES: [(&str, &str, bool); 6] = [
    ("full", "max_counter_value=255", true),
    ("id16", "", true),
    ("page-ends", "", true),
    ("no-capabilities", "", true),
    ("efa0", "", false),
    ("full-split", "", false),
];

fn main() -> ExitCode {
    testbed::exit_code(if fixture::is_requested() { fixture::run(cases::ALL) } else { run() })
}

fn run() -> Result<()> {
    let Some(latest) = or_skip("efa-rs", RdmaCore::latest())? else { return Ok(()) };
    let rdma = latest.clone();
    let mut trials = vec![trial("a_fresh_crate".to_owned(), move || fresh_crate::run(&rdma))];
    for provider in Provider::BOTH {
        let mut add = |rdma: &RdmaCore, device: (&'static str, &'static str, bool), way: &'static str| {
            let (name, rdma) =
                (format!("{provider}::{}::{shape}::{way}", rdma.release, shape = device.0), rdma.clone());
            trials.push(trial(name, move || suite(&rdma, provider, device, way)));
        };
        WAYS.iter().for_each(|(way, _)| add(&latest, DEVICES[0], way));
        DEVICES[1..].iter().for_each(|&device| add(&latest, device, "direct"));
        // Debian's own release is too old to hand out the rings, unless our provider does.
        if let Some(system) = or_skip("efa-rs on the distribution's release", RdmaCore::system())? {
            add(&system, ("efa1", "", provider == Provider::Ours), "direct");
        }
        let rdma = latest.clone();
        trials.push(trial(format!("{provider}::inspected"), move || inspected(&rdma, provider)));
        for way in ["direct", "extended"] {
            let rdma = latest.clone();
            trials.push(trial(format!("{provider}::a_peer_in_c::{way}"), move || with_c(&rdma, provider, way)));
        }
    }
    ensure!(!libtest_mimic::run(&Arguments::from_args(), trials).has_failed(), "some tests failed");
    Ok(())
}

/// The command that runs this program's cases on one way.
fn command(sim: Sim, rdma: &RdmaCore, way: &str) -> Result<Command> {
    let mut command = sim.option("--strict").time_limit(Duration::from_secs(180)).command(env::current_exe()?)?;
    command.env("LD_LIBRARY_PATH", &rdma.lib_dir).env("EFA_TEST_WAY", way);
    Ok(command)
}

fn suite(rdma: &RdmaCore, provider: Provider, (shape, keys, is_direct): (&str, &str, bool), way: &str) -> Result<()> {
    let sim = Sim::new(rdma, provider).device(&shape::named(shape)?.profile().with(keys))?;
    let output = command(sim, rdma, way)?.env("EFA_TEST_DIRECT", is_direct.to_string()).stdout_text()?;
    // Only a device that lacks something may leave a case out, and `ibv_post_send` has no RDMA.
    ensure!(shape != "full" || way == "plain" || !output.contains("lacks"), "{output}");
    ensure!(output.lines().count() == cases::ALL.len(), "{output}");
    Ok(())
}

fn inspected(rdma: &RdmaCore, provider: Provider) -> Result<()> {
    let mut command = command(Sim::new(rdma, provider), rdma, "direct")?;
    command.env("EFA_TEST_DIRECT", "true").env("EFA_TEST_DOCTOR", artefacts::efa_doctor()?);
    ensure!(command.stdout_text()? == "inspected\n");
    Ok(())
}

/// The C program finds the stock provider through its own search path, whichever one the Rust program has loaded.
fn with_c(rdma: &RdmaCore, provider: Provider, way: &str) -> Result<()> {
    let echo = CProgram::new("echo").harness().source("crates/tests/rust/c/echo.c").build(rdma)?;
    let mut command = command(Sim::new(rdma, provider).unforced(), rdma, way)?;
    command.env("EFA_TEST_DIRECT", "true").env("EFA_TEST_ECHO", echo).env("EFA_TEST_STOCK", rdma.stock_provider()?);
    ensure!(command.stdout_text()? == "a_peer_in_c\n");
    Ok(())
}
