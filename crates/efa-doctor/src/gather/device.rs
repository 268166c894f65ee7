// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! A device's limits and capabilities.

use std::net::Ipv6Addr;

use efa_abi::efadv::DeviceCaps::*;
use serde::{Deserialize, Serialize};

use crate::failure::Result;
use crate::verbs::Device;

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
#[derive(PartialEq, Serialize, Deserialize)]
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
    /// Each capability, its name in words, and its bit of `device_caps`. Events have no bit.
    #[rustfmt::skip]
    pub const ALL: [(Self, &str, u32); 8] = [
        (Self::RdmaRead, "RDMA read", EFADV_DEVICE_ATTR_CAPS_RDMA_READ as u32),
        (Self::RdmaWrite, "RDMA write", EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE as u32),
        (Self::RnrRetry, "RNR retry", EFADV_DEVICE_ATTR_CAPS_RNR_RETRY as u32),
        (Self::SourceGid, "source GID in completions", EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID as u32),
        (Self::UnsolicitedWriteReceive, "unsolicited write-receive", EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV as u32),
        (Self::CqInDmabuf, "CQs in dmabuf memory", EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF as u32),
        (Self::Events, "completion events", 0),
        (Self::Counters, "completion counters", EFADV_DEVICE_ATTR_CAPS_COMP_CNTR as u32),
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

impl Counted {
    const ALL: [Self; 6] = [Self::Send, Self::Receive, Self::Read, Self::RemoteRead, Self::Write, Self::RemoteWrite];

    /// This operation's bit in an operation mask.
    pub fn bit(self) -> u32 {
        1 << self as u32
    }
}

impl Description {
    /// Whether the device, its driver and the provider all have the capability.
    pub fn has(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }
}

/// Queries an open device.
pub fn describe(device: &Device) -> Result<Description> {
    let (common, efa) = (device.attributes()?, device.efa_attributes()?);
    let has_events = has_events(device)?;
    let capabilities = Capability::ALL.into_iter().filter_map(|(capability, _, bit)| {
        let present = efa.device_caps & bit != 0 || (capability == Capability::Events && has_events);
        present.then_some(capability)
    });
    let firmware = common.fw_ver.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(Description {
        firmware: String::from_utf8_lossy(firmware).into_owned(),
        gid: device.gid()?,
        limits: limits(device)?,
        capabilities: capabilities.collect(),
        counters: counters(device)?,
    })
}

/// Queries the limits alone, which needs no object to be created.
pub fn limits(device: &Device) -> Result<Limits> {
    let (common, efa, port) = (device.attributes()?, device.efa_attributes()?, device.port()?);
    Ok(Limits {
        qps: common.max_qp,
        cqs: common.max_cq,
        pds: common.max_pd,
        ahs: common.max_ah,
        mrs: common.max_mr,
        cq_depth: common.max_cqe,
        send_depth: efa.max_sq_wr,
        receive_depth: efa.max_rq_wr,
        send_sges: efa.max_sq_sge.into(),
        receive_sges: efa.max_rq_sge.into(),
        rdma_sges: common.max_sge_rd,
        inline_bytes: efa.inline_buf_size.max(efa.inline_buf_size_ex).into(),
        // `enum ibv_mtu` counts from 1, for 256 bytes.
        mtu_bytes: 128 << port.active_mtu.min(5),
        message_bytes: port.max_msg_sz,
        rdma_bytes: efa.max_rdma_size,
        mr_bytes: common.max_mr_size,
    })
}

fn has_events(device: &Device) -> Result<bool> {
    Ok(if_supported(device.create_cq(1, Some(device.create_channel()?)))?.is_some())
}

/// Queries the completion counters, if there are any.
pub fn counters(device: &Device) -> Result<Option<Counters>> {
    if device.efa_attributes()?.device_caps & EFADV_DEVICE_ATTR_CAPS_COMP_CNTR as u32 == 0 {
        return Ok(None);
    }
    Ok(if_supported(device.counter_caps())?.map(|caps| Counters {
        max_counters: caps.max_counters,
        max_value: caps.max_value,
        operations: Counted::ALL
            .into_iter()
            .filter(|operation| caps.supported_qp_attach_ops & operation.bit() != 0)
            .collect(),
    }))
}

fn if_supported<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(failure) if failure.is_unsupported() => Ok(None),
        result => result.map(Some),
    }
}
