// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Waiting for many descriptors, punctually and at a cost that does not grow with their number.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use efa_sim_model::fabric::HostId;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{self, Resource, Rlimit};

/// What a descriptor is for. Those that are ready together are handled in this order, so a request
/// never overtakes the exit of a process that its sender has waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The process with this pid has ended.
    Exit(i32),
    /// A program of this host is connecting.
    Host(HostId),
    /// A program's request has arrived on the connection with this descriptor.
    Request(RawFd),
    /// `ctl` or `run --join` is connecting.
    Control,
    /// The control connection with this number has news.
    Client(u64),
    /// A signal has arrived.
    Signals,
}

/// The descriptors that the server watches.
pub struct Poller {
    epoll: OwnedFd,
    /// By descriptor. Closing one ends its events, and its entry is replaced when the number is reused.
    sources: BTreeMap<RawFd, Source>,
}

impl Poller {
    /// A poller that watches nothing yet.
    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, sources: BTreeMap::new() })
    }

    /// Watches a descriptor for input, until it is closed.
    pub fn add(&mut self, file: impl AsFd, source: Source) -> rustix::io::Result<()> {
        let number = file.as_fd().as_raw_fd();
        self.sources.insert(number, source);
        epoll::add(&self.epoll, file, EventData::new_u64(number as u64), EventFlags::IN)
    }

    /// Waits for at most `limit`, and returns what is ready.
    pub fn wait(&self, limit: Option<Duration>) -> io::Result<Vec<Source>> {
        // Before Linux 5.11, epoll's own time limit counts whole milliseconds.
        let limit = limit.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
        let mut watched = [PollFd::new(&self.epoll, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, limit.as_ref()))? == 0 {
            return Ok(Vec::new());
        }
        let mut events = Vec::with_capacity(self.sources.len());
        epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut events), Some(&Timespec::default()))?;
        let source = |event: &epoll::Event| self.sources.get(&(event.data.u64() as RawFd)).copied();
        let mut ready: Vec<_> = events.iter().filter_map(source).collect();
        ready.sort();
        Ok(ready)
    }
}

/// Asks for punctual wake-ups and many descriptors. Children that are started later inherit both.
pub fn tune_this_process() {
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
