// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What surrounds the NICs, and is alike on every host: the PCI tree, the NUMA nodes and DMI.

use std::io::Result;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use efa_sim_kernel::identity::VENDOR_ID;
use efa_sim_model::fabric::FIRST_BUS;

use super::numa::{self, Node};
use super::pci::{self, Bridge, Function};
use super::tree::{Tree, list, read};
use crate::instance::{Instance, RootBus};

/// Without an instance type, a PCI domain of their own keeps the NICs clear of the machine's devices.
const SPARE_DOMAIN: &str = "0efa";

/// The machine that a host appears to be.
#[derive(Default)]
pub struct Machine {
    /// Each NIC's PCI function.
    pub nics: Vec<Function>,
    bridges: Vec<Bridge>,
    root_buses: Vec<u8>,
    /// The real machine's PCI functions that stay in sight.
    real_functions: Vec<PathBuf>,
    /// The nodes that take the place of the real machine's, if it has too few.
    made_up_nodes: Vec<Node>,
    instance_type: Option<&'static str>,
}

impl Machine {
    /// The real machine, with `count` NICs in the place of any EFAs that it has.
    pub fn real(count: usize) -> Self {
        let nodes = numa::of_this_machine();
        let nic = |index| Function {
            folder: format!("sys/devices/pci{SPARE_DOMAIN}:{0:02x}/{SPARE_DOMAIN}:{0:02x}:00.0", FIRST_BUS + index),
            // As on an instance, each node gets an equal run of the NICs.
            node: nodes.get(index * nodes.len() / count).cloned(),
            link: None,
        };
        let is_amazons = |function: &Path| read(function, "vendor") == format!("{VENDOR_ID:#06x}");
        // Inside another run, this also leaves out that run's devices.
        let is_efa = |function: &Path| is_amazons(function) && read(function, "device").starts_with("0xefa");
        let real_functions = list(&Path::new("/").join(pci::DEVICES)).filter(|path| !is_efa(path)).collect();
        Self { nics: (0..count).map(nic).collect(), real_functions, ..Self::default() }
    }

    /// An instance, which has the real machine's processors and memory, and none of its PCI devices.
    pub fn of_type(instance: &Instance) -> Self {
        let mut machine = Self { instance_type: Some(instance.name), ..Self::default() };
        let mut nodes = numa::of_this_machine();
        if nodes.len() < instance.numa_nodes {
            nodes = numa::made_up(instance.numa_nodes);
            machine.made_up_nodes.clone_from(&nodes);
        }
        for root in &instance.roots {
            let node = root.node.map(|node| &nodes[node * nodes.len() / instance.numa_nodes]);
            machine.add_root(instance, root, node);
        }
        machine
    }

    /// Adds a root bus with its NICs. A switch takes the next two buses for itself, and the port
    /// numbered N on the second of them leads to the Nth bus after that.
    fn add_root(&mut self, instance: &Instance, root: &RootBus, node: Option<&Node>) {
        let function = |parent: &str, bus: u8, device_and_function: u8, link| Function {
            folder: format!("{parent}/0000:{bus:02x}:{:02x}.{}", device_and_function >> 3, device_and_function & 7),
            node: node.cloned(),
            link,
        };
        let mut add_bridge = |parent: &str, port, buses: [u8; 3], link| {
            let function = function(parent, buses[0], port, link);
            let folder = function.folder.clone();
            self.bridges.push(Bridge { function, buses });
            folder
        };
        let (bus, last) = (root.bus, root.nics.last().map_or(root.bus, |&last| last));
        let mut parent = root_folder(bus);
        if root.has_switch() {
            parent = add_bridge(&parent, 0, [bus, bus + 1, last], instance.switch_link);
            parent = add_bridge(&parent, 0, [bus + 1, bus + 2, last], instance.switch_link);
        }
        for &nic in &root.nics {
            let port =
                root.has_switch().then(|| add_bridge(&parent, nic - bus - 3, [bus + 2, nic, nic], instance.nic_link));
            self.nics.push(function(port.as_ref().unwrap_or(&parent), nic, instance.slot << 3, instance.nic_link));
        }
        self.root_buses.push(bus);
    }

    /// Writes all but the NICs. `serial` tells this host from every other.
    pub fn write(&self, tree: &Tree, serial: u64) -> Result<()> {
        self.root_buses.iter().try_for_each(|&bus| pci::write_bus(tree, &root_folder(bus), bus))?;
        self.bridges.iter().try_for_each(|bridge| bridge.write(tree))?;
        for function in &self.real_functions {
            let name = function.file_name().unwrap_or_default().to_string_lossy();
            tree.at(&format!("{}/{name}", pci::DEVICES), |path| symlink(function, path))?;
        }
        numa::write(tree, &self.made_up_nodes)?;
        let Some(instance_type) = self.instance_type else { return Ok(()) };
        let dmi = [
            ("product_name", instance_type.into()),
            ("sys_vendor", "Amazon EC2".into()),
            // libfabric names a peer by this, the instance's id, when it reports an error.
            ("board_asset_tag", format!("i-{serial:017x}")),
        ];
        tree.write_lines("sys/devices/virtual/dmi/id", dmi)?;
        tree.link("sys/class/dmi/id", "sys/devices/virtual/dmi/id")
    }
}

fn root_folder(bus: u8) -> String {
    format!("sys/devices/pci0000:{bus:02x}")
}
