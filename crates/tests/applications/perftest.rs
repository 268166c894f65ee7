// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! perftest checks no data, so the device's counts are the evidence.

use crate::job::{DEVICE, Job, debian_stack, with};
use anyhow::Result;

const ITERATIONS: u64 = 200;

fn perftest(program: &str, transport: &str, size: u64, operation: &str, directions: u64) -> Result<()> {
    let connection = transport.to_uppercase();
    let mut arguments = format!("-d {DEVICE} -c {connection} -x 0 -F -s {size} -n {ITERATIONS}");
    if program.ends_with("_bw") {
        // EFA has no unsignalled sends.
        arguments += " -Q 1";
    }
    with(debian_stack(&["perftest"]), |rdma| {
        Job::pair(program, &arguments).check(rdma, |outcome| {
            outcome.printed("#iterations")?;
            outcome.carried(transport, &[operation], size * ITERATIONS * directions)
        })
    })
}

#[test]
fn send_bandwidth_over_srd() -> Result<()> {
    perftest("ib_send_bw", "srd", 8192, "recv", 1)
}

#[test]
fn send_bandwidth_over_ud() -> Result<()> {
    perftest("ib_send_bw", "ud", 4096, "recv", 1)
}

#[test]
fn send_latency_over_srd() -> Result<()> {
    perftest("ib_send_lat", "srd", 16, "recv", 2)
}

#[test]
fn send_latency_over_ud() -> Result<()> {
    perftest("ib_send_lat", "ud", 1024, "recv", 2)
}

#[test]
fn rdma_read_bandwidth() -> Result<()> {
    perftest("ib_read_bw", "srd", crate::MIB, "remote_read", 1)
}

#[test]
fn rdma_read_latency() -> Result<()> {
    perftest("ib_read_lat", "srd", 4096, "remote_read", 1)
}
