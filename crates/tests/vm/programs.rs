// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Whole programs: efa-doctor, the counter example, libfabric, and one that is linked statically.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;
use testbed::vm::{self, Kernel};
use testbed::{CProgram, Provider, RdmaCore, artefacts, debian, describe, isolated_pair, job};
use tests::trial;

use crate::lab::{on_new_device, run_checking_provider};

/// With this, the order and width of every store to a send ring are checked too.
const STRICT: &[&str] = &["--trap-send-rings"];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for kernel in Kernel::BOTH {
        trials.push(trial(format!("programs::{kernel}::static_program"), move || static_program(kernel)));
        for provider in Provider::BOTH {
            let name = |test| format!("programs::{kernel}::{provider}::{test}");
            let is_long = (kernel, provider) != (Kernel::New, Provider::Ours);
            trials.push(
                trial(name("doctor"), move || doctor(kernel, provider)).with_ignored_flag(provider == Provider::Stock),
            );
            for direct in [false, true] {
                let name = name(if direct { "libfabric_on_its_direct_path" } else { "libfabric" });
                trials.push(
                    trial(name, move || libfabric(kernel, provider, direct)).with_ignored_flag(is_long || direct),
                );
            }
            if provider == Provider::Ours {
                trials.push(
                    trial(format!("programs::{kernel}::compare"), move || compare(kernel)).with_ignored_flag(true),
                );
            }
            if kernel == Kernel::New {
                trials.push(trial(name("counter_example"), move || counter_example(provider)));
                trials.push(
                    trial(name("efa_rs"), move || efa_rs(provider)).with_ignored_flag(provider == Provider::Ours),
                );
            }
        }
    }
    trials
}

/// Runs the suite of `../rust` on the direct way, which must find the real driver's mappings to be whole rings.
fn efa_rs(provider: Provider) -> Result<()> {
    let mut command = vm::command(&RdmaCore::latest()?, provider, std::env::current_exe()?)?;
    command.env("EFA_TEST_WAY", "direct").env("EFA_TEST_DIRECT", "true");
    let (text, report) = on_new_device(Kernel::New, STRICT, |guest| run_checking_provider(guest, &mut command))?;
    // That case needs the memfd that only `efa-sim` takes for a dmabuf.
    let left_out: Vec<_> = text.lines().filter_map(|line| line.strip_suffix(": the device lacks it")).collect();
    ensure!(left_out == ["a_dmabuf_is_sent_from"], "{text}");
    report.clean().map(drop)
}

fn doctor(kernel: Kernel, provider: Provider) -> Result<()> {
    let mut command = vm::command(&RdmaCore::latest()?, provider, artefacts::efa_doctor()?)?;
    // The timeout also bounds each self-test as a whole, which is slow under emulation.
    command.args(["--json", "--timeout=60"]);
    let (text, report) = on_new_device(kernel, STRICT, |guest| run_checking_provider(guest, &mut command))?;
    let json: Value = serde_json::from_str(&text)?;
    let tests = json["devices"][0]["tests"].as_array().into_iter().flatten();
    let passed: Vec<_> =
        tests.filter(|test| test["result"] == "passed").filter_map(|test| test["name"].as_str()).collect();
    let expected = match kernel {
        Kernel::Old => "send-ud send-srd rdma-read events",
        Kernel::New => "send-ud send-srd rdma-read rdma-write events counters",
    };
    ensure!(json["healthy"] == true && passed.join(" ") == expected, "{json:#}");
    ensure!(report.clean()?.bytes("read") > 0, "the device carried no RDMA read");
    Ok(())
}

/// The doctor chooses the providers itself, and fails unless each end had the one that it asked for.
fn compare(kernel: Kernel) -> Result<()> {
    let mut command = Command::new(artefacts::efa_doctor()?);
    command.args(["compare", "--json", "--timeout=60", "--duration=0", "--no-speed"]);
    command.env("LD_LIBRARY_PATH", RdmaCore::latest()?.lib_dir).env("XDG_CACHE_HOME", "/run/tmp");
    let (output, report) = on_new_device(kernel, &[""; 0], |guest| guest.output(&command))?;
    let json: Value = serde_json::from_slice(&output.stdout).with_context(|| describe(&output))?;
    ensure!(output.status.success() && json["profile"]["max_qp"] == 256, "{json:#}");
    let mut experiments = json["experiments"].as_array().into_iter().flatten();
    ensure!(experiments.all(|it| it["device"].is_null() || it["device"] == it["model"]), "{:#}", json["experiments"]);
    ensure!(report.clean()?.bytes("read") > 0, "the device carried no RDMA read");
    Ok(())
}

fn counter_example(provider: Provider) -> Result<()> {
    let rdma = RdmaCore::latest()?;
    let program = CProgram::new("counter").source("examples/counter.c").build(&rdma)?;
    let mut command = vm::command(&rdma, provider, "sh")?;
    command.args(["-ec", "$0 wait 127.0.0.1 18515 & $0 write 127.0.0.1 18515; wait $!"]).arg(program);
    let (text, report) = on_new_device(Kernel::New, STRICT, |guest| run_checking_provider(guest, &mut command))?;
    ensure!(text.contains("waiter: the counter reached 8") && text.contains("message 7"), "{text}");
    ensure!(report.clean()?.bytes("remote_write") == 8 * 32, "the device did not carry the writes");
    Ok(())
}

/// Debian's `fi_pingpong` on libfabric 2.6, with its data check.
fn libfabric(kernel: Kernel, provider: Provider, direct: bool) -> Result<()> {
    const SIZE: u64 = 8192;
    const ITERATIONS: u64 = 10;
    debian::ensure(&["libfabric-bin"])?;
    let line = format!("fi_pingpong -p efa -e rdm -c -S {SIZE} -I {ITERATIONS}");
    let words = isolated_pair(&line.split(' ').map(OsString::from).collect::<Vec<_>>());
    let mut command = vm::command(&job::conda_stack()?, provider, &words[0])?;
    command
        .args(&words[1..])
        .env("LD_PRELOAD", "")
        .env_remove("FI_PROVIDER")
        .env("FI_EFA_ENABLE_SHM_TRANSFER", "0")
        .env("FI_EFA_USE_DEVICE_RDMA", "1")
        .env("FI_EFA_USE_DATA_PATH_DIRECT", u8::from(direct).to_string());
    let (text, report) = on_new_device(kernel, STRICT, |guest| run_checking_provider(guest, &mut command))?;
    ensure!(report.clean()?.bytes("recv") >= 2 * SIZE * ITERATIONS, "the device carried too little:\n{text}");
    Ok(())
}

/// Only the distribution has static libraries, and so this runs on its libibverbs and the stock provider.
fn static_program(kernel: Kernel) -> Result<()> {
    let rdma = RdmaCore::system()?;
    debian::ensure(&["libibverbs-dev", "libnl-3-dev", "libnl-route-3-dev"])?;
    let program = CProgram::new("static")
        .standalone()
        .harness()
        .source("crates/tests/vm/c/static.c")
        .flag("-DRDMA_STATIC_PROVIDERS=efa")
        .flag("-static")
        .library(format!("-L{}", rdma.lib_dir.display()));
    let program =
        ["-lefa", "-libverbs", "-lnl-route-3", "-lnl-3"].iter().fold(program, CProgram::library).build(&rdma)?;
    let (_, report) = on_new_device(kernel, STRICT, |guest| guest.stdout_text(&Command::new(program)))?;
    ensure!(report.clean()?.bytes("recv") == 1000, "the device did not carry the message");
    Ok(())
}
