// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Protection domains, and the address handles and memory regions that belong to them.

use std::marker::PhantomData;
use std::mem::zeroed;
use std::net::Ipv6Addr;
use std::ptr;

use efa_abi::attr::*;
use efa_abi::verbs::*;
use serde::{Deserialize, Serialize};

use super::abi::*;
use super::call::created;
use super::device::Device;
use crate::failure::Result;

/// What a request does. Sends and writes carry immediate data unless the request says otherwise.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    Send,
    Read,
    Write,
}

/// A protection domain.
#[derive(Clone, Copy)]
pub struct Pd<'d> {
    pub(super) device: &'d Device,
    pub(super) raw: *mut ibv_pd,
}

/// An address handle.
#[derive(Clone, Copy)]
pub struct Ah<'d>(pub(super) *mut ibv_ah, PhantomData<&'d Device>);

/// A range of registered memory. The device may write to it at any time, so it is only ever copied.
#[derive(Clone, Copy)]
pub struct Region<'d> {
    pub(super) start: *mut u8,
    pub(super) length: usize,
    lkey: u32,
    rkey: u32,
    device: PhantomData<&'d Device>,
}

/// What a peer needs in order to reach a [`Region`] by RDMA.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RemoteRegion {
    pub address: u64,
    pub rkey: u32,
}

impl Device {
    /// Allocates a protection domain.
    pub fn create_pd(&self) -> Result<Pd<'_>> {
        // SAFETY: the context is open, and whatever uses the PD will be newer than it.
        unsafe {
            let raw = created("ibv_alloc_pd", (self.ibverbs.ibv_alloc_pd)(self.context))?;
            self.own(raw, "ibv_dealloc_pd", self.ibverbs.ibv_dealloc_pd);
            Ok(Pd { device: self, raw })
        }
    }
}

impl<'d> Pd<'d> {
    /// Creates an address handle for the device that has this GID.
    pub fn create_ah(self, gid: Ipv6Addr) -> Result<Ah<'d>> {
        let Self { device, raw: pd } = self;
        // SAFETY: zeroes are valid attributes, and the PD is live while its device is borrowed.
        unsafe {
            let mut attr: ibv_ah_attr = zeroed();
            (attr.dgid, attr.is_global, attr.port_num) = (gid.octets(), 1, PORT);
            let raw = created("ibv_create_ah", (device.ibverbs.ibv_create_ah)(pd, &mut attr))?;
            device.own(raw, "ibv_destroy_ah", device.ibverbs.ibv_destroy_ah);
            Ok(Ah(raw, PhantomData))
        }
    }

    /// Registers new memory, with the remote access that `operations` need.
    pub fn register(self, length: usize, operations: &[Operation]) -> Result<Region<'d>> {
        let Self { device, raw: pd } = self;
        let access = operations.iter().fold(IBV_ACCESS_LOCAL_WRITE, |access, operation| match operation {
            Operation::Send => access,
            Operation::Read => access | IBV_ACCESS_REMOTE_READ,
            Operation::Write => access | IBV_ACCESS_REMOTE_WRITE,
        });
        let start = device.allocate(length);
        // SAFETY: the PD and the memory are live while their device is borrowed, and both are older than the region.
        unsafe {
            let raw = created("ibv_reg_mr", (device.ibverbs.ibv_reg_mr)(pd, start, length, access))?;
            device.own(raw, "ibv_dereg_mr", device.ibverbs.ibv_dereg_mr);
            Ok(Region { start, length, lkey: (*raw).lkey, rkey: (*raw).rkey, device: PhantomData })
        }
    }
}

impl Region<'_> {
    /// The `length` bytes at `offset`, which must lie inside this region.
    pub fn part(self, offset: usize, length: usize) -> Self {
        assert!(offset <= self.length && length <= self.length - offset);
        Self { start: self.start.wrapping_add(offset), length, ..self }
    }

    /// Replaces all of the region's bytes.
    pub fn write(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.length);
        // SAFETY: the range is live while its device is borrowed, and no reference points into it.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.start, self.length) }
    }

    /// Copies all of the region's bytes.
    pub fn read(self) -> Vec<u8> {
        // SAFETY: the range is live while its device is borrowed, and the offset is inside it.
        (0..self.length).map(|offset| unsafe { self.start.add(offset).read_volatile() }).collect()
    }

    /// The region as a peer addresses it.
    pub fn remote(self) -> RemoteRegion {
        RemoteRegion { address: self.start as u64, rkey: self.rkey }
    }

    /// The region as a buffer of a work request.
    pub(super) fn sge(self) -> ibv_sge {
        ibv_sge { addr: self.start as u64, length: self.length as u32, lkey: self.lkey }
    }
}
