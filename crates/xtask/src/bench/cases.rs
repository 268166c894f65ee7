//! The data-path cases: each operation, locked and in a thread domain, with both id widths.

use std::fmt;

use crate::bench::worker::Device;
use crate::bench::{Bench, timing::Job};

/// A timed loop of `c/verbs/loops.c`.
#[derive(Clone, Copy, PartialEq)]
pub struct Operation {
    pub name: &'static str,
    pub label: &'static str,
}

const fn operation(name: &'static str, label: &'static str) -> Operation {
    Operation { name, label }
}

pub const OPERATIONS: [Operation; 19] = [
    operation("post_send/1", "ibv_post_send, 1"),
    operation("post_send/16", "ibv_post_send, 16"),
    operation("wr_send/1", "ibv_wr_send, 1"),
    operation("wr_send/16", "ibv_wr_send, 16"),
    operation("wr_inline32/1", "ibv_wr_send, 32 B inline, 1"),
    operation("wr_inline32/16", "ibv_wr_send, 32 B inline, 16"),
    operation("wr_inline80/1", "ibv_wr_send, 80 B inline, 1"),
    operation("wr_rdma_write/1", "ibv_wr_rdma_write, 1"),
    operation("wr_rdma_write/16", "ibv_wr_rdma_write, 16"),
    operation("post_recv/1", "ibv_post_recv, 1"),
    operation("post_recv/16", "ibv_post_recv, 16"),
    operation("poll_cq_send/16", "ibv_poll_cq, 16 sends"),
    operation("poll_cq_recv/1", "ibv_poll_cq, 1 receive"),
    operation("poll_cq_recv/16", "ibv_poll_cq, 16 receives"),
    operation("poll_cq_empty", "ibv_poll_cq, empty"),
    operation("poll_ex_send/16", "extended poll, 16 sends"),
    operation("poll_ex_recv/1", "extended poll, 1 receive"),
    operation("poll_ex_recv/16", "extended poll, 16 receives"),
    operation("poll_ex_empty", "extended poll, empty"),
];

/// It has no variants and no floor, and is not part of any mean.
pub const READ_COUNTER: Operation = operation("read_counter", "ibv_read_comp_cntr");

#[derive(Clone, Copy)]
pub struct Case {
    pub operation: Operation,
    pub device: Device,
    pub thread_domain: bool,
    /// How many QPs share the CQ.
    pub qps: u32,
}

impl Case {
    /// Every variant of `operation` on devices with `sub_cqs`.
    pub fn variants(operation: Operation, sub_cqs: u32) -> impl Iterator<Item = Self> {
        [false, true].into_iter().flat_map(move |thread_domain| {
            Device::both_widths(sub_cqs).map(|device| Self { operation, device, thread_domain, qps: 1 })
        })
    }

    pub fn variant(&self) -> String {
        let locking = if self.thread_domain { "td" } else { "locked" };
        format!("{locking}/id{}", self.device.id_bits)
    }

    pub fn is_headline(&self) -> bool {
        self.operation != READ_COUNTER
    }

    pub fn polls(&self) -> bool {
        self.operation.name.starts_with("poll")
    }

    pub fn job(&self) -> Job {
        let arguments = format!("{} {} {}", self.operation.name, u8::from(self.thread_domain), self.qps);
        Job {
            device: self.device,
            request: format!("loop {arguments}"),
            floor: self.is_headline().then(|| format!("floor {arguments}")),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.operation.name, self.variant())
    }
}

impl Bench {
    /// Those of the 76 cases, and of the counter read, that the filters select.
    pub(crate) fn cases(&self, sub_cqs: u32) -> Vec<Case> {
        OPERATIONS
            .into_iter()
            .flat_map(|operation| Case::variants(operation, sub_cqs))
            .chain(Case::variants(READ_COUNTER, sub_cqs).take(1))
            .filter(|case| self.selects(&case.to_string()))
            .collect()
    }
}
