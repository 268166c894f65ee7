// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
use crate::job::{Job, conda_stack, with};
use anyhow::Result;
use testbed::CProgram;

use crate::MIB;

const RANKS: u64 = 4;
/// The ring alone moves this much from each rank, in messages of 1 byte to 16 MiB.
const BYTES_PER_RANK: u64 = 21 * MIB;

fn exchange(transport_options: &str, prepare: impl Fn(Job) -> Job) -> Result<()> {
    with(conda_stack(), |rdma| {
        let program = CProgram::new("mpi-exchange")
            .standalone()
            .source("crates/tests/applications/c/mpi.c")
            .library(rdma.lib_dir.join("libmpi.so"))
            .library(format!("-Wl,-rpath,{}", rdma.lib_dir.display()))
            .build(rdma)?;
        // Inside the test's user namespace everybody is root.
        let options = format!("--allow-run-as-root --oversubscribe -n {RANKS} --mca btl self {transport_options}");
        prepare(Job::new(rdma.program("mpirun"), &options).arg(program)).check(rdma, |outcome| {
            outcome.printed("4 ranks checked every byte")?;
            outcome.carried("srd", &["recv", "read", "write"], RANKS * BYTES_PER_RANK)
        })
    })
}

const LIBFABRIC: &str = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include efa --mca osc ^ucx";
const UCX: &str = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any";

fn through_libfabric(job: Job) -> Job {
    job.env("FI_EFA_ENABLE_SHM_TRANSFER", "0").env("FI_EFA_USE_DATA_PATH_DIRECT", "0")
}

#[test]
fn over_libfabric() -> Result<()> {
    exchange(LIBFABRIC, through_libfabric)
}

#[test]
fn over_libfabric_out_of_order() -> Result<()> {
    exchange(LIBFABRIC, |job| through_libfabric(job).option("--reorder"))
}

#[test]
fn over_ucx() -> Result<()> {
    exchange(UCX, |job| job.env("UCX_TLS", "srd,self"))
}
