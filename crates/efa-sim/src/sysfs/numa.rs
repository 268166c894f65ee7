// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! NUMA nodes: the machine's own, or made-up ones that share out its processors and memory.

use std::fs;
use std::io::Result;
use std::path::{Path, PathBuf};

use efa_sim_kernel::protocol::ALLOWED_NODES_FILE;

use super::tree::{Tree, list, read};

const NODES: &str = "sys/devices/system/node";

/// Files that have the same content for the processors of one package, cache or core, the largest group first.
const GROUPINGS: [&str; 4] = [
    "topology/physical_package_id",
    "cache/index3/shared_cpu_list",
    "cache/index2/shared_cpu_list",
    "topology/thread_siblings_list",
];

/// A node and its processors.
#[derive(Clone)]
pub struct Node {
    pub number: usize,
    /// The processors as a mask, in words of 32 bits.
    pub cpu_map: String,
    /// The processors by number.
    pub cpu_list: String,
}

/// The folders in `parent` that are named `prefix` and a number, in the order of the numbers.
fn numbered(parent: &Path, prefix: &str) -> Vec<(usize, PathBuf)> {
    let number = |path: &PathBuf| path.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok();
    let mut folders: Vec<_> = list(parent).filter_map(|path| Some((number(&path)?, path))).collect();
    folders.sort();
    folders
}

/// The machine's nodes that have processors.
pub fn of_this_machine() -> Vec<Node> {
    let node = |(number, folder): (_, PathBuf)| Node {
        number,
        cpu_map: read(&folder, "cpumap"),
        cpu_list: read(&folder, "cpulist"),
    };
    numbered(&Path::new("/").join(NODES), "node")
        .into_iter()
        .map(node)
        .filter(|node| !node.cpu_list.is_empty())
        .collect()
}

/// Shares the machine's processors out among `count` nodes. hwloc rejects a node that has part of
/// one cache and part of another, so the largest groups of which there are enough stay whole.
pub fn made_up(count: usize) -> Vec<Node> {
    let mut online = numbered("/sys/devices/system/cpu".as_ref(), "cpu");
    online.retain(|(_, folder)| folder.join("topology").exists());
    let grouped_by = |file| {
        let mut groups: Vec<(String, Vec<usize>)> = Vec::new();
        for (cpu, folder) in &online {
            let key = read(folder, file);
            match groups.iter_mut().find(|(known, _)| *known == key) {
                Some((_, cpus)) => cpus.push(*cpu),
                None => groups.push((key, vec![*cpu])),
            }
        }
        groups.into_iter().map(|(_, cpus)| cpus).collect::<Vec<_>>()
    };
    let groups = GROUPINGS.into_iter().map(grouped_by).find(|groups| groups.len() >= count);
    let groups = groups.unwrap_or_else(|| online.iter().map(|&(cpu, _)| vec![cpu]).collect());

    let node = |number: usize| {
        let start_of = |number: usize| (number * groups.len()).div_ceil(count);
        let mut cpus = groups[start_of(number)..start_of(number + 1)].concat();
        cpus.sort_unstable();
        let mut words = vec![0_u32; online.last().map_or(0, |(highest, _)| highest / 32) + 1];
        cpus.iter().for_each(|cpu| words[cpu / 32] |= 1 << (cpu % 32));
        let cpu_map = words.iter().rev().map(|word| format!("{word:08x}")).collect::<Vec<_>>().join(",");
        Node { number, cpu_map, cpu_list: cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",") }
    };
    (0..count).map(node).collect()
}

/// Writes the folders of made-up nodes, which take the place of the machine's.
pub fn write(tree: &Tree, nodes: &[Node]) -> Result<()> {
    let Some(last) = nodes.last() else { return Ok(()) };
    let all = format!("0-{}", last.number);
    tree.write_lines(NODES, ["online", "possible", "has_cpu", "has_memory"].map(|file| (file, all.clone())))?;
    tree.write(ALLOWED_NODES_FILE, all + "\n")?;

    let memory = fs::read_to_string("/proc/meminfo")?;
    for node in nodes {
        let share = |label: &str| {
            let kib = memory.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok());
            format!("Node {} {label} {:>14} kB", node.number, kib.unwrap_or(0) / nodes.len())
        };
        let distances: Vec<_> =
            nodes.iter().map(|other| if other.number == node.number { "10" } else { "21" }).collect();
        let folder = format!("{NODES}/node{}", node.number);
        let files = [
            ("cpumap", node.cpu_map.clone()),
            ("cpulist", node.cpu_list.clone()),
            ("distance", distances.join(" ")),
            ("meminfo", ["MemTotal:", "MemFree:"].map(share).join("\n")),
        ];
        tree.write_lines(&folder, files)?;
        tree.link(&format!("sys/bus/node/devices/node{}", node.number), &folder)?;
    }
    Ok(())
}
