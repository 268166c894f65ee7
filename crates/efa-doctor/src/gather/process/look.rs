// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Takes looks at a process, and pairs each with the one before.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, io, mem, thread};

use anyhow::{Context, Result, anyhow, bail};

use super::facts::{Device, Look, Process};
use super::memory::Memory;
use super::ring::Ring;
use super::{libraries, records};
use crate::gather::maps::{self, Mapping};
use crate::gather::stat::Stat;
use crate::gather::sysfs::{Adapter, HwCounters, Sysfs};

/// What the user asked for.
#[derive(Clone)]
pub struct Options {
    pub pid: i32,
    /// The devices to show, or none for all.
    pub only: Vec<String>,
    /// The time between two looks.
    pub interval: Duration,
    /// How long one look may take.
    pub timeout: Duration,
}

/// A process that has been looked at.
pub struct Watcher {
    options: Options,
    latest: Look,
    taken: Instant,
}

impl Watcher {
    /// Takes the first look.
    pub fn new(options: Options) -> Result<Self> {
        let latest =
            look_in_time(&options)?.with_context(|| format!("no running process has the id {}", options.pid))?;
        let names: Vec<_> = latest.devices.iter().map(|device| &device.name).collect();
        if let Some(unknown) = options.only.iter().find(|name| !names.contains(name)) {
            bail!("process {} has no EFA device named {unknown} open", options.pid);
        }
        Ok(Self { options, latest, taken: Instant::now() })
    }

    /// Waits for the interval and takes another look. It gives `None` if the process has ended.
    pub fn look_again(&mut self) -> Result<Option<Process>> {
        thread::sleep(self.options.interval);
        let Some(mut now) = look_in_time(&self.options)? else {
            return Ok(None);
        };
        for device in &mut now.devices {
            let earlier = self.latest.devices.iter().find(|earlier| earlier.name == device.name);
            device.hw_counters_rise =
                earlier.map(|earlier| rise(&earlier.hw_counters, &device.hw_counters)).unwrap_or_default();
        }
        let before = mem::replace(&mut self.latest, now.clone());
        let interval = mem::replace(&mut self.taken, Instant::now()).elapsed();
        Ok(Some(Process { moving: has_moved(&before, &now), now, before, interval }))
    }
}

fn rise(before: &HwCounters, now: &HwCounters) -> HwCounters {
    let risen = |(name, value): (&String, &u64)| Some((name.clone(), value.checked_sub(*before.get(name)?)?));
    now.iter().filter_map(risen).filter(|&(_, rise)| rise != 0).collect()
}

fn has_moved(before: &Look, now: &Look) -> bool {
    let posts =
        |look: &Look| look.qps.iter().map(|qp| (qp.number, qp.send.posted, qp.receive.posted)).collect::<Vec<_>>();
    let completes = now.cqs.iter().any(|cq| {
        before
            .same_cq(cq)
            .is_none_or(|was| (was.polled, &was.recent, &was.positions) != (cq.polled, &cq.recent, &cq.positions))
    });
    // The target of RDMA sees nothing of it in its queues.
    let is_target = |device: &Device| {
        ["rdma_write_recv_bytes", "rdma_read_resp_bytes"].iter().any(|&name| device.hw_counters_rise.contains_key(name))
    };
    posts(before) != posts(now) || completes || before.counters != now.counters || now.devices.iter().any(is_target)
}

/// A read can block for ever, on a page of a hung file system for one. The thread is then left to end with the program.
fn look_in_time(options: &Options) -> Result<Option<Look>> {
    let ((sender, receiver), copy) = (mpsc::channel(), options.clone());
    thread::spawn(move || sender.send(look(&copy)).is_ok());
    let Options { pid, timeout, .. } = options;
    receiver
        .recv_timeout(*timeout)
        .map_err(|_| anyhow!("process {pid} could not be read within {timeout:?}; try a larger --timeout"))?
}

/// Gives `None` if there is no such process, or it has ended.
fn look(Options { pid, only, .. }: &Options) -> Result<Option<Look>> {
    let denied = |error: io::Error| {
        anyhow!(
            "cannot read process {pid}: {error}. That needs a debugger's permission: run as root, or as its user with \
             kernel.yama.ptrace_scope 0. In a container, add the capability SYS_PTRACE"
        )
    };
    let Some((thread, mappings)) = live_thread(*pid).map_err(denied)? else {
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
        pid: *pid,
        command,
        libraries: libraries::list(&folder, &mappings, &providers),
        is_stopped: Stat::read(thread).is_some_and(|stat| stat.is_stopped()),
        other_simulated_host: other_simulated_host(&folder),
        ..Look::default()
    };
    let is_wanted = |name: &str| only.is_empty() || only.iter().any(|wanted| wanted == name);
    let described: BTreeSet<_> =
        providers.iter().flat_map(|found| records::read(&memory, found, is_wanted, &mut look)).collect();
    look.qps.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));

    let sysfs = Sysfs::locate();
    // Every host's NICs have the same names, so ours would pass for those of another host.
    let adapters = if look.other_simulated_host.is_none() { sysfs.adapters() } else { Vec::new() };
    let (open_files, mut names) = (open_files(&folder), described.clone());
    for adapter in adapters.iter().filter(|adapter| is_wanted(&adapter.name) && !described.contains(&adapter.name)) {
        if open_files.iter().any(|file| is_node_of(adapter, file)) {
            names.insert(adapter.name.clone());
            read_undescribed_cqs(&memory, &mappings, adapter, &mut look);
        }
    }
    look.cq_indexes = look.cqs.iter().map(|cq| cq.address).zip(0..).collect();
    let device = |name: String| {
        let adapter = adapters.iter().find(|adapter| adapter.name == name);
        let hw_counters = adapter.map(|adapter| sysfs.hw_counters(adapter)).unwrap_or_default();
        Device { described: described.contains(&name), name, hw_counters, hw_counters_rise: HwCounters::new() }
    };
    look.devices = names.into_iter().map(device).collect();
    // What was read from a process that was ending would look damaged.
    Ok(live_thread(*pid).map_err(denied)?.map(|_| look))
}

/// Finds a thread that still has the address space, and the mappings in it. The main thread may have exited.
fn live_thread(pid: i32) -> io::Result<Option<(i32, Vec<Mapping>)>> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    for (folder, id) in threads.filter_map(|entry| Some((entry.path(), entry.file_name().to_str()?.parse().ok()?))) {
        match maps::read(&folder) {
            Ok(mappings) if !mappings.is_empty() => return Ok(Some((id, mappings))),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}

/// The folder of the host of `efa-sim` that a process runs on, unless this process runs there too.
fn other_simulated_host(process: &Path) -> Option<PathBuf> {
    const VARIABLE: &str = "EFA_SIM_FOLDER";
    let environment = fs::read(process.join("environ")).ok()?;
    let mut settings = environment.split(|&byte| byte == 0);
    let folder =
        OsStr::from_bytes(settings.find_map(|line| line.strip_prefix(VARIABLE.as_bytes())?.strip_prefix(b"="))?);
    (env::var_os(VARIABLE).as_deref() != Some(folder)).then(|| folder.into())
}

fn open_files(process: &Path) -> Vec<PathBuf> {
    let descriptors = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
    descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect()
}

/// Goes by the end of the name, since `efa-sim`'s stand-in for a node is a file that is named after it.
fn is_node_of(adapter: &Adapter, file: &Path) -> bool {
    let file = file.as_os_str().as_bytes();
    let file = file.strip_suffix(maps::DELETED).unwrap_or(file);
    adapter.node.as_ref().and_then(|node| node.file_name()).is_some_and(|node| file.ends_with(node.as_bytes()))
}

/// Both providers map a CQ's rings for reading only, and all else of a device for writing only.
fn read_undescribed_cqs(memory: &Memory, mappings: &[Mapping], adapter: &Adapter, look: &mut Look) {
    let is_cq = |mapping: &&Mapping| {
        mapping.permissions == "r--s" && mapping.length <= records::LARGEST_RING && is_node_of(adapter, &mapping.path)
    };
    for mapping in mappings.iter().filter(is_cq) {
        let copy = memory.bytes(mapping.start, mapping.length).unwrap_or_default();
        look.cqs.push(records::cq_from_rings(&adapter.name, mapping.start, &Ring::find_all(&copy), None));
    }
}
