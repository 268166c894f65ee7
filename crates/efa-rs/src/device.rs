// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A device, with its limits and capabilities.

use std::fmt;
use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::sync::Arc;

use efa_abi::efadv::DeviceCaps::*;
use efa_abi::efadv::efadv_device_attr;
use efa_abi::verbs::{ibv_cq, ibv_gid};

use crate::context::{Context, Owned, query};
use crate::error::{Error, Result};
use crate::library;
use crate::sys::{PORT, device_attr, ibv_comp_channel, port_attr};

/// An open EFA device. A clone is another handle to it.
#[derive(Clone)]
pub struct Device {
    pub(crate) context: Arc<Context>,
    name: String,
    firmware: String,
    part: u32,
    gid: Ipv6Addr,
    limits: Limits,
    capabilities: u32,
}

/// The most that a device allows of each thing. Limits on objects are shared by all processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs, of which an endpoint takes one.
    pub qps: u32,
    /// Completion queues, of which an endpoint takes one.
    pub cqs: u32,
    /// Protection domains.
    pub pds: u32,
    /// Address handles, of which a domain takes one for each device that it talks to.
    pub ahs: u32,
    /// Registrations of memory.
    pub mrs: u32,
    /// The entries of a completion queue.
    pub cq_depth: u32,
    /// The requests in a send queue.
    pub send_depth: u32,
    /// The buffers in a receive queue.
    pub receive_depth: u32,
    /// The buffers of one send.
    pub send_sges: u32,
    /// The buffers of one receive.
    pub receive_sges: u32,
    /// The local buffers of one RDMA request.
    pub rdma_sges: u32,
    /// The bytes of an inline message in a request of the ordinary size.
    pub inline_bytes: u32,
    /// The same in a request of any size. Above `inline_bytes`, each request takes twice the room.
    pub wide_inline_bytes: u32,
    /// The bytes of a UD message.
    pub mtu_bytes: u32,
    /// The bytes of an SRD message.
    pub message_bytes: u32,
    /// The bytes of an RDMA read or write.
    pub rdma_bytes: u32,
    /// The bytes of one registration.
    pub mr_bytes: u64,
}

/// A feature that some devices, drivers or providers lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capability {
    /// RDMA reads.
    RdmaRead = EFADV_DEVICE_ATTR_CAPS_RDMA_READ as isize,
    /// RDMA writes.
    RdmaWrite = EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE as isize,
    /// A limit on the retries of a message that finds no receive.
    RnrRetry = EFADV_DEVICE_ATTR_CAPS_RNR_RETRY as isize,
    /// The address of an unknown sender in a completion.
    SourceGid = EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID as isize,
    /// Writes with immediate data that take no receive.
    UnsolicitedWriteReceive = EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV as isize,
    /// Completion queues in a dmabuf.
    CqInDmabuf = EFADV_DEVICE_ATTR_CAPS_CQ_WITH_EXT_MEM_DMABUF as isize,
    /// Completion counters, which also need libibverbs 65.
    Counters = EFADV_DEVICE_ATTR_CAPS_COMP_CNTR as isize,
}

impl Device {
    /// Opens the device with this name, such as `rdmap79s0`.
    pub fn open(name: &str) -> Result<Self> {
        let context = Arc::new(Context::open(name)?);
        let (verbs, raw) = (&context.verbs, context.raw());
        let size = size_of::<efadv_device_attr>() as u32;
        // SAFETY: the context is open. Each struct holds only integers, and is the one that its verb fills.
        let (efa, common, port, gid): (efadv_device_attr, device_attr, port_attr, ibv_gid) = unsafe {
            (
                query("efadv_query_device", |attr| (context.efadv.efadv_query_device)(raw, attr, size))?,
                query("ibv_query_device", |attr| (verbs.ibv_query_device)(raw, attr))?,
                query("ibv_query_port", |attr| (verbs.ibv_query_port)(raw, PORT, attr))?,
                query("ibv_query_gid", |gid| (verbs.ibv_query_gid)(raw, PORT, 0, gid))?,
            )
        };
        let limits = Limits {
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
            inline_bytes: efa.inline_buf_size.into(),
            wide_inline_bytes: efa.inline_buf_size.max(efa.inline_buf_size_ex).into(),
            // `enum ibv_mtu` counts from 1, for 256 bytes.
            mtu_bytes: 128 << port.active_mtu.min(5),
            message_bytes: port.max_msg_sz,
            rdma_bytes: efa.max_rdma_size,
            mr_bytes: common.max_mr_size,
        };
        let firmware = common.fw_ver.split(|&byte| byte == 0).next().unwrap_or_default();
        Ok(Self {
            context,
            name: name.to_owned(),
            firmware: String::from_utf8_lossy(firmware).into_owned(),
            part: common.vendor_part_id,
            gid: gid.raw.into(),
            limits,
            capabilities: efa.device_caps,
        })
    }

    /// Opens the first EFA device that will open.
    pub fn first() -> Result<Self> {
        Self::open_up_to(1).map(|mut devices| devices.remove(0))
    }

    /// Opens every EFA device that will open, and fails if none does. A container can open only those that it was given.
    pub fn all() -> Result<Vec<Self>> {
        Self::open_up_to(usize::MAX)
    }

    fn open_up_to(count: usize) -> Result<Vec<Self>> {
        // The provider must be loaded before libibverbs looks for one of its own. `open` reports a failure.
        library::load_libibverbs()?;
        let _ = library::load_libefa();
        let mut failure = Error::NoDevice(None);
        let open = |name: String| match Self::open(&name) {
            Err(Error::Call { verb: "efadv_query_device", errno: libc::EOPNOTSUPP }) => None,
            opened => opened.map_err(|error| failure = error).ok(),
        };
        let devices: Vec<_> = library::device_names()?.into_iter().filter_map(open).take(count).collect();
        if devices.is_empty() { Err(failure) } else { Ok(devices) }
    }

    /// Closes the device, as dropping it would, but reports any object of it that could not be destroyed.
    pub fn close(self) -> Result<()> {
        Arc::into_inner(self.context)
            .ok_or(Error::Invalid("the device stays open, since it still has objects"))?
            .close()
    }

    /// Gives the device's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Gives the version of its firmware.
    pub fn firmware(&self) -> &str {
        &self.firmware
    }

    /// Gives its PCI device id, such as 0xefa1.
    pub fn part(&self) -> u32 {
        self.part
    }

    /// Gives its address on the fabric.
    pub fn gid(&self) -> Ipv6Addr {
        self.gid
    }

    /// Gives its limits.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Tells whether the device, its driver and the provider all have the capability.
    pub fn has(&self, capability: Capability) -> bool {
        self.capabilities & capability as u32 != 0
    }

    /// Tells whether an endpoint can have events. No query says so, so this creates a completion queue to see.
    pub fn has_events(&self) -> Result<bool> {
        let channel = self.create_channel()?;
        // SAFETY: the CQ is dropped at once.
        match unsafe { self.create_plain_cq(1, Some(&channel)) } {
            Err(Error::Call { errno: libc::EOPNOTSUPP, .. }) => Ok(false),
            created => created.map(|_| true),
        }
    }

    pub(crate) fn create_channel(&self) -> Result<Owned<ibv_comp_channel>> {
        let (context, verbs) = (&self.context, &self.context.verbs);
        let destroy = ("ibv_destroy_comp_channel", verbs.ibv_destroy_comp_channel);
        // SAFETY: the context is open, and whoever creates a CQ on the channel promises to drop that first.
        unsafe {
            Owned::new(context, "ibv_create_comp_channel", (verbs.ibv_create_comp_channel)(context.raw()), destroy)
        }
    }

    /// # Safety
    /// The result is dropped before the channel, and after its QP.
    pub(crate) unsafe fn create_plain_cq(
        &self,
        depth: u32,
        channel: Option<&Owned<ibv_comp_channel>>,
    ) -> Result<Owned<ibv_cq>> {
        let (context, verbs) = (&self.context, &self.context.verbs);
        // SAFETY: the context and the channel are live, and the caller keeps the order.
        unsafe {
            let channel = channel.map_or(null_mut(), Owned::raw);
            let raw = (verbs.ibv_create_cq)(context.raw(), depth as i32, null_mut(), channel, 0);
            Owned::new(context, "ibv_create_cq", raw, ("ibv_destroy_cq", verbs.ibv_destroy_cq))
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("name", &self.name).field("gid", &self.gid).finish_non_exhaustive()
    }
}
