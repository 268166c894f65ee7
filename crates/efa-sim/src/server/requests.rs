// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The requests of the preloaded library: who sends them, and whether the kernel may serve them.

use std::collections::btree_map::Entry;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;

use efa_sim_kernel::protocol::{Call, LARGEST_REQUEST, Reply, Request};
use efa_sim_kernel::{Errno, Process, maps};
use efa_sim_model::fabric::HostId;
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::Pid;
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use super::poller::Source;
use super::state::Server;
use super::user::User;
use crate::provider;

impl Server {
    /// Takes one connection from a host's socket. Its request has usually arrived already.
    pub(super) fn accept_request(&mut self, host: HostId) {
        let Some(connection) = self.reserve.accept(&self.hosts[host.0].listener) else { return };
        let number = connection.as_raw_fd();
        if self.answer(&connection, host) == Err(Errno::AGAIN)
            && self.poller.add(&connection, Source::Request(number)).is_ok()
        {
            self.waiting.insert(number, (connection, host));
        }
    }

    /// Answers a request that came after its connection.
    pub(super) fn answer_late_request(&mut self, number: RawFd) {
        if let Some((connection, host)) = self.waiting.remove(&number) {
            if self.answer(&connection, host) == Err(Errno::AGAIN) {
                self.waiting.insert(number, (connection, host));
            }
        }
    }

    fn answer(&mut self, connection: &OwnedFd, host: HostId) -> Result<(), Errno> {
        let mut bytes = [0; LARGEST_REQUEST];
        let (length, _) = net::recv(connection, &mut bytes, RecvFlags::empty())?;
        let (request, payload) = Request::try_read_from_prefix(&bytes[..length]).map_err(|_| Errno::INVAL)?;
        let pid = peer_of(connection).ok_or(Errno::SRCH)?;
        let mut reply = self.serve(host, pid, request, payload).unwrap_or_else(Reply::from);
        if reply.outcome.errno == libc::EMFILE {
            // The descriptors that have run out are ours, and not the program's.
            self.reserve.complain();
            reply = Errno::NFILE.into();
        }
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

    fn serve(&mut self, host: HostId, pid: Pid, request: Request, payload: &[u8]) -> Result<Reply, Errno> {
        // For a process that has outlived its job, the devices are gone.
        let job = self.jobs.get_mut(&request.job).ok_or(Errno::IO)?;
        let number = pid.as_raw_nonzero().get();
        match request.call {
            Call::Unreached => job.unreached = Some(number),
            _ => job.reached = true,
        }
        if matches!(request.call, Call::Introduce | Call::Open) {
            self.reserve.check_room(&self.folder.control).map_err(|_| Errno::MFILE)?;
        }
        let process = match self.users.entry(number) {
            Entry::Occupied(mut user) => {
                (user.get_mut().host, user.get_mut().job) = (host, request.job);
                Rc::clone(&user.get().process)
            }
            Entry::Vacant(place) if matches!(request.call, Call::Introduce | Call::Open | Call::Ioctl) => {
                let user = place.insert(User::new(pid, host, request.job)?);
                self.poller.add(&user.pidfd, Source::Exit(number))?;
                user.process.hold_memory();
                Rc::clone(&user.process)
            }
            // Merely listing the devices does not put a process in our charge.
            Entry::Vacant(_) => Process::new(number, format!("/proc/{number}")),
        };
        match request.call {
            Call::Introduce => self.admit(host, &process, request)?,
            Call::Callers => self.check_callers(&process, request.job, payload)?,
            _ => {}
        }
        let reply = self.kernel.serve(host, &process, request, payload);
        if request.call == Call::ReadCounters {
            let files = self.hosts[host.0].files.as_mut().ok_or(Errno::IO)?;
            files.is_watched = true;
            files.update_counters(&mut self.kernel).map_err(|_| Errno::NOSPC)?;
        }
        Ok(reply)
    }

    /// Decides whether a process may open a device.
    fn admit(&mut self, host: HostId, process: &Rc<Process>, request: Request) -> Result<(), Errno> {
        // It may have run another program since it was last seen.
        process.hold_memory();
        let (job, probe) = (&self.jobs[&request.job], request.arguments[0]);
        let is_reachable = process.read_value(probe) == Ok(probe);
        if !is_reachable && !job.in_process {
            return Err(Errno::ACCESS);
        }
        let mappings = process.maps().and_then(|list| maps::files(&list)).unwrap_or_default();
        let providers = provider::loaded(&mappings, job.provider.as_ref());
        let verdict = job.provider.as_ref().map_or(Ok(()), |forced| forced.check_loaded(&mappings));
        self.enforce(process, verdict)?;
        self.kernel.introduce(host, process, providers);
        if let Some(user) = self.users.get_mut(&process.pid()) {
            user.mappings = is_reachable.then_some(mappings);
        }
        Ok(())
    }

    /// Decides whether the code that has just set up a context may use it.
    fn check_callers(&mut self, process: &Process, job: u64, stack: &[u8]) -> Result<(), Errno> {
        let addresses = stack.chunks_exact(8).filter_map(|bytes| u64::read_from_bytes(bytes).ok());
        let mappings = self.users.get(&process.pid()).and_then(|user| user.mappings.as_ref());
        let known = self.jobs[&job].provider.as_ref().zip(mappings);
        self.enforce(process, known.map_or(Ok(()), |(forced, mappings)| forced.check_callers(mappings, addresses)))
    }

    /// Turns what a process did wrong into a violation, and into the failure of its call.
    fn enforce(&mut self, process: &Process, verdict: Result<(), String>) -> Result<(), Errno> {
        verdict.map_err(|deed| {
            self.kernel.cluster_mut().violation(process.owner(), format!("{} {deed}", process.owner()));
            self.kernel.poll();
            Errno::PERM
        })
    }
}

/// The process at the other end of a socket. One outside our PID namespace has no pid here.
pub(super) fn peer_of(socket: &OwnedFd) -> Option<Pid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: `peer` has the size given. rustix's own call would put that zero in a `Pid`.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size)
    };
    Pid::from_raw(peer.pid)
}
