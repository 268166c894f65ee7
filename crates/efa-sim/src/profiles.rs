// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Finding a profile by its name or file, and `efa-sim profiles`.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use efa_sim_model::profile::{BUILT_IN, Profile};

use crate::instance::Instance;
use crate::output;

/// A profile with every key has about 1 KiB.
const LARGEST_FILE: u64 = 1 << 20;

/// The instance type of this name, unless a file has the name too.
fn instance_type(source: &Path) -> Option<Instance> {
    source.to_str()?.parse().ok().filter(|_| !source.is_file())
}

/// The built-in profile or the instance type's of this name, or else the one in this file.
pub fn load(source: &Path) -> Result<Profile> {
    if let Some(profile) = source.to_str().and_then(Profile::built_in) {
        return Ok(profile);
    }
    if let Some(instance) = instance_type(source) {
        return Ok(instance.profile());
    }
    let shown = source.display();
    if !source.exists() {
        let names = BUILT_IN.iter().map(|&(name, _)| name).chain(Instance::all().map(|instance| instance.name));
        bail!("the profile {shown} is neither a file nor one of {}", names.collect::<Vec<_>>().join(", "));
    }
    let mut bytes = Vec::new();
    let read = File::open(source).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
    let length = read.with_context(|| format!("cannot read {shown}"))?;
    ensure!(length as u64 <= LARGEST_FILE, "{shown} is larger than a profile may be, which is 1 MiB");
    let text = String::from_utf8(bytes).with_context(|| format!("{shown} is not UTF-8"))?;
    Profile::parse(&text).with_context(|| shown.to_string())
}

/// Prints one profile in full, or else lists the built-in ones and the instance types.
pub fn print(source: Option<&Path>) -> Result<ExitCode> {
    let text = match (source.and_then(instance_type), source) {
        (Some(instance), _) => describe(&instance),
        (None, Some(source)) => load(source)?.to_string(),
        (None, None) => list()?,
    };
    output::print(&text)?;
    Ok(ExitCode::SUCCESS)
}

fn list() -> Result<String> {
    let mut text = String::new();
    for (name, _) in BUILT_IN {
        text += &format!("{name}  {}\n", load(name.as_ref())?.description);
    }
    let line = |name: &str, cells: [String; 8]| {
        let cells = cells.map(|cell| format!("{cell:<9}"));
        format!("{name:<18}{}\n", cells.concat().trim_end())
    };
    let headings = ["NICs", "Part", "Gb/s", "Read", "Write", "SQ depth", "NUMA", "Switches"];
    text += &format!("\n{}", line("Instance type", headings.map(Into::into)));
    for instance in Instance::all() {
        let (profile, yes_or_no) = (instance.profile(), |has| String::from(if has { "yes" } else { "no" }));
        let cells = [
            ("nics", instance.buses().len().to_string()),
            ("part_id", format!("{:#x}", profile.part_id)),
            ("link_gbps", profile.link_gbps.to_string()),
            ("rdma_read", yes_or_no(profile.rdma_read)),
            ("rdma_write", yes_or_no(profile.rdma_write)),
            ("max_sq_depth", profile.max_sq_depth.to_string()),
            ("numa_nodes", instance.numa_nodes.to_string()),
            ("pci", instance.roots.iter().filter(|root| root.has_switch()).count().to_string()),
        ];
        text += &line(instance.name, cells.map(|(key, value)| value + if instance.borrows(key) { "*" } else { "" }));
    }
    Ok(text + "* Borrowed: not published for this type. `efa-sim profiles TYPE` marks every such value.\n")
}

/// An instance type's profile file, with the rest of the type in comments, and a mark on each value that is borrowed.
fn describe(instance: &Instance) -> String {
    let marked = |key: &str, line: &str| format!("{line}{}\n", if instance.borrows(key) { "  # borrowed" } else { "" });
    let mut text = marked("nics", &format!("# NICs: {}", instance.buses().len()));
    text += &marked("numa_nodes", &format!("# NUMA nodes: {}", instance.numa_nodes));
    let guids = instance.nics_per_card.map_or("zero".into(), |count| format!("by card, with {count} on each"));
    text += &marked("guids", &format!("# GUIDs: {guids}"));
    for (end, link) in [("NIC", instance.nic_link), ("switch", instance.switch_link)] {
        let link = link.map_or("unknown".into(), |link| format!("{} GT/s x{}", link.speed, link.width));
        text += &marked("links", &format!("# PCIe link of a {end}: {link}"));
    }
    let mut names = instance.identities().into_iter().map(|identity| identity.name);
    for root in &instance.roots {
        let node = root.node.map_or(String::new(), |node| format!(", node {node}"));
        let (switch, nics) = (if root.has_switch() { ", switch" } else { "" }, names.by_ref().take(root.nics.len()));
        text += &marked(
            "pci",
            &format!("# Root bus {:02x}{node}{switch}: {}", root.bus, nics.collect::<Vec<_>>().join(" ")),
        );
    }
    for line in instance.profile().to_string().lines() {
        text += &match line.split(' ').next() {
            None | Some("version" | "description") => format!("{line}\n"),
            Some(key) => marked(key, line),
        };
    }
    text
}
