//! The host: its devices, the processes that use them, and their open contexts.

use std::collections::BTreeMap;
use std::io::Write;
use std::rc::Rc;
use std::time::Instant;

use crate::arena::Arena;
use crate::device::Device;
use crate::fault::{Fault, Injector};
use crate::identity::DeviceId;
use crate::kernel::{self, Context, Object};
use crate::memory::Process;
use crate::nic::{Activity, Nic};
use crate::profile::Profile;
use crate::protocol::{Call, Reply, Request};
use crate::report::{Log, ProcessStats, QpStats, Stats};
use crate::{Errno, Result, maps};

#[derive(Default)]
pub struct Config {
    pub profile: Profile,
    pub devices: usize,
    /// No NIC: nothing reads a doorbell or writes a ring.
    pub passive: bool,
    pub reorder: bool,
    /// Takes the consumer index in CQ doorbells to be up to date.
    pub strict_cq: bool,
    pub seed: u64,
    pub faults: Vec<Fault>,
    /// Keeps the statistics of QPs and processes that are gone.
    pub stats: bool,
}

pub struct Machine {
    pub(crate) config: Config,
    pub(crate) devices: Vec<Device>,
    /// By the inode number of their file.
    pub(crate) contexts: BTreeMap<u64, Context>,
    pub(crate) injector: Injector,
    pub(crate) log: Log,
    pub(crate) nic: Nic,
    processes: BTreeMap<i32, Rc<Process>>,
    process_stats: Vec<ProcessStats>,
    qp_stats: Vec<QpStats>,
    /// When a device was first opened.
    first_use: Option<Instant>,
}

impl Machine {
    pub fn new(config: Config, trace: Option<Box<dyn Write>>) -> Self {
        let injector = Injector::new(&config.faults, config.seed);
        Self {
            devices: (0..config.devices).map(|index| Device::new(DeviceId(index), &config.profile)).collect(),
            contexts: BTreeMap::new(),
            nic: Nic::new(injector.counter_lag()),
            injector,
            log: Log::new(trace),
            processes: BTreeMap::new(),
            process_stats: Vec::new(),
            qp_stats: Vec::new(),
            first_use: None,
            config,
        }
    }

    /// Answers one request from the process `pid`.
    pub fn serve(&mut self, pid: i32, request: Request) -> Reply {
        let [first, second] = request.arguments;
        if request.call == Call::Armed {
            self.expect_arming(request.context, first);
        }
        // Real hardware would have seen by now any doorbell that was rung before this call.
        self.poll();
        let result = match request.call {
            Call::Open => self.open(pid, DeviceId(first as usize), second),
            Call::Ioctl => {
                let process = self.process(pid);
                let result = kernel::ioctl(self, &process, request.context, first, second as i32);
                // And it would have flushed a QP before the move to the error state returned.
                self.poll();
                result
            }
            Call::Mmap => self.mmap(request.context, first, second).map(|()| Reply::default()),
            Call::Closed => {
                self.release_closed();
                Ok(Reply::default())
            }
            Call::ListDevices if self.config.profile.netlink => {
                Ok(Reply::with_value(self.present_devices().map(|id| 1 << id.0).sum()))
            }
            Call::ListDevices => Err(Errno::PROTONOSUPPORT),
            Call::Introduce | Call::Armed => Ok(Reply::default()),
        };
        result.unwrap_or_else(Reply::from)
    }

    /// Lets the NICs look at every doorbell once, and do a bounded amount of work.
    pub fn poll(&mut self) -> Activity {
        let now = Instant::now();
        let fault_waits = self.first_use.is_some_and(|start| self.injector.on_time(now - start));
        self.remove_vanishing();
        let activity = if self.config.passive { Activity::Off } else { self.run_nics(now) };
        self.remove_vanishing();
        let counter_waits = self.nic.counters.publish_due(now);
        if fault_waits || counter_waits { activity.max(Activity::Idle) } else { activity }
    }

    pub fn present_devices(&self) -> impl Iterator<Item = DeviceId> {
        self.devices.iter().filter(|device| !device.vanished).map(|device| device.id)
    }

    pub(crate) fn remove_vanishing(&mut self) {
        while let Some(id) = self.injector.vanishing.pop() {
            self.log.trace(format_args!("{} vanished", id.name()));
            self.devices[id.0].vanished = true;
            self.contexts.values_mut().filter(|context| context.device == id).for_each(Context::disassociate);
        }
    }

    fn process(&mut self, pid: i32) -> Rc<Process> {
        Rc::clone(self.processes.entry(pid).or_insert_with(|| Rc::new(Process::new(pid))))
    }

    fn open(&mut self, pid: i32, device: DeviceId, page_size: u64) -> Result<Reply> {
        if !self.present_devices().any(|present| present == device) {
            return Err(Errno::NOENT);
        }
        if !page_size.is_power_of_two() || !(4096..=1 << 20).contains(&page_size) {
            return Err(Errno::INVAL);
        }
        self.release_closed();
        self.first_use.get_or_insert_with(Instant::now);
        let (arena, descriptor) = Arena::new(device, page_size, !self.config.passive)?;
        let owner = self.process(pid);
        self.contexts.insert(arena.inode, Context::new(device, owner, arena));
        Ok(Reply { descriptor: Some(descriptor), ..Reply::default() })
    }

    fn mmap(&self, context: u64, key: u64, length: u64) -> Result<()> {
        let context = self.contexts.get(&context).filter(|context| !self.devices[context.device.0].vanished);
        context.ok_or(Errno::IO)?.arena.check_mmap(key, length)
    }

    /// Starts the statistics of a process that is about to open a device.
    pub fn introduce(&mut self, pid: i32, providers: Vec<String>) {
        if !self.config.stats {
            return;
        }
        if !self.processes.contains_key(&pid) || self.stats_of(pid).is_none() {
            self.process(pid);
            self.process_stats.push(ProcessStats { pid, ..ProcessStats::default() });
        }
        let command = maps::read_file(format!("/proc/{pid}/comm")).unwrap_or_default();
        if let Some(stats) = self.stats_of(pid) {
            stats.command = String::from_utf8_lossy(command.trim_ascii()).into_owned();
            stats.providers = providers;
        }
    }

    fn stats_of(&mut self, pid: i32) -> Option<&mut ProcessStats> {
        self.process_stats.iter_mut().rfind(|stats| stats.pid == pid)
    }

    pub fn process_exited(&mut self, pid: i32) {
        if let Some(process) = self.processes.remove(&pid) {
            process.alive.set(false);
        }
        self.release_closed();
    }

    /// Frees the contexts and channels that their programs no longer hold.
    pub fn release_closed(&mut self) {
        self.contexts.values_mut().for_each(Context::release_closed_channels);
        let closed = self.contexts.iter().filter(|(_, context)| context.arena.is_closed());
        for inode in closed.map(|(&inode, _)| inode).collect::<Vec<_>>() {
            self.release(inode);
        }
    }

    fn release(&mut self, inode: u64) {
        let Some(mut context) = self.contexts.remove(&inode) else {
            return;
        };
        for object in context.take_objects() {
            if let Some(stats) = self.stats_of(context.owner.pid) {
                *stats.undestroyed.entry(object.kind()).or_default() += 1;
            }
            if let Object::Qp(qp) = &object {
                let mut qp = qp.borrow_mut();
                let number = qp.number;
                self.devices[context.device.0].abandoned.extend(qp.slot.take().map(|slot| (number, slot)));
            }
            self.retire(context.device, object);
        }
    }

    /// Ends an object's life, once it has no handle.
    pub(crate) fn retire(&mut self, device: DeviceId, object: Object) {
        if let Object::Qp(qp) = object {
            let qp = qp.borrow();
            self.devices[device.0].qps.remove(&qp.number);
            if self.config.stats {
                self.qp_stats.push(qp.stats.clone());
            }
        }
    }

    pub fn report_violation(&mut self, message: String) {
        self.log.violation(message);
    }

    pub fn has_violations(&self) -> bool {
        !self.log.violations.is_empty()
    }

    pub fn finish(mut self) -> Stats {
        self.poll();
        while let Some(&inode) = self.contexts.keys().next() {
            self.release(inode);
        }
        self.qp_stats.sort_by_key(|qp| qp.pid);
        Stats { version: 1, processes: self.process_stats, qps: self.qp_stats, violations: self.log.violations }
    }
}
