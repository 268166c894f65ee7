// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! A device's limits and capabilities.

use std::mem::ManuallyDrop;
use std::net::Ipv6Addr;

use efa_rs::Capability::{CqInDmabuf, RdmaRead, RdmaWrite, RnrRetry, SourceGid, UnsolicitedWriteReceive};
use efa_rs::{CounterLimits, Device};
use serde::{Deserialize, Serialize};

use crate::failure::Result;

/// What the verbs say about a device.
#[derive(Serialize, Deserialize)]
pub struct Description {
    pub firmware: String,
    pub gid: Ipv6Addr,
    pub limits: Limits,
    pub capabilities: Vec<Capability>,
    /// `None` unless the device, the kernel and libibverbs all have completion counters.
    pub counters: Option<Counters>,
}

/// The most that a device allows of each thing.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub qps: u32,
    pub cqs: u32,
    pub pds: u32,
    pub ahs: u32,
    pub mrs: u32,
    pub cq_depth: u32,
    pub send_depth: u32,
    pub receive_depth: u32,
    pub send_sges: u32,
    pub receive_sges: u32,
    pub rdma_sges: u32,
    pub inline_bytes: u32,
    pub mtu_bytes: u32,
    pub message_bytes: u32,
    pub rdma_bytes: u32,
    pub mr_bytes: u64,
}

/// A feature that some devices, drivers or providers lack.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Capability {
    RdmaRead,
    RdmaWrite,
    RnrRetry,
    SourceGid,
    UnsolicitedWriteReceive,
    CqInDmabuf,
    Events,
    Counters,
}

impl Capability {
    /// Each capability, its name in words, and the device's flag for it. Events have none.
    #[rustfmt::skip]
    pub const ALL: [(Self, &str, Option<efa_rs::Capability>); 8] = [
        (Self::RdmaRead, "RDMA read", Some(RdmaRead)),
        (Self::RdmaWrite, "RDMA write", Some(RdmaWrite)),
        (Self::RnrRetry, "RNR retry", Some(RnrRetry)),
        (Self::SourceGid, "source GID in completions", Some(SourceGid)),
        (Self::UnsolicitedWriteReceive, "unsolicited write-receive", Some(UnsolicitedWriteReceive)),
        (Self::CqInDmabuf, "CQs in dmabuf memory", Some(CqInDmabuf)),
        (Self::Events, "completion events", None),
        (Self::Counters, "completion counters", Some(efa_rs::Capability::Counters)),
    ];
}

/// What a device's completion counters can do.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub max_counters: u32,
    pub max_value: u64,
    pub operations: Vec<Counted>,
}

/// What a counter can be attached to, in the order of the bits of an operation mask.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Counted {
    Send,
    Receive,
    Read,
    RemoteRead,
    Write,
    RemoteWrite,
}

impl From<efa_rs::Counted> for Counted {
    fn from(counted: efa_rs::Counted) -> Self {
        [Self::Send, Self::Receive, Self::Read, Self::RemoteRead, Self::Write, Self::RemoteWrite][counted as usize]
    }
}

impl Description {
    /// Whether the device, its driver and the provider all have the capability.
    pub fn has(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }
}

/// Opens a device for one piece of work, and closes it if that succeeds.
pub fn with<T>(name: &str, work: impl FnOnce(&Device) -> Result<T>) -> Result<T> {
    let device = ManuallyDrop::new(Device::open(name)?);
    let value = work(&device)?;
    ManuallyDrop::into_inner(device).close()?;
    Ok(value)
}

/// Queries an open device.
pub fn describe(device: &Device) -> Result<Description> {
    let has_events = device.has_events()?;
    let is_present = |flag: Option<_>| flag.map_or(has_events, |flag| device.has(flag));
    let capabilities = Capability::ALL.into_iter().filter(|&(.., flag)| is_present(flag));
    Ok(Description {
        firmware: device.firmware().to_owned(),
        gid: device.gid(),
        limits: limits(device),
        capabilities: capabilities.map(|(capability, ..)| capability).collect(),
        counters: CounterLimits::of(device)?.map(|limits| Counters {
            max_counters: limits.counters,
            max_value: limits.max_value,
            operations: limits.operations.into_iter().map(Counted::from).collect(),
        }),
    })
}

/// Gives the limits as the report has them.
pub fn limits(device: &Device) -> Limits {
    let limits = device.limits();
    Limits {
        qps: limits.qps,
        cqs: limits.cqs,
        pds: limits.pds,
        ahs: limits.ahs,
        mrs: limits.mrs,
        cq_depth: limits.cq_depth,
        send_depth: limits.send_depth,
        receive_depth: limits.receive_depth,
        send_sges: limits.send_sges,
        receive_sges: limits.receive_sges,
        rdma_sges: limits.rdma_sges,
        inline_bytes: limits.wide_inline_bytes,
        mtu_bytes: limits.mtu_bytes,
        message_bytes: limits.message_bytes,
        rdma_bytes: limits.rdma_bytes,
        mr_bytes: limits.mr_bytes,
    }
}
