// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Completion queues and their events.

use std::mem::zeroed;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::time::Duration;

use efa_abi::verbs::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::abi::*;
use super::call::{check, created, offered};
use super::device::Device;
use crate::failure::{Failure, Result};

/// A completion channel.
#[derive(Clone, Copy)]
pub struct Channel<'d> {
    device: &'d Device,
    raw: *mut ibv_comp_channel,
}

/// A completion queue.
#[derive(Clone, Copy)]
pub struct Cq<'d> {
    device: &'d Device,
    pub(super) raw: *mut ibv_cq,
    /// Whether it is polled with `ibv_start_poll`, not `ibv_poll_cq`.
    extended: bool,
}

/// The fields of a work completion that the checks look at.
pub struct Completion {
    pub wr_id: u64,
    /// The device's own status, if the request failed.
    pub error: Option<u32>,
    pub length: u32,
    pub immediate: Option<u32>,
    pub source_qp: u32,
}

impl Device {
    /// Creates a completion channel.
    pub fn create_channel(&self) -> Result<Channel<'_>> {
        let verbs = &self.ibverbs;
        // SAFETY: the context is open, and the channel's CQs will be newer.
        unsafe {
            let raw = created("ibv_create_comp_channel", (verbs.ibv_create_comp_channel)(self.context))?;
            self.own(raw, "ibv_destroy_comp_channel", verbs.ibv_destroy_comp_channel);
            Ok(Channel { device: self, raw })
        }
    }

    /// Creates a CQ that is polled with `ibv_poll_cq`.
    pub fn create_cq(&self, depth: u32, channel: Option<Channel>) -> Result<Cq<'_>> {
        let channel = channel.map_or(null_mut(), |channel| channel.raw);
        // SAFETY: the context and the channel are live, and the CQ's QPs will be newer.
        unsafe {
            let raw = (self.ibverbs.ibv_create_cq)(self.context, depth as i32, null_mut(), channel, 0);
            self.own(created("ibv_create_cq", raw)?, "ibv_destroy_cq", self.ibverbs.ibv_destroy_cq);
            Ok(Cq { device: self, raw, extended: false })
        }
    }

    /// Creates a CQ that is polled with `ibv_start_poll`.
    pub fn create_extended_cq(&self, depth: u32) -> Result<Cq<'_>> {
        const VERB: &str = "ibv_create_cq_ex";
        // SAFETY: every provider's context has these members before it. Zeroes are valid
        // attributes, and an extended CQ starts with a plain one.
        unsafe {
            let create = offered(VERB, (*self.context.cast::<extended_ops>().sub(1)).create_cq_ex)?;
            let mut attr: ibv_cq_init_attr_ex = zeroed();
            (attr.cqe, attr.wc_flags) = (depth, IBV_WC_STANDARD_FLAGS.into());
            let raw = created(VERB, create(self.context, &mut attr))?.cast();
            self.own(raw, "ibv_destroy_cq", self.ibverbs.ibv_destroy_cq);
            Ok(Cq { device: self, raw, extended: true })
        }
    }
}

impl Channel<'_> {
    /// Takes and acknowledges an event, unless none comes in time.
    pub fn take_event(self, timeout: Duration) -> Result<bool> {
        // SAFETY: the channel and its descriptor are live.
        let fd = unsafe { BorrowedFd::borrow_raw((*self.raw).fd) };
        let timeout = Timespec::try_from(timeout).ok();
        let ready = poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout.as_ref())
            .map_err(|errno| Failure::call("poll", errno.raw_os_error()))?;
        if ready != 0 {
            let (verbs, mut cq, mut cq_context) = (&self.device.ibverbs, null_mut(), null_mut());
            // SAFETY: the channel is live, and so is the CQ that it names.
            unsafe {
                check("ibv_get_cq_event", (verbs.ibv_get_cq_event)(self.raw, &mut cq, &mut cq_context))?;
                (verbs.ibv_ack_cq_events)(cq, 1);
            }
        }
        Ok(ready != 0)
    }
}

impl Cq<'_> {
    /// Asks for an event on the next completion.
    pub fn arm(self) -> Result<()> {
        // SAFETY: the CQ is live.
        check("ibv_req_notify_cq", unsafe { (self.device.ops().req_notify_cq)(self.raw, 0) })
    }

    /// Takes the next completion, if there is one.
    pub fn poll(self) -> Result<Option<Completion>> {
        let wc = if self.extended { self.poll_extended() } else { self.poll_plain() };
        Ok(wc?.map(|wc| Completion {
            wr_id: wc.wr_id,
            error: (wc.status != IBV_WC_SUCCESS).then_some(wc.vendor_err),
            length: wc.byte_len,
            immediate: (wc.wc_flags & IBV_WC_WITH_IMM != 0).then_some(u32::from_be(wc.imm_data)),
            source_qp: wc.src_qp,
        }))
    }

    fn poll_plain(self) -> Result<Option<ibv_wc>> {
        // SAFETY: the CQ is live, and there is room for the one completion asked for.
        unsafe {
            let mut wc = zeroed();
            match (self.device.ops().poll_cq)(self.raw, 1, &mut wc) {
                0 => Ok(None),
                1 => Ok(Some(wc)),
                code => Err(Failure::call("ibv_poll_cq", -code)),
            }
        }
    }

    fn poll_extended(self) -> Result<Option<ibv_wc>> {
        const VERB: &str = "ibv_start_poll";
        let cq: *mut ibv_cq_ex = self.raw.cast();
        // SAFETY: the CQ is live and extended, and the readers are called inside the session.
        unsafe {
            match offered(VERB, (*cq).start_poll)?(cq, &mut ibv_poll_cq_attr { comp_mask: 0 }) {
                libc::ENOENT => return Ok(None),
                code => check(VERB, code)?,
            }
            let mut wc: ibv_wc = zeroed();
            (wc.wr_id, wc.status) = ((*cq).wr_id, (*cq).status);
            wc.vendor_err = offered("ibv_wc_read_vendor_err", (*cq).read_vendor_err)?(cq);
            wc.byte_len = offered("ibv_wc_read_byte_len", (*cq).read_byte_len)?(cq);
            wc.wc_flags = offered("ibv_wc_read_wc_flags", (*cq).read_wc_flags)?(cq);
            wc.imm_data = offered("ibv_wc_read_imm_data", (*cq).read_imm_data)?(cq);
            wc.src_qp = offered("ibv_wc_read_src_qp", (*cq).read_src_qp)?(cq);
            offered("ibv_end_poll", (*cq).end_poll)?(cq);
            Ok(Some(wc))
        }
    }
}
