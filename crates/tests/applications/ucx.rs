// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! UCX's own tools, over SRD and UD.

use crate::job::{DEVICE, Job, conda_stack, with};
use anyhow::Result;

const ITERATIONS: u64 = 200;
const SIZE: u64 = 8192;

fn perftest(test: &str, layer: &str, transport: &str, operations: &[&str]) -> Result<()> {
    let hazards: &[&str] = match transport {
        "ud" => &["source-changed", "deregistered-early"],
        _ if test.contains("put_bw") => &["source-changed"],
        _ => &[],
    };
    with(conda_stack(), |rdma| {
        Job::pair(rdma.program("ucx_perftest"), &format!("{test} -s {SIZE} -n {ITERATIONS} -w 10"))
            .known_hazards(hazards)
            .env("UCX_TLS", layer)
            .env("UCX_NET_DEVICES", format!("{DEVICE}:1"))
            .check(rdma, |outcome| {
                outcome.printed("Final:")?;
                outcome.carried(transport, operations, SIZE * ITERATIONS)
            })
    })
}

#[test]
fn tagged_over_srd() -> Result<()> {
    perftest("-t tag_bw", "srd", "srd", &["recv", "read", "write"])
}

#[test]
fn tagged_over_ud() -> Result<()> {
    perftest("-t tag_bw", "ud_v", "ud", &["recv"])
}

#[test]
fn put_over_srd() -> Result<()> {
    perftest(&format!("-x srd -d {DEVICE}:1 -t put_bw -D zcopy"), "srd", "srd", &["remote_write"])
}

#[test]
fn get_over_srd() -> Result<()> {
    perftest(&format!("-x srd -d {DEVICE}:1 -t get -D zcopy"), "srd", "srd", &["remote_read"])
}

#[test]
fn info_lists_the_device_with_no_error() -> Result<()> {
    with(conda_stack(), |rdma| {
        Job::default().launcher().arg(rdma.program("ucx_info")).arg("-d").check(rdma, |outcome| {
            anyhow::ensure!(!outcome.text.contains("netlink"), "UCX complains of netlink");
            outcome.printed("Transport: srd")
        })
    })
}
