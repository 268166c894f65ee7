// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! One look at a process.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs, io};

use anyhow::{Result, anyhow};

use super::facts::{Device, Look};
use super::memory::Memory;
use super::rank::{Environment, SIM_FOLDER};
use super::ring::Ring;
use super::{holders, libraries, records};
use crate::gather::maps::{self, Mapping};
use crate::gather::stat::{self, Stat};
use crate::gather::sysfs::{Adapter, HwCounters};

/// Reads the objects on the devices that `only` names, or on all. The devices' statistics are left empty. It gives
/// `None` if there is no such process, or it has ended.
pub fn look(pid: i32, only: &[String], adapters: &[Adapter]) -> Result<Option<Look>> {
    let denied = |error: io::Error| {
        anyhow!(
            "cannot read process {pid}: {error}. That needs a debugger's permission: run as root, or as its user with \
             kernel.yama.ptrace_scope 0. In a container, add the capability SYS_PTRACE"
        )
    };
    let Some((thread, mappings)) = live_thread(pid).map_err(denied)? else {
        return Ok(None);
    };
    let (folder, memory) = (PathBuf::from(format!("/proc/{thread}")), Memory::new(thread));
    // The kernel checks the permission before the address.
    if let Some(error) = memory.bytes(0, 1).err().filter(|error| error.kind() == io::ErrorKind::PermissionDenied) {
        return Err(denied(error));
    }

    let providers = records::find_providers(&memory, &mappings)?;
    let command = String::from_utf8_lossy(&fs::read(folder.join("comm")).unwrap_or_default()).trim().to_owned();
    let mut look = Look {
        pid,
        command,
        libraries: libraries::list(&folder, &memory, &mappings, &providers),
        stop: Stat::read(thread).filter(Stat::is_stopped).map(|_| stat::switches(thread)),
        other_simulated_host: other_simulated_host(pid),
        is_forked_copy: holders::is_forked_copy(pid, adapters),
        ..Look::default()
    };
    let is_wanted = |name: &str| only.is_empty() || only.iter().any(|wanted| wanted == name);
    let described: BTreeSet<_> =
        providers.iter().flat_map(|found| records::read(&memory, found, is_wanted, &mut look)).collect();
    look.qps.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));

    // Every host's NICs have the same names, so ours would pass for those of another host.
    let adapters = if look.other_simulated_host.is_none() { adapters } else { &[] };
    let (nodes, mut names) = (holders::nodes(pid, adapters), described.clone());
    for adapter in adapters.iter().filter(|adapter| is_wanted(&adapter.name) && !described.contains(&adapter.name)) {
        if nodes.iter().any(|(_, name)| *name == adapter.name) {
            names.insert(adapter.name.clone());
            read_undescribed_cqs(&memory, &mappings, adapter, &mut look);
        }
    }
    let device = |name: String| Device {
        described: described.contains(&name),
        name,
        hw_counters: HwCounters::new(),
        hw_counters_rise: HwCounters::new(),
    };
    look.devices = names.into_iter().map(device).collect();
    look.partial |= memory.is_exhausted();
    // What was read from a process that was ending would look damaged.
    Ok(live_thread(pid).map_err(denied)?.map(|_| look))
}

/// Finds a thread that still has the address space, and the mappings in it. The main thread may have exited.
fn live_thread(pid: i32) -> io::Result<Option<(i32, Vec<Mapping>)>> {
    for id in stat::threads(pid) {
        match maps::read(format!("/proc/{id}").as_ref()) {
            Ok(mappings) if !mappings.is_empty() => return Ok(Some((id, mappings))),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}

/// The folder of the host of `efa-sim` that a process runs on, unless this process runs there too.
fn other_simulated_host(pid: i32) -> Option<PathBuf> {
    let folder = Environment::of(pid).get(SIM_FOLDER)?.to_owned();
    (env::var_os(SIM_FOLDER).as_ref() != Some(&folder)).then(|| folder.into())
}

/// Both providers map a CQ's rings for reading only, and all else of a device for writing only.
fn read_undescribed_cqs(memory: &Memory, mappings: &[Mapping], adapter: &Adapter, look: &mut Look) {
    let is_cq = |mapping: &&Mapping| {
        mapping.permissions == "r--s"
            && mapping.length <= records::LARGEST_RING
            && holders::is_node_of(adapter, &mapping.path)
    };
    for mapping in mappings.iter().filter(is_cq) {
        let copy = memory.bytes(mapping.start, mapping.length).unwrap_or_default();
        look.cqs.push(records::cq_from_rings(&adapter.name, mapping.start, &Ring::find_all(&copy), None));
    }
}
