// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One PCI function, as sysfs shows it.

use std::io::Result;

use efa_sim_kernel::identity::VENDOR_ID;

use super::numa::Node;
use super::tree::Tree;
use crate::instance::PcieLink;

/// The folder that has a link to every function.
pub const DEVICES: &str = "sys/bus/pci/devices";

const ETHERNET_CLASS: u16 = 0x0200;
const BRIDGE_CLASS: u16 = 0x0604;
/// The device id of the Nitro hypervisor's root ports and switch ports.
const NITRO_BRIDGE: u16 = 0x0200;

/// A NIC or a bridge.
pub struct Function {
    /// Its folder, which is inside its bridge's and named after its address.
    pub folder: String,
    pub node: Option<Node>,
    pub link: Option<PcieLink>,
}

/// A root port, or a port of a switch.
pub struct Bridge {
    pub function: Function,
    /// The bus that it is on, the bus behind it, and the highest bus behind it.
    pub buses: [u8; 3],
}

impl Bridge {
    /// Writes its files, and those of the bus behind it.
    pub fn write(&self, tree: &Tree) -> Result<()> {
        let mut space = configuration_space(NITRO_BRIDGE, BRIDGE_CLASS);
        // The header's type says that bus numbers follow.
        space[0x0e] = 1;
        space[0x18..0x1b].copy_from_slice(&self.buses);
        self.function.write(tree, NITRO_BRIDGE, BRIDGE_CLASS, &space)?;
        write_bus(tree, &self.function.folder, self.buses[1])
    }
}

impl Function {
    /// Writes the files of an EFA of this part.
    pub fn write_nic(&self, tree: &Tree, part: u16) -> Result<()> {
        let mut space = configuration_space(part, ETHERNET_CLASS);
        // The subsystem's vendor and device are the function's own.
        space.copy_within(..4, 0x2c);
        self.write(tree, part, ETHERNET_CLASS, &space)?;
        tree.link(&format!("{}/driver", self.folder), "sys/bus/pci/drivers/efa")
    }

    fn write(&self, tree: &Tree, device: u16, class: u16, space: &[u8]) -> Result<()> {
        let (folder, ids) = (&self.folder, format!("v{VENDOR_ID:08X}d{device:08X}sv{VENDOR_ID:08X}sd{device:08X}"));
        let speed = self.link.map_or("Unknown".into(), |link| format!("{}.0 GT/s PCIe", link.speed));
        let files = [
            ("vendor", format!("{VENDOR_ID:#06x}")),
            ("device", format!("{device:#06x}")),
            ("subsystem_vendor", format!("{VENDOR_ID:#06x}")),
            ("subsystem_device", format!("{device:#06x}")),
            ("class", format!("{class:#06x}00")),
            ("revision", "0x00".into()),
            ("modalias", format!("pci:{ids}bc{:02X}sc{:02X}i00", class >> 8, class & 0xff)),
            ("irq", "0".into()),
            ("resource", vec![format!("{0:#018x} {0:#018x} {0:#018x}", 0); 7].join("\n")),
            ("numa_node", self.node.as_ref().map_or("-1".into(), |node| node.number.to_string())),
            ("current_link_speed", speed.clone()),
            ("current_link_width", self.link.map_or(0, |link| link.width).to_string()),
            ("max_link_speed", speed),
            ("max_link_width", self.link.map_or(255, |link| link.width).to_string()),
        ];
        tree.write_lines(folder, files)?;
        if let Some(node) = &self.node {
            tree.write_lines(folder, [("local_cpus", node.cpu_map.clone()), ("local_cpulist", node.cpu_list.clone())])?;
        }
        tree.write(&format!("{folder}/config"), space)?;
        tree.link(&format!("{folder}/subsystem"), "sys/bus/pci")?;
        tree.link(&format!("{DEVICES}/{}", folder.rsplit('/').next().unwrap_or_default()), folder)
    }
}

/// Writes the folder of the bus that is behind the bridge in `parent`. NCCL's plug-in finds a NIC through it.
pub fn write_bus(tree: &Tree, parent: &str, bus: u8) -> Result<()> {
    let folder = format!("{parent}/pci_bus/0000:{bus:02x}");
    tree.link(&format!("{folder}/device"), parent)?;
    tree.link(&format!("sys/class/pci_bus/0000:{bus:02x}"), &folder)
}

/// The header of a bus master that lists no capabilities.
fn configuration_space(device: u16, class: u16) -> [u8; 256] {
    let mut space = [0; 256];
    for (offset, value) in [(0x00, VENDOR_ID), (0x02, device), (0x04, 0x0006), (0x0a, class)] {
        space[offset..offset + 2].copy_from_slice(&value.to_le_bytes());
    }
    space
}
