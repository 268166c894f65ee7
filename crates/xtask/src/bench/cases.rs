// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The data-path cases: each operation, with and without locks, and with both widths of request id.

use std::fmt;

use super::Bench;
use super::timing::Job;
use super::worker::Device;

/// A group of operations that has a mean of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Set {
    /// A shape of request or poll that libfabric, UCX or NIXL uses.
    Client,
    /// The plain operations that clients use too. They count in both means.
    Shared,
    /// The simplest use of each call: one buffer, and completions of one kind.
    Plain,
    /// A send, a receive and their two lone polls.
    Message,
    /// Reading a counter, which has no variants and is part of no mean.
    Counter,
}

impl Set {
    /// The operations that real clients perform.
    pub const CLIENT: &[Self] = &[Self::Client, Self::Shared];
    /// The plain operations.
    pub const PLAIN: &[Self] = &[Self::Shared, Self::Plain];
}

/// A timed loop of `verbs/loops.c`.
#[derive(Clone, Copy, PartialEq)]
pub struct Operation {
    /// The loop's name, which also starts the names of its cases.
    pub name: &'static str,
    /// What the loop does, for the chart.
    pub label: &'static str,
    pub set: Set,
}

const fn operation(set: Set, name: &'static str, label: &'static str) -> Operation {
    Operation { name, label, set }
}

#[rustfmt::skip]
const OPERATIONS: &[Operation] = &[
    operation(Set::Client, "wr_send_list/1", "ibv_wr_send, list of 1"),
    operation(Set::Client, "wr_send_list2/1", "ibv_wr_send, list of 2"),
    operation(Set::Client, "wr_send_list/16", "ibv_wr_send, list of 1, 16 a session"),
    operation(Set::Client, "wr_send_list_wide/1", "ibv_wr_send, list of 1, 128-byte WQE"),
    operation(Set::Client, "wr_inline_list/1", "ibv_wr_send, inline list of 16 B"),
    operation(Set::Client, "wr_inline_list2_imm/1", "ibv_wr_send_imm, inline list of 8 + 16 B"),
    operation(Set::Client, "wr_write_imm_list/1", "ibv_wr_rdma_write_imm, list of 1"),
    operation(Set::Client, "wr_write_imm_list/16", "ibv_wr_rdma_write_imm, list of 1, 16 a session"),
    operation(Set::Client, "wr_read_list/1", "ibv_wr_rdma_read, list of 1"),
    operation(Set::Client, "post_send_sge2/1", "ibv_post_send, 2 buffers"),
    operation(Set::Client, "post_send_inline/1", "ibv_post_send, 16 B inline"),
    operation(Set::Client, "post_send_inline2/1", "ibv_post_send, 8 + 16 B inline"),
    operation(Set::Client, "poll_ex_mixed/16", "extended poll, 16 sends and receives in turn"),
    operation(Set::Client, "poll_cq_mixed/16", "ibv_poll_cq, 16 sends and receives in turn"),
    operation(Set::Client, "poll_ex_unsolicited/16", "extended poll, 16 unsolicited"),
    operation(Set::Client, "poll_cq_unsolicited/16", "ibv_poll_cq, 16 unsolicited"),
    operation(Set::Client, "poll_ex_lone", "extended poll, 1 receive, then empty"),
    operation(Set::Client, "poll_cq_lone", "ibv_poll_cq, 1 receive, then empty"),
    operation(Set::Client, "wr_send_list2/16", "ibv_wr_send, list of 2, 16 a session"),
    operation(Set::Client, "wr_inline_list2/1", "ibv_wr_send, inline list of 8 + 16 B"),
    operation(Set::Client, "wr_write_list/1", "ibv_wr_rdma_write, list of 1"),
    operation(Set::Client, "poll_ex_efa_mixed/16", "extended poll as in efa, 16 in turn"),
    operation(Set::Client, "poll_ex_efa_lone", "extended poll as in efa, 1, then empty"),
    operation(Set::Client, "poll_ex_direct_lone", "extended poll as in efa-direct, 1, then empty"),
    operation(Set::Client, "poll_cq_send_lone", "ibv_poll_cq, 1 send, then empty"),
    operation(Set::Shared, "post_send/1", "ibv_post_send"),
    operation(Set::Plain, "post_send/16", "ibv_post_send, 16 a call"),
    operation(Set::Plain, "wr_send/1", "ibv_wr_send"),
    operation(Set::Plain, "wr_send/16", "ibv_wr_send, 16 a session"),
    operation(Set::Plain, "wr_inline32/1", "ibv_wr_send, 32 B inline"),
    operation(Set::Plain, "wr_inline32/16", "ibv_wr_send, 32 B inline, 16 a session"),
    operation(Set::Plain, "wr_inline80/1", "ibv_wr_send, 80 B inline, 128-byte WQE"),
    operation(Set::Plain, "wr_rdma_write/1", "ibv_wr_rdma_write"),
    operation(Set::Plain, "wr_rdma_write/16", "ibv_wr_rdma_write, 16 a session"),
    operation(Set::Shared, "post_recv/1", "ibv_post_recv"),
    operation(Set::Shared, "post_recv/16", "ibv_post_recv, 16 a call"),
    operation(Set::Shared, "poll_cq_send/16", "ibv_poll_cq, 16 sends"),
    operation(Set::Plain, "poll_cq_recv/1", "ibv_poll_cq, 1 of many receives"),
    operation(Set::Shared, "poll_cq_recv/16", "ibv_poll_cq, 16 receives"),
    operation(Set::Shared, "poll_cq_empty", "ibv_poll_cq, empty"),
    operation(Set::Plain, "poll_ex_send/16", "extended poll, 16 sends"),
    operation(Set::Plain, "poll_ex_recv/1", "extended poll, 1 of many receives"),
    operation(Set::Plain, "poll_ex_recv/16", "extended poll, 16 receives"),
    operation(Set::Shared, "poll_ex_empty", "extended poll, empty"),
    operation(Set::Message, "message_cq", "a message by ibv_post_send and ibv_poll_cq"),
    operation(Set::Message, "message_ex", "a message by ibv_wr_send and the extended poll"),
    operation(Set::Counter, "read_counter", "ibv_read_comp_cntr"),
];

/// The names of an operation's variants, in the order in which [`Case::all`] lists them.
pub const VARIANTS: [&str; 4] = ["locked/id16", "locked/id64", "td/id16", "td/id64"];

/// An operation on one kind of device and queue.
#[derive(Clone, Copy)]
pub struct Case {
    pub operation: Operation,
    pub device: Device,
    /// The queues are in a thread domain, and so need no locks.
    pub thread_domain: bool,
    /// How many QPs share the CQ.
    pub qps: u32,
}

impl Case {
    /// Every case, on devices whose CQs have `sub_cqs` rings.
    pub fn all(sub_cqs: u32) -> impl Iterator<Item = Self> {
        OPERATIONS.iter().flat_map(move |&operation| {
            let both_widths = move |thread_domain| {
                Device::both_widths(sub_cqs).map(|device| Self { operation, device, thread_domain, qps: 1 })
            };
            let count = if operation.set == Set::Counter { 1 } else { VARIANTS.len() };
            [false, true].into_iter().flat_map(both_widths).take(count)
        })
    }

    /// One of [`VARIANTS`].
    pub fn variant(&self) -> String {
        let locking = if self.thread_domain { "td" } else { "locked" };
        format!("{locking}/id{}", self.device.id_bits)
    }

    /// Whether the case belongs to one of `sets`.
    pub fn is_in(&self, sets: &[Set]) -> bool {
        sets.contains(&self.operation.set)
    }

    /// Whether the case times a poll.
    pub fn polls(&self) -> bool {
        self.operation.name.starts_with("poll")
    }

    /// Whether the case is a plain one that times a poll.
    pub fn is_plain_poll(&self) -> bool {
        self.polls() && self.is_in(Set::PLAIN)
    }

    /// Whether the case times a poll that finds a single completion.
    pub fn is_lone_poll(&self) -> bool {
        self.operation.name.ends_with("_lone")
    }

    /// The job that measures the case with warm caches.
    pub fn job(&self) -> Job {
        self.job_in("warm", "", 0)
    }

    /// The job that measures the case in a `mode` of `verbs/main.c`, with `prefix` before its name.
    pub fn job_in(&self, mode: &str, prefix: &str, backlog: u32) -> Job {
        let (operation, thread_domain) = (self.operation.name, u8::from(self.thread_domain));
        let request = format!("{mode} {operation} {thread_domain} {} {backlog}", self.qps);
        Job { name: format!("{prefix}{self}"), setup: self.device, request }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.operation.name, self.variant())
    }
}

impl Bench {
    /// The cases that the filters select. They also see a name after `client/` or `plain/`, and so can choose a set.
    pub(super) fn cases(&self) -> Vec<Case> {
        let selected = |case: &Case| {
            let in_set = |name, sets| case.is_in(sets) && self.selects(&format!("{name}/{case}"));
            in_set("client", Set::CLIENT) || in_set("plain", Set::PLAIN) || self.selects(&case.to_string())
        };
        Case::all(1).filter(selected).collect()
    }

    /// Those of `jobs` that the filters select.
    pub(super) fn select<Setup>(&self, jobs: impl IntoIterator<Item = Job<Setup>>) -> Vec<Job<Setup>> {
        jobs.into_iter().filter(|job| self.selects(&job.name)).collect()
    }
}
