// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The kernels of all the hosts: their open contexts, and the requests of their processes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::rc::Rc;

use efa_sim_model::fabric::{HostId, NicId};
use efa_sim_model::memory::{Memory, Window};
use efa_sim_model::report::{ProcessStats, Stats};
use efa_sim_model::{Activity, Cluster, Event, Health, Hurry};

use crate::arena::Arena;
use crate::context::Context;
use crate::driver::Driver;
use crate::identity::DeviceIndex;
use crate::process::Process;
use crate::protocol::{Call, Outcome, Reply, Request};
use crate::uverbs::Ioctl;
use crate::{Errno, Result, maps, netlink};

/// How many contexts each open checks for having been closed without a word, as by `exec`.
const CHECKS_PER_OPEN: usize = 4;

/// The uverbs core and the EFA driver of every host of a cluster.
pub struct Kernel {
    cluster: Cluster,
    /// By NIC.
    drivers: Vec<Driver>,
    /// By the inode number of their files.
    contexts: BTreeMap<u64, Context>,
    /// Each process with each context that it has used.
    uses: BTreeSet<(i32, u64)>,
    /// The context that `sweep` checked last.
    last_swept: u64,
    /// The statistics of the processes that have opened a device, the oldest first.
    processes: VecDeque<ProcessStats>,
    /// How many have been dropped from the front of `processes`.
    forgotten: usize,
    /// The cluster's events that are not the kernel's to handle alone.
    events: VecDeque<Event>,
}

impl Kernel {
    /// Loads a driver for each NIC of the cluster.
    pub fn new(cluster: Cluster) -> Self {
        Self {
            drivers: cluster.fabric().nics().map(Driver::new).collect(),
            cluster,
            contexts: BTreeMap::new(),
            uses: BTreeSet::new(),
            last_swept: 0,
            processes: VecDeque::new(),
            forgotten: 0,
            events: VecDeque::new(),
        }
    }

    /// The NICs and the fabric.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The NICs and the fabric, to inject faults or report violations. Call `poll` afterwards.
    pub fn cluster_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }

    /// Answers one request from a process on a host. Some calls are not the kernel's, and do nothing here.
    pub fn serve(&mut self, host: HostId, process: &Rc<Process>, request: Request, payload: &[u8]) -> Reply {
        let [first, second] = request.arguments;
        self.take_note(process, request);
        // Real hardware would have seen by now any doorbell that was rung before this call, and
        // sent what was posted before a command.
        match request.call {
            Call::Posted | Call::Polled | Call::Tally | Call::Unmapped | Call::Discarded => return Reply::default(),
            Call::Ioctl | Call::Closed | Call::ReadCounters => self.poll_hurrying(Hurry::Owner(process.owner())),
            _ => self.poll(),
        };
        let result = match request.call {
            Call::Open => self.open(host, process, first, second),
            Call::Ioctl => {
                let result = self.ioctl(process, request.context, first, second as i32);
                // And it would have flushed a QP before the move to the error state returned.
                self.poll();
                result
            }
            Call::Mmap => self.mmap(request.context, first, second).map(|()| Reply::default()),
            Call::Closed => {
                self.release_if_closed(request.context);
                Ok(Reply::default())
            }
            Call::Netlink => self.netlink(host, payload, first as u32),
            _ => Ok(Reply::default()),
        };
        result.unwrap_or_else(Reply::from)
    }

    /// Passes on to the NICs what a call tells of the program.
    fn take_note(&mut self, process: &Rc<Process>, request: Request) {
        let [first, second] = request.arguments;
        let words = |count: u64| Window::new(Rc::clone(process) as Rc<dyn Memory>, second, 8 * count);
        if matches!(request.call, Call::Unmapped | Call::Discarded) {
            return process.pins.borrow_mut().lose(first..second, request.context, request.call == Call::Discarded);
        }
        let Some(Context { nic, cq_numbers, .. }) = self.contexts.get(&request.context) else { return };
        match (request.call, cq_numbers.get(&first)) {
            (Call::Posted, _) => self.cluster.watch_post(*nic, first as u16, words(1)),
            (Call::Polled, Some(&cq)) => self.cluster.watch_poll(*nic, cq),
            (Call::Tally, Some(&cq)) => self.cluster.set_tally(*nic, cq, (second != 0).then(|| words(2))),
            (Call::Armed, Some(&cq)) => self.cluster.expect_arming(*nic, cq),
            (Call::DoorbellHandedOut, Some(&cq)) => self.cluster.assume_arming(*nic, cq),
            _ => {}
        }
    }

    /// Lets the NICs make one pass, and delivers the events that come of it.
    pub fn poll(&mut self) -> Activity {
        self.poll_hurrying(Hurry::Nobody)
    }

    /// As [`poll`](Self::poll), for a pass that lets held requests go.
    pub fn poll_hurrying(&mut self, hurry: Hurry) -> Activity {
        let activity = self.cluster.poll_hurrying(hurry);
        while let Some(event) = self.cluster.next_event() {
            match event {
                Event::Completion { nic, cq } => self.drivers[nic.0].notify(cq),
                Event::Violation { .. } | Event::Hazard { .. } => self.events.push_back(event),
            }
        }
        activity
    }

    /// The oldest violation or hazard that the caller has not heard of.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn netlink(&self, host: HostId, request: &[u8], port: u32) -> Result<Reply> {
        if !self.cluster.profile().netlink {
            return Err(Errno::PROTONOSUPPORT);
        }
        if request.is_empty() {
            return Ok(Reply::default());
        }
        let nics = self.cluster.fabric().nics_of(host).iter().collect();
        let contexts = |nic| self.contexts.values().filter(|context| context.nic == nic).collect();
        Reply::with_file(&netlink::Host { cluster: &self.cluster, nics, contexts: &contexts }.answer(request, port)?)
    }

    fn open(&mut self, host: HostId, process: &Rc<Process>, index: u64, page_size: u64) -> Result<Reply> {
        let nic = self.cluster.fabric().nics_of(host).iter().nth(index as usize).ok_or(Errno::NOENT)?;
        if self.cluster.health(nic) == Health::Off {
            return Err(Errno::NODEV);
        }
        if !page_size.is_power_of_two() || !(4096..=1 << 20).contains(&page_size) {
            return Err(Errno::INVAL);
        }
        self.sweep(CHECKS_PER_OPEN);
        self.cluster.start_clock();
        let (arena, descriptor) = Arena::new(DeviceIndex(index as usize), page_size, !self.cluster.config().passive)?;
        self.uses.insert((process.pid(), arena.inode));
        self.contexts.insert(arena.inode, Context::new(nic, Rc::clone(process), arena));
        Ok(Reply { descriptor: Some(descriptor), ..Reply::default() })
    }

    fn ioctl(&mut self, process: &Rc<Process>, inode: u64, address: u64, descriptor: i32) -> Result<Reply> {
        let context = self.contexts.get_mut(&inode).ok_or(Errno::IO)?;
        if context.users.insert(process.pid()) {
            self.uses.insert((process.pid(), inode));
        }
        let was_set_up = context.uar.is_some();
        let (nic, mut ioctl) = (context.nic, Ioctl::new(process, address, descriptor));
        let mut result = ioctl.run(context, &mut self.drivers[nic.0], &mut self.cluster);
        // What the device lacks may be held by a context whose closing has yet to be noticed.
        if matches!(result, Err(Errno::NOMEM)) && !ioctl.was_injected() && self.release_closed(Some(nic)) {
            let context = self.contexts.get_mut(&inode).ok_or(Errno::IO)?;
            result = ioctl.run(context, &mut self.drivers[nic.0], &mut self.cluster);
        }
        ioctl.record(&result, &mut self.drivers[nic.0], &mut self.cluster);
        let is_set_up = self.contexts.get(&inode).is_some_and(|context| context.uar.is_some());
        result.map(|reply| Reply {
            outcome: Outcome { set_up: (is_set_up && !was_set_up).into(), ..reply.outcome },
            ..reply
        })
    }

    fn mmap(&mut self, inode: u64, key: u64, length: u64) -> Result<()> {
        let context = self.contexts.get(&inode).ok_or(Errno::IO)?;
        context.arena.check_mmap(key, length).inspect_err(|_| self.drivers[context.nic.0].count_failure("mmap"))
    }

    /// Starts or updates the statistics of a process that is about to open a device.
    pub fn introduce(&mut self, host: HostId, process: &Process, providers: Vec<String>) {
        let command = maps::read_file(process.proc_path("comm")).unwrap_or_default();
        let command = String::from_utf8_lossy(command.trim_ascii()).into_owned();
        if let Some(stats) = self.stats_of(process) {
            (stats.command, stats.providers) = (command, providers);
            return;
        }
        let host = self.cluster.fabric().host_name(host).to_owned();
        let stats = ProcessStats { pid: process.pid(), host, command, providers, undestroyed: BTreeMap::new() };
        process.record.set(Some(self.forgotten + self.processes.len()));
        self.processes.push_back(stats);
        if self.processes.len() > self.cluster.config().history {
            self.processes.pop_front();
            self.forgotten += 1;
        }
    }

    fn stats_of(&mut self, process: &Process) -> Option<&mut ProcessStats> {
        self.processes.get_mut(process.record.get()?.checked_sub(self.forgotten)?)
    }

    /// Stops the QPs of a process that has ended, and frees the contexts that only it held.
    pub fn process_exited(&mut self, process: &Process) {
        process.mark_exited();
        let pid = process.pid();
        let used: Vec<_> = self.uses.range((pid, 0)..=(pid, u64::MAX)).map(|&(_, inode)| inode).collect();
        for inode in used {
            self.uses.remove(&(pid, inode));
            if let Some(context) = self.contexts.get_mut(&inode) {
                context.users.remove(&pid);
                context.qps().filter(|qp| qp.pid == pid).for_each(|qp| self.cluster.abandon_qp(context.nic, qp.number));
            }
            self.release_if_closed(inode);
        }
    }

    /// Checks the next few contexts, in turn, for descriptors that were closed without a word.
    pub fn sweep(&mut self, most: usize) {
        let in_turn = self.contexts.range((Excluded(self.last_swept), Unbounded)).chain(&self.contexts);
        for inode in in_turn.take(most.min(self.contexts.len())).map(|(&inode, _)| inode).collect::<Vec<_>>() {
            self.last_swept = inode;
            self.release_if_closed(inode);
        }
    }

    /// Frees every closed context, or those of one NIC. Returns whether there was any.
    fn release_closed(&mut self, nic: Option<NicId>) -> bool {
        self.release_where(|context| nic.is_none_or(|nic| context.nic == nic) && context.arena.is_closed())
    }

    fn release_where(&mut self, doomed: impl Fn(&Context) -> bool) -> bool {
        let inodes: Vec<_> = self.contexts.iter().filter(|(_, context)| doomed(context)).map(|(&key, _)| key).collect();
        inodes.iter().for_each(|&inode| self.release(inode));
        !inodes.is_empty()
    }

    fn release_if_closed(&mut self, inode: u64) {
        match self.contexts.get_mut(&inode) {
            Some(context) if context.arena.is_closed() => self.release(inode),
            Some(context) => context.release_closed_channels(),
            None => {}
        }
    }

    fn release(&mut self, inode: u64) {
        let Some(context) = self.contexts.remove(&inode) else { return };
        context.users.iter().for_each(|&pid| _ = self.uses.remove(&(pid, inode)));
        let (owner, driver) = (Rc::clone(&context.owner), &mut self.drivers[context.nic.0]);
        let left = context.clean_up(driver, &mut self.cluster);
        if let Some(stats) = self.stats_of(&owner).filter(|_| !left.is_empty()) {
            left.into_iter().for_each(|kind| *stats.undestroyed.entry(kind).or_default() += 1);
        }
    }

    /// Takes a host down: its contexts end, and its NICs fall silent.
    pub fn switch_off(&mut self, host: HostId) {
        let nics = self.cluster.fabric().nics_of(host);
        self.release_where(|context| nics.contains(context.nic));
        nics.iter().for_each(|nic| self.cluster.switch_off(nic));
    }

    /// Boots a host again if it is down. Its NICs come back empty, with their old addresses.
    pub fn switch_on(&mut self, host: HostId) {
        for nic in self.cluster.fabric().nics_of(host).iter() {
            if self.cluster.health(nic) == Health::Off {
                self.cluster.reset(nic);
                self.drivers[nic.0] = Driver::new(nic);
            }
        }
    }

    /// The counters that the driver keeps for a NIC, under their names in `hw_counters`.
    pub fn driver_counters(&mut self, nic: NicId) -> Vec<(&'static str, u64)> {
        self.drivers[nic.0].counters(self.cluster.health(nic))
    }

    /// The statistics as they are now.
    pub fn stats(&mut self) -> Stats {
        self.poll();
        self.release_closed(None);
        Stats { processes: self.processes.iter().cloned().collect(), ..self.cluster.stats() }
    }

    /// Lets the NICs make a last pass, and closes every context.
    pub fn shut_down(&mut self) {
        self.poll();
        self.release_where(|_| true);
    }
}
