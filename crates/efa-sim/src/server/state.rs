// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! All that the server keeps, and the changes to it that both programs and clients cause.

use std::collections::BTreeMap;
use std::os::fd::{OwnedFd, RawFd};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use efa_sim_kernel::Kernel;
use efa_sim_kernel::identity::DeviceIndex;
use efa_sim_model::fabric::{HostId, MAX_DEVICES};
use efa_sim_model::{Cluster, Event};
use rustix::process::{Resource, getrlimit};

use super::connection::Connection;
use super::descriptors::Reserve;
use super::poller::{Poller, Source};
use super::user::User;
use crate::control::Notice;
use crate::folder::Folder;
use crate::namespaces::HostNamespaces;
use crate::options::ClusterOptions;
use crate::provider::Forced;
use crate::reports::{Findings, Reports, how_to_repeat};
use crate::signals::Signals;
use crate::sysfs::{HostFiles, Machine};

/// One `efa-sim run`: a command and all that it starts.
pub(super) struct Job {
    pub host: HostId,
    pub provider: Option<Forced>,
    /// Whether its processes run kernels of their own, so that we need not reach their memory.
    pub in_process: bool,
    /// Whether it came by `ssh`, and so lasts after its command has ended.
    pub is_login: bool,
    /// The job that led to this login, which answers for what the login's processes do wrong.
    pub origin: Option<u64>,
    /// Whether any of its processes has asked for a device.
    pub reached: bool,
    /// One of its processes that loaded a libibverbs and never asked.
    pub unreached: Option<i32>,
    pub findings: Findings,
}

/// The socket that a host's programs connect to, and the files that they see.
pub(super) struct Host {
    pub listener: OwnedFd,
    pub path: PathBuf,
    /// Written for the host's first job, so that a large cluster starts at once.
    pub files: Option<HostFiles>,
}

/// A `kill-host` that has yet to take full effect.
pub(super) struct Killing {
    pub client: u64,
    pub host: HostId,
    /// When to stop waiting for a process that does not end, as a stopped one will not.
    pub deadline: Instant,
}

/// The kernels and NICs of a cluster, and the sockets that lead to them.
pub struct Server {
    pub(super) kernel: Kernel,
    pub(super) reports: Reports,
    pub(super) poller: Poller,
    pub(super) reserve: Reserve,
    pub(super) hosts: Vec<Host>,
    pub(super) namespaces: Option<HostNamespaces>,
    machine: Machine,
    /// The programs' connections whose requests have yet to arrive.
    pub(super) waiting: BTreeMap<RawFd, (OwnedFd, HostId)>,
    /// By pid.
    pub(super) users: BTreeMap<i32, User>,
    /// The control connections, by a number that is never reused.
    pub(super) clients: BTreeMap<u64, Connection>,
    pub(super) last_client: u64,
    /// The clients that have not taken all that was sent to them.
    pub(super) slow_clients: Vec<u64>,
    /// A joined job has the number of its connection.
    pub(super) jobs: BTreeMap<u64, Job>,
    pub(super) killings: Vec<Killing>,
    pub(super) stopping: bool,
    pub(super) last_work: Instant,
    pub(super) last_chores: Instant,
    pub(super) folder: Folder,
}

/// The number of the job whose command is this process's own child.
const OWN_JOB: u64 = 0;

impl Server {
    /// Fills the folder, and listens there. `signals` must stay open for as long as this serves.
    pub fn new(
        cluster: Cluster,
        options: &ClusterOptions,
        folder: Folder,
        reports: Reports,
        signals: &Signals,
    ) -> Result<Self> {
        let largest = DeviceIndex(MAX_DEVICES).context_file_size();
        ensure!(
            getrlimit(Resource::Fsize).current.is_none_or(|limit| limit >= largest),
            "an open device is a sparse file of over 64 GiB, which the limit on file sizes forbids: \
             run `ulimit -f unlimited` first"
        );
        let machine = options
            .instance()
            .map_or_else(|| Machine::real(cluster.config().devices), |instance| Machine::of_type(&instance));
        let (mut poller, mut hosts) = (Poller::new()?, Vec::<Host>::new());
        poller.add(signals, Source::Signals)?;
        poller.add(&folder.control, Source::Control)?;
        let add_host = |id| -> std::io::Result<()> {
            let (path, listener) = folder.add_host(cluster.fabric().host_name(id))?;
            poller.add(&listener, Source::Host(id))?;
            hosts.push(Host { listener, path, files: None });
            Ok(())
        };
        let added = cluster.fabric().hosts().try_for_each(add_host);
        added.with_context(|| format!("cannot write the hosts' files in {}", folder.path().display()))?;
        Ok(Self {
            hosts,
            namespaces: options
                .has_namespaces()
                .then(|| HostNamespaces::create(folder.path(), cluster.fabric()))
                .transpose()?,
            machine,
            reserve: Reserve::default(),
            kernel: Kernel::new(cluster),
            reports,
            poller,
            waiting: BTreeMap::new(),
            users: BTreeMap::new(),
            clients: BTreeMap::new(),
            last_client: OWN_JOB,
            slow_clients: Vec::new(),
            jobs: BTreeMap::new(),
            killings: Vec::new(),
            stopping: false,
            last_work: Instant::now(),
            last_chores: Instant::now(),
            folder,
        })
    }

    /// Whether `ctl stop` has been given.
    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    /// Whether any process has broken a rule.
    pub fn has_violations(&self) -> bool {
        self.reports.findings.has_violations()
    }

    /// Starts the job of this process's own command, and returns its host and its number.
    pub fn start_own_job(&mut self, host: &str, provider: Option<Forced>, in_process: bool) -> Result<(HostId, u64)> {
        let host = self.kernel.cluster().fabric().find_host(host).map_err(anyhow::Error::msg)?;
        self.write_files(host)?;
        self.start_job(OWN_JOB, host, provider, in_process);
        Ok((host, OWN_JOB))
    }

    /// Writes a host's `/sys` and `/dev`, unless an earlier job has needed them.
    pub(super) fn write_files(&mut self, host: HostId) -> Result<()> {
        let Host { path, files: None, .. } = &self.hosts[host.0] else { return Ok(()) };
        let twin = self.hosts.iter().find_map(|host| host.files.as_ref());
        let files = HostFiles::create(path.clone(), host, self.kernel.cluster(), &self.machine, twin);
        let files = files.inspect_err(|_| HostFiles::remove(path));
        self.hosts[host.0].files =
            Some(files.with_context(|| format!("cannot write the files in {}", path.display()))?);
        Ok(())
    }

    /// Runs `start` in a host's namespaces, if it has any.
    pub fn visit<T>(&self, host: HostId, start: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.namespaces {
            Some(all) => all.visit(host, start),
            None => start(),
        }
    }

    /// Starts a job, and boots its host if that was killed.
    pub(super) fn start_job(
        &mut self,
        number: u64,
        host: HostId,
        provider: Option<Forced>,
        in_process: bool,
    ) -> &mut Job {
        self.kernel.switch_on(host);
        let job = Job {
            host,
            provider,
            in_process,
            is_login: false,
            origin: None,
            reached: false,
            unreached: None,
            findings: Findings::default(),
        };
        self.jobs.entry(number).or_insert(job)
    }

    /// The job that answers for this one: its origin while that lasts, or else itself.
    pub(super) fn origin_of(&self, number: u64) -> Option<u64> {
        Some(self.jobs.get(&number)?.origin.filter(|origin| self.jobs.contains_key(origin)).unwrap_or(number))
    }

    /// Ends a job that is no login, and kills the processes of it that have used a device and are still there.
    /// If its command has `failed` or broken a rule, returns hints for the user, one to a line.
    pub fn end_job(&mut self, number: u64, failed: bool) -> String {
        self.kernel.poll();
        self.handle_events();
        let is_login = self.jobs.get(&number).is_some_and(|job| job.is_login);
        let Some(job) = (!is_login).then(|| self.jobs.remove(&number)).flatten() else { return String::new() };
        // After a violation its logins go too, since they may be waiting for what they lost.
        let is_its_login = |other| self.jobs.get(&other).is_some_and(|other| other.origin == Some(number));
        let is_doomed = |user: &&User| user.job == number || (job.findings.has_violations() && is_its_login(user.job));
        self.users.values().filter(is_doomed).for_each(User::kill);
        let unreached = job.unreached.filter(|_| failed && !job.reached).map(|pid| {
            format!(
                "note: pid {pid} loaded libibverbs, but nothing looked for efa-sim's devices. \
                 A libibverbs that is loaded with dlmopen or RTLD_DEEPBIND cannot see them"
            )
        });
        let seed = how_to_repeat(self.kernel.cluster()).filter(|_| failed || job.findings.has_violations());
        // A joined command has been told already.
        let is_down = number == OWN_JOB && self.namespaces.as_ref().is_some_and(|all| all.of(job.host).is_none());
        let killed = is_down.then(|| format!("host {} was killed", self.kernel.cluster().fabric().host_name(job.host)));
        killed.into_iter().chain(unreached).chain(seed).collect::<Vec<_>>().join("\n")
    }

    /// Kills the joined commands and the users of devices, on one host or on all.
    pub(super) fn kill(&mut self, host: Option<HostId>, reason: &str) {
        let is_doomed = |other| host.is_none_or(|host| host == other);
        let jobs: Vec<_> = self.jobs.iter().filter(|(_, job)| is_doomed(job.host)).map(|(&number, _)| number).collect();
        jobs.into_iter().for_each(|number| self.tell(number, &Notice::Kill(reason.into())));
        self.users.values().filter(|user| is_doomed(user.host)).for_each(User::kill);
    }

    /// Whether a joined command or a user of a device is still there, on one host or on any.
    pub(super) fn is_inhabited(&self, host: Option<HostId>) -> bool {
        let joined = self.jobs.iter().filter(|(number, _)| self.clients.contains_key(number)).map(|(_, job)| job.host);
        joined.chain(self.users.values().map(|user| user.host)).any(|other| host.is_none_or(|host| host == other))
    }

    /// Sends a notice to a client, if it is still connected.
    pub(super) fn tell(&mut self, client: u64, notice: &Notice) {
        if let Some(connection) = self.clients.get_mut(&client) {
            connection.send(notice);
            if connection.has_outgoing() && !self.slow_clients.contains(&client) {
                self.slow_clients.push(client);
            }
        }
    }

    /// Acts on what the NICs have reported.
    pub(super) fn handle_events(&mut self) {
        while let Some(event) = self.kernel.next_event() {
            match event {
                Event::Violation { owner, message } => {
                    self.reports.findings.violation(&message);
                    self.tell_job_of(owner.id, Findings::count_violation, &Notice::Violation(message));
                }
                Event::Hazard { owner, message } => {
                    self.reports.findings.hazard(&message);
                    self.tell_job_of(owner.id, Findings::count_hazard, &Notice::Hazard(message));
                }
                Event::Completion { .. } => {}
            }
        }
    }

    /// Counts a finding for the job that answers for a process, and passes it on unless the job has had too many.
    fn tell_job_of(&mut self, pid: i32, count: fn(&mut Findings) -> bool, notice: &Notice) {
        let Some(number) = self.users.get(&pid).and_then(|user| self.origin_of(user.job)) else { return };
        if self.jobs.get_mut(&number).is_some_and(|job| count(&mut job.findings)) {
            self.tell(number, notice);
        }
    }
}
