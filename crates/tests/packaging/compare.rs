// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-doctor compare` from the tarball and from the wheel, as someone with an instance would run it.

use std::path::Path;
use std::process::{Command, Output};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use dist::portable::Architecture;
use serde_json::Value;
use testbed::vm::{Guest, Kernel, PciSim};
use testbed::{CommandExt, RdmaCore, artefacts, conda, describe, time_limited};

use crate::portable::{released, unpack};

/// The timeout is for emulation on a busy machine.
const SHORTEST: [&str; 5] = ["compare", "--json", "--timeout=60", "--duration=0", "--no-speed"];

/// Each end had each provider, and ours passed every check, as the stock one did.
fn assert_passed(output: &Output) -> Result<Value> {
    let json: Value = serde_json::from_slice(&output.stdout).with_context(|| describe(output))?;
    assert!(output.status.success() && json["healthy"] == true, "{}", describe(output));
    let checks = json["checks"].as_array().context("no checks")?;
    for (provider, implementation) in [("stock", "rdma-core"), ("ours", "libefa-rs")] {
        assert_eq!(
            ["local", "remote"].map(|end| &json["providers"][provider][end]["implementation"]),
            [implementation; 2]
        );
        assert!(checks.len() > 50 && checks.iter().all(|check| check[provider]["result"] == "passed"), "{json:#}");
    }
    Ok(json)
}

/// Runs the doctor of the package that is installed at `prefix` on its own `efa-sim`, and then on Linux's driver.
fn compare_from(prefix: &Path) -> Result<()> {
    let (libraries, folder, doctor) =
        (RdmaCore::latest()?.lib_dir, tempfile::tempdir()?, prefix.join("bin/efa-doctor"));
    let sim = || {
        let mut sim = time_limited(prefix.join("bin/efa-sim"), Duration::from_secs(600));
        sim.current_dir(&folder).env("LD_LIBRARY_PATH", &libraries).env("XDG_CACHE_HOME", folder.path());
        sim
    };
    assert_passed(&sim().args(["run", "--stats=stats", "--"]).arg(&doctor).args(SHORTEST).arg("--report=.").output()?)?;
    sim().args(["run", "--profile=profile.toml", "--", "true"]).run()?;

    // The simulator's own view: the libefa-rs that ran is the package's.
    let stats: Value = serde_json::from_slice(&fs::read(folder.path().join("stats"))?)?;
    let processes = stats["processes"].as_array().into_iter().flatten();
    let mapped = processes.flat_map(|process| process["providers"].as_array().into_iter().flatten());
    let (stock, prefix) = (RdmaCore::latest()?.stock_provider()?, prefix.canonicalize()?);
    let ours: Vec<_> = mapped.filter_map(Value::as_str).map(Path::new).filter(|file| *file != stock).collect();
    assert!(!ours.is_empty() && ours.iter().all(|file| file.starts_with(&prefix)), "{ours:?}");

    // `PciSim` starts the checkout's efa-sim, unless the user has named another.
    if env::var_os("LIBEFA_SIM").is_none() {
        artefacts::build()?;
    }
    let device = PciSim::start([""; 0])?;
    let mut command = Command::new(doctor);
    command.args(SHORTEST).env("LD_LIBRARY_PATH", &libraries).env("XDG_CACHE_HOME", "/run/tmp");
    let json = assert_passed(&Guest::boot(Kernel::New, device.sockets())?.output(&command)?)?;
    assert_eq!(json["profile"]["memlock"], true, "Linux limits locked memory");
    device.finish()
}

#[test]
#[ignore = "needs the portable packages and a virtual machine: cargo xtask test-packages"]
fn the_tarball_compares_the_providers() -> Result<()> {
    compare_from(unpack(&released(Architecture::HOST)?.tarball)?.path())
}

#[test]
#[ignore = "needs the portable packages and a virtual machine: cargo xtask test-packages"]
fn the_wheel_compares_the_providers() -> Result<()> {
    let (wheel, venv) = (released(Architecture::HOST)?.wheel, tempfile::tempdir()?);
    let python = conda::environment(&["python=3.12"])?.join("bin/python");
    Command::new(python).args(["-m", "venv"]).arg(venv.path()).stdout_text()?;
    Command::new(venv.path().join("bin/pip")).args(["install", "--no-index"]).arg(wheel).stdout_text()?;
    compare_from(venv.path())
}
