// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! An open device: its handles and event files.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use efa_sim_model::Cluster;
use efa_sim_model::admin::{QpState, Transport};
use efa_sim_model::fabric::NicId;
use efa_sim_model::table::Table;

use crate::arena::Arena;
use crate::channel::Channel;
use crate::driver::Driver;
use crate::privilege::PinnedPages;
use crate::process::Process;
use crate::{Errno, Result};

/// What the kernel remembers of a QP.
#[derive(Clone, Copy)]
pub struct QpRecord {
    pub number: u16,
    pub pd: u16,
    /// The CQs of its send and receive queues.
    pub cqs: [u16; 2],
    /// For each operation that a counter can count, the number of the device's counter of its completions.
    pub counters: [Option<u32>; 6],
    pub transport: Transport,
    /// The state that the program last asked for.
    pub state: QpState,
    pub sq_psn: u32,
    /// The capacities that the program asked for, to be reported back.
    pub caps: [u32; 5],
    /// The process that made it, which may be a child of the one that opened the device.
    pub pid: i32,
    /// The address of its `ibv_qp`, if libibverbs made it.
    pub user_handle: u64,
}

/// What a handle stands for. The numbers are the device's.
#[derive(Clone, Copy)]
pub enum Object {
    Pd(u16),
    Mr {
        key: u32,
        pd: u16,
        length: u64,
    },
    Ah {
        number: u16,
        pd: u16,
    },
    Cq {
        number: u16,
        depth: u32,
        user_handle: u64,
    },
    Qp(QpRecord),
    /// The device's counter of completions, then its counter of errors.
    Counter([u32; 2]),
}

impl Object {
    /// The object's name in the statistics.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Pd(_) => "pd",
            Self::Mr { .. } => "mr",
            Self::Ah { .. } => "ah",
            Self::Cq { .. } => "cq",
            Self::Qp(_) => "qp",
            Self::Counter(_) => "counter",
        }
    }

    /// The PD that the object is in, if any.
    pub fn pd(&self) -> Option<u16> {
        match *self {
            Self::Mr { pd, .. } | Self::Ah { pd, .. } | Self::Qp(QpRecord { pd, .. }) => Some(pd),
            Self::Pd(_) | Self::Cq { .. } | Self::Counter(_) => None,
        }
    }

    /// Destroys the object on the device, which refuses if another depends on it.
    pub fn destroy(&self, driver: &mut Driver, cluster: &mut Cluster) -> Result<()> {
        match *self {
            Self::Pd(number) => driver.admin(cluster, |admin| admin.dealloc_pd(number)),
            Self::Mr { key, .. } => driver.admin(cluster, |admin| admin.dereg_mr(key)),
            Self::Ah { number, pd } => driver.admin(cluster, |admin| admin.destroy_ah(pd, number)),
            Self::Cq { number, .. } => driver.admin(cluster, |admin| admin.destroy_cq(number)),
            Self::Qp(qp) => driver.admin(cluster, |admin| admin.destroy_qp(qp.number)),
            Self::Counter(pair) => {
                pair.into_iter().try_for_each(|counter| driver.admin(cluster, |admin| admin.destroy_counter(counter)))
            }
        }
    }
}

/// What the kernel keeps for one open of a device.
pub struct Context {
    pub nic: NicId,
    /// The process that opened it.
    pub owner: Rc<Process>,
    /// Every process that has used it.
    pub users: BTreeSet<i32>,
    pub arena: Rc<Arena>,
    /// The user access region that the get-context command took, once that has run.
    pub uar: Option<u16>,
    /// By the inode number of their pipes.
    pub completion_channels: BTreeMap<u64, Rc<Channel>>,
    pub async_channels: Vec<Rc<Channel>>,
    /// The numbers of the CQs, by the program's own handles for them.
    pub cq_numbers: BTreeMap<u64, u16>,
    /// Whether the preloaded library has been told of any CQ.
    pub has_announced_cq: bool,
    pub objects: Table<Object>,
    /// What each object has pinned, by its handle, if the limit on locked memory applies.
    pub pinned: BTreeMap<u32, Vec<PinnedPages>>,
}

impl Context {
    /// A context with no objects, on which get-context has yet to run.
    pub fn new(nic: NicId, owner: Rc<Process>, arena: Rc<Arena>) -> Self {
        Self {
            nic,
            users: BTreeSet::from([owner.pid()]),
            owner,
            arena,
            uar: None,
            completion_channels: BTreeMap::new(),
            async_channels: Vec::new(),
            cq_numbers: BTreeMap::new(),
            has_announced_cq: false,
            objects: Table::new(u32::MAX),
            pinned: BTreeMap::new(),
        }
    }

    /// What a handle stands for, or ENOENT.
    pub fn object(&mut self, handle: u64) -> Result<&mut Object> {
        u32::try_from(handle).ok().and_then(|handle| self.objects.get_mut(handle)).ok_or(Errno::NOENT)
    }

    /// The number of the PD with this handle.
    pub fn pd(&mut self, handle: u64) -> Result<u16> {
        if let Object::Pd(number) = self.object(handle)? { Ok(*number) } else { Err(Errno::INVAL) }
    }

    /// The number of the CQ with this handle.
    pub fn cq(&mut self, handle: u64) -> Result<u16> {
        if let Object::Cq { number, .. } = self.object(handle)? { Ok(*number) } else { Err(Errno::INVAL) }
    }

    /// The QP with this handle.
    pub fn qp(&mut self, handle: u64) -> Result<&mut QpRecord> {
        if let Object::Qp(qp) = self.object(handle)? { Ok(qp) } else { Err(Errno::INVAL) }
    }

    /// The device's two counters behind this handle.
    pub fn counter(&mut self, handle: u64) -> Result<[u32; 2]> {
        if let Object::Counter(pair) = self.object(handle)? { Ok(*pair) } else { Err(Errno::INVAL) }
    }

    /// Every QP of the context.
    pub fn qps(&self) -> impl Iterator<Item = &QpRecord> {
        self.objects.iter().filter_map(|(_, object)| if let Object::Qp(qp) = object { Some(qp) } else { None })
    }

    /// Whether another object depends on this one.
    fn is_in_use(&self, object: &Object) -> bool {
        match *object {
            Object::Pd(number) => self.objects.iter().any(|(_, other)| other.pd() == Some(number)),
            Object::Cq { number, .. } => self.qps().any(|qp| qp.cqs.contains(&number)),
            Object::Counter([number, _]) => self.qps().any(|qp| qp.counters.contains(&Some(number))),
            Object::Mr { .. } | Object::Ah { .. } | Object::Qp(_) => false,
        }
    }

    /// Destroys an object and frees its handle. For a CQ, returns how many events the program has
    /// read, and so must acknowledge.
    pub fn destroy(&mut self, handle: u64, driver: &mut Driver, cluster: &mut Cluster) -> Result<u32> {
        let object = *self.object(handle)?;
        match (object.destroy(driver, cluster), object) {
            // The core knows what is in use without the firmware. The driver heeds a failure only for
            // regions and QPs.
            (Err(Errno::TIME | Errno::NODEV), _) if self.is_in_use(&object) => return Err(Errno::BUSY),
            (
                Err(Errno::TIME | Errno::NODEV),
                Object::Pd(_) | Object::Ah { .. } | Object::Cq { .. } | Object::Counter(_),
            ) => {}
            (result, _) => result?,
        }
        self.objects.remove(handle as u32);
        self.pinned.remove(&(handle as u32));
        let Object::Cq { number, user_handle, .. } = object else { return Ok(0) };
        self.cq_numbers.remove(&user_handle);
        let subscriber = driver.subscribers.remove(&number);
        Ok(subscriber.map_or(0, |subscriber| subscriber.events.wrapping_sub(subscriber.channel.withdraw(user_handle))))
    }

    /// Destroys what the program has left, as Linux does at the last close. Returns each object's kind.
    pub fn clean_up(mut self, driver: &mut Driver, cluster: &mut Cluster) -> Vec<&'static str> {
        self.qps().for_each(|qp| cluster.abandon_qp(self.nic, qp.number));
        let mut left: Vec<_> = self.objects.iter().map(|(handle, object)| (handle, *object)).collect();
        // Nothing depends on a QP, and a PD depends on nothing.
        left.sort_by_key(|(_, object)| (!matches!(object, Object::Qp(_)), matches!(object, Object::Pd(_))));
        // A device that has stopped keeps its objects until it is reset.
        for &(handle, _) in &left {
            let _ = self.destroy(handle.into(), driver, cluster);
        }
        self.cq_numbers.values().for_each(|cq| _ = driver.subscribers.remove(cq));
        if let Some(uar) = self.uar {
            let _ = driver.admin(cluster, |admin| admin.dealloc_uar(uar));
        }
        left.iter().map(|(_, object)| object.kind()).collect()
    }

    /// Forgets the event files that the program has closed.
    pub fn release_closed_channels(&mut self) {
        self.completion_channels.retain(|_, channel| !channel.is_closed());
        self.async_channels.retain(|channel| !channel.is_closed());
    }
}
