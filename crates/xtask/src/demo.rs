// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `cargo xtask demo`: stock programs on our provider and the software device.

use anyhow::Result;
use testbed::{CommandExt, Pair, Provider, RdmaCore, Sim, artefacts};

/// Shows the device, a ping-pong and the completion counters.
pub fn run() -> Result<()> {
    artefacts::build()?;
    let rdma = RdmaCore::latest_or_system()?;
    println!("rdma-core {}: {}", rdma.release, rdma.prefix.display());
    println!("Provider: {}", artefacts::provider()?.display());
    println!("Device: efa-sim, in software");

    println!("\n== ibv_devinfo");
    Sim::new(&rdma, Provider::Ours).command(rdma.program("ibv_devinfo"))?.run()?;

    let pair = || Pair::new(&rdma, Provider::Ours, Provider::Ours);
    println!("\n== ibv_ud_pingpong, server and client");
    print!("{}", pair()?.ud_pingpong(&["-c", "-s", "1024", "-n", "1000"])?.stdout);

    println!("\n== examples/counter.c: waiting on a completion counter for RDMA writes");
    if rdma.release == RdmaCore::LATEST {
        print!("{}", pair()?.counter_example()?.stdout);
    } else {
        println!("skipped: completion counters need rdma-core {}", RdmaCore::LATEST);
    }
    Ok(())
}
