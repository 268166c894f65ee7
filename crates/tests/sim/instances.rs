// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `--instance`: the NICs, PCI tree and DMI name of each type. hosts.rs has the namespaces.

use std::collections::BTreeSet;

use anyhow::Result;
use testbed::job::conda_stack;
use testbed::{CommandExt, or_skip};

use crate::support::{assert_fails, efa_sim};

/// Each type, with its number of NICs, the names of the first and the last, its part and its Gb/s.
const TYPES: [(&str, &str); 7] = [
    ("c5n.18xlarge", "1 rdmap0s31 rdmap0s31 0xefa0 100"),
    ("hpc7g.16xlarge", "1 rdmap0s31 rdmap0s31 0xefa2 200"),
    ("p4d.24xlarge", "4 rdmap16s27 rdmap160s27 0xefa0 100"),
    ("p5.48xlarge", "32 rdmap79s0 rdmap201s0 0xefa1 100"),
    ("p5en.48xlarge", "16 rdmap85s0 rdmap163s0 0xefa2 200"),
    ("p6-b200.48xlarge", "8 rdmap79s0 rdmap133s0 0xefa3 400"),
    ("p6-b300.48xlarge", "16 rdmap85s0 rdmap163s0 0xefa3 400"),
];

/// Prints what `TYPES` has beside each name.
const NICS: &str = "cd /sys/class/infiniband; set -- $(ls -v); for last; do :; done
    read -r rate _ <$last/ports/1/rate; echo $# $1 $last $(cat $last/device/device) $rate";

/// What a script prints on a host with these options.
fn on(options: &str, script: &str) -> Result<String> {
    efa_sim(&["run", "--no-namespaces"])?.args(options.split(' ')).args(["sh", "-ec", script]).stdout_text()
}

#[test]
fn each_type_has_its_name_and_its_nics() -> Result<()> {
    for (name, nics) in TYPES {
        let script = format!("cat /sys/devices/virtual/dmi/id/product_name /sys/class/dmi/id/sys_vendor; {NICS}");
        assert_eq!(on(&format!("--instance={name}"), &script)?, format!("{name}\nAmazon EC2\n{nics}\n"));
    }
    Ok(())
}

#[test]
fn the_verbs_report_the_types_names_and_limits() -> Result<()> {
    let Some(rdma) = or_skip("instance types under the verbs", conda_stack())? else { return Ok(()) };
    let report = |options, device| {
        let text = on(options, &format!("'{}' -v -d {device}", rdma.program("ibv_devinfo").display()))?;
        anyhow::Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    assert!(report("--instance=p6-b300.48xlarge", "rdmap163s0")?.contains(" max_qp_wr: 2048 "));
    assert!(report("--instance=c5n.18xlarge", "rdmap0s31")?.contains(" max_sge_rd: 0 "));
    assert!(report("--instance=p4d.24xlarge --passive", "rdmap144s27")?.contains(" node_guid: 0000:0000:0000:0000 "));
    Ok(())
}

#[test]
fn a_p5s_guids_pair_its_nics_and_differ_between_hosts() -> Result<()> {
    let cat = "cat /sys/class/infiniband/rdmap79s0/node_guid /sys/class/infiniband/rdmap8?s0/node_guid";
    let script = format!("{cat}; '{}' ssh b '{cat}'", testbed::artefacts::efa_sim()?.display());
    let text = on("--instance=p5.48xlarge --hosts=a,b", &script)?;
    let cards: Vec<_> = text.lines().map(|guid| &guid[10..]).collect();
    assert_eq!(cards, ["0000:4f00", "0000:4f01", "0000:5100", "0000:5101"].repeat(2));
    assert_eq!(text.lines().collect::<BTreeSet<_>>().len(), 8);
    Ok(())
}

#[test]
fn a_nic_is_found_through_its_bus_as_nccl_finds_it() -> Result<()> {
    let nic = "/sys/class/pci_bus/0000:93/../../0000:93:00.0";
    let script = format!("readlink /sys/class/pci_bus/0000:93; ls {nic}/infiniband; cat {nic}/max_link_*");
    let bus = "../../devices/pci0000:88/0000:88:00.0/0000:89:00.0/0000:8a:01.0/pci_bus/0000:93";
    assert_eq!(on("--instance=p5.48xlarge", &script)?, format!("{bus}\nrdmap147s0\n16.0 GT/s PCIe\n8\n"));
    Ok(())
}

#[test]
fn hwloc_finds_a_p5s_switches_on_two_nodes() -> Result<()> {
    let Some(rdma) = or_skip("hwloc on an instance type", conda_stack())? else { return Ok(()) };
    let lstopo = rdma.program("lstopo-no-graphics");
    let xml = on("--instance=p5.48xlarge", &format!("'{}' --whole-io --of xml 2>&1", lstopo.display()))?;
    assert!(xml.starts_with("<?xml"), "hwloc complains: {xml}");
    let count = |text: &str, pattern| text.matches(pattern).count();
    assert_eq!(count(&xml, "pci_link_speed=\"15.75"), 8 * (2 + 4 + 4), "{xml}");
    let switches: Vec<_> = xml.split("bridge_type=\"0-1\"").skip(1).map(|root| count(root, "[1d0f:efa1] [")).collect();
    assert_eq!(switches, [4; 8], "{xml}");
    // The PCI tree of a node is listed after it. A machine with one processor has none to give the second.
    if std::thread::available_parallelism()?.get() > 1 {
        let nodes = xml.split("type=\"NUMANode\"").map(|node| count(node, "[1d0f:efa1] ["));
        assert_eq!(nodes.filter(|&nics| nics != 0).collect::<Vec<_>>(), [16, 16], "{xml}");
    }
    Ok(())
}

#[test]
fn devices_and_profile_override_the_type() -> Result<()> {
    assert_eq!(on("--instance=p5.48xlarge --devices=5", NICS)?, "5 rdmap79s0 rdmap96s0 0xefa1 100\n");
    assert_eq!(on("--instance=c5n.18xlarge --devices=32", NICS)?, "32 rdmap0s31 rdmap254s31 0xefa0 100\n");
    assert_eq!(on("--instance=p5en.48xlarge --profile=efa0", NICS)?, "16 rdmap85s0 rdmap163s0 0xefa0 100\n");
    Ok(())
}

#[test]
fn profiles_lists_the_types_and_marks_what_is_borrowed() -> Result<()> {
    let list = efa_sim(&["profiles"])?.stdout_text()?;
    let rows: Vec<_> = list.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for row in ["c5n.18xlarge 1 0xefa0 100 no no 4096* 2 0", "p6-b300.48xlarge 16 0xefa3* 400 yes yes 2048 2* 4*"] {
        assert!(rows.contains(&row.into()), "{list}");
    }
    let p5en = efa_sim(&["profiles", "p5en.48xlarge"])?.stdout_text()?;
    assert!(p5en.contains("\npart_id = 0xefa2\n") && p5en.contains("\nmax_qp = 256  # borrowed\n"), "{p5en}");

    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, p5en)?;
    assert!(efa_sim(&["profiles"])?.arg(file.path()).stdout_text()?.contains("\nlink_gbps = 200\n"));
    Ok(())
}

#[test]
fn an_unknown_type_gets_the_list() -> Result<()> {
    assert_fails(&mut efa_sim(&["run", "--instance=p5", "true"])?, 125, &TYPES.map(|(name, _)| name).join(", "))
}
