//! Queue pairs. UD ones use `ibv_post_send` and SRD ones `ibv_wr_*`, so that both get tested.

use std::mem::zeroed;
use std::ptr::null_mut;

use super::abi::efadv::efadv_qp_init_attr;
use super::abi::verbs::*;
use super::abi::*;
use super::{Ah, Cq, Device, Pd, Region, check, created, offered};
use crate::failure::Result;

const QKEY: u32 = 0x0efa_d0c7;

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Ud,
    Srd,
}

/// Sends and writes carry immediate data.
#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Send,
    Read,
    Write,
}

pub struct QpShape {
    pub transport: Transport,
    pub operation: Operation,
    pub depth: u32,
    pub inline_bytes: u32,
}

pub struct Request<'d> {
    pub wr_id: u64,
    pub immediate: u32,
    pub local: Region<'d>,
    /// Ignored by a send.
    pub remote: Region<'d>,
    pub inline: bool,
}

#[derive(Clone, Copy)]
pub struct Qp<'d> {
    device: &'d Device,
    pub(super) raw: *mut ibv_qp,
    transport: Transport,
    operation: Operation,
}

impl<'d> Pd<'d> {
    /// A QP in the RESET state.
    pub fn create_qp(self, cq: Cq, shape: &QpShape) -> Result<Qp<'d>> {
        let &QpShape { transport, operation, depth, inline_bytes } = shape;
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
                    attr.send_ops_flags = u64::from(match operation {
                        Operation::Send => IBV_QP_EX_WITH_SEND_WITH_IMM,
                        Operation::Read => IBV_QP_EX_WITH_RDMA_READ,
                        Operation::Write => IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
                    });
                    let (mut srd, size) = (zeroed(), size_of::<efadv_qp_init_attr>() as u32);
                    let create = device.efadv.efadv_create_qp_ex;
                    created("efadv_create_qp_ex", create(device.context, &mut attr, &mut srd, size))?
                }
            };
            device.own(raw, "ibv_destroy_qp", device.ibverbs.ibv_destroy_qp);
            Ok(Qp { device, raw, transport, operation })
        }
    }
}

impl Qp<'_> {
    pub fn number(self) -> u32 {
        // SAFETY: the QP is live.
        unsafe { (*self.raw).qp_num }
    }

    /// From RESET to RTS.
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

    pub fn post_receive(self, wr_id: u64, buffer: Region) -> Result<()> {
        let mut sge = buffer.sge();
        let mut wr = ibv_recv_wr { wr_id, next: null_mut(), sg_list: &mut sge, num_sge: 1 };
        // SAFETY: the QP is live, and registered memory is never freed.
        check("ibv_post_recv", unsafe { (self.device.ops().post_recv)(self.raw, &mut wr, &mut null_mut()) })
    }

    /// Posts requests of the QP's operation.
    pub fn post(self, requests: &[Request], ah: Ah, peer: Qp) -> Result<()> {
        match self.transport {
            Transport::Ud => requests.iter().try_for_each(|request| self.post_send(request, ah, peer)),
            Transport::Srd => self.post_batch(requests, ah, peer),
        }
    }

    fn post_send(self, request: &Request, ah: Ah, peer: Qp) -> Result<()> {
        /// The provider declares only the head of `ibv_send_wr`.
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
            imm_data: request.immediate.to_be(),
            ah: ah.0,
            remote_qpn: peer.number(),
            remote_qkey: QKEY,
        };
        let mut wr = Whole(head, [0; 9]);
        // SAFETY: the QP and the address handle are live, and registered memory is never freed.
        let code = unsafe { (self.device.ops().post_send)(self.raw, (&raw mut wr).cast(), &mut null_mut()) };
        check("ibv_post_send", code)
    }

    fn post_batch(self, requests: &[Request], ah: Ah, peer: Qp) -> Result<()> {
        // SAFETY: as in `post_send`; and each request is built in the order that the verbs ask for.
        unsafe {
            let qp = created("ibv_qp_to_qp_ex", (self.device.ibverbs.ibv_qp_to_qp_ex)(self.raw))?;
            offered("ibv_wr_start", (*qp).wr_start)?(qp);
            for &Request { wr_id, immediate, local, remote, inline } in requests {
                ((*qp).wr_id, (*qp).wr_flags) = (wr_id, IBV_SEND_SIGNALED);
                let (rkey, address, immediate) = (remote.rkey, remote.start as u64, immediate.to_be());
                match self.operation {
                    Operation::Send => offered("ibv_wr_send_imm", (*qp).wr_send_imm)?(qp, immediate),
                    Operation::Read => offered("ibv_wr_rdma_read", (*qp).wr_rdma_read)?(qp, rkey, address),
                    Operation::Write => {
                        offered("ibv_wr_rdma_write_imm", (*qp).wr_rdma_write_imm)?(qp, rkey, address, immediate);
                    }
                }
                if inline {
                    offered("ibv_wr_set_inline_data", (*qp).wr_set_inline_data)?(qp, local.start.cast(), local.length);
                } else {
                    let ibv_sge { addr, length, lkey } = local.sge();
                    offered("ibv_wr_set_sge", (*qp).wr_set_sge)?(qp, lkey, addr, length);
                }
                offered("ibv_wr_set_ud_addr", (*qp).wr_set_ud_addr)?(qp, ah.0, peer.number(), QKEY);
            }
            check("ibv_wr_complete", offered("ibv_wr_complete", (*qp).wr_complete)?(qp))
        }
    }
}
