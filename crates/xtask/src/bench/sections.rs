//! The parts of the benchmark.

mod datapath;
mod device;
mod libfabric;
mod objects;
mod sharing;

use anyhow::Result;

use crate::bench::{Bench, Report};

/// A section's name, its line in `--help`, and its work.
pub struct Section(pub &'static str, pub &'static str, pub fn(&Bench) -> Result<Report>);

/// In the order in which they run. Each has a block of its name in `docs/performance.md`.
#[rustfmt::skip]
pub const SECTIONS: &[Section] = &[
    Section("time", "Nanoseconds per operation in the 76 cases", datapath::time),
    Section("instructions", "Instructions per operation in the 76 cases", datapath::instructions),
    Section("profile", "This provider's instructions, by function", datapath::profile),
    Section("lone", "Polls that find a single completion", datapath::lone),
    Section("sub-cqs", "Polling on a device with two sub-CQs", sharing::sub_cqs),
    Section("threads", "One thread posts while another polls the same QP", sharing::threads),
    Section("scaling", "Cost per completion from 1 to 256 QPs on a CQ", sharing::scaling),
    Section("memory", "Bytes per QP at every depth", objects::memory),
    Section("creation", "Opening the device, creating a CQ and a QP", objects::creation),
    Section("libfabric", "Instructions per libfabric message, end to end", libfabric::instructions),
    Section("device", "The speed of efa-sim itself", device::speed),
];
