// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Real stacks on two hosts of an instance type, with no variable that steers them to EFA. Each moves
//! checked data, and then meets a partition.

use std::env;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;
use testbed::{RdmaCore, artefacts, conda, python, root};

use crate::job::{Job, Outcome, conda_stack, with};
use crate::{MIB, mpi};

const NIXL: [&str; 3] = ["--no-deps", "nixl-cu12==1.5.2", "numpy==2.2.6"];
const MOONCAKE: [&str; 2] = ["--no-deps", "mooncake-transfer-engine-efa-non-cuda==0.3.13.post1"];

/// The size of each transfer.
const BYTES: u64 = 4 * MIB;

/// Gets libfabric, and the other libraries that the wheels expect of their host.
fn wheels_stack() -> Result<RdmaCore> {
    let cuda = ["cuda-cudart=12", "cuda-driver-dev=12"];
    let others = ["rdma-core=65", "libfabric1=2.6", "libcurl", "libhwloc", "libnuma"];
    RdmaCore::at(&conda::environment(&[&others[..], &cuda].concat())?)
}

fn on_two(instance_type: &str, job: Job) -> Job {
    job.option("--hosts=a,b").option(&format!("--instance={instance_type}"))
}

/// Describes a run of transfer.py.
fn transfer(rdma: &RdmaCore, wheels: &[&str], engine: &str) -> Result<Job> {
    let python = Job::new(python::environment(wheels)?.join("bin/python"), "");
    let job = python.arg(root().join("crates/tests/applications/transfer.py")).arg(engine).arg(BYTES.to_string());
    Ok(job.arg(artefacts::efa_sim()?).env("LD_LIBRARY_PATH", &rdma.lib_dir))
}

fn transferred_and_failed(outcome: &Outcome) -> Result<()> {
    outcome.printed("checked every byte")?;
    ["write", "read"].into_iter().try_for_each(|operation| outcome.carried("srd", &[operation], BYTES))?;
    outcome.printed("the partition was reported")?;
    outcome.met_silence()
}

#[test]
fn open_mpi_by_host_name() -> Result<()> {
    with(conda_stack(), |rdma| {
        // Inside the test's user namespace everybody is root.
        let mpirun = r#""$0" --allow-run-as-root -H a,b "$1""#;
        let job = Job::new("sh", "-c").arg(format!(r#"{mpirun} && "$2" ctl partition a b && ! {mpirun}"#));
        let job = job.arg(rdma.program("mpirun")).arg(mpi::program(rdma, &rdma.prefix)?).arg(artefacts::efa_sim()?);
        on_two("p5.48xlarge", job).check(rdma, |outcome| {
            outcome.printed("2 ranks checked every byte")?;
            ["a", "b"].into_iter().try_for_each(|host| outcome.host_received(host, mpi::BYTES_PER_RANK))?;
            outcome.printed("The Open MPI OFI MTL is aborting the MPI job")?;
            outcome.met_silence()
        })
    })
}

#[test]
fn mooncake() -> Result<()> {
    with(wheels_stack(), |rdma| {
        // It picks a pair of NICs for each transfer, and libfabric aborts if a new pair meets the partition.
        let job = on_two("p6-b300.48xlarge", transfer(rdma, &MOONCAKE, "Mooncake")?).option("--devices=1");
        job.check(rdma, |outcome| {
            outcome.printed("provider tx queue=2048")?;
            transferred_and_failed(outcome)
        })
    })
}

#[test]
fn nixl_over_ucx() -> Result<()> {
    // The wheel bundles libibverbs 48, which takes no C provider of a release after 56.
    with(RdmaCore::conda(56), |rdma| {
        let job = on_two("p5en.48xlarge", transfer(rdma, &NIXL, "UCX")?).option("--devices=4");
        job.check(rdma, transferred_and_failed)
    })
}

#[test]
fn nixl_over_libfabric_chooses_its_rails() -> Result<()> {
    with(wheels_stack(), |rdma| {
        // The back end is linked with CUDA's driver, and calls it only if it finds a GPU.
        let driver = tempfile::tempdir()?;
        symlink(rdma.lib_dir.join("stubs/libcuda.so"), driver.path().join("libcuda.so.1"))?;
        let job = transfer(rdma, &NIXL, "LIBFABRIC")?.env("NIXL_LOG_LEVEL", "INFO");
        let job = job.env("LD_LIBRARY_PATH", env::join_paths([&rdma.lib_dir, driver.path()])?);
        on_two("p6-b200.48xlarge", job).check(rdma, |outcome| {
            outcome.printed("Using NUMA-aware rail selection policy")?;
            // NIXL's own tests expect two of the eight NICs, on a machine with no more nodes than this type.
            if !Path::new("/sys/devices/system/node/node2").exists() {
                outcome.printed("Registered memory on 2 rails")?;
            }
            transferred_and_failed(outcome)
        })
    })
}
