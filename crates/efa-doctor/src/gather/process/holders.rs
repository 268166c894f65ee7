// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Finds the processes that have an EFA open.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{env, fs, process};

use super::rank::{Environment, SIM_FOLDER};
use crate::gather::maps;
use crate::gather::stat::{self, Stat};
use crate::gather::sysfs::Adapter;

/// Every other process of this host that has opened one of the adapters, and that this user may look at.
pub fn find(adapters: &[Adapter]) -> Vec<i32> {
    if adapters.is_empty() {
        return Vec::new();
    }
    // The hosts of `efa-sim` share the machine's processes.
    let simulated_host = env::var_os(SIM_FOLDER);
    let is_here = |&pid: &i32| Environment::of(pid).get(SIM_FOLDER) == simulated_host.as_deref();
    let has_opened = |&pid: &i32| !nodes(pid, adapters).is_empty() && !is_forked_copy(pid, adapters);
    stat::ids("/proc").filter(|&pid| pid as u32 != process::id()).filter(is_here).filter(has_opened).collect()
}

/// A process's descriptors for the adapters, each with its adapter's name.
pub fn nodes(pid: i32, adapters: &[Adapter]) -> BTreeSet<(OsString, &str)> {
    // The main thread may have exited, and shows no descriptors then.
    let mut tables = stat::threads(pid)
        .map(|thread| fs::read_dir(format!("/proc/{thread}/fd")).into_iter().flatten().flatten().peekable());
    let descriptors = tables.find_map(|mut table| table.peek().is_some().then_some(table));
    let node = |entry: fs::DirEntry| {
        let file = fs::read_link(entry.path()).ok()?;
        Some((entry.file_name(), &*adapters.iter().find(|adapter| is_node_of(adapter, &file))?.name))
    };
    descriptors.into_iter().flatten().filter_map(node).collect()
}

/// Whether a process has only the descriptors that it inherited, as the data loaders of a training job do.
pub fn is_forked_copy(pid: i32, adapters: &[Adapter]) -> bool {
    Stat::read(pid).filter(Stat::is_bare_fork).is_some_and(|stat| {
        let own = nodes(pid, adapters);
        !own.is_empty() && own.is_subset(&nodes(stat.parent, adapters))
    })
}

/// Goes by the end of the name, since `efa-sim`'s stand-in for a node is a file that is named after it.
pub fn is_node_of(adapter: &Adapter, file: &Path) -> bool {
    let file = file.as_os_str().as_bytes();
    let file = file.strip_suffix(maps::DELETED).unwrap_or(file);
    adapter.node.as_ref().and_then(|node| node.file_name()).is_some_and(|node| file.ends_with(node.as_bytes()))
}
