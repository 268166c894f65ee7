//! What the kernel shows of EFA, in sysfs and `/dev`. None of it needs libibverbs.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{env, io, mem};

use serde::Serialize;

use crate::finding::{Finding, Id};

const AMAZON: u16 = 0x1d0f;

/// An RDMA device of the EFA driver.
#[derive(Serialize)]
pub struct Adapter {
    pub name: String,
    pub pci_address: Option<String>,
    pub pci_device_id: Option<u16>,
    pub numa_node: Option<u32>,
    pub node: Option<PathBuf>,
    /// The device number that the node must have, as `major:minor`.
    #[serde(skip)]
    number: Option<String>,
}

pub struct Sysfs(PathBuf);

impl Sysfs {
    /// Where libibverbs looks too.
    pub fn locate() -> Self {
        Self(env::var_os("SYSFS_PATH").map_or_else(|| "/sys".into(), PathBuf::from))
    }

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

    /// The findings for EFA hardware that is not among `adapters`, or for the lack of any.
    pub fn absentees(&self, adapters: &[Adapter]) -> Vec<Finding> {
        let is_known = |function: &PathBuf| adapters.iter().any(|adapter| adapter.pci_address == file_name(function));
        let mut findings: Vec<_> = entries(&self.0.join("bus/pci/devices"))
            .into_iter()
            .filter(|function| is_efa(function) && !is_known(function))
            .map(|function| without_rdma_device(&function))
            .collect();
        if findings.is_empty() && adapters.is_empty() {
            findings.push(Finding::new(
                Id::NoDevice,
                format!("{} shows no EFA device", self.0.display()),
                "Use an instance type that has EFA, and attach a network interface of type EFA \
                 while the instance is stopped. A container needs /sys mounted. To work without \
                 the hardware, use `efa-sim run -- COMMAND`.",
            ));
        }
        findings
    }
}

fn without_rdma_device(function: &Path) -> Finding {
    let address = file_name(function).unwrap_or_default();
    let (state, fix) = match driver(function).as_deref() {
        None => (
            "has no driver".to_owned(),
            "Run `modprobe efa` on the host. If the module is missing or older than the part, \
             install a newer one; dmesg says if it refused the device.",
        ),
        Some("efa") => (
            "has the efa driver, but no RDMA device here".to_owned(),
            "It may be in another network namespace: see `rdma system show` on the host, and dmesg.",
        ),
        Some(other) => {
            (format!("is bound to {other}, not efa"), "Unbind it from that driver and run `modprobe efa` on the host.")
        }
    };
    Finding::new(Id::DriverNotBound, format!("the EFA at PCI address {address} {state}"), fix)
}

impl Adapter {
    /// Opens the device node, as libibverbs would.
    pub fn check_node(&self) -> Result<(), Finding> {
        let Some(node) = &self.node else {
            return Err(Finding::new(
                Id::UverbsMissing,
                "the kernel offers no userspace interface to the device",
                "Run `modprobe ib_uverbs` on the host.",
            ));
        };
        let path = node.display();
        let pass_it = format!(
            "Give a container the node: `--device {path}` for Docker, or the resource \
             vpc.amazonaws.com/efa in Kubernetes."
        );
        let opened = File::options().read(true).write(true).open(node);
        match opened.and_then(|file| character_device_number(&file)) {
            Ok(Some(found)) if self.number.as_ref().is_none_or(|number| *number == found) => Ok(()),
            Ok(_) => Err(Finding::new(
                Id::NodeWrong,
                format!("{path} is not the character device {}", self.number.as_deref().unwrap_or("of sysfs")),
                format!("The node is stale, or was renamed on its way into a container. {pass_it}"),
            )),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Finding::new(
                Id::NodeMissing,
                format!("{path} does not exist"),
                format!("{pass_it} On a host, run `udevadm trigger`."),
            )),
            Err(error) => {
                let (id, fix) = match error.raw_os_error() {
                    Some(libc::EACCES) => {
                        (Id::NodeDenied, format!("Install rdma-core's udev rules, or run `chmod 666 {path}`."))
                    }
                    Some(libc::EPERM) => (Id::NodeDenied, format!("The device cgroup forbids it. {pass_it}")),
                    _ => (Id::NodeWrong, format!("Look in dmesg for the cause. {pass_it}")),
                };
                Err(Finding::new(id, format!("cannot open {path}: {error}"), fix))
            }
        }
    }
}

/// Calls `fstat` as libibverbs does, where `File::metadata` would call `statx`.
fn character_device_number(file: &File) -> io::Result<Option<String>> {
    // SAFETY: zeroes are a valid `stat`, and the call only writes to it.
    let (result, status) = unsafe {
        let mut status: libc::stat = mem::zeroed();
        (libc::fstat(file.as_raw_fd(), &mut status), status)
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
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
