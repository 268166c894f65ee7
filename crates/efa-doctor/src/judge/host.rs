// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Judges the examination of a host.

use super::finding::{Finding, Id, Report};
use super::{failure, hw_counters, libraries, memlock};
use crate::failure::Incident;
use crate::gather::host::{DeviceReport, Host};
use crate::gather::library_file::Implementation;
use crate::gather::sysfs::{Adapter, IdleFunction, NodeAccess};
use crate::words::{count, first_few, name};

/// What the user says that the host must have.
pub struct Expected {
    /// The number of usable devices.
    pub devices: Option<usize>,
    /// The provider that serves them.
    pub provider: Option<Implementation>,
}

/// Adds the findings to the facts.
pub fn judge(host: Host, expected: &Expected) -> Report<Host> {
    let mut findings = match &host.libraries.surveys {
        Ok(surveys) => libraries::judge(&host.libraries, surveys),
        Err(incident) => vec![of_incident(incident, &host)],
    };
    findings.extend(memlock::judge(&host.memlock));
    if !host.is_selection {
        findings.extend(host.idle_functions.iter().map(without_rdma_device));
        if host.devices.is_empty() && host.idle_functions.is_empty() {
            findings.push(no_device(&host));
        }
    }

    // A container is often given only some of its host's devices. One that the user named must work all the same.
    let may_lack_some = !host.is_selection && host.devices.iter().any(|device| device.access.is_usable());
    let (withheld, given): (Vec<_>, Vec<_>) =
        host.devices.iter().partition(|device| may_lack_some && device.access.is_withheld());
    if !withheld.is_empty() {
        findings.push(nodes_withheld(&withheld, host.devices.len()));
    }
    for device in &given {
        findings.extend(of_device(device, &host).into_iter().map(|finding| finding.on(&device.adapter.name)));
    }
    let counters: Vec<_> = given.iter().map(|device| (device.adapter.name.as_str(), &device.hw_counters)).collect();
    findings.extend(hw_counters::judge(&counters, "since the driver was loaded"));
    findings.extend(unsafe_fork(&host));
    findings.extend(expected.devices.and_then(|wanted| other_count(&host, wanted)));
    findings.extend(expected.provider.and_then(|wanted| other_provider(&host, wanted)));
    Report::new(host, findings)
}

fn unsafe_fork(host: &Host) -> Option<Finding> {
    let survey = &host.libraries.surveys.as_ref().ok()?.linked;
    (survey.is_fork_safe == Some(false) && !survey.devices.is_empty()).then(|| {
        Finding::warning(
            Id::ForkUnsafe,
            "the kernel does not say that it copies registered pages at a fork, so a program that forks may lose \
             data, and libfabric aborts it",
            "Use Linux 5.13 or later, with RDMA netlink allowed. Until then set FI_EFA_FORK_SAFE=1 for libfabric, \
             and RDMAV_FORK_SAFE=1 for other programs.",
        )
    })
}

fn other_count(host: &Host, wanted: usize) -> Option<Finding> {
    let usable = host.devices.iter().filter(|device| device.attributes.is_some()).count();
    (usable != wanted).then(|| {
        Finding::problem(
            Id::DeviceCount,
            format!("{} can be used here, and --expect-devices asks for {wanted}", count(usable as u64, "device")),
            "Check how many EFA interfaces the instance has attached, and how many the container was given.",
        )
    })
}

fn other_provider(host: &Host, wanted: Implementation) -> Option<Finding> {
    let mut servers = host.libraries.providers.iter().filter(|provider| provider.serves == Some(true)).peekable();
    let found = match servers.peek() {
        None => "no provider".to_owned(),
        Some(_) => servers.find(|server| server.implementation != wanted).map(|server| name(server.implementation))?,
    };
    let fix = match wanted {
        Implementation::LibefaRs => "Install libefa-rs, or start programs with `libefa-run COMMAND`.",
        Implementation::RdmaCore => "Remove libefa-rs, or start programs with `libefa-run --stock COMMAND`.",
    };
    let summary = format!("{found} serves the devices, and --expect-provider asks for {}", name(wanted));
    Some(Finding::problem(Id::ProviderUnexpected, summary, fix))
}

fn of_incident(incident: &Incident, host: &Host) -> Finding {
    failure::judge(&incident.failure, &host.memlock).with_log(&incident.log)
}

fn of_device(device: &DeviceReport, host: &Host) -> Vec<Finding> {
    if let Some(finding) = of_node(&device.adapter, &device.access) {
        return vec![finding];
    }
    match &host.libraries.surveys {
        // Without a provider, the finding on the libraries says why nothing is listed.
        Ok(surveys)
            if !host.libraries.providers.is_empty() && !surveys.linked.devices.contains(&device.adapter.name) =>
        {
            vec![unclaimed().with_log(&surveys.linked.log)]
        }
        _ => device.incidents.iter().map(|incident| of_incident(incident, host)).collect(),
    }
}

fn of_node(adapter: &Adapter, access: &NodeAccess) -> Option<Finding> {
    let path = adapter.node.clone().unwrap_or_default().display().to_string();
    let pass_it = format!(
        "Give a container the node: `--device {path}` for Docker, or the resource vpc.amazonaws.com/efa in Kubernetes."
    );
    let (id, summary, fix) = match access {
        NodeAccess::Usable => return None,
        NodeAccess::NoInterface => (
            Id::UverbsMissing,
            "the kernel offers no userspace interface to the device".to_owned(),
            "Run `modprobe ib_uverbs` on the host.".to_owned(),
        ),
        NodeAccess::OtherFile => (
            Id::NodeWrong,
            format!("{path} is not the character device {}", adapter.number.as_deref().unwrap_or("of sysfs")),
            format!("The node is stale, or was renamed on its way into a container. {pass_it}"),
        ),
        NodeAccess::Refused(error) => {
            let summary = format!("cannot open {path}: {error}");
            match error.raw_os_error() {
                Some(libc::ENOENT) => (
                    Id::NodeMissing,
                    format!("{path} does not exist"),
                    format!("{pass_it} On a host, run `udevadm trigger`."),
                ),
                Some(libc::EACCES) => {
                    (Id::NodeDenied, summary, format!("Install rdma-core's udev rules, or run `chmod 666 {path}`."))
                }
                Some(libc::EPERM) => (
                    Id::NodeDenied,
                    summary,
                    format!(
                        "The device cgroup forbids it, and libfabric drops every device when one does not open, \
                         whatever FI_EFA_IFACE says. {pass_it} If the device is meant for others, leave its node out \
                         of this /dev/infiniband."
                    ),
                ),
                _ => (Id::NodeWrong, summary, format!("Look in dmesg for the cause. {pass_it}")),
            }
        }
    };
    Some(Finding::problem(id, summary, fix))
}

fn nodes_withheld(withheld: &[&DeviceReport], total: usize) -> Finding {
    let names = first_few(withheld.iter().map(|device| &device.adapter.name));
    Finding::warning(
        Id::NodesWithheld,
        format!(
            "{} of the host's {total} devices can be used here; there is no access to {names}",
            total - withheld.len()
        ),
        "Nothing, in a container or a batch job that was meant to get only some. Otherwise `efa-doctor --device NAME` \
         says what is wrong with each.",
    )
}

fn no_device(host: &Host) -> Finding {
    Finding::problem(
        Id::NoDevice,
        format!("{} shows no EFA device", host.sysfs.display()),
        "Use an instance type that has EFA, and attach a network interface of type EFA while the instance is stopped. \
         A container needs /sys mounted. To work without the hardware, use `efa-sim run -- COMMAND`.",
    )
}

fn without_rdma_device(function: &IdleFunction) -> Finding {
    let (state, fix) = match function.driver.as_deref() {
        None => (
            "has no driver".to_owned(),
            "Run `modprobe efa` on the host. If the module is missing or older than the part, install a newer one; \
             dmesg says if it refused the device.",
        ),
        Some("efa") => (
            "has the efa driver, but no RDMA device here".to_owned(),
            "It may be in another network namespace: see `rdma system show` on the host, and dmesg.",
        ),
        Some(other) => {
            (format!("is bound to {other}, not efa"), "Unbind it from that driver and run `modprobe efa` on the host.")
        }
    };
    Finding::problem(Id::DriverNotBound, format!("the EFA at PCI address {} {state}", function.address), fix)
}

fn unclaimed() -> Finding {
    Finding::problem(
        Id::DeviceUnclaimed,
        "the kernel has the device and a provider is loaded, but libibverbs does not list it",
        "The provider is older than the part, or does not support this libibverbs: update it. In a container, also \
         check that `rdma link` shows the device.",
    )
}
