// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The one thread that is the kernel and the NICs of a run.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use efa_sim_kernel::identity::DeviceIndex;
use efa_sim_kernel::protocol::{Call, Reply, Request, SOCKET_FILE};
use efa_sim_kernel::{Errno, Kernel, Process};
use efa_sim_model::fabric::HostId;
use efa_sim_model::report::Stats;
use efa_sim_model::{Activity, Event};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
    SocketType,
};
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit, Signal};
use zerocopy::{IntoBytes, TryFromBytes};

use crate::child::Child;
use crate::folder::Folder;
use crate::provider;
use crate::reports::Reports;

/// Between looks at the doorbells the thread sleeps, because one that spins or yields would wait a
/// whole time slice behind busy-polling programs. The sleep grows with the silence.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);
const SILENCE_PER_NAP: u32 = 100;
/// How often to look for contexts that were closed without a word, as by `exec`.
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
/// How long a command that has broken a rule gets to end on its own.
const GRACE: Duration = Duration::from_secs(2);

pub struct Server {
    kernel: Kernel,
    folder: Folder,
    provider: Option<PathBuf>,
    /// Whether the machine must reach into the programs' memory.
    needs_memory: bool,
    listener: OwnedFd,
    /// Those whose request has yet to arrive.
    connections: Vec<OwnedFd>,
    /// A pidfd for each process that has used a device.
    processes: BTreeMap<i32, (OwnedFd, Rc<Process>)>,
    reports: Reports,
}

impl Server {
    pub fn new(
        kernel: Kernel,
        folder: Folder,
        provider: Option<PathBuf>,
        needs_memory: bool,
        reports: Reports,
    ) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let listener = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        net::bind(&listener, &SocketAddrUnix::new(folder.path().join(SOCKET_FILE))?)
            .context("cannot make the run's socket")?;
        net::listen(&listener, 1024)?;
        Ok(Self {
            kernel,
            folder,
            provider,
            needs_memory,
            listener,
            connections: Vec::new(),
            processes: BTreeMap::new(),
            reports,
        })
    }

    /// Serves until the command ends.
    pub fn run(&mut self, child: &Child, keep_going: bool) -> Result<ExitStatus> {
        tune_this_thread();
        let (mut last_work, mut last_sweep) = (Instant::now(), Instant::now());
        let mut first_violation = None;
        loop {
            let activity = self.kernel.poll();
            self.handle_events();
            let now = Instant::now();
            if activity >= Activity::Worked {
                last_work = now;
            }
            if now - last_sweep > SWEEP_INTERVAL {
                last_sweep = now;
                self.kernel.sweep(64);
            }
            let failing = self.reports.has_violations() && !keep_going;
            if failing && now - *first_violation.get_or_insert(now) > GRACE {
                self.kill_users();
                child.kill();
            }
            let nap = match activity {
                Activity::Backlog => Some(Duration::ZERO),
                Activity::Off if !failing => None,
                _ => Some(((now - last_work) / SILENCE_PER_NAP).clamp(SHORTEST_NAP, LONGEST_NAP)),
            };
            let events = self.wait(child, nap)?;
            for &pid in &events.exited {
                if let Some((_, process)) = self.processes.remove(&pid) {
                    self.kernel.process_exited(&process);
                }
            }
            if events.requests {
                self.answer_requests();
                last_work = Instant::now();
            }
            if let Some(status) = events.signals.then(|| child.handle_signals()).flatten() {
                return Ok(status);
            }
        }
    }

    pub fn finish(mut self) -> (Stats, Reports) {
        // With the device gone, a process that still polls it would spin for ever.
        self.kill_users();
        self.kernel.shut_down();
        self.handle_events();
        (self.kernel.stats(), self.reports)
    }

    fn kill_users(&self) {
        for (process, _) in self.processes.values() {
            let _ = process::pidfd_send_signal(process, Signal::KILL);
        }
    }

    fn wait(&self, child: &Child, nap: Option<Duration>) -> Result<Events> {
        let sockets = [&self.listener].into_iter().chain(&self.connections);
        let files = [child.events().as_fd()]
            .into_iter()
            .chain(self.processes.values().map(|(pidfd, _)| pidfd).chain(sockets).map(AsFd::as_fd));
        let mut watched: Vec<_> = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
        let timeout = nap.map(Timespec::try_from).transpose()?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout.as_ref()))?;
        let mut ready = watched.iter().map(|file| !file.revents().is_empty());
        Ok(Events {
            signals: ready.next() == Some(true),
            exited: self.processes.keys().copied().filter(|_| ready.next() == Some(true)).collect(),
            requests: ready.any(|ready| ready),
        })
    }

    fn handle_events(&mut self) {
        while let Some(event) = self.kernel.next_event() {
            match event {
                Event::Vanished(nic) => self.folder.remove_device(DeviceIndex(nic.0)),
                Event::Violation { message, .. } => self.reports.violation(&message),
                Event::Completion { .. } => {}
            }
        }
    }

    fn answer_requests(&mut self) {
        while let Ok(connection) = net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            self.connections.push(connection);
        }
        for connection in std::mem::take(&mut self.connections) {
            if self.answer(&connection) == Err(Errno::AGAIN) {
                self.connections.push(connection);
            }
        }
    }

    fn answer(&mut self, connection: &OwnedFd) -> Result<(), Errno> {
        let mut bytes = [0; size_of::<Request>()];
        let (length, _) = net::recv(connection, &mut bytes, RecvFlags::empty())?;
        let request = Request::try_read_from_bytes(&bytes[..length]).map_err(|_| Errno::INVAL)?;
        let peer = net::sockopt::socket_peercred(connection)?;
        let reply = self.serve(peer.pid, request).unwrap_or_else(Reply::from);
        self.handle_events();

        let descriptors: Vec<_> = reply.descriptor.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        let parts = [IoSlice::new(reply.outcome.as_bytes()), IoSlice::new(&reply.echoes)];
        net::sendmsg(connection, &parts, &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    fn serve(&mut self, process: Pid, request: Request) -> Result<Reply, Errno> {
        let pid = process.as_raw_nonzero().get();
        let known = self.processes.get(&pid).map(|(_, process)| Rc::clone(process));
        let caller = known.unwrap_or_else(|| Process::new(pid, format!("/proc/{pid}")));
        if matches!(request.call, Call::Introduce | Call::Open | Call::Ioctl) && !self.processes.contains_key(&pid) {
            self.processes.insert(pid, (process::pidfd_open(process, PidfdFlags::empty())?, Rc::clone(&caller)));
        }
        if request.call == Call::Introduce {
            self.admit(&caller, request.arguments[0])?;
        }
        Ok(self.kernel.serve(HostId(0), &caller, request))
    }

    /// Decides whether a process may open a device.
    fn admit(&mut self, process: &Rc<Process>, probe: u64) -> Result<(), Errno> {
        let pid = process.pid();
        process.hold_memory();
        let forced = self.provider.as_deref();
        let mapped = provider::mapped(process, forced);
        if let Some(forced) = forced {
            if let Some(other) = mapped.iter().find(|path| !provider::is_same_file(path, forced)) {
                let (other, forced) = (other.display(), forced.display());
                self.kernel
                    .cluster_mut()
                    .violation(process.owner(), format!("pid {pid} loaded the provider {other}, not only {forced}"));
                return Err(Errno::PERM);
            }
        }
        if self.needs_memory && process.read_value(probe) != Ok(probe) {
            eprintln!(
                "efa-sim: cannot reach the memory of pid {pid}: process_vm_readv is forbidden here, or the program is not dumpable or is emulated"
            );
            return Err(Errno::PERM);
        }
        self.kernel.introduce(HostId(0), process, mapped.iter().map(|path| path.display().to_string()).collect());
        Ok(())
    }
}

struct Events {
    signals: bool,
    exited: Vec<i32>,
    requests: bool,
}

/// Asks for punctual wake-ups and many descriptors. The command has started, and inherits neither.
fn tune_this_thread() {
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZero::new(1));
    ask_for_short_slices();
    let files = process::getrlimit(Resource::Nofile);
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// From Linux 6.12, a thread with a shorter time slice preempts one with a longer when it wakes.
fn ask_for_short_slices() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: all zeros are a valid `sched_attr`, and the size given is its own.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
