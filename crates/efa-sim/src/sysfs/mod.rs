// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The files that stand in for one host's `/sys` and `/dev`.

mod machine;
mod numa;
mod pci;
mod tree;

use std::fs::{self, File};
use std::io::Result;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use efa_sim_kernel::Kernel;
use efa_sim_kernel::identity::{CHAR_MAJOR, DRIVER_ABI, DeviceIndex, NODE_TYPE};
use efa_sim_kernel::protocol::PROFILE_FILE;
use efa_sim_model::Cluster;
use efa_sim_model::fabric::{HostId, NicId};

pub use machine::Machine;
use pci::Function;
use tree::Tree;

/// The folder of one host.
pub struct HostFiles {
    tree: Tree,
    nics: Vec<NicFiles>,
    /// Whether a program has ever looked at a counter, after which they are kept up to date.
    pub is_watched: bool,
}

/// The files of one NIC that change.
struct NicFiles {
    nic: NicId,
    /// The folder that `/sys/class/infiniband` leads to.
    folder: String,
    /// The values that its `hw_counters` files hold.
    shown: Vec<u64>,
}

impl HostFiles {
    /// Writes a host's files under `root`, but for the counters, which appear when a program first
    /// looks for them. `twin` is an earlier host, if there is one.
    pub fn create(
        root: PathBuf,
        host: HostId,
        cluster: &Cluster,
        machine: &Machine,
        twin: Option<&Self>,
    ) -> Result<Self> {
        let tree = Tree { root, twin: twin.map(|twin| twin.tree.root.clone()) };
        tree.write(PROFILE_FILE, format!("{}\n", cluster.profile()))?;
        tree.write("sys/class/infiniband_verbs/abi_version", "6\n")?;
        fs::create_dir_all(tree.root.join("sys/bus/pci/drivers/efa"))?;
        machine.write(&tree, (u64::from(cluster.config().fabric_id) << 16) | host.0 as u64)?;
        let nics = cluster.fabric().nics_of(host).iter().zip(&machine.nics);
        let nics =
            nics.map(|(nic, function)| NicFiles::create(&tree, cluster, nic, function)).collect::<Result<_>>()?;
        Ok(Self { tree, nics, is_watched: false })
    }

    /// Removes what a failed `create` has left under `root`, so that it can be tried again.
    pub fn remove(root: &Path) {
        let _ = fs::remove_file(root.join(PROFILE_FILE));
        ["sys", "dev"].iter().for_each(|folder| _ = fs::remove_dir_all(root.join(folder)));
    }

    /// Rewrites the `hw_counters` that have changed.
    pub fn update_counters(&mut self, kernel: &mut Kernel) -> Result<()> {
        self.nics.iter_mut().try_for_each(|nic| nic.update_counters(&self.tree, kernel))
    }
}

impl NicFiles {
    fn create(tree: &Tree, cluster: &Cluster, nic: NicId, function: &Function) -> Result<Self> {
        let (fabric, profile) = (cluster.fabric(), cluster.profile());
        let (name, index, pci) = (fabric.name(nic), DeviceIndex(fabric.index(nic)), &function.folder);
        function.write_nic(tree, profile.part_id)?;

        let folder = format!("{pci}/infiniband/{name}");
        let files = [
            ("node_type", format!("{NODE_TYPE}: unspecified")),
            ("node_desc", format!("efa-sim: {}", profile.description)),
            ("node_guid", grouped(&fabric.guid(nic))),
            ("sys_image_guid", grouped(&[0; 8])),
            ("fw_ver", "0.0.0.0".into()),
            ("hw_counters/lifespan", "0".into()),
            ("ports/1/hw_counters/lifespan", "0".into()),
            ("ports/1/state", "4: ACTIVE".into()),
            ("ports/1/phys_state", "5: LinkUp".into()),
            ("ports/1/link_layer", "Unknown".into()),
            ("ports/1/lid", "0x0".into()),
            ("ports/1/rate", format!("{} Gb/sec", profile.link_gbps)),
            ("ports/1/gids/0", grouped(&fabric.gid(nic))),
            ("ports/1/gid_attrs/types/0", "IB/RoCE v1".into()),
            ("ports/1/pkeys/0", "0xffff".into()),
        ];
        tree.write_lines(&folder, files)?;
        tree.link(&format!("{folder}/device"), pci)?;
        tree.link(&format!("sys/class/infiniband/{name}"), &folder)?;

        let verbs = format!("{pci}/infiniband_verbs/{}", index.node_name());
        let numbers = format!("{CHAR_MAJOR}:{}", index.char_minor());
        tree.write_lines(&verbs, [("ibdev", name), ("dev", numbers), ("abi_version", DRIVER_ABI.to_string())])?;
        tree.link(&format!("{verbs}/device"), pci)?;
        tree.link(&format!("sys/class/infiniband_verbs/{}", index.node_name()), &verbs)?;
        tree.write(&format!("dev/infiniband/{}", index.node_name()), "")?;
        Ok(Self { nic, folder, shown: Vec::new() })
    }

    fn update_counters(&mut self, tree: &Tree, kernel: &mut Kernel) -> Result<()> {
        let port = kernel.cluster().port_counters(self.nic).named().map(|counter| ("ports/1/hw_counters", counter));
        let driver = kernel.driver_counters(self.nic).into_iter().map(|counter| ("hw_counters", counter));
        let counters: Vec<_> = port.chain(driver).collect();
        for (place, &(folder, (name, value))) in counters.iter().enumerate() {
            let before = self.shown.get(place).copied();
            if before != Some(value) {
                // The file is written in place, for readers that keep it open, and is never empty.
                let path = format!("{}/{folder}/{name}", self.folder);
                let file =
                    tree.at(&path, |path| File::options().write(true).create(true).truncate(false).open(path))?;
                let text = format!("{value}\n");
                file.write_all_at(text.as_bytes(), 0)?;
                if before > Some(value) {
                    file.set_len(text.len() as u64)?;
                }
            }
        }
        self.shown = counters.iter().map(|&(_, (_, value))| value).collect();
        Ok(())
    }
}

fn grouped(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}
