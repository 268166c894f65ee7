// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! PyPI's NIXL, whose wheel bundles libibverbs 48 and uses the host's `libefa.so.1`, moves data over SRD.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use testbed::job::{self, isolated};
use testbed::{describe, python, root};

use crate::host::{Host, Setup};

const WHEELS: [&str; 3] = ["--no-deps", "nixl-cu12==1.5.2", "numpy==2.2.6"];
const BYTES: u64 = 1 << 20;

fn moves_data(setup: Setup) -> Result<()> {
    job::with(testbed::RdmaCore::latest(), |_| {
        let (mut host, stats) = (Host::new(65, "65", setup)?, tempfile::NamedTempFile::new()?);
        if setup == Setup::Launched {
            host = host.launch("--require")?;
        }
        host.sim_options.push("--strict".into());
        host.sim_options.push(format!("--stats={}", stats.path().display()).into());
        let python = python::environment(&WHEELS)?.join("bin/python");
        let mut command = host.command(&python)?;
        command.arg(root().join("crates/tests/loading/nixl_transfer.py")).arg(BYTES.to_string()).env("UCX_TLS", "srd");
        let output = isolated(&command).output()?;
        let printed = |text| String::from_utf8_lossy(&output.stdout).contains(text);
        ensure!(
            output.status.success() && printed("WRITE checked") && printed("READ checked"),
            "{}",
            describe(&output)
        );

        let stats: Value = serde_json::from_slice(&fs::read(stats.path())?)?;
        let providers: Vec<_> =
            stats["processes"].as_array().unwrap().iter().map(|process| &process["providers"]).collect();
        assert_eq!(providers, [&json!([host.ours])]);
        let carried = |operation: &str| -> u64 {
            let srd = stats["qps"].as_array().unwrap().iter().filter(|qp| qp["transport"] == "srd");
            srd.filter_map(|qp| qp[operation]["bytes"].as_u64()).sum()
        };
        assert_eq!(["write", "read"].map(carried), [BYTES; 2]);
        Ok(())
    })
}

#[test]
fn with_the_provider_installed() -> Result<()> {
    moves_data(Setup::Installed)
}

#[test]
fn under_libefa_run() -> Result<()> {
    moves_data(Setup::Launched)
}
