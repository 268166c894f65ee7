//! One NIC's objects, and the protection domains that scope its keys and address handles.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use crate::identity::{DeviceId, Gid};
use crate::memory::Window;
use crate::nic::{Cq, Qp};
use crate::pool::{Pool, Ticket};
use crate::profile::Profile;
use crate::{Errno, Result};

pub type Shared<T> = Rc<RefCell<T>>;

pub mod access {
    pub const LOCAL_READ: u32 = 0;
    pub const LOCAL_WRITE: u32 = 1 << 0;
    pub const REMOTE_WRITE: u32 = 1 << 1;
    pub const REMOTE_READ: u32 = 1 << 2;
}

pub struct Device {
    pub id: DeviceId,
    pub vanished: bool,
    pub qps: BTreeMap<u16, Shared<Qp>>,
    /// The QPs of dead processes. They keep their slots, silently, until the room is needed.
    pub abandoned: VecDeque<(u16, Ticket)>,
    pub cqs_with_channels: Vec<Weak<RefCell<Cq>>>,
    pub pd_numbers: Pool,
    pub cq_numbers: Pool,
    pub counter_numbers: Pool,
    qp_slots: Pool,
    qp_generations: BTreeMap<u32, u32>,
    mr_quota: Pool,
    ah_quota: Pool,
    ah_numbers: Pool,
    keys_issued: u32,
}

impl Device {
    pub fn new(id: DeviceId, profile: &Profile) -> Self {
        Self {
            id,
            vanished: false,
            qps: BTreeMap::new(),
            abandoned: VecDeque::new(),
            cqs_with_channels: Vec::new(),
            pd_numbers: Pool::new(profile.max_pd),
            cq_numbers: Pool::new(profile.max_cq),
            counter_numbers: Pool::new(profile.max_counters),
            qp_slots: Pool::new(profile.max_qp),
            qp_generations: BTreeMap::new(),
            mr_quota: Pool::new(profile.max_mr),
            ah_quota: Pool::new(profile.max_ah),
            ah_numbers: Pool::new(profile.max_ah),
            keys_issued: 0,
        }
    }

    pub fn take_qp_number(&mut self, profile: &Profile) -> Result<(u16, Ticket)> {
        let slot =
            self.qp_slots.take().or_else(|_| self.abandoned.pop_front().map(|(_, slot)| slot).ok_or(Errno::NOMEM))?;
        let mut number = slot.number();
        if !profile.qp_number_reuse {
            let generation = self.qp_generations.entry(number).or_default();
            number |= generation.wrapping_mul(profile.max_qp.next_power_of_two());
            *generation = generation.wrapping_add(1);
        }
        Ok((number as u16, slot))
    }

    pub fn register(&mut self, pd: Rc<Pd>, region: MemoryRegion) -> Result<Mr> {
        let quota = self.mr_quota.take()?;
        let key = loop {
            // An odd multiplier visits every 24-bit key, and keeps one that is off by one invalid.
            self.keys_issued = self.keys_issued.wrapping_add(1);
            let key = self.keys_issued.wrapping_mul(0x01_0b35) & 0xff_ffff;
            if key != 0 && !pd.regions.borrow().contains_key(&key) {
                break key;
            }
        };
        pd.regions.borrow_mut().insert(key, region);
        Ok(Mr { pd, key, _quota: quota })
    }

    /// Handles to one GID in one PD share a number, which is how a receiver can name the sender.
    pub fn create_ah(&mut self, pd: Rc<Pd>, gid: Gid) -> Result<Ah> {
        let quota = self.ah_quota.take()?;
        let route = match pd.route_to(&gid) {
            Some(route) => route,
            None => Rc::new(Route { ticket: self.ah_numbers.take()?, gid }),
        };
        pd.routes.borrow_mut().insert(route.number(), Rc::downgrade(&route));
        Ok(Ah { pd, route, _quota: quota })
    }
}

pub struct Pd {
    pub ticket: Ticket,
    regions: RefCell<BTreeMap<u32, MemoryRegion>>,
    routes: RefCell<BTreeMap<u16, Weak<Route>>>,
}

impl Pd {
    pub fn new(ticket: Ticket) -> Self {
        Self { ticket, regions: RefCell::default(), routes: RefCell::default() }
    }

    /// The only way from a key and an address to memory.
    pub fn translate(&self, key: u32, address: u64, length: u32, rights: u32) -> Option<Window> {
        let regions = self.regions.borrow();
        let region = regions.get(&key).filter(|region| region.access & rights == rights)?;
        region.window.part(address.checked_sub(region.iova)?, length.into())
    }

    pub fn route(&self, number: u16) -> Option<Weak<Route>> {
        self.routes.borrow().get(&number).cloned()
    }

    pub fn route_to(&self, gid: &Gid) -> Option<Rc<Route>> {
        self.routes.borrow().values().filter_map(Weak::upgrade).find(|route| route.gid == *gid)
    }
}

pub struct MemoryRegion {
    pub window: Window,
    pub iova: u64,
    pub access: u32,
}

/// Keeps a key valid. The same number serves as the lkey and the rkey.
pub struct Mr {
    pd: Rc<Pd>,
    pub key: u32,
    _quota: Ticket,
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.pd.regions.borrow_mut().remove(&self.key);
    }
}

/// What an AH number stands for.
pub struct Route {
    ticket: Ticket,
    pub gid: Gid,
}

impl Route {
    pub fn number(&self) -> u16 {
        self.ticket.number() as u16
    }
}

pub struct Ah {
    pd: Rc<Pd>,
    pub route: Rc<Route>,
    _quota: Ticket,
}

impl Drop for Ah {
    fn drop(&mut self) {
        if Rc::strong_count(&self.route) == 1 {
            self.pd.routes.borrow_mut().remove(&self.route.number());
        }
    }
}
