// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Queue pairs. UD ones use `ibv_post_send` and SRD ones `ibv_wr_*`, so that both get tested.

use std::mem::zeroed;
use std::ptr::null_mut;

use efa_abi::attr::*;
use efa_abi::efadv::efadv_qp_init_attr;
use efa_abi::verbs::*;
use serde::{Deserialize, Serialize};

use super::abi::*;
use super::call::{check, created, offered};
use super::cq::Cq;
use super::device::Device;
use super::domain::{Ah, Operation, Pd, Region, RemoteRegion};
use crate::failure::Result;

const QKEY: u32 = 0x0efa_d0c7;

/// The type of a QP.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Transport {
    Ud,
    Srd,
}

/// What a QP is created with.
pub struct QpShape<'a> {
    pub transport: Transport,
    /// What its requests may do. A UD QP can only send.
    pub operations: &'a [Operation],
    /// The depth of each of its two queues.
    pub depth: u32,
    pub inline_bytes: u32,
}

/// A request for the send queue.
pub struct Request<'d> {
    pub operation: Operation,
    pub wr_id: u64,
    /// A write without it uses no receive at the peer. A send without it carries 0, and a read ignores it.
    pub immediate: Option<u32>,
    pub local: Region<'d>,
    /// A send ignores it.
    pub remote: RemoteRegion,
    pub inline: bool,
}

/// A queue pair.
#[derive(Clone, Copy)]
pub struct Qp<'d> {
    device: &'d Device,
    pub(super) raw: *mut ibv_qp,
    transport: Transport,
}

impl<'d> Pd<'d> {
    /// Creates a QP in the RESET state, with one CQ for both of its queues.
    pub fn create_qp(self, cq: Cq, shape: &QpShape) -> Result<Qp<'d>> {
        let &QpShape { transport, operations, depth, inline_bytes } = shape;
        let device = self.device;
        // SAFETY: zeroes are valid attributes, of which the extended ones start with the plain.
        // The PD and the CQ are live, and older than the QP.
        unsafe {
            let mut attr: ibv_qp_init_attr_ex = zeroed();
            (attr.send_cq, attr.recv_cq) = (cq.raw, cq.raw);
            attr.cap = ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline_bytes,
            };
            let raw = match transport {
                Transport::Ud => {
                    attr.qp_type = IBV_QPT_UD;
                    created("ibv_create_qp", (device.ibverbs.ibv_create_qp)(self.raw, (&raw mut attr).cast()))?
                }
                Transport::Srd => {
                    (attr.qp_type, attr.pd) = (IBV_QPT_DRIVER, self.raw);
                    attr.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
                    for operation in operations {
                        attr.send_ops_flags |= u64::from(match operation {
                            Operation::Send => IBV_QP_EX_WITH_SEND_WITH_IMM,
                            Operation::Read => IBV_QP_EX_WITH_RDMA_READ,
                            Operation::Write => IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
                        });
                    }
                    let (mut srd, size) = (zeroed(), size_of::<efadv_qp_init_attr>() as u32);
                    let create = device.efadv.efadv_create_qp_ex;
                    created("efadv_create_qp_ex", create(device.context, &mut attr, &mut srd, size))?
                }
            };
            device.own(raw, "ibv_destroy_qp", device.ibverbs.ibv_destroy_qp);
            Ok(Qp { device, raw, transport })
        }
    }
}

impl Qp<'_> {
    /// The QP number, by which peers address it.
    pub fn number(self) -> u32 {
        // SAFETY: the QP is live.
        unsafe { (*self.raw).qp_num }
    }

    /// Takes the QP from RESET to RTS.
    pub fn make_ready(self) -> Result<()> {
        let steps = [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN),
        ];
        // SAFETY: the QP is live, and zeroes are valid attributes.
        steps.into_iter().try_for_each(|(state, mask)| unsafe {
            let mut attr: qp_attr = zeroed();
            (attr.qp_state, attr.qkey, attr.port_num) = (state, QKEY, PORT);
            check("ibv_modify_qp", (self.device.ibverbs.ibv_modify_qp)(self.raw, &mut attr, IBV_QP_STATE | mask))
        })
    }

    /// Posts a receive of one buffer.
    pub fn post_receive(self, wr_id: u64, buffer: Region) -> Result<()> {
        let mut sge = buffer.sge();
        let mut wr = ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut sge, num_sge: 1 };
        // SAFETY: the QP is live, and so is the memory while its device is borrowed.
        check("ibv_post_recv", unsafe { (self.device.ops().post_recv)(self.raw, &mut wr, &mut null_mut()) })
    }

    /// Posts requests to the QP with the number `peer`, on the device of `ah`.
    pub fn post(self, requests: &[Request], ah: Ah, peer: u32) -> Result<()> {
        match self.transport {
            Transport::Ud => requests.iter().try_for_each(|request| self.post_send(request, ah, peer)),
            Transport::Srd => self.post_batch(requests, ah, peer),
        }
    }

    fn post_send(self, request: &Request, ah: Ah, peer: u32) -> Result<()> {
        /// `efa-abi` declares only the head of `ibv_send_wr`.
        #[repr(C)]
        struct Whole(ibv_send_wr, [u64; 9]);

        let mut sge = request.local.sge();
        let head = ibv_send_wr {
            wr_id: request.wr_id,
            next: null_mut(),
            sg_list: &mut sge,
            num_sge: 1,
            opcode: IBV_WR_SEND_WITH_IMM,
            send_flags: IBV_SEND_SIGNALED | if request.inline { IBV_SEND_INLINE } else { 0 },
            imm_data: request.immediate.unwrap_or(0).to_be(),
            ah: ah.0,
            remote_qpn: peer,
            remote_qkey: QKEY,
        };
        let mut wr = Whole(head, [0; 9]);
        // SAFETY: the QP and the address handle are live, and so is the memory while its device is borrowed.
        let code = unsafe { (self.device.ops().post_send)(self.raw, (&raw mut wr).cast(), &mut null_mut()) };
        check("ibv_post_send", code)
    }

    fn post_batch(self, requests: &[Request], ah: Ah, peer: u32) -> Result<()> {
        // SAFETY: the QP, the address handle and the memory are live while their device is borrowed. Each request is
        // built in the order that the verbs ask for.
        unsafe {
            let qp = created("ibv_qp_to_qp_ex", (self.device.ibverbs.ibv_qp_to_qp_ex)(self.raw))?;
            offered("ibv_wr_start", (*qp).wr_start)?(qp);
            for &Request { operation, wr_id, immediate, local, remote, inline } in requests {
                ((*qp).wr_id, (*qp).wr_flags) = (wr_id, IBV_SEND_SIGNALED);
                let RemoteRegion { address, rkey } = remote;
                match (operation, immediate.map(u32::to_be)) {
                    (Operation::Send, immediate) => {
                        offered("ibv_wr_send_imm", (*qp).wr_send_imm)?(qp, immediate.unwrap_or(0));
                    }
                    (Operation::Read, _) => offered("ibv_wr_rdma_read", (*qp).wr_rdma_read)?(qp, rkey, address),
                    (Operation::Write, None) => offered("ibv_wr_rdma_write", (*qp).wr_rdma_write)?(qp, rkey, address),
                    (Operation::Write, Some(immediate)) => {
                        offered("ibv_wr_rdma_write_imm", (*qp).wr_rdma_write_imm)?(qp, rkey, address, immediate);
                    }
                }
                if inline {
                    offered("ibv_wr_set_inline_data", (*qp).wr_set_inline_data)?(qp, local.start.cast(), local.length);
                } else {
                    let ibv_sge { addr, length, lkey } = local.sge();
                    offered("ibv_wr_set_sge", (*qp).wr_set_sge)?(qp, lkey, addr, length);
                }
                offered("ibv_wr_set_ud_addr", (*qp).wr_set_ud_addr)?(qp, ah.0, peer, QKEY);
            }
            check("ibv_wr_complete", offered("ibv_wr_complete", (*qp).wr_complete)?(qp))
        }
    }
}
