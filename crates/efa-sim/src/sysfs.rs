// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The files that stand in for one host's `/sys` and `/dev`.

use std::fs::{self, File};
use std::io::Result;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use efa_sim_kernel::Kernel;
use efa_sim_kernel::identity::{CHAR_MAJOR, DRIVER_ABI, DeviceIndex, NODE_TYPE, VENDOR_ID};
use efa_sim_kernel::protocol::PROFILE_FILE;
use efa_sim_model::Cluster;
use efa_sim_model::fabric::{HostId, NicId};

const PCI_DEVICES: &str = "sys/bus/pci/devices";

/// The parts of the real machine that every host shares.
pub struct Machine {
    /// Its own PCI functions, but for real EFAs.
    functions: Vec<PathBuf>,
    /// Its NUMA nodes that have processors.
    nodes: Vec<NumaNode>,
}

struct NumaNode {
    number: u32,
    cpu_map: String,
    cpu_list: String,
}

impl Machine {
    /// Reads the real `/sys`. What it lacks is left out.
    pub fn survey() -> Self {
        let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let read = |folder: &Path, file| fs::read_to_string(folder.join(file)).unwrap_or_default().trim().to_owned();
        // Inside another run, this also leaves out that run's devices.
        let is_efa = |function: &PathBuf| {
            read(function, "vendor") == format!("{VENDOR_ID:#06x}") && read(function, "device").starts_with("0xefa")
        };
        let node = |folder: PathBuf| {
            let number = folder.file_name()?.to_str()?.strip_prefix("node")?.parse().ok()?;
            let node = NumaNode { number, cpu_map: read(&folder, "cpumap"), cpu_list: read(&folder, "cpulist") };
            (!node.cpu_list.is_empty()).then_some(node)
        };
        let mut nodes: Vec<_> = list("/sys/devices/system/node".as_ref()).filter_map(node).collect();
        nodes.sort_by_key(|node| node.number);
        Self { functions: list(&Path::new("/").join(PCI_DEVICES)).filter(|path| !is_efa(path)).collect(), nodes }
    }
}

/// The folder of one host.
pub struct HostFiles {
    root: PathBuf,
    /// The folder of an earlier host.
    twin: Option<PathBuf>,
    host: HostId,
    /// For each NIC, the values that its `hw_counters` files hold.
    shown: Vec<Vec<u64>>,
    /// Whether a program has ever looked at a counter, after which they are kept up to date.
    pub is_watched: bool,
}

impl HostFiles {
    /// Writes a host's files under `root`, but for the counters, which appear when a program first
    /// looks for them. Files that `twin` has too are links to its own, which saves most of the space.
    pub fn create(
        root: PathBuf,
        host: HostId,
        cluster: &Cluster,
        machine: &Machine,
        twin: Option<&Self>,
    ) -> Result<Self> {
        let (nics, twin) = (cluster.fabric().nics_of(host), twin.map(|twin| twin.root.clone()));
        let files = Self { root, twin, host, shown: vec![Vec::new(); nics.iter().len()], is_watched: false };
        files.write(PROFILE_FILE, format!("{}\n", cluster.profile()))?;
        files.write("sys/class/infiniband_verbs/abi_version", "6\n")?;
        fs::create_dir_all(files.root.join("sys/bus/pci/drivers/efa"))?;
        nics.iter().try_for_each(|nic| files.add_device(cluster, nic, machine))?;
        for function in &machine.functions {
            symlink(function, files.root.join(PCI_DEVICES).join(function.file_name().unwrap_or_default()))?;
        }
        Ok(files)
    }

    /// Does something to a file, and makes its folder if that turns out to be needed.
    fn at<T>(&self, path: &str, make: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let path = self.root.join(path);
        make(&path).or_else(|_| path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(&path)))
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let twin = self.twin.as_ref().map(|twin| twin.join(path));
        let same = twin.filter(|twin| fs::read(twin).is_ok_and(|bytes| bytes == content.as_ref()));
        let linked = same.is_some_and(|same| self.at(path, |path| fs::hard_link(&same, path)).is_ok());
        if linked { Ok(()) } else { self.at(path, |path| fs::write(path, &content)) }
    }

    /// Makes a relative link, as sysfs does.
    fn link(&self, path: &str, target: &str) -> Result<()> {
        let target = "../".repeat(path.matches('/').count() - 1) + target.trim_start_matches("sys/");
        self.at(path, |path| symlink(&target, path))
    }

    fn add_device(&self, cluster: &Cluster, nic: NicId, machine: &Machine) -> Result<()> {
        let (fabric, profile) = (cluster.fabric(), cluster.profile());
        let (index, part) = (DeviceIndex(fabric.index(nic)), profile.part_id);
        let pci = function_folder(index);
        let (ib, verbs) = (device_folder(index), format!("{pci}/infiniband_verbs/{}", index.node_name()));
        let modalias = format!("pci:v{VENDOR_ID:08X}d{part:08X}sv{VENDOR_ID:08X}sd{part:08X}bc02sc00i00");
        // As on an instance, each node gets an equal run of the NICs.
        let node = machine.nodes.get(index.0 * machine.nodes.len() / cluster.config().devices);
        let files = [
            (&pci, "vendor", format!("{VENDOR_ID:#06x}")),
            (&pci, "device", format!("{part:#06x}")),
            (&pci, "subsystem_vendor", format!("{VENDOR_ID:#06x}")),
            (&pci, "subsystem_device", format!("{part:#06x}")),
            (&pci, "class", "0x020000".into()),
            (&pci, "revision", "0x00".into()),
            (&pci, "modalias", modalias),
            (&pci, "irq", "0".into()),
            (&pci, "resource", vec![format!("{0:#018x} {0:#018x} {0:#018x}", 0); 7].join("\n")),
            (&pci, "numa_node", node.map_or("-1".into(), |node| node.number.to_string())),
            (&ib, "node_type", format!("{NODE_TYPE}: unspecified")),
            (&ib, "node_desc", format!("efa-sim: {}", profile.description)),
            (&ib, "node_guid", grouped(&fabric.guid(nic))),
            (&ib, "sys_image_guid", grouped(&[0; 8])),
            (&ib, "fw_ver", "0.0.0.0".into()),
            (&ib, "hw_counters/lifespan", "0".into()),
            (&ib, "ports/1/hw_counters/lifespan", "0".into()),
            (&ib, "ports/1/state", "4: ACTIVE".into()),
            (&ib, "ports/1/phys_state", "5: LinkUp".into()),
            (&ib, "ports/1/link_layer", "Unknown".into()),
            (&ib, "ports/1/lid", "0x0".into()),
            (&ib, "ports/1/rate", format!("{} Gb/sec", profile.link_gbps)),
            (&ib, "ports/1/gids/0", grouped(&fabric.gid(nic))),
            (&ib, "ports/1/gid_attrs/types/0", "IB/RoCE v1".into()),
            (&ib, "ports/1/pkeys/0", "0xffff".into()),
            (&verbs, "ibdev", index.name()),
            (&verbs, "dev", format!("{CHAR_MAJOR}:{}", index.char_minor())),
            (&verbs, "abi_version", DRIVER_ABI.to_string()),
        ];
        let locality = node.into_iter().flat_map(|node| {
            [(&pci, "local_cpus", node.cpu_map.clone()), (&pci, "local_cpulist", node.cpu_list.clone())]
        });
        for (folder, file, line) in files.into_iter().chain(locality) {
            self.write(&format!("{folder}/{file}"), line + "\n")?;
        }
        self.write(&format!("{pci}/config"), configuration_space(part))?;
        self.link(&format!("{pci}/driver"), "sys/bus/pci/drivers/efa")?;
        self.link(&format!("{pci}/subsystem"), "sys/bus/pci")?;
        self.link(&format!("{ib}/device"), &pci)?;
        self.link(&format!("{verbs}/device"), &pci)?;
        self.link(&format!("{PCI_DEVICES}/{}:00.0", index.pci_bus()), &pci)?;
        self.link(&format!("sys/class/infiniband/{}", index.name()), &ib)?;
        self.link(&format!("sys/class/infiniband_verbs/{}", index.node_name()), &verbs)?;
        self.write(&format!("dev/infiniband/{}", index.node_name()), "")
    }

    /// Rewrites the `hw_counters` that have changed.
    pub fn update_counters(&mut self, kernel: &mut Kernel) -> Result<()> {
        for (index, nic) in kernel.cluster().fabric().nics_of(self.host).iter().enumerate() {
            let port = kernel.cluster().port_counters(nic).named().map(|counter| ("ports/1/hw_counters", counter));
            let driver = kernel.driver_counters(nic).into_iter().map(|counter| ("hw_counters", counter));
            let counters: Vec<_> = port.chain(driver).collect();
            for (place, &(folder, (name, value))) in counters.iter().enumerate() {
                let before = self.shown[index].get(place).copied();
                if before != Some(value) {
                    // The file is written in place, for readers that keep it open, and is never empty.
                    let path = format!("{}/{folder}/{name}", device_folder(DeviceIndex(index)));
                    let file =
                        self.at(&path, |path| File::options().write(true).create(true).truncate(false).open(path))?;
                    let text = format!("{value}\n");
                    file.write_all_at(text.as_bytes(), 0)?;
                    if before > Some(value) {
                        file.set_len(text.len() as u64)?;
                    }
                }
            }
            self.shown[index] = counters.iter().map(|&(_, (_, value))| value).collect();
        }
        Ok(())
    }
}

fn function_folder(index: DeviceIndex) -> String {
    format!("sys/devices/pci{0}/{0}:00.0", index.pci_bus())
}

fn device_folder(index: DeviceIndex) -> String {
    format!("{}/infiniband/{}", function_folder(index), index.name())
}

/// The PCI header of an Ethernet controller that is a bus master, and lists no capabilities.
fn configuration_space(part: u16) -> [u8; 256] {
    let mut space = [0; 256];
    for (offset, value) in
        [(0x00, VENDOR_ID), (0x02, part), (0x04, 0x0006), (0x0a, 0x0200), (0x2c, VENDOR_ID), (0x2e, part)]
    {
        space[offset..offset + 2].copy_from_slice(&value.to_le_bytes());
    }
    space
}

fn grouped(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}
