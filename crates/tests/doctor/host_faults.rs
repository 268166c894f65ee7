//! Faults of the kernel's set-up, the device node and the process's limits.

use anyhow::Result;
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet};
use serde_json::json;

use crate::patient::{Patient, list, text};

#[test]
fn no_hardware() -> Result<()> {
    let report = Patient::new()?.with_sysfs_changed("rm -r bus class").examine()?;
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
        let patient = Patient::new()?.with_sysfs_changed("rm -r class").after(change);
        patient.examine()?.assert_finds("driver-not-bound", state, fix);
    }
    Ok(())
}

#[test]
fn no_uverbs_module() -> Result<()> {
    let report = Patient::new()?.with_sysfs_changed("rm -r class/infiniband_verbs").examine()?;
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
        let report = Patient::new()?.sabotage(fault)?.examine()?;
        assert_eq!(report.assert_finds(id, "/dev/infiniband/uverbs0", fix)["device"], "rdmap79s0");
        assert_eq!(report.json["devices"][0]["accessible"], false);
    }
    Ok(())
}

#[test]
fn the_node_of_another_device() -> Result<()> {
    let patient = Patient::new()?.with_sysfs_changed("echo 231:200 > class/infiniband_verbs/uverbs0/dev");
    patient.examine()?.assert_finds("node-wrong", "not the character device 231:200", "renamed");
    Ok(())
}

#[test]
fn little_locked_memory() -> Result<()> {
    // Root would be exempt. This affects only the test's thread and its children.
    let mut sets = thread::capabilities(None)?;
    sets.inheritable.remove(CapabilitySet::IPC_LOCK);
    thread::set_capabilities(None, sets)?;
    match thread::remove_capability_from_bounding_set(CapabilitySet::IPC_LOCK) {
        Ok(()) | Err(Errno::PERM) => {}
        Err(error) => return Err(error.into()),
    }

    let report = Patient::new()?.after("ulimit -l 64").examine()?;
    assert_eq!(report.json["memlock"], json!({ "soft": 65536, "hard": 65536, "exempt": false }));
    let [finding] = list(&report.json["findings"]) else { panic!("{:#}", report.json) };
    assert_eq!([&finding["id"], &finding["severity"]], ["memlock-low", "problem"]);
    assert!(text(&finding["summary"]).contains("64 KiB"));
    assert!(text(&finding["fix"]).contains("--ulimit memlock=-1"));
    Ok(())
}
