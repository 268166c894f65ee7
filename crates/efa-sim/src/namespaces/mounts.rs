// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The files that a host does not share with the machine.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use efa_sim_model::fabric::{Fabric, HostId};
use rustix::mount::{MountFlags, mount, mount_bind};

use super::network::{INTERFACE, address, ethernet_address};
use crate::folder::host_folder;

const SHARED_MEMORY: &str = "/dev/shm";

/// The folder of what all hosts have alike. No host's name starts with a dot.
fn common_folder(root: &Path) -> PathBuf {
    host_folder(root, ".common")
}

/// The folder that leads each host's `PATH`. Its `ssh` is `efa-sim ssh`.
pub fn programs_folder(root: &Path) -> PathBuf {
    common_folder(root).join("bin")
}

/// Writes the files that all hosts of the cluster in `root` have alike.
pub fn write_common(root: &Path, fabric: &Fabric) -> Result<()> {
    fs::create_dir_all(programs_folder(root))?;
    symlink(std::env::current_exe()?, programs_folder(root).join("ssh"))?;
    let mut hosts = String::from("127.0.0.1 localhost\n::1 localhost\n");
    hosts.extend(fabric.hosts().map(|host| format!("{} {}\n", address(host), fabric.host_name(host))));
    fs::write(common_folder(root).join("hosts"), hosts)?;

    // Other sources of names ask a daemon of the machine's, which would answer from outside.
    let sources = fs::read_to_string("/etc/nsswitch.conf").unwrap_or_default();
    let others = sources.lines().filter(|line| !line.trim_start().starts_with("hosts"));
    let lines: Vec<_> = others.chain(["hosts: files\n"]).collect();
    Ok(fs::write(common_folder(root).join("nsswitch.conf"), lines.join("\n"))?)
}

/// Mounts a host's own files over the machine's. This process must be in the host's mount namespace.
pub fn mount_own(root: &Path, host: HostId, name: &str, interface_index: u32) -> Result<()> {
    let (own, common) = (host_folder(root, name), common_folder(root));
    let id = format!("{:032x}", fastrand::u128(..));
    fs::write(own.join("boot_id"), [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-") + "\n")?;
    fs::write(own.join("hostname"), format!("{name}\n"))?;
    write_interfaces(&own, host, interface_index)?;

    let bind = |source: PathBuf, target: &str| {
        mount_bind(source, target).with_context(|| format!("cannot mount a file of its own on {target}"))
    };
    bind(common.join("hosts"), "/etc/hosts")?;
    // UCX and NCCL take two processes with the same boot id to be on one host, and copy between them directly.
    bind(own.join("boot_id"), "/proc/sys/kernel/random/boot_id")?;
    for (source, target) in [
        (own.join("hostname"), "/etc/hostname"),
        (own.join("interfaces"), "/sys/devices/virtual/net"),
        (own.join("net"), "/sys/class/net"),
        (common.join("nsswitch.conf"), "/etc/nsswitch.conf"),
        // glibc asks this daemon for names before it reads any file.
        ("/dev/null".into(), "/var/run/nscd/socket"),
    ] {
        if Path::new(target).exists() {
            bind(source, target)?;
        }
    }
    mount_shared_memory(root).with_context(|| format!("cannot mount {SHARED_MEMORY}"))
}

/// Writes a stand-in for `/sys/class/net`, which lists the interfaces of whoever mounted sysfs.
/// A container that masks any part of sysfs may not mount it again.
fn write_interfaces(own: &Path, host: HostId, index: u32) -> Result<()> {
    fs::create_dir_all(own.join("net"))?;
    let ethernet = ethernet_address(host).map(|byte| format!("{byte:02x}")).join(":");
    let files = ["ifindex", "address", "type", "mtu", "flags", "operstate", "carrier"];
    for (interface, values) in [
        ("lo", ["1", "00:00:00:00:00:00", "772", "65536", "0x9", "unknown", "1"]),
        (INTERFACE, [&index.to_string(), &ethernet, "1", "1500", "0x1003", "up", "1"]),
    ] {
        let (folder, link) = (own.join("interfaces").join(interface), own.join("net").join(interface));
        if !link.is_symlink() {
            // UCX takes only links for interfaces.
            symlink(format!("../../devices/virtual/net/{interface}"), link)?;
        }
        fs::create_dir_all(&folder)?;
        files.iter().zip(values).try_for_each(|(file, value)| fs::write(folder.join(file), format!("{value}\n")))?;
    }
    Ok(())
}

/// Mounts an empty `/dev/shm`, but for the cluster's own folder if that is in there.
fn mount_shared_memory(root: &Path) -> Result<()> {
    let (cluster, target) = (File::open(root)?, Path::new(SHARED_MEMORY).canonicalize()?);
    mount("tmpfs", &target, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777")?;
    if root.starts_with(target) {
        fs::create_dir_all(root)?;
        mount_bind(format!("/proc/self/fd/{}", cluster.as_raw_fd()), root)?;
    }
    Ok(())
}
