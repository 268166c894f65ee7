// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Hosts of their own: each has a name, an IP address, shared memory and IPC, as Linux namespaces.
//!
//! The server makes them by moving into new namespaces and back, and keeps them by their
//! descriptors. It lends those to each command that joins a host.

mod mounts;
mod network;
mod set;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use efa_sim_model::fabric::{Fabric, Host, HostId};

pub use mounts::programs_folder;
use network::Bridge;
pub use set::Namespaces;

/// The most hosts that can have namespaces. Each takes six of the server's first 1,024 descriptors.
const MAX_HOSTS: usize = 128;

const FORBIDDEN: &str = "cannot give the hosts namespaces of their own. Allow unprivileged user namespaces (in Docker, \
    with --security-opt seccomp=unconfined --security-opt apparmor=unconfined; on Ubuntu, with sysctl \
    kernel.apparmor_restrict_unprivileged_userns=0), or pass --no-namespaces to let the hosts share this machine's \
    name, network and shared memory";

/// Refuses hosts that could not all be reached by their names.
pub fn check_hosts(hosts: &[Host]) -> Result<()> {
    ensure!(hosts.len() <= MAX_HOSTS, "--hosts: there can be {MAX_HOSTS} at most, without --no-namespaces");
    for (place, Host { name, .. }) in hosts.iter().enumerate() {
        let is_address = name.chars().all(|letter| letter.is_ascii_digit() || letter == '.');
        let mut taken = hosts[..place].iter().map(|earlier| earlier.name.as_str()).chain(["localhost"]);
        let is_taken = taken.any(|other| other.eq_ignore_ascii_case(name));
        ensure!(!is_address && !is_taken, "--hosts: as a host name, `{name}` would lead to another address");
    }
    Ok(())
}

/// The namespaces of a cluster's hosts. Dropping it kills whatever still runs in them.
pub struct HostNamespaces {
    /// Where the server stays, and the bridge is.
    home: Namespaces,
    bridge: Bridge,
    /// A host that has been killed has none.
    hosts: Vec<Option<Namespaces>>,
    /// The cluster's folder.
    root: PathBuf,
}

impl HostNamespaces {
    /// Boots every host. This process must have one thread, and loses the machine's network.
    pub fn create(root: &Path, fabric: &Fabric) -> Result<Self> {
        mounts::write_common(root, fabric).with_context(|| format!("cannot write in {}", root.display()))?;
        let attempt = || -> Result<Self> {
            let home = Namespaces::gain_rights().and_then(|()| Namespaces::create())?;
            let bridge = Bridge::create().context("cannot make a bridge")?;
            let mut all = Self { home, bridge, hosts: fabric.hosts().map(|_| None).collect(), root: root.into() };
            // Many hosts take seconds, which a signal must not have to wait for.
            let mut hosts = fabric.hosts().take_while(|_| !crate::signals::told_to_end());
            hosts.try_for_each(|host| all.boot(host, fabric.host_name(host)))?;
            Ok(all)
        };
        attempt().context(FORBIDDEN)
    }

    /// Gives a host new namespaces, unless it is running.
    pub fn boot(&mut self, host: HostId, name: &str) -> Result<()> {
        if self.hosts[host.0].is_none() {
            let booted = self.move_to_new_host(host, name).inspect_err(|_| _ = self.bridge.unplug(host));
            self.home.enter()?;
            self.hosts[host.0] = Some(booted.with_context(|| format!("cannot boot host {name}"))?);
        }
        Ok(())
    }

    fn move_to_new_host(&self, host: HostId, name: &str) -> Result<Namespaces> {
        let namespaces = Namespaces::create()?;
        rustix::system::sethostname(name.as_bytes())?;
        let interface = self.bridge.plug(host, namespaces.network()).context("cannot make a veth pair")?;
        mounts::mount_own(&self.root, host, name, interface)?;
        Ok(namespaces)
    }

    /// A running host's namespaces.
    pub fn of(&self, host: HostId) -> Option<&Namespaces> {
        self.hosts[host.0].as_ref()
    }

    /// The host that has this IP address.
    pub fn at(&self, address: &str) -> Option<HostId> {
        (0..self.hosts.len()).map(HostId).find(|&host| address.parse() == Ok(network::address(host)))
    }

    /// Runs `start` on a host, so that what it starts is there.
    pub fn visit<T>(&self, host: HostId, start: impl FnOnce() -> Result<T>) -> Result<T> {
        let started = self.of(host).context("the host is down")?.enter().and_then(|()| start());
        self.home.enter()?;
        started
    }

    /// Takes a host off the network. Its peers then hear nothing of its end, as when a real one loses power.
    pub fn unplug(&self, host: HostId) {
        // This fails only for a host that is already off it.
        let _ = self.bridge.unplug(host);
    }

    /// Kills all that runs on a host, and drops its shared memory.
    pub fn halt(&mut self, host: HostId) {
        self.hosts[host.0].take().inspect(|namespaces| namespaces.kill_processes());
    }
}

impl Drop for HostNamespaces {
    fn drop(&mut self) {
        self.hosts.iter().flatten().for_each(Namespaces::kill_processes);
    }
}
