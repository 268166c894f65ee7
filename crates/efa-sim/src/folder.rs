// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The run's private folder: the socket, and the files that stand in for `/sys` and `/dev`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use efa_sim_kernel::identity::{CHAR_MAJOR, DRIVER_ABI, DeviceIndex, NODE_TYPE, VENDOR_ID};
use efa_sim_kernel::protocol::{PROFILE_FILE, SOCKET_FILE};
use efa_sim_model::Cluster;
use efa_sim_model::fabric::{Fabric, NicId};
use efa_sim_model::profile::Profile;
use rustix::fs::{FlockOperation, flock};
use tempfile::TempDir;

const PREFIX: &str = "efa-sim-run-";
/// A socket's path holds 107 bytes, of which ours take some.
const LONGEST_PARENT: usize = 75;

pub struct Folder {
    root: TempDir,
    /// Held for the length of the run, which tells its folder from one that was left behind.
    _lock: fs::File,
}

impl Folder {
    pub fn create(cluster: &Cluster) -> Result<Self> {
        let usable = |path: &PathBuf| path.as_os_str().len() <= LONGEST_PARENT && is_loadable(path);
        let parent = std::env::temp_dir().canonicalize().ok().filter(usable).unwrap_or_else(|| "/tmp".into());
        remove_stale(&parent);
        let root =
            tempfile::Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(0o700)).tempdir_in(&parent);
        let root = root.with_context(|| format!("cannot make a folder in {}", parent.display()))?;
        let lock = fs::File::open(root.path())?;
        flock(&lock, FlockOperation::LockExclusive)?;
        let folder = Self { root, _lock: lock };
        folder.write(PROFILE_FILE, &cluster.profile().to_string())?;
        folder.write("sys/class/infiniband_verbs/abi_version", "6")?;
        for nic in cluster.fabric().nics() {
            folder.add_device(cluster.fabric(), nic, cluster.profile()).context("cannot write the device's files")?;
        }
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        self.root.path()
    }

    /// A name for a library that can go in `LD_PRELOAD`.
    pub fn loadable_name(&self, library: &Path) -> Result<PathBuf> {
        if is_loadable(library) {
            return Ok(library.to_owned());
        }
        let link = self.path().join(library.file_name().unwrap_or_default());
        symlink(library, &link)?;
        Ok(link)
    }

    fn place(&self, path: &str) -> std::io::Result<PathBuf> {
        let path = self.path().join(path);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(path)
    }

    fn write(&self, path: &str, line: &str) -> std::io::Result<()> {
        fs::write(self.place(path)?, format!("{line}\n"))
    }

    /// Makes a relative link, as sysfs does.
    fn link(&self, path: &str, target: &str) -> std::io::Result<()> {
        let up = "../".repeat(path.matches('/').count() - 1);
        symlink(up + target.trim_start_matches("sys/"), self.place(path)?)
    }

    fn add_device(&self, fabric: &Fabric, nic: NicId, profile: &Profile) -> std::io::Result<()> {
        let id = DeviceIndex(fabric.index(nic));
        let (name, node, part) = (id.name(), id.node_name(), profile.part_id);
        let slot = format!("{}:00.0", id.pci_bus());
        let pci = format!("sys/devices/pci{}/{slot}", id.pci_bus());
        let (ib, verbs) = (format!("{pci}/infiniband/{name}"), format!("{pci}/infiniband_verbs/{node}"));
        let modalias = format!("pci:v{VENDOR_ID:08X}d{part:08X}sv{VENDOR_ID:08X}sd{part:08X}bc02sc00i00");
        let files = [
            (&pci, "vendor", format!("{VENDOR_ID:#06x}")),
            (&pci, "device", format!("{part:#06x}")),
            (&pci, "class", "0x020000".into()),
            (&pci, "modalias", modalias),
            (&pci, "numa_node", "-1".into()),
            (&ib, "node_type", format!("{NODE_TYPE}: unspecified")),
            (&ib, "node_desc", format!("efa-sim: {}", profile.description)),
            (&ib, "node_guid", grouped(&fabric.guid(nic))),
            (&ib, "sys_image_guid", grouped(&[0; 8])),
            (&ib, "fw_ver", "0.0.0.0".into()),
            (&ib, "ports/1/state", "4: ACTIVE".into()),
            (&ib, "ports/1/phys_state", "5: LinkUp".into()),
            (&ib, "ports/1/link_layer", "Unknown".into()),
            (&ib, "ports/1/lid", "0x0".into()),
            (&ib, "ports/1/rate", format!("{} Gb/sec", profile.link_gbps)),
            (&ib, "ports/1/gids/0", grouped(&fabric.gid(nic))),
            (&ib, "ports/1/gid_attrs/types/0", "IB/RoCE v1".into()),
            (&ib, "ports/1/pkeys/0", "0xffff".into()),
            (&verbs, "ibdev", name.clone()),
            (&verbs, "dev", format!("{CHAR_MAJOR}:{}", id.char_minor())),
            (&verbs, "abi_version", DRIVER_ABI.to_string()),
        ];
        for (folder, file, line) in files {
            self.write(&format!("{folder}/{file}"), &line)?;
        }
        fs::create_dir_all(self.path().join("sys/bus/pci/drivers/efa"))?;
        self.link(&format!("{pci}/driver"), "sys/bus/pci/drivers/efa")?;
        self.link(&format!("{pci}/subsystem"), "sys/bus/pci")?;
        self.link(&format!("{ib}/device"), &pci)?;
        self.link(&format!("{verbs}/device"), &pci)?;
        self.link(&format!("sys/bus/pci/devices/{slot}"), &pci)?;
        let [ib_class, verbs_class, node] = entrances(id);
        self.link(&ib_class, &ib)?;
        self.link(&verbs_class, &verbs)?;
        fs::write(self.place(&node)?, "")
    }

    pub fn remove_device(&self, id: DeviceIndex) {
        for path in entrances(id) {
            let _ = fs::remove_file(self.path().join(path));
        }
    }
}

/// The paths by which programs find a device.
fn entrances(id: DeviceIndex) -> [String; 3] {
    let (name, node) = (id.name(), id.node_name());
    [
        format!("sys/class/infiniband/{name}"),
        format!("sys/class/infiniband_verbs/{node}"),
        format!("dev/infiniband/{node}"),
    ]
}

fn grouped(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

/// The dynamic linker splits its lists at spaces and colons, and expands dollars.
fn is_loadable(path: &Path) -> bool {
    !path.to_string_lossy().contains([' ', ':', '$'])
}

/// Removes this user's folders whose runs were killed outright, and so could not.
fn remove_stale(parent: &Path) {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)) {
        let path = entry.path();
        let ours =
            entry.metadata().is_ok_and(|status| status.is_dir() && status.uid() == rustix::process::geteuid().as_raw());
        // The socket appears only once the lock is held.
        let unlocked = || {
            fs::File::open(&path).is_ok_and(|folder| flock(folder, FlockOperation::NonBlockingLockExclusive).is_ok())
        };
        if ours && path.join(SOCKET_FILE).exists() && unlocked() {
            let _ = fs::remove_dir_all(&path);
        }
    }
}
