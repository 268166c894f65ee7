//! An open device, which owns everything that is created on it.

use std::cell::RefCell;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::mem::zeroed;
use std::ptr;

use super::abi::efadv::efadv_device_attr;
use super::abi::verbs::*;
use super::abi::*;
use super::api::{CounterVerbs, Efadv};
use super::{Ibverbs, Operation, REINSTALL, check, created, load_libefa};
use crate::failure::{Failure, Result};
use crate::finding::{Finding, Id};

type Teardown = Vec<Box<dyn FnOnce() -> Result<()>>>;

/// Objects borrow their device, and last until [`Device::close`]. After a failure nothing is
/// destroyed, lest that hang too: the worker exits and the kernel cleans up.
pub struct Device {
    pub(super) ibverbs: Ibverbs,
    pub(super) efadv: Efadv,
    pub(super) counter_verbs: Option<CounterVerbs>,
    pub(super) context: *mut ibv_context,
    teardown: RefCell<Teardown>,
}

#[derive(Clone, Copy)]
pub struct Pd<'d> {
    pub(super) device: &'d Device,
    pub(super) raw: *mut ibv_pd,
}

#[derive(Clone, Copy)]
pub struct Ah<'d>(pub(super) *mut ibv_ah, PhantomData<&'d Device>);

/// A range of registered memory. The device may write to it at any time, so it is only copied.
#[derive(Clone, Copy)]
pub struct Region<'d> {
    pub(super) start: *mut u8,
    pub(super) length: usize,
    pub(super) lkey: u32,
    pub(super) rkey: u32,
    device: PhantomData<&'d Device>,
}

impl Device {
    /// Opens the device as a program that links libefa would.
    pub fn open(name: &str) -> std::result::Result<Self, Finding> {
        let ibverbs = Ibverbs::load()?;
        let linked = load_libefa();
        let devices = ibverbs.devices()?;
        // If that failed, libibverbs may by now have loaded a provider of the same SONAME.
        let efadv = linked.or_else(|_| load_libefa()).and_then(|()| Efadv::find()).map_err(|error| {
            Finding::new(Id::ProviderBroken, format!("libefa.so.1 is unusable: {error}"), REINSTALL)
        })?;
        let gone = Failure::Call { verb: "ibv_open_device", errno: libc::ENODEV };
        let (_, device) = devices.into_iter().find(|(found, _)| found == name).ok_or(gone)?;
        // SAFETY: the device is from the list.
        let context = created("ibv_open_device", unsafe { (ibverbs.ibv_open_device)(device) })?;
        let counter_verbs = CounterVerbs::find().ok();
        let device = Self { ibverbs, efadv, counter_verbs, context, teardown: RefCell::default() };
        // SAFETY: that is how a context is destroyed.
        unsafe { device.own(context, "ibv_close_device", device.ibverbs.ibv_close_device) };
        Ok(device)
    }

    /// Destroys every object, the newest first.
    pub fn close(self) -> Result<()> {
        self.teardown.into_inner().into_iter().rev().try_for_each(|destroy| destroy())
    }

    /// # Safety
    /// `destroy` may be called on `object` once all newer objects are gone.
    pub(super) unsafe fn own<T: 'static>(
        &self,
        object: *mut T,
        verb: &'static str,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) {
        // SAFETY: as the caller promised.
        let destroy = move || check(verb, unsafe { destroy(object) });
        self.teardown.borrow_mut().push(Box::new(destroy));
    }

    pub(super) fn ops(&self) -> &context_ops {
        // SAFETY: the context starts with them, and they do not change.
        unsafe { &*self.context.cast() }
    }

    /// # Safety
    /// Zeroes are a valid `T`, and so is whatever `fill` leaves.
    pub(super) unsafe fn query<T>(verb: &'static str, fill: impl FnOnce(*mut T) -> c_int) -> Result<T> {
        // SAFETY: as the caller promised.
        let mut value = unsafe { zeroed() };
        check(verb, fill(&raw mut value)).map(|()| value)
    }

    pub fn attributes(&self) -> Result<device_attr> {
        // SAFETY: the struct holds only integers, and is the one that the verb fills.
        unsafe { Self::query("ibv_query_device", |attr| (self.ibverbs.ibv_query_device)(self.context, attr)) }
    }

    pub fn efa_attributes(&self) -> Result<efadv_device_attr> {
        let size = size_of::<efadv_device_attr>() as u32;
        // SAFETY: as in `attributes`.
        unsafe { Self::query("efadv_query_device", |attr| (self.efadv.efadv_query_device)(self.context, attr, size)) }
    }

    pub fn port(&self) -> Result<port_attr> {
        // SAFETY: as in `attributes`.
        unsafe { Self::query("ibv_query_port", |attr| (self.ibverbs.ibv_query_port)(self.context, PORT, attr)) }
    }

    pub fn gid(&self) -> Result<[u8; 16]> {
        // SAFETY: as in `attributes`.
        let gid =
            unsafe { Self::query("ibv_query_gid", |gid| (self.ibverbs.ibv_query_gid)(self.context, PORT, 0, gid)) };
        Ok(gid?.raw)
    }

    pub fn create_pd(&self) -> Result<Pd<'_>> {
        // SAFETY: the context is open, and what uses the PD will be newer.
        unsafe {
            let raw = created("ibv_alloc_pd", (self.ibverbs.ibv_alloc_pd)(self.context))?;
            self.own(raw, "ibv_dealloc_pd", self.ibverbs.ibv_dealloc_pd);
            Ok(Pd { device: self, raw })
        }
    }
}

impl<'d> Pd<'d> {
    /// An address handle for the device itself.
    pub fn create_loopback_ah(self) -> Result<Ah<'d>> {
        let Self { device, raw: pd } = self;
        // SAFETY: zeroes are valid attributes, and the PD is live.
        unsafe {
            let mut attr: ah_attr = zeroed();
            (attr.dgid, attr.is_global, attr.port_num) = (device.gid()?, 1, PORT);
            let raw = created("ibv_create_ah", (device.ibverbs.ibv_create_ah)(pd, &mut attr))?;
            device.own(raw, "ibv_destroy_ah", device.ibverbs.ibv_destroy_ah);
            Ok(Ah(raw, PhantomData))
        }
    }

    /// Registers new memory, with the remote access that `operation` needs.
    pub fn register(self, length: usize, operation: Operation) -> Result<Region<'d>> {
        let Self { device, raw: pd } = self;
        let access = IBV_ACCESS_LOCAL_WRITE
            | match operation {
                Operation::Send => 0,
                Operation::Read => IBV_ACCESS_REMOTE_READ,
                Operation::Write => IBV_ACCESS_REMOTE_WRITE,
            };
        // Never freed: after a failure, the device may still be writing to it.
        let start = vec![0; length].leak().as_mut_ptr();
        // SAFETY: the PD and the memory are live.
        unsafe {
            let raw = created("ibv_reg_mr", (device.ibverbs.ibv_reg_mr)(pd, start, length, access))?;
            device.own(raw, "ibv_dereg_mr", device.ibverbs.ibv_dereg_mr);
            Ok(Region { start, length, lkey: (*raw).lkey, rkey: (*raw).rkey, device: PhantomData })
        }
    }
}

impl Region<'_> {
    pub fn part(self, offset: usize, length: usize) -> Self {
        assert!(offset + length <= self.length);
        Self { start: self.start.wrapping_add(offset), length, ..self }
    }

    pub fn write(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.length);
        // SAFETY: the range is ours, and no reference points into it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start, self.length) }
    }

    pub fn read(self) -> Vec<u8> {
        // SAFETY: as in `write`.
        (0..self.length).map(|offset| unsafe { self.start.add(offset).read_volatile() }).collect()
    }

    pub(super) fn sge(self) -> ibv_sge {
        ibv_sge { addr: self.start as u64, length: self.length as u32, lkey: self.lkey }
    }
}
