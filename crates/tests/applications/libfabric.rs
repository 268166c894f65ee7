// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Debian's tools, on Debian's libfabric and on conda-forge's 2.6.

use std::process::Command;

use crate::job::{DEVICE, Job, Outcome, conda_stack, debian_stack, with};
use anyhow::{Context, Result};
use testbed::{CProgram, CommandExt, RdmaCore, debian};

use crate::MIB;

const ITERATIONS: u64 = 10;

#[derive(Clone, Copy)]
enum Library {
    Old,
    /// With its direct data path, which bypasses the provider, on or off.
    New {
        direct: bool,
    },
}

impl Library {
    fn stack(self) -> Result<RdmaCore> {
        match self {
            Self::Old => debian_stack(&["libfabric-bin"]),
            Self::New { .. } => debian::ensure(&["libfabric-bin"]).and_then(|()| conda_stack()),
        }
    }

    fn prepare(self, rdma: &RdmaCore, job: Job) -> Job {
        let job = job.env("FI_EFA_ENABLE_SHM_TRANSFER", "0").env("FI_EFA_USE_DEVICE_RDMA", "1");
        match self {
            Self::Old => job,
            Self::New { direct } => job
                .env("LD_LIBRARY_PATH", &rdma.lib_dir)
                .env("FI_EFA_USE_DATA_PATH_DIRECT", u8::from(direct).to_string()),
        }
    }

    fn info(self, version: &str) -> Result<()> {
        with(self.stack(), |rdma| {
            self.prepare(rdma, Job::new("fi_info", "-p efa")).check(rdma, |outcome| {
                outcome.printed(&format!("version: {version}"))?;
                outcome.printed(&format!("domain: {DEVICE}-rdm"))?;
                outcome.printed(&format!("domain: {DEVICE}-dgrm"))
            })
        })
    }

    fn pingpong(self) -> Result<()> {
        // In 2.6 the `efa` fabric skips fi_pingpong's message prefix when it receives but not when
        // it sends, so the tool's own data check cannot pass there. Plain messages use `efa-direct`,
        // which is sound; `fork` checks the data at an RDMA size.
        let large = match self {
            Self::Old => "-e rdm -m tagged -c -S 1048576",
            Self::New { .. } => "-e rdm -m tagged",
        };
        let cases = [
            ("-e dgram -c -S 4096", "ud", "recv", 4096),
            ("-e rdm -c -S 8192", "srd", "recv", 8192),
            (large, "srd", "read", MIB / 2),
        ];
        with(self.stack(), |rdma| {
            cases.into_iter().try_for_each(|(arguments, transport, operation, size)| {
                let job = Job::pair("fi_pingpong", &format!("-p efa {arguments} -I {ITERATIONS}"));
                self.prepare(rdma, job)
                    .check(rdma, |outcome| outcome.carried(transport, &[operation], 2 * size * ITERATIONS))
            })
        })
    }

    /// Runs one of the tests' own programs.
    fn program(self, name: &str, check: impl Fn(&Outcome) -> Result<()>) -> Result<()> {
        with(debian::ensure(&["libfabric-dev"]).and_then(|()| self.stack()), |rdma| {
            let program = CProgram::new(&format!("fabric-{name}"))
                .standalone()
                .source(format!("crates/tests/applications/c/{name}.c"))
                .library("-lfabric")
                .build(&RdmaCore::system()?)?;
            self.prepare(rdma, Job::new(program, "")).check(rdma, check)
        })
    }

    fn fork(self) -> Result<()> {
        self.program("fork", |outcome| {
            outcome.printed("the message arrived")?;
            outcome.carried("srd", &["read"], MIB)
        })
    }
}

#[test]
fn debians_info() -> Result<()> {
    // Debian 12 has 1.17 and Debian 13 has 2.1.
    with(Library::Old.stack(), |_| {
        let about = Command::new("fi_info").arg("--version").stdout_text()?;
        let api = about.lines().find_map(|line| line.strip_prefix("libfabric api: ")?.split_once('.'));
        let (major, minor) = api.context("fi_info gives no version")?;
        Library::Old.info(&format!("{major}{minor:0>2}."))
    })
}

#[test]
fn debians_pingpong() -> Result<()> {
    Library::Old.pingpong()
}

#[test]
fn debians_fork() -> Result<()> {
    Library::Old.fork()
}

#[test]
fn v2_6_info() -> Result<()> {
    Library::New { direct: true }.info("206.")
}

#[test]
fn v2_6_pingpong_through_the_provider() -> Result<()> {
    Library::New { direct: false }.pingpong()
}

#[test]
fn v2_6_pingpong_on_the_direct_path() -> Result<()> {
    Library::New { direct: true }.pingpong()
}

#[test]
fn v2_6_fork() -> Result<()> {
    Library::New { direct: false }.fork()?;
    Library::New { direct: true }.fork()
}

#[test]
fn v2_6_sleeps_for_completions_on_the_direct_path() -> Result<()> {
    Library::New { direct: true }.program("sread", |outcome| {
        outcome.printed("every message woke the reader")?;
        outcome.carried("srd", &["recv"], 640)
    })
}
