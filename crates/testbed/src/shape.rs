// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The one table of the kinds of device that tests run on.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::{Profile, Provider, RdmaCore, Sim};

/// A named kind of device, described by how it differs from `efa-sim`'s `full` profile.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The name in reports and in the `shape=` tag of a case.
    pub name: &'static str,
    /// How many rings make up each CQ. No verb reports this, so a program that plays the NIC must be told.
    pub sub_cqs: u32,
    /// Profile keys, separated by spaces.
    keys: &'static str,
}

const fn shape(name: &'static str, sub_cqs: u32, keys: &'static str) -> Shape {
    Shape { name, sub_cqs, keys }
}

/// Request ids of 64 and of 16 bits, each with one sub-CQ and with several. The provider has a data path for each.
pub const DATA_PATHS: [Shape; 4] = [
    shape("full", 1, ""),
    shape("full-id16", 1, "request_id_64=false"),
    shape("full-split", 3, ""),
    shape("full-id16-split", 2, "request_id_64=false"),
];

/// The devices of `DATA_PATHS`, with a batch limit that a short list of requests crosses.
#[rustfmt::skip]
pub const ORDERING: [Shape; 4] = [
    shape("ordering", 1, "max_tx_batch=8"),
    shape("ordering-id16", 1, "max_tx_batch=8 request_id_64=false"),
    shape("ordering-split", 2, "max_tx_batch=8"),
    shape("ordering-id16-split", 2, "max_tx_batch=8 request_id_64=false"),
];

/// The devices of `DATA_PATHS`, with batch limits and offsets spread among them. The conformance cases apply these to a
/// device that has neither.
#[rustfmt::skip]
const CONFORMANCE: [Shape; 4] = [
    shape("id64", 1, ""),
    shape("id16", 1, "request_id_64=false max_tx_batch=4 llq_offset=0x100 sq_doorbell_offset=0x40 \
        rq_doorbell_offset=0x80 cq_doorbell_offset=0xc0"),
    shape("id64-split", 3, "max_tx_batch=16 min_sq_wr=8 qp_number_reuse=false"),
    shape("id16-split", 2, "request_id_64=false min_sq_wr=8 llq_offset=0xfc0 sq_doorbell_offset=0xffc \
        rq_doorbell_offset=0xffc cq_doorbell_offset=0xffc"),
];

/// Older parts, and devices at the edges of what a profile allows.
#[rustfmt::skip]
const UNUSUAL: [Shape; 9] = [
    shape("efa0", 2, "base='efa0'"),
    shape("efa1", 1, "base='efa1'"),
    shape("small-batches", 1, "max_tx_batch=2 min_sq_wr=2"),
    shape("odd-batches", 4, "max_tx_batch=7 min_sq_wr=5 request_id_64=false max_rq_sge=7"),
    shape("no-batch-limit", 1, "max_tx_batch=0 min_sq_wr=0 qp_number_reuse=false max_qp=12"),
    shape("page-starts", 8, "sq_doorbell_offset=0 rq_doorbell_offset=0 cq_doorbell_offset=0 llq_offset=0 \
        max_tx_batch=0 request_id_64=false qp_number_reuse=false"),
    shape("page-ends", 1, "sq_doorbell_offset=4092 rq_doorbell_offset=4092 cq_doorbell_offset=4092 \
        llq_offset=4032 min_sq_wr=0 request_id_64=false max_sq_depth=32768 max_llq_size=2097152"),
    shape("small-limits", 2, "max_qp=5 max_cq=3 max_pd=2 max_ah=2 max_mr=2 max_counters=2 max_sq_sge=1 \
        max_rq_sge=1 max_rdma_sge=0 max_llq_size=12288 max_rq_depth=256 max_cq_depth=1024 inline_size=16 \
        inline_size_ex=48 max_counter_value=255 counter_ops=3"),
    shape("no-capabilities", 1, "rdma_read=false rdma_write=false rnr_retry=false cq_notifications=false \
        cq_sgid=false cq_external_memory=false data_polling_128=false unsolicited_write_recv=false \
        request_id_64=false counters=false port_speed=false dmabuf=false cq_doorbell=false inline_size_ex=0"),
];

/// Returns the shapes that the comparison with the C provider takes in turn.
pub fn all() -> Vec<Shape> {
    [DATA_PATHS.as_slice(), &UNUSUAL].concat()
}

/// Looks a shape up in the whole table.
pub fn named(name: &str) -> Result<Shape> {
    let mut table = all().into_iter().chain(ORDERING).chain(CONFORMANCE);
    table.find(|shape| shape.name == name).with_context(|| format!("no device shape is named {name}"))
}

impl Shape {
    /// Adds this shape's settings to `profile`.
    pub fn applied_to(&self, profile: Profile) -> Profile {
        profile.with(self.keys).with(&format!("sub_cqs={}", self.sub_cqs))
    }

    /// Returns the profile of this device.
    pub fn profile(&self) -> Profile {
        self.applied_to(Profile::default())
    }

    /// Returns a simulator of this device on which the program plays the NIC, with time for a long program.
    pub fn sim(&self, rdma: &RdmaCore, provider: Provider) -> Result<Sim> {
        Ok(Sim::new(rdma, provider).device(&self.profile())?.passive().time_limit(Duration::from_secs(300)))
    }
}
