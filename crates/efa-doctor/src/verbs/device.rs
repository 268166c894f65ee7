// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! An open device, which owns everything that is created on it.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::zeroed;
use std::net::Ipv6Addr;

use efa_abi::efadv::efadv_device_attr;
use efa_abi::verbs::*;

use super::abi::*;
use super::api::{CounterVerbs, Efadv, Ibverbs, load_libefa};
use super::call::{check, created};
use crate::failure::{Failure, Result};

type Teardown = Vec<Box<dyn FnOnce() -> Result<()>>>;

/// An open device. Its objects borrow it, and last until [`Device::close`].
///
/// Dropping it destroys nothing, because after a failure that might hang too. The kernel cleans up when the process
/// exits.
pub struct Device {
    pub(super) ibverbs: Ibverbs,
    pub(super) efadv: Efadv,
    pub(super) counter_verbs: Option<CounterVerbs>,
    pub(super) context: *mut ibv_context,
    teardown: RefCell<Teardown>,
}

impl Device {
    /// Opens the device as a program that links libefa would.
    pub fn open(name: &str) -> Result<Self> {
        let ibverbs = Ibverbs::load()?;
        let linked = load_libefa();
        let devices = ibverbs.devices()?;
        // If that failed, libibverbs may by now have loaded a provider of the same SONAME.
        let efadv = linked.or_else(|_| load_libefa()).and_then(|()| Efadv::find()).map_err(Failure::Libefa)?;
        let gone = Failure::call("ibv_open_device", libc::ENODEV);
        let (_, device) = devices.into_iter().find(|(found, _)| found == name).ok_or(gone)?;
        // SAFETY: the device is from the list.
        let context = created("ibv_open_device", unsafe { (ibverbs.ibv_open_device)(device) })?;
        let counter_verbs = CounterVerbs::find().ok();
        let device = Self { ibverbs, efadv, counter_verbs, context, teardown: RefCell::default() };
        // SAFETY: a context may be closed once its objects, which are all newer, are gone.
        unsafe { device.own(context, "ibv_close_device", device.ibverbs.ibv_close_device) };
        Ok(device)
    }

    /// Opens a device for one piece of work, and closes it if that succeeds.
    pub fn with<T>(name: &str, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let device = Self::open(name)?;
        let value = work(&device)?;
        device.close().map(|()| value)
    }

    /// Destroys every object, the newest first.
    pub fn close(self) -> Result<()> {
        self.teardown.into_inner().into_iter().rev().try_for_each(|destroy| destroy())
    }

    /// Has [`Self::close`] destroy an object.
    ///
    /// # Safety
    /// `destroy` may be called on `object` once all newer objects are gone.
    pub(super) unsafe fn own<T: 'static>(
        &self,
        object: *mut T,
        verb: &'static str,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) {
        // SAFETY: `close` destroys all newer objects first, and calls this once.
        let destroy = move || check(verb, unsafe { destroy(object) });
        self.teardown.borrow_mut().push(Box::new(destroy));
    }

    /// Allocates zeroed memory that lasts until all newer objects have been destroyed.
    pub(super) fn allocate(&self, length: usize) -> *mut u8 {
        let memory = Box::into_raw(vec![0_u8; length].into_boxed_slice());
        self.teardown.borrow_mut().push(Box::new(move || {
            // SAFETY: the pointer is from `Box::into_raw`, and `close` has deregistered the memory by now.
            drop(unsafe { Box::from_raw(memory) });
            Ok(())
        }));
        memory.cast()
    }

    /// The provider's functions, which libibverbs' inline verbs call through the context.
    pub(super) fn ops(&self) -> &context_ops {
        // SAFETY: the context starts with them, and they do not change.
        unsafe { &*self.context.cast() }
    }

    /// Calls a verb that fills a value.
    ///
    /// # Safety
    /// Zeroes are a valid `T`, and so is whatever `fill` leaves.
    pub(super) unsafe fn query<T>(verb: &'static str, fill: impl FnOnce(*mut T) -> c_int) -> Result<T> {
        // SAFETY: the caller promised that zeroes are a valid `T`.
        let mut value = unsafe { zeroed() };
        check(verb, fill(&raw mut value)).map(|()| value)
    }

    /// The limits that every RDMA device has.
    pub fn attributes(&self) -> Result<device_attr> {
        // SAFETY: the struct holds only integers, and is the one that the verb fills.
        unsafe { Self::query("ibv_query_device", |attr| (self.ibverbs.ibv_query_device)(self.context, attr)) }
    }

    /// The limits and capabilities that are EFA's own.
    pub fn efa_attributes(&self) -> Result<efadv_device_attr> {
        let size = size_of::<efadv_device_attr>() as u32;
        // SAFETY: the struct holds only integers, and is the one that the verb fills.
        unsafe { Self::query("efadv_query_device", |attr| (self.efadv.efadv_query_device)(self.context, attr, size)) }
    }

    /// The attributes of the device's one port.
    pub fn port(&self) -> Result<port_attr> {
        // SAFETY: the struct holds only integers, and is the one that the verb fills.
        unsafe { Self::query("ibv_query_port", |attr| (self.ibverbs.ibv_query_port)(self.context, PORT, attr)) }
    }

    /// The device's address.
    pub fn gid(&self) -> Result<Ipv6Addr> {
        // SAFETY: the struct holds only integers, and is the one that the verb fills.
        let gid =
            unsafe { Self::query("ibv_query_gid", |gid| (self.ibverbs.ibv_query_gid)(self.context, PORT, 0, gid)) };
        Ok(gid?.raw.into())
    }
}
