// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Faults of the kernel's set-up, the device node and the process's limits.

use anyhow::Result;
use rustix::thread::CapabilitySet;
use serde_json::json;
use testbed::{Provider, RdmaCore, or_skip};

use crate::host::{Host, give_up};
use crate::report::{list, text};

#[test]
fn no_hardware() -> Result<()> {
    let report = Host::new()?.with_sysfs_changed("rm -r bus class").examine()?;
    report.assert_finds("no-device", "no EFA device", "instance type");
    assert_eq!(report.json["devices"], json!([]));
    Ok(())
}

#[test]
fn hardware_without_an_rdma_device() -> Result<()> {
    for (change, state, fix) in [
        ("rm devices/*/*/driver", "0efa:4f:00.0 has no driver", "modprobe efa"),
        ("ln -sfn ../vfio-pci devices/*/*/driver", "is bound to vfio-pci", "Unbind"),
        ("true", "no RDMA device here", "network namespace"),
    ] {
        let host = Host::new()?.with_sysfs_changed("rm -r class").after(change);
        host.examine()?.assert_finds("driver-not-bound", state, fix);
    }
    Ok(())
}

#[test]
fn no_uverbs_module() -> Result<()> {
    let report = Host::new()?.with_sysfs_changed("rm -r class/infiniband_verbs").examine()?;
    report.assert_finds("uverbs-missing", "no userspace interface", "modprobe ib_uverbs");
    Ok(())
}

#[test]
fn a_node_that_does_not_open() -> Result<()> {
    for (fault, id, fix) in [
        ("no-node", "node-missing", "--device /dev/infiniband/uverbs0"),
        ("node-mode", "node-denied", "chmod 666 /dev/infiniband/uverbs0"),
        ("node-cgroup", "node-denied", "device cgroup"),
    ] {
        let report = Host::new()?.preload_fault(fault)?.examine()?;
        assert_eq!(report.assert_finds(id, "/dev/infiniband/uverbs0", fix)["device"], "rdmap79s0");
        assert_eq!(report.json["devices"][0]["accessible"], false);
    }
    Ok(())
}

#[test]
fn the_node_of_another_device() -> Result<()> {
    let host = Host::new()?.with_sysfs_changed("echo 231:200 > class/infiniband_verbs/uverbs0/dev");
    host.examine()?.assert_finds("node-wrong", "not the character device 231:200", "renamed");
    Ok(())
}

/// A host of three devices, of which only the second has a node that opens.
fn with_one_good_node(fault: &str) -> Result<Host> {
    Ok(Host::new()?.sim("--devices=3").preload_fault(fault)?.after("export SPARED_NODE=/dev/infiniband/uverbs1"))
}

#[test]
fn a_container_with_some_of_the_host_s_devices() -> Result<()> {
    let host = with_one_good_node("no-node")?;
    let report = host.examine()?;
    report.assert_warns("nodes-withheld", "1 of the host's 3 devices", "--device NAME");
    let accessible: Vec<_> = list(&report.json["devices"]).iter().map(|device| &device["accessible"]).collect();
    assert_eq!(accessible, [false, true, false]);
    assert!(report.tests(1, "passed").starts_with("send-ud send-srd"));

    let named = host.argument("--device=rdmap79s0").argument("--device=rdmap80s0").examine()?;
    assert_eq!(named.assert_finds("node-missing", "uverbs0", "Docker")["device"], "rdmap79s0");
    Ok(())
}

#[test]
fn a_forbidden_node_is_a_problem_though_another_opens() -> Result<()> {
    let report = with_one_good_node("node-cgroup")?.examine()?;
    report.assert_finds("node-denied", "uverbs0", "libfabric drops every device");
    report.assert_has("node-denied", "uverbs0", "leave its node out");
    Ok(())
}

#[test]
fn a_kernel_on_which_fork_is_unsafe() -> Result<()> {
    let host = Host::new()?.profile("netlink = false")?.argument("--passive");
    host.examine()?.assert_warns("fork-unsafe", "a program that forks", "FI_EFA_FORK_SAFE=1");
    host.after("export RDMAV_FORK_SAFE=1").examine()?.assert_healthy();
    Ok(())
}

#[test]
fn a_passive_check_creates_no_qp_and_holds_the_host_to_what_is_expected() -> Result<()> {
    let rdma = RdmaCore::latest_or_system()?;
    let check = |provider, devices| {
        let host = Host::on(&rdma, Some(provider))?.sim("--devices=2").argument("--passive");
        host.argument("--expect-provider=libefa-rs").argument(devices).examine()
    };
    let report = check(Provider::Ours, "--expect-devices=2")?;
    report.assert_healthy();
    assert_eq!((&report.stats["qps"], &*report.tests(1, "passed")), (&json!([]), ""));
    check(Provider::Ours, "--expect-devices=4")?.assert_finds("device-count", "2 devices can be used", "attached");
    let stock = check(Provider::Stock, "--expect-devices=2")?;
    stock.assert_finds("provider-unexpected", "rdma-core serves the devices", "libefa-run COMMAND");

    let hung = Host::new()?.fault("firmware-hang").argument("--passive").examine()?;
    assert_eq!(hung.problem_ids(), ["device-gone"]);
    Ok(())
}

#[test]
fn little_locked_memory() -> Result<()> {
    give_up(CapabilitySet::IPC_LOCK)?;
    let report = Host::new()?.after("ulimit -l 64").examine()?;
    assert_eq!(report.json["memlock"], json!({ "soft": 65536, "hard": 65536, "exempt": false }));
    let [finding] = list(&report.json["findings"]) else { panic!("{:#}", report.json) };
    assert_eq!([&finding["id"], &finding["severity"]], ["memlock-low", "problem"]);
    assert!(text(&finding["summary"]).contains("64 KiB"));
    assert!(text(&finding["fix"]).contains("--ulimit memlock=-1"));
    Ok(())
}

#[test]
fn a_low_limit_explains_what_locks_memory() -> Result<()> {
    give_up(CapabilitySet::IPC_LOCK)?;
    let refusing = |host: Host, command| host.after("ulimit -l 64").fault(&format!("command:name={command}")).examine();
    refusing(Host::new()?, "reg-mr")?.assert_finds("call-failed", "ibv_reg_mr failed", "ulimit -l unlimited");
    if let Some(rdma) = or_skip("a counter under a low limit", RdmaCore::latest())? {
        let report = refusing(Host::on(&rdma, Some(Provider::Ours))?, "create-counter")?;
        report.assert_finds("call-failed", "ibv_create_comp_cntr failed", "two pages of memory. Raise the limit");
    }
    Ok(())
}
