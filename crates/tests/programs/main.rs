// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Unmodified programs on either provider, and with a different one at each end.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;
use testbed::Provider::{Ours, Stock};
use testbed::{CommandExt, Pair, Provider, RdmaCore, Sim, conda, debian, describe, or_skip};

const ENDS: [(Provider, Provider); 4] = [(Stock, Stock), (Ours, Ours), (Ours, Stock), (Stock, Ours)];

#[test]
fn devinfo_is_the_same_on_both_providers() -> Result<()> {
    let rdma = RdmaCore::latest_or_system()?;
    // Only passive runs have the same addresses each time.
    let [stock, ours] = Provider::BOTH.map(|provider| {
        Sim::new(&rdma, provider).passive().command(rdma.program("ibv_devinfo"))?.arg("-v").stdout_text()
    });
    let (stock, ours) = (stock?, ours?);

    assert_eq!(ours, stock);
    assert!(ours.contains("PORT_ACTIVE"), "{ours}");
    if rdma.release == RdmaCore::LATEST {
        assert!(ours.contains("max_comp_cntr:\t\t\t256"), "{ours}");
        assert!(ours.contains("REMOTE_RDMA_WRITE"), "{ours}");
    }
    Ok(())
}

fn check_pingpong(rdma: &RdmaCore, mode: &[&str]) -> Result<()> {
    for (server, client) in ENDS {
        let options = [&["-c", "-s", "1024", "-n", "100"], mode].concat();
        let outcome = Pair::new(rdma, server, client)?.ud_pingpong(&options)?;

        assert_eq!(outcome.stdout.matches("100 iters in").count(), 2, "{}", outcome.stdout);
        // `-c` only prints what it finds.
        assert!(!outcome.stdout.contains("invalid data"), "{}", outcome.stdout);
        assert_eq!(outcome.total("recv", "messages"), 200);
    }
    Ok(())
}

#[test]
fn ud_pingpong_polling() -> Result<()> {
    check_pingpong(&RdmaCore::latest_or_system()?, &[])
}

#[test]
fn ud_pingpong_with_events() -> Result<()> {
    check_pingpong(&RdmaCore::latest_or_system()?, &["-e"])
}

#[test]
fn ud_pingpong_of_the_system() -> Result<()> {
    or_skip("the system's ibv_ud_pingpong", RdmaCore::system())?.map_or(Ok(()), |rdma| check_pingpong(&rdma, &["-e"]))
}

#[test]
fn counter_example() -> Result<()> {
    let Some(rdma) = or_skip("the counter example", RdmaCore::latest())? else {
        return Ok(());
    };
    let messages = (0..8).map(|index| format!("  message {index}\n")).collect::<Vec<_>>().concat();
    for (waiter, writer) in ENDS {
        let outcome = Pair::new(&rdma, waiter, writer)?.counter_example()?;

        assert!(outcome.stdout.contains(&format!("waiter: the counter reached 8\n{messages}")));
        assert!(outcome.stdout.contains("writer: the counter reached 8\n"));
        assert_eq!(outcome.total("remote_write", "messages"), 8);
    }
    Ok(())
}

/// Fills `dir` with links to conda-forge's libfabric 2.6 and its compiler runtime. Loaded from
/// there, it finds no rdma-core beside itself and takes the system's.
fn libfabric_alone(dir: &Path) -> Result<RdmaCore> {
    let rdma = RdmaCore::system()?;
    debian::ensure_program("fi_pingpong", "libfabric-bin")?;
    for entry in fs::read_dir(conda::environment(&["libfabric1=2.6"])?.join("lib"))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if ["libfabric.", "libgcc_s.", "libatomic.", "libnl-"].iter().any(|kept| name.starts_with(kept)) {
            symlink(entry.path(), dir.join(name))?;
        }
    }
    Ok(rdma)
}

#[test]
fn libfabric_2_6_runs_on_the_systems_libibverbs() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let Some(rdma) = or_skip("libfabric 2.6", libfabric_alone(dir.path()))? else {
        return Ok(());
    };
    let library_path = format!("LD_LIBRARY_PATH={}:{}", dir.path().display(), rdma.lib_dir.display());

    // EFA_1.4 came with release 59.
    if rdma.release < 59 {
        let mut on_stock = Sim::new(&rdma, Stock).command("env")?;
        let output = on_stock.args([&library_path, "fi_info", "-p", "efa"]).output()?;
        assert!(!output.status.success());
        assert!(describe(&output).contains("`EFA_1.4' not found"), "{}", describe(&output));
    }

    // With its direct path, libfabric drives the rings itself and only asks the provider for them.
    for direct in ["FI_EFA_USE_DATA_PATH_DIRECT=0", "FI_EFA_USE_DATA_PATH_DIRECT=1"] {
        let pair = Pair::new(&rdma, Ours, Ours)?;
        let environment = [&library_path, direct, "FI_EFA_ENABLE_SHM_TRANSFER=0"];
        let pingpong = ["fi_pingpong", "-p", "efa", "-e", "rdm", "-c", "-S", "4096", "-I", "50"];
        let server = [&environment[..], &pingpong, &["-B", &pair.port]].concat();
        let client = [&environment[..], &pingpong, &["-P", &pair.port, "127.0.0.1"]].concat();
        let outcome = pair.run(Path::new("env"), &server, &client)?;

        assert!(outcome.total("recv", "bytes") >= 2 * 50 * 4096, "{}", outcome.stdout);
    }
    Ok(())
}
