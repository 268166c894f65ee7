// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The verbs objects of an endpoint: a QP, and a CQ that no other QP ever uses.
//!
//! So no completion of an earlier QP can turn up, and the CQ can be made large enough never to overflow.

use std::mem::zeroed;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use efa_abi::attr::*;
use efa_abi::efadv::QpFlags::EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV;
use efa_abi::efadv::efadv_qp_init_attr;
use efa_abi::verbs::*;

use crate::context::{Context, Owned};
use crate::device::Capability;
use crate::domain::Domain;
use crate::error::{Error, Result, check, from_errno, offered};
use crate::options::{Calls, Options, Transport, Verbs};
use crate::sys::{PORT, Whole, ibv_comp_channel};

/// The fields are dropped in this order, each before those that it uses.
pub struct Objects {
    pub qp: Owned<ibv_qp>,
    pub cq: Owned<ibv_cq>,
    channel: Option<Owned<ibv_comp_channel>>,
    _thread_domain: Option<ThreadDomain>,
    _counters: Vec<Arc<Owned<ibv_comp_cntr>>>,
    pub domain: Domain,
}

struct ThreadDomain {
    parent: Owned<ibv_pd>,
    _td: Owned<ibv_td>,
}

impl ThreadDomain {
    /// # Safety
    /// The result is dropped after its queues and before the domain, and its queues are used by one thread at a time.
    unsafe fn new(domain: &Domain) -> Result<Self> {
        let context = &domain.pd().context;
        let ops = context.extended_ops();
        // SAFETY: the context and the PD are live, zeroes end the attributes, and the caller keeps the order.
        unsafe {
            let destroy = ("ibv_dealloc_td", offered("ibv_alloc_td", ops.dealloc_td)?);
            let raw = offered("ibv_alloc_td", ops.alloc_td)?(context.raw(), &mut ibv_td_init_attr { comp_mask: 0 });
            let td = Owned::new(context, "ibv_alloc_td", raw, destroy)?;
            const VERB: &str = "ibv_alloc_parent_domain";
            let mut attr = Whole(ibv_parent_domain_init_attr { pd: domain.pd().raw(), td: raw, comp_mask: 0 }, [0; 9]);
            let raw = offered(VERB, ops.alloc_parent_domain)?(context.raw(), (&raw mut attr).cast());
            Ok(Self {
                parent: Owned::new(context, VERB, raw, ("ibv_dealloc_pd", context.verbs.ibv_dealloc_pd))?,
                _td: td,
            })
        }
    }
}

impl Objects {
    /// Creates the queues for these `verbs`, and takes the QP to RTS. `flags` are `EFADV_QP_FLAGS_*` beyond those that
    /// `options` ask for.
    pub fn new(
        domain: &Domain,
        options: &Options,
        verbs: Verbs,
        cap: ibv_qp_cap,
        cq_depth: u32,
        qkey: u32,
        flags: u16,
    ) -> Result<Self> {
        let device = domain.device();
        // SAFETY: the locals are dropped newest first, as the fields will be. An endpoint is borrowed exclusively for each
        // post and poll.
        unsafe {
            let thread_domain = verbs.thread_domain.then(|| ThreadDomain::new(domain)).transpose()?;
            let parent = thread_domain.as_ref().map(|it| it.parent.raw());
            let channel = options.events.then(|| device.create_channel()).transpose()?;
            let cq = match (verbs.poll, parent) {
                (Calls::Plain, None) => device.create_plain_cq(cq_depth, channel.as_ref())?,
                _ => create_extended_cq(&device.context, cq_depth, channel.as_ref(), parent)?,
            };
            let mut attr: ibv_qp_init_attr_ex = zeroed();
            (attr.send_cq, attr.recv_cq, attr.cap) = (cq.raw(), cq.raw(), cap);
            attr.pd = parent.unwrap_or(domain.pd().raw());
            let qp = create_qp(domain, options, verbs.post, attr, flags)?;
            let counters = options.counters.iter().map(|(counter, _)| counter.object.clone()).collect();
            let this =
                Self { qp, cq, channel, _thread_domain: thread_domain, _counters: counters, domain: domain.clone() };
            options.counters.iter().try_for_each(|&(counter, counted)| counter.attach(&this.qp, counted))?;
            this.make_ready(qkey).map(|()| this)
        }
    }

    pub fn context(&self) -> &Context {
        &self.qp.context
    }

    pub fn qp_number(&self) -> u16 {
        // SAFETY: the QP is live, and its number never changes.
        unsafe { (*self.qp.raw()).qp_num as u16 }
    }

    fn make_ready(&self, qkey: u32) -> Result<()> {
        let steps = [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN),
        ];
        // SAFETY: the QP is live, and zeroes are valid attributes.
        steps.into_iter().try_for_each(|(state, mask)| unsafe {
            let mut attr: qp_attr = zeroed();
            (attr.qp_state, attr.qkey, attr.port_num) = (state, qkey, PORT);
            check("ibv_modify_qp", (self.context().verbs.ibv_modify_qp)(self.qp.raw(), &mut attr, IBV_QP_STATE | mask))
        })
    }

    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the channel and its descriptor live as long as `self`.
        self.channel.as_ref().map(|channel| unsafe { BorrowedFd::borrow_raw((*channel.raw()).fd) })
    }

    pub fn channel(&self) -> Result<*mut ibv_comp_channel> {
        self.channel.as_ref().map(Owned::raw).ok_or(Error::Unsupported("the endpoint was created without events"))
    }

    /// Takes and acknowledges an event, unless none comes in time or a signal comes first.
    pub fn take_event(&mut self, timeout: Duration) -> Result<bool> {
        let (channel, verbs) = (self.channel()?, &self.context().verbs);
        let milliseconds = timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i32::MAX);
        let (mut cq, mut cq_context) = (null_mut(), null_mut());
        // SAFETY: the channel is live, and so is its one CQ.
        unsafe {
            match libc::poll(&mut libc::pollfd { fd: (*channel).fd, events: libc::POLLIN, revents: 0 }, 1, milliseconds)
            {
                0 => return Ok(false),
                1 => {}
                _ => match from_errno("poll") {
                    Error::Call { errno: libc::EINTR, .. } => return Ok(false),
                    error => return Err(error),
                },
            }
            check("ibv_get_cq_event", (verbs.ibv_get_cq_event)(channel, &mut cq, &mut cq_context))?;
            (verbs.ibv_ack_cq_events)(cq, 1);
        }
        Ok(true)
    }
}

/// # Safety
/// The result is dropped before the channel and the parent domain, and after its QP.
unsafe fn create_extended_cq(
    context: &Arc<Context>,
    depth: u32,
    channel: Option<&Owned<ibv_comp_channel>>,
    parent: Option<*mut ibv_pd>,
) -> Result<Owned<ibv_cq>> {
    const VERB: &str = "ibv_create_cq_ex";
    let mut attr = ibv_cq_init_attr_ex {
        cqe: depth,
        cq_context: null_mut(),
        channel: channel.map_or(null_mut(), Owned::raw).cast(),
        comp_vector: 0,
        wc_flags: IBV_WC_STANDARD_FLAGS.into(),
        comp_mask: parent.map_or(0, |_| IBV_CQ_INIT_ATTR_MASK_PD),
        flags: 0,
        parent_domain: parent.unwrap_or(null_mut()),
    };
    // SAFETY: all that `attr` names is live, and an extended CQ starts with a plain one.
    unsafe {
        let raw = offered(VERB, context.extended_ops().create_cq_ex)?(context.raw(), &mut attr);
        Owned::new(context, VERB, raw.cast(), ("ibv_destroy_cq", context.verbs.ibv_destroy_cq))
    }
}

/// # Safety
/// The CQs and the PD in `attr` are live, and outlive the result. Its other pointers are null.
unsafe fn create_qp(
    domain: &Domain,
    options: &Options,
    post: Calls,
    mut attr: ibv_qp_init_attr_ex,
    mut flags: u16,
) -> Result<Owned<ibv_qp>> {
    let (device, is_srd) = (domain.device(), options.transport == Transport::Srd);
    let context = &device.context;
    attr.qp_type = if is_srd { IBV_QPT_DRIVER } else { IBV_QPT_UD };
    attr.comp_mask = IBV_QP_INIT_ATTR_PD;
    if post == Calls::Extended {
        let rdma = |capability, flags| if is_srd && device.has(capability) { flags } else { 0 };
        attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        attr.send_ops_flags = u64::from(
            IBV_QP_EX_WITH_SEND
                | IBV_QP_EX_WITH_SEND_WITH_IMM
                | rdma(Capability::RdmaRead, IBV_QP_EX_WITH_RDMA_READ)
                | rdma(Capability::RdmaWrite, IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM),
        );
    }
    // SAFETY: the caller vouches for `attr`, which starts with the plain attributes.
    unsafe {
        let (verb, raw) = if is_srd {
            flags |= if options.unsolicited_writes == 0 { 0 } else { EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV as u16 };
            let (mut srd, size) = (efadv_qp_init_attr { flags, ..Default::default() }, size_of::<efadv_qp_init_attr>());
            ("efadv_create_qp_ex", (context.efadv.efadv_create_qp_ex)(context.raw(), &mut attr, &mut srd, size as u32))
        } else if post == Calls::Extended {
            (
                "ibv_create_qp_ex",
                offered("ibv_create_qp_ex", context.extended_ops().create_qp_ex)?(context.raw(), &mut attr),
            )
        } else {
            ("ibv_create_qp", (context.verbs.ibv_create_qp)(attr.pd, (&raw mut attr).cast()))
        };
        Owned::new(context, verb, raw, ("ibv_destroy_qp", context.verbs.ibv_destroy_qp))
    }
}
