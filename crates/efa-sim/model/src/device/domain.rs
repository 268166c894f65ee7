// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A NIC's protection domains, and the memory regions and address handles in them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::refusal::{Refusal, Result, require};
use super::wire::Buffer;
use crate::fabric::{Gid, NicId};
use crate::memory::Window;
use crate::profile::Profile;
use crate::table::Table;

/// The rights of a memory region, as bits.
pub mod access {
    /// The QPs of the region's PD may read it. Every region has this right.
    pub const LOCAL_READ: u32 = 0;
    /// Receives and RDMA reads may land in it.
    pub const LOCAL_WRITE: u32 = 1 << 0;
    /// Peers may write it.
    pub const REMOTE_WRITE: u32 = 1 << 1;
    /// Peers may read it.
    pub const REMOTE_READ: u32 = 1 << 2;
}

/// A memory region, as a driver registers it.
pub struct RegMr {
    /// The PD whose QPs may use it.
    pub pd: u16,
    /// The memory.
    pub window: Window,
    /// The address by which WQEs name its first byte.
    pub iova: u64,
    /// Its rights, from [`access`].
    pub access: u32,
    /// How much of the device's page budget it takes.
    pub pages: u64,
}

/// What an AH number stands for.
pub struct Route {
    pd: u16,
    gid: Gid,
    /// The NIC at that address, which only a passive cluster may lack.
    pub target: Option<NicId>,
    /// How many address handles share the number.
    handles: Cell<u32>,
}

/// A NIC's protection domains, with the regions and address handles in them.
pub struct Domains {
    /// For each PD, how many regions, address handles and QPs it has.
    pds: Table<u32>,
    regions: BTreeMap<u32, RegMr>,
    keys_issued: u32,
    pages: u64,
    routes: Table<Rc<Route>>,
    route_numbers: BTreeMap<(u16, Gid), u16>,
}

impl Domains {
    /// Makes empty tables of the sizes that `profile` allows.
    pub fn new(profile: &Profile) -> Self {
        Self {
            pds: Table::new(profile.max_pd),
            regions: BTreeMap::new(),
            keys_issued: 0,
            pages: 0,
            routes: Table::new(profile.max_ah),
            route_numbers: BTreeMap::new(),
        }
    }

    /// Creates a PD, and returns its number.
    pub fn alloc_pd(&mut self) -> Result<u16> {
        Ok(self.pds.insert(|_| 0).ok_or(Refusal::OutOfResources)? as u16)
    }

    /// Destroys a PD, unless something still uses it.
    pub fn dealloc_pd(&mut self, pd: u16) -> Result {
        require(*self.pds.get(pd.into()).ok_or(Refusal::IllegalParameter)? == 0, Refusal::Busy)?;
        self.pds.remove(pd.into());
        Ok(())
    }

    /// Whether a PD of this number exists.
    pub fn has_pd(&self, pd: u16) -> bool {
        self.pds.get(pd.into()).is_some()
    }

    /// Keeps a PD from being destroyed until `release_pd`.
    pub fn hold_pd(&mut self, pd: u16) {
        self.pds.get_mut(pd.into()).into_iter().for_each(|users| *users += 1);
    }

    /// Undoes one `hold_pd`.
    pub fn release_pd(&mut self, pd: u16) {
        self.pds.get_mut(pd.into()).into_iter().for_each(|users| *users -= 1);
    }

    /// Creates a region, and returns the key that is both its lkey and its rkey.
    pub fn register(&mut self, region: RegMr, profile: &Profile) -> Result<u32> {
        let rights = access::LOCAL_WRITE
            | if profile.rdma_write { access::REMOTE_WRITE } else { 0 }
            | if profile.rdma_read { access::REMOTE_READ } else { 0 };
        require(region.access & !rights == 0, Refusal::Unsupported)?;
        let length = region.window.length();
        let fits = (1..=profile.max_mr_size).contains(&length) && region.iova.checked_add(length - 1).is_some();
        require(fits && self.has_pd(region.pd), Refusal::IllegalParameter)?;
        let pages = self.pages.checked_add(region.pages);
        let pages = pages.filter(|&pages| profile.page_budget == 0 || pages <= profile.page_budget);
        self.pages = pages.filter(|_| self.regions.len() < profile.max_mr as usize).ok_or(Refusal::OutOfResources)?;
        let key = loop {
            // An odd multiplier visits every 24-bit key, and keeps one that is off by one invalid.
            self.keys_issued = self.keys_issued.wrapping_add(1);
            let key = self.keys_issued.wrapping_mul(0x01_0b35) & 0xff_ffff;
            if key != 0 && !self.has_region(key) {
                break key;
            }
        };
        self.hold_pd(region.pd);
        self.regions.insert(key, region);
        Ok(key)
    }

    /// Destroys a region, and returns its pages to the NIC's budget.
    pub fn deregister(&mut self, key: u32) -> Result {
        let region = self.regions.remove(&key).ok_or(Refusal::IllegalParameter)?;
        self.pages -= region.pages;
        self.release_pd(region.pd);
        Ok(())
    }

    /// Whether a region with this key exists.
    pub fn has_region(&self, key: u32) -> bool {
        self.regions.contains_key(&key)
    }

    /// The only way from a key and an address to memory.
    pub fn window(&self, pd: u16, buffer: Buffer, rights: u32) -> Option<Window> {
        let region = self.regions.get(&buffer.key)?;
        (region.pd == pd && region.access & rights == rights).then_some(())?;
        region.window.part(buffer.address.checked_sub(region.iova)?, buffer.length.into())
    }

    /// The windows of a list of buffers. A buffer of no bytes touches no memory, and is left out.
    pub fn translate(&self, pd: u16, buffers: impl Iterator<Item = Buffer>, rights: u32) -> Option<Vec<Window>> {
        buffers.filter(|buffer| buffer.length != 0).map(|buffer| self.window(pd, buffer, rights)).collect()
    }

    /// Creates an address handle, and returns its number. Handles for one address in one PD share a number.
    pub fn create_ah(&mut self, pd: u16, gid: Gid, target: Option<NicId>) -> Result<u16> {
        require(self.has_pd(pd), Refusal::IllegalParameter)?;
        let make = |_| Rc::new(Route { pd, gid, target, handles: Cell::new(0) });
        let number = self.route_number(pd, gid).or_else(|| Some(self.routes.insert(make)? as u16));
        let number = number.ok_or(Refusal::OutOfResources)?;
        self.route(pd, number).into_iter().for_each(|route| route.handles.set(route.handles.get() + 1));
        self.route_numbers.insert((pd, gid), number);
        self.hold_pd(pd);
        Ok(number)
    }

    /// Destroys one of the address handles that share `number`.
    pub fn destroy_ah(&mut self, pd: u16, number: u16) -> Result {
        let route = self.route(pd, number).cloned().ok_or(Refusal::IllegalParameter)?;
        if route.handles.replace(route.handles.get() - 1) == 1 {
            self.route_numbers.remove(&(pd, route.gid));
            self.routes.remove(number.into());
        }
        self.release_pd(pd);
        Ok(())
    }

    /// What an AH number stands for in a PD.
    pub fn route(&self, pd: u16, number: u16) -> Option<&Rc<Route>> {
        self.routes.get(number.into()).filter(|route| route.pd == pd)
    }

    /// The AH number that a PD has for an address.
    pub fn route_number(&self, pd: u16, gid: Gid) -> Option<u16> {
        self.route_numbers.get(&(pd, gid)).copied()
    }
}
