// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What the kernel shows of EFA, in sysfs and `/dev`. None of it needs libibverbs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Result, bail};
use nix::sys::stat::fstat;
use serde::Serialize;

const AMAZON: u16 = 0x1d0f;

/// An RDMA device of the EFA driver.
#[derive(Clone, Serialize)]
pub struct Adapter {
    pub name: String,
    pub pci_address: Option<String>,
    pub pci_device_id: Option<u16>,
    pub numa_node: Option<u32>,
    pub node: Option<PathBuf>,
    /// The device number that the node must have, as `major:minor`.
    #[serde(skip)]
    pub number: Option<String>,
}

/// A PCI function of EFA that has no RDMA device.
pub struct IdleFunction {
    pub address: String,
    /// The driver that it is bound to.
    pub driver: Option<String>,
}

/// What comes of opening a device's node.
pub enum NodeAccess {
    /// It opens, and is the character device that sysfs names.
    Usable,
    /// The kernel has no userspace interface to the device, and so no node.
    NoInterface,
    /// It opens, but is another file or device.
    OtherFile,
    /// It does not open.
    Refused(io::Error),
}

/// The statistics of a device and its port since the driver was loaded, by the kernel's names.
pub type HwCounters = BTreeMap<String, u64>;

/// The folder at which sysfs is mounted.
#[derive(Clone)]
pub struct Sysfs(pub PathBuf);

impl Sysfs {
    /// Finds sysfs where libibverbs looks for it.
    pub fn locate() -> Self {
        Self(env::var_os("SYSFS_PATH").map_or_else(|| "/sys".into(), PathBuf::from))
    }

    /// Every RDMA device of the EFA driver. A container sees all of its host's, whichever it was given.
    pub fn adapters(&self) -> Vec<Adapter> {
        let interfaces = entries(&self.0.join("class/infiniband_verbs"));
        let adapter = |dir: PathBuf| {
            let (name, function) = (file_name(&dir)?, dir.join("device"));
            if !is_efa(&function) && driver(&function).as_deref() != Some("efa") {
                return None;
            }
            let interface = interfaces.iter().find(|dir| read(dir, "ibdev").as_ref() == Some(&name));
            Some(Adapter {
                name,
                pci_address: link_name(&function),
                pci_device_id: hex(&function, "device"),
                numa_node: read(&function, "numa_node").and_then(|text| text.parse().ok()),
                node: interface.and_then(|dir| Some(Path::new("/dev/infiniband").join(dir.file_name()?))),
                number: interface.and_then(|dir| read(dir, "dev")),
            })
        };
        entries(&self.0.join("class/infiniband")).into_iter().filter_map(adapter).collect()
    }

    /// The EFA hardware that is not among `adapters`.
    pub fn idle_functions(&self, adapters: &[Adapter]) -> Vec<IdleFunction> {
        let is_known = |function: &PathBuf| adapters.iter().any(|adapter| adapter.pci_address == file_name(function));
        entries(&self.0.join("bus/pci/devices"))
            .into_iter()
            .filter(|function| is_efa(function) && !is_known(function))
            .map(|function| IdleFunction {
                address: file_name(&function).unwrap_or_default(),
                driver: driver(&function),
            })
            .collect()
    }

    /// The EC2 instance type, such as `p5.48xlarge`.
    pub fn instance_type(&self) -> Option<String> {
        read(&self.0.join("devices/virtual/dmi/id"), "product_name").filter(|name| name.contains('.'))
    }

    /// The version of the kernel's driver. The one in Linux's own tree has none.
    pub fn driver_version(&self) -> Option<String> {
        read(&self.0.join("module/efa"), "version")
    }

    /// Reads a file in the folder of an RDMA device.
    pub fn attribute(&self, device: &str, file: &str) -> Option<String> {
        read(&self.0.join("class/infiniband").join(device), file)
    }

    /// Reads every statistic that this kernel has for the device.
    pub fn hw_counters(&self, adapter: &Adapter) -> HwCounters {
        self.driver_counters(adapter).into_iter().chain(self.port_counters(adapter)).collect()
    }

    /// Reads the statistics that the driver keeps, such as `keep_alive_rcvd`.
    pub fn driver_counters(&self, adapter: &Adapter) -> HwCounters {
        self.counters_in(adapter, "hw_counters")
    }

    /// Reads the statistics of traffic. The driver asks the firmware for them, and waits long for one that is silent.
    pub fn port_counters(&self, adapter: &Adapter) -> HwCounters {
        self.counters_in(adapter, "ports/1/hw_counters")
    }

    fn counters_in(&self, adapter: &Adapter, folder: &str) -> HwCounters {
        let files = entries(&self.0.join("class/infiniband").join(&adapter.name).join(folder)).into_iter();
        let counter = |file: PathBuf| Some((file_name(&file)?, fs::read_to_string(&file).ok()?.trim().parse().ok()?));
        // `lifespan` is a setting: how long the kernel caches the statistics.
        files.filter(|file| !file.ends_with("lifespan")).filter_map(counter).collect()
    }
}

/// Keeps the adapters that `--device` names, or all of them if it names none.
pub fn choose(mut adapters: Vec<Adapter>, only: &[String]) -> Result<Vec<Adapter>> {
    let names: Vec<_> = adapters.iter().map(|adapter| adapter.name.as_str()).collect();
    if let Some(unknown) = only.iter().find(|name| !names.contains(&name.as_str())) {
        let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        bail!("no EFA device is named {unknown} (found: {known})");
    }
    adapters.retain(|adapter| only.is_empty() || only.contains(&adapter.name));
    Ok(adapters)
}

impl Adapter {
    /// Opens the device node, as libibverbs would.
    pub fn try_node(&self) -> NodeAccess {
        let Some(node) = &self.node else {
            return NodeAccess::NoInterface;
        };
        let opened = File::options().read(true).write(true).open(node);
        match opened.and_then(|file| character_device_number(&file)) {
            Ok(Some(found)) if self.number.as_ref().is_none_or(|number| *number == found) => NodeAccess::Usable,
            Ok(_) => NodeAccess::OtherFile,
            Err(error) => NodeAccess::Refused(error),
        }
    }
}

impl NodeAccess {
    /// Whether libibverbs can use the device.
    pub fn is_usable(&self) -> bool {
        matches!(self, Self::Usable)
    }

    /// Whether the node is absent, as is that of a device which a container was not given. libibverbs then leaves the
    /// device out of its list.
    pub fn is_withheld(&self) -> bool {
        matches!(self, Self::Refused(error) if error.kind() == io::ErrorKind::NotFound)
    }
}

/// Calls libc's `fstat`, as libibverbs does and `efa-sim` expects. `File::metadata` would call `statx`.
fn character_device_number(file: &File) -> io::Result<Option<String>> {
    let status = fstat(file)?;
    let (major, minor) = (libc::major(status.st_rdev), libc::minor(status.st_rdev));
    Ok((status.st_mode & libc::S_IFMT == libc::S_IFCHR).then(|| format!("{major}:{minor}")))
}

fn is_efa(function: &Path) -> bool {
    hex(function, "vendor") == Some(AMAZON) && hex(function, "device").is_some_and(|id| id >> 4 == 0xefa)
}

fn driver(function: &Path) -> Option<String> {
    link_name(&function.join("driver"))
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    let found = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = found.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn read(dir: &Path, attribute: &str) -> Option<String> {
    Some(fs::read_to_string(dir.join(attribute)).ok()?.trim().to_owned())
}

fn hex(dir: &Path, attribute: &str) -> Option<u16> {
    u16::from_str_radix(read(dir, attribute)?.strip_prefix("0x")?, 16).ok()
}

fn file_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_string_lossy().into_owned())
}

fn link_name(link: &Path) -> Option<String> {
    file_name(&fs::read_link(link).ok()?)
}
