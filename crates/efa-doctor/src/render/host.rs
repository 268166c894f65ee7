// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The report on a host.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::text::{Text, row};
use crate::gather::device::{Capability, Description};
use crate::gather::host::{DeviceReport, Host, Verdict};
use crate::gather::libraries::{Libraries, Provider};
use crate::judge::finding::Id;
use crate::words::{Bytes, count, name};

impl Display for Text<'_, Host> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let host = &self.report.facts;
        libraries(f, &host.libraries)?;
        let limit = host.memlock.soft.map_or("unlimited".to_owned(), |soft| Bytes(soft).to_string());
        let exempt = host.memlock.exempt && host.memlock.soft.is_some();
        row(f, "Locked memory", limit + if exempt { ", lifted by CAP_IPC_LOCK" } else { "" })?;
        for group in self.groups() {
            writeln!(f)?;
            devices(f, &group)?;
        }
        self.ending(f)
    }
}

impl Text<'_, Host> {
    /// The devices to show, with those that would read the same in one group.
    fn groups(&self) -> Vec<Vec<&DeviceReport>> {
        let devices = self.report.facts.devices.iter();
        if self.verbose {
            return devices.map(|device| vec![device]).collect();
        }
        let are_noted = self.report.findings.iter().any(|finding| finding.id == Id::NodesWithheld);
        let mut groups: Vec<Vec<_>> = Vec::new();
        for device in devices.filter(|device| !(are_noted && device.access.is_withheld())) {
            match groups.iter_mut().find(|group| are_healthy_twins(group[0], device)) {
                Some(group) => group.push(device),
                None => groups.push(vec![device]),
            }
        }
        groups
    }
}

fn are_healthy_twins(one: &DeviceReport, other: &DeviceReport) -> bool {
    let (Some(a), Some(b)) = (&one.attributes, &other.attributes) else {
        return false;
    };
    one.adapter.pci_device_id == other.adapter.pci_device_id
        && (&a.firmware, &a.limits, &a.capabilities, &a.counters)
            == (&b.firmware, &b.limits, &b.capabilities, &b.counters)
        && one.tests == other.tests
        && one.tests.iter().all(|test| test.result != Verdict::Failed)
}

fn libraries(f: &mut Formatter<'_>, libraries: &Libraries) -> fmt::Result {
    match &libraries.libibverbs {
        Some(library) => {
            let release = library.release.as_deref().unwrap_or("unknown");
            let abi = library.private_abi.as_ref().map_or(String::new(), |abi| format!(", private ABI {abi}"));
            row(f, "libibverbs", format!("release {release}{abi}, {}", library.path))?;
        }
        None => row(f, "libibverbs", "not loaded")?,
    }
    if libraries.providers.is_empty() {
        row(f, "Provider", "not loaded")?;
    }
    libraries.providers.iter().try_for_each(|found| provider(f, found, libraries.providers.len() > 1))
}

fn provider(f: &mut Formatter<'_>, provider: &Provider, is_one_of_several: bool) -> fmt::Result {
    let version = provider.version.as_deref().unwrap_or("of unknown version");
    let role = match (provider.serves, provider.linked, provider.plugin) {
        _ if !is_one_of_several => "",
        (Some(false), ..) => " (loaded, but serves no device)",
        (_, true, false) => " (for programs that link libefa)",
        (_, false, true) => " (for programs that link only libibverbs)",
        (Some(true), ..) => " (serves the devices)",
        _ => "",
    };
    let Provider { implementation, path, .. } = provider;
    row(f, "Provider", format!("{} {version}, {path}{role}", name(implementation)))
}

/// Shows one device, or several identical ones.
fn devices(f: &mut Formatter<'_>, group: &[&DeviceReport]) -> fmt::Result {
    let (device, adapter, is_alone) = (group[0], &group[0].adapter, group.len() == 1);
    let identity = [
        adapter.pci_device_id.map(|id| format!("part {id:#06x}")),
        adapter.pci_address.as_ref().filter(|_| is_alone).map(|address| format!("PCI {address}")),
        adapter.numa_node.filter(|_| is_alone).map(|node| format!("NUMA node {node}")),
        device.attributes.as_ref().map(|found| format!("firmware {}", found.firmware)),
    ];
    let identity = identity.into_iter().flatten().collect::<Vec<_>>().join(", ");
    if is_alone {
        row(f, &adapter.name, identity)?;
        addresses(f, device)?;
    } else {
        row(f, &count(group.len() as u64, "device"), format!("{identity}, all alike (--verbose shows each)"))?;
        names_by_numa_node(f, group)?;
    }
    match &device.attributes {
        Some(found) => attributes(f, found)?,
        None => row(f, "  Self-test", "not run")?,
    }
    for test in &device.tests {
        row(f, &format!("  Test {}", name(test.name)), format!("{}: {}", name(test.result), test.detail))?;
    }
    Ok(())
}

fn addresses(f: &mut Formatter<'_>, device: &DeviceReport) -> fmt::Result {
    if let Some(node) = &device.adapter.node {
        let access = if device.access.is_usable() { "opens for reading and writing" } else { "is not usable" };
        row(f, "  Node", format!("{} {access}", node.display()))?;
    }
    device.attributes.iter().try_for_each(|found| row(f, "  GID", found.gid))
}

fn names_by_numa_node(f: &mut Formatter<'_>, group: &[&DeviceReport]) -> fmt::Result {
    let mut nodes: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for device in group {
        nodes.entry(device.adapter.numa_node).or_default().push(device.adapter.name.as_str());
    }
    nodes.into_iter().try_for_each(|(node, mut names)| {
        names.sort_by_key(|name| (name.len(), *name));
        row(f, &node.map_or("  Names".to_owned(), |node| format!("  NUMA node {node}")), names.join(" "))
    })
}

fn attributes(f: &mut Formatter<'_>, device: &Description) -> fmt::Result {
    let max = &device.limits;
    let [inline, mtu, message, rdma] =
        [max.inline_bytes, max.mtu_bytes, max.message_bytes, max.rdma_bytes].map(|n| Bytes(n.into()));
    let (qps, cqs, pds, ahs, mrs) = (max.qps, max.cqs, max.pds, max.ahs, max.mrs);
    let (sends, receives, completions) = (max.send_depth, max.receive_depth, max.cq_depth);
    let (send, receive, rdma_sges) = (max.send_sges, max.receive_sges, max.rdma_sges);
    let region = Bytes(max.mr_bytes);
    let rows = [
        ("  Objects", format!("{qps} QPs, {cqs} CQs, {pds} PDs, {ahs} address handles, {mrs} memory regions")),
        ("  Queue depths", format!("{sends} sends, {receives} receives, {completions} completions")),
        ("  SGEs", format!("{send} in a send, {receive} in a receive, {rdma_sges} in an RDMA request")),
        ("  Sizes", format!("inline {inline}, MTU {mtu}, message {message}, RDMA {rdma}, region {region}")),
    ];
    rows.iter().try_for_each(|(label, text)| row(f, label, text))?;

    for (label, present) in [("  Has", true), ("  Lacks", false)] {
        let chosen = Capability::ALL.iter().filter(|(capability, ..)| device.has(*capability) == present);
        let words: Vec<_> = chosen.map(|(_, words, _)| *words).collect();
        if !words.is_empty() {
            row(f, label, words.join(", "))?;
        }
    }
    if let Some(counters) = &device.counters {
        let operations: Vec<_> = counters.operations.iter().map(name).collect();
        let (count, top) = (counters.max_counters, counters.max_value);
        row(f, "  Counters", format!("{count}, up to {top}, of {}", operations.join(", ")))?;
    }
    Ok(())
}
