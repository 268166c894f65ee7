//! The kinds of device that the programs run on.

use std::path::PathBuf;
use std::{fs, process, thread};

use anyhow::Result;
use testbed::{Provider, RdmaCore, Sim, artefacts};

/// A device, as its differences from `efa-sim`'s `full` profile.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub name: &'static str,
    pub sub_cqs: u32,
    /// Profile keys, separated by spaces.
    keys: &'static str,
}

const fn shape(name: &'static str, sub_cqs: u32, keys: &'static str) -> Shape {
    Shape { name, sub_cqs, keys }
}

/// The provider has a data path for each of these four.
pub const DATA_PATHS: [Shape; 4] = [
    shape("full", 1, ""),
    shape("short-ids", 1, "request_id_64=false"),
    shape("sub-cqs", 3, ""),
    shape("short-ids-sub-cqs", 2, "request_id_64=false"),
];

/// The same, with a batch limit that a short list crosses.
#[rustfmt::skip]
pub const ORDERING: [Shape; 4] = [
    shape("ordering", 1, "max_tx_batch=8"),
    shape("ordering-short-ids", 1, "max_tx_batch=8 request_id_64=false"),
    shape("ordering-sub-cqs", 2, "max_tx_batch=8"),
    shape("ordering-short-ids-sub-cqs", 2, "max_tx_batch=8 request_id_64=false"),
];

#[rustfmt::skip]
const OTHERS: [Shape; 9] = [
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

pub fn all() -> Vec<Shape> {
    [DATA_PATHS.as_slice(), &OTHERS].concat()
}

impl Shape {
    /// A simulator of this device, on which the program plays the NIC.
    pub fn sim(&self, rdma: &RdmaCore, provider: Provider) -> Result<Sim> {
        Ok(Sim::new(rdma, provider).profile(self.write_profile()?).passive().time_limit(crate::TIME_LIMIT))
    }

    fn write_profile(&self) -> Result<PathBuf> {
        let dir = artefacts::target_dir().join("shapes");
        fs::create_dir_all(&dir)?;
        let keys = self.keys.replace(' ', "\n");
        let text = format!("version=1\nsub_cqs={}\n{keys}\n", self.sub_cqs);
        // Another run may be reading the file.
        let partial = dir.join(format!("{}.{:?}", process::id(), thread::current().id()));
        let path = dir.join(format!("{}.toml", self.name));
        fs::write(&partial, text)?;
        fs::rename(partial, &path)?;
        Ok(path)
    }
}
