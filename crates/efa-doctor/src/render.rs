//! The report as text.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::device::{Capability, Description};
use crate::examine::{DeviceReport, Report};
use crate::finding::{Finding, Severity};
use crate::libraries::Provider;

const WIDTH: usize = 100;
const LABEL_WIDTH: usize = 17;

/// A size, in the largest unit that divides it.
pub struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.iter().find(|(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= *shift) {
            Some((shift, unit)) => write!(f, "{} {unit}", self.0 >> shift),
            None => write!(f, "{} bytes", self.0),
        }
    }
}

/// The name of an enum's variant, so that the text and the JSON use the same words.
pub fn name(variant: impl Serialize) -> String {
    let value = serde_json::to_value(variant).unwrap_or_default();
    value.as_str().unwrap_or_default().to_owned()
}

/// A label and its text, which is wrapped under itself.
fn row(f: &mut Formatter<'_>, label: &str, text: impl Display) -> fmt::Result {
    let mut line = format!("{label:LABEL_WIDTH$}");
    for word in text.to_string().split(' ') {
        if line.len() > LABEL_WIDTH && line.len() + word.len() >= WIDTH {
            writeln!(f, "{line}")?;
            line = " ".repeat(LABEL_WIDTH);
        }
        line = format!("{line} {word}");
    }
    writeln!(f, "{line}")
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.libibverbs {
            Some(library) => {
                let release = library.release.as_deref().unwrap_or("unknown");
                row(f, "libibverbs", format!("release {release}, {}", library.path.display()))?;
            }
            None => row(f, "libibverbs", "not loaded")?,
        }
        if self.providers.is_empty() {
            row(f, "Provider", "not loaded")?;
        }
        for found in &self.providers {
            provider(f, found, self.providers.len() > 1)?;
        }
        let limit = self.memlock.soft.map_or("unlimited".to_owned(), |soft| Bytes(soft).to_string());
        let exempt = self.memlock.exempt && self.memlock.soft.is_some();
        row(f, "Locked memory", limit + if exempt { ", lifted by CAP_IPC_LOCK" } else { "" })?;

        self.devices.iter().try_for_each(|found| device(f, found))?;
        self.findings.iter().try_for_each(|found| finding(f, found))?;
        match self.findings.iter().filter(|found| found.severity == Severity::Problem).count() {
            0 => writeln!(f, "\nNo problems found."),
            1 => writeln!(f, "\n1 problem found."),
            count => writeln!(f, "\n{count} problems found."),
        }
    }
}

fn provider(f: &mut Formatter<'_>, provider: &Provider, is_one_of_several: bool) -> fmt::Result {
    let version = provider.version.as_deref().unwrap_or("of unknown version");
    let users = match (is_one_of_several, provider.linked, provider.plugin) {
        (true, true, false) => " (for programs that link libefa)",
        (true, false, true) => " (for programs that link only libibverbs)",
        _ => "",
    };
    let Provider { implementation, path, .. } = provider;
    row(f, "Provider", format!("{implementation} {version}, {}{users}", path.display()))
}

fn device(f: &mut Formatter<'_>, device: &DeviceReport) -> fmt::Result {
    let adapter = &device.adapter;
    let identity = [
        adapter.pci_device_id.map(|id| format!("part {id:#06x}")),
        adapter.pci_address.as_ref().map(|address| format!("PCI {address}")),
        adapter.numa_node.map(|node| format!("NUMA node {node}")),
        device.attributes.as_ref().map(|found| format!("firmware {}", found.firmware)),
    ];
    writeln!(f)?;
    row(f, &adapter.name, identity.into_iter().flatten().collect::<Vec<_>>().join(", "))?;
    if let Some(node) = &adapter.node {
        let access = if device.accessible { "opens for reading and writing" } else { "is not usable" };
        row(f, "  Node", format!("{} {access}", node.display()))?;
    }
    match &device.attributes {
        Some(found) => attributes(f, found)?,
        None => row(f, "  Self-test", "not run")?,
    }
    for test in &device.tests {
        row(f, &format!("  Test {}", test.name), format!("{}: {}", name(test.result), test.detail))?;
    }
    Ok(())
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
        ("  GID", device.gid.clone()),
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

fn finding(f: &mut Formatter<'_>, finding: &Finding) -> fmt::Result {
    let label = match finding.severity {
        Severity::Problem => "PROBLEM",
        Severity::Warning => "Warning",
    };
    let device = finding.device.as_ref().map_or(String::new(), |name| format!("{name}: "));
    writeln!(f)?;
    row(f, label, format!("{device}{} [{}]", finding.summary, name(finding.id)))?;
    finding.log.iter().try_for_each(|line| row(f, "  Log", line))?;
    row(f, "  Fix", &finding.fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_never_rounded() {
        let texts = [0, 8928, 4096, 1536 << 10, 96 << 30].map(|size| Bytes(size).to_string());
        assert_eq!(texts, ["0 bytes", "8928 bytes", "4 KiB", "1536 KiB", "96 GiB"]);
    }
}
