// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! EC2 instance types: which NICs each has, and where they are. The facts are in `../instances`.

use std::str::FromStr;

use efa_sim_model::fabric::NicIdentity;
use efa_sim_model::profile::Profile;
use serde::Deserialize;

macro_rules! data_files {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../instances/", $name, ".toml")))),*]
    };
}

/// Each type's name and file.
const TYPES: &[(&str, &str)] = data_files! {
    "c5n.18xlarge" "hpc7g.16xlarge" "p4d.24xlarge" "p5.48xlarge" "p5en.48xlarge" "p6-b200.48xlarge" "p6-b300.48xlarge"
};

/// The bus of the first NIC that `--devices` adds to a type. No type uses it or a higher one.
const FIRST_SPARE_BUS: u8 = 0xe0;

/// An instance type, as its file describes it.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Instance {
    /// The name in EC2 and in DMI, which is also the file's.
    #[serde(skip)]
    pub name: &'static str,
    /// What is published for this very type: keys of its profile, `nics`, `numa_nodes`, `pci`, `links` and `guids`.
    published: Vec<String>,
    pub numa_nodes: usize,
    /// The PCI device number of every NIC.
    #[serde(default)]
    pub slot: u8,
    /// How many NICs in a row share a Nitro card, as their GUIDs tell. Without it, every GUID is zero.
    pub nics_per_card: Option<usize>,
    /// Each NIC's PCIe link. Without it, sysfs calls the link unknown.
    pub nic_link: Option<PcieLink>,
    /// The link from each switch to its root port.
    pub switch_link: Option<PcieLink>,
    pub roots: Vec<RootBus>,
    /// A profile file, without its version and description.
    profile: String,
}

/// The speed of a PCIe link's lanes in GT/s, and their number.
#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PcieLink {
    pub speed: u8,
    pub width: u8,
}

/// A PCI root bus, and the NICs below it.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RootBus {
    pub bus: u8,
    /// Its NUMA node, unless it is as near to one as to another.
    pub node: Option<usize>,
    /// Each NIC's bus: the root bus itself for a lone NIC, or buses behind a switch.
    pub nics: Vec<u8>,
}

impl RootBus {
    /// Whether its NICs are behind a switch.
    pub fn has_switch(&self) -> bool {
        self.nics != [self.bus]
    }
}

impl FromStr for Instance {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let Some(&(name, text)) = TYPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
            let names: Vec<_> = TYPES.iter().map(|&(name, _)| name).collect();
            return Err(format!("the instance types are {}", names.join(", ")));
        };
        Ok(Self { name, ..toml::from_str(text).expect("the files of instance types are valid") })
    }
}

impl Instance {
    /// Every type.
    pub fn all() -> impl Iterator<Item = Self> {
        TYPES.iter().flat_map(|(name, _)| name.parse())
    }

    /// The shape of its NICs.
    pub fn profile(&self) -> Profile {
        let text = format!("version = 1\ndescription = \"The NIC of {}\"\n{}", self.name, self.profile);
        Profile::parse(&text).expect("the profiles of instance types are valid")
    }

    /// Whether a value was taken from another type or made up, for want of a public source.
    pub fn borrows(&self, key: &str) -> bool {
        !self.published.iter().any(|published| published == key)
    }

    /// The bus of each NIC, in order.
    pub fn buses(&self) -> Vec<u8> {
        self.roots.iter().flat_map(|root| root.nics.clone()).collect()
    }

    /// The type with only its first `count` NICs, or with more, each on a root bus of its own.
    pub fn with_nics(mut self, count: usize) -> Self {
        let mut left = count;
        for root in &mut self.roots {
            root.nics.truncate(left);
            left -= root.nics.len();
        }
        self.roots.retain(|root| !root.nics.is_empty());
        for (bus, node) in (FIRST_SPARE_BUS..=u8::MAX).zip((0..self.numa_nodes).cycle()).take(left) {
            self.roots.push(RootBus { bus, node: Some(node), nics: vec![bus] });
        }
        self
    }

    /// The name that udev gives each NIC, and its place on a card.
    pub fn identities(&self) -> Vec<NicIdentity> {
        let buses = self.buses();
        let identity = |(index, bus)| NicIdentity {
            name: format!("rdmap{bus}s{}", self.slot),
            card: self.nics_per_card.map(|size| index % size).map(|function| (buses[index - function], function as u8)),
        };
        buses.iter().enumerate().map(identity).collect()
    }
}
