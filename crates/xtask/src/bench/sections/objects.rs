// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What objects cost, in memory and to create.

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use testbed::Provider;

use super::Section;
use crate::bench::callgrind::Side;
use crate::bench::report::number;
use crate::bench::timing::Effort;
use crate::bench::worker::{Device, Worker};
use crate::bench::{Bench, Finding, Report, Table};

pub const MEMORY: Section = Section {
    name: "memory",
    title: "Bytes per QP at every depth",
    method: "\
Bytes of heap and private mappings, as C / Rust, averaged over 64 QPs. Each QP has first built a session as large as its
send queue, rolled it back, and then built and posted another. Device rings are not counted. Both figures include
`efa-sim`'s own record of the QP, which is the same for either provider.

`both` gives the depth to both queues. `send` and `inline80` (128-byte WQEs) give it to the send queue, and `recv` to the
receive queue. The other queue is then as small as the device allows.",
    measure: memory,
};

pub const CREATION: Section = Section {
    name: "creation",
    title: "Opening the device, creating a CQ and a QP",
    method: "\
`ibv_open_device`, `ibv_create_cq_ex` and `efadv_create_qp_ex`, at the depth after the slash. Times and counts include
libibverbs and `efa-sim`'s stand-in for the kernel. callgrind counts each byte of a `rep stos` as an instruction, so
clearing memory looks dearer than it is.",
    measure: creation,
};

/// A QP whose deep queues have the depth under test, and whose others have the least.
struct Shape {
    name: &'static str,
    id_bits: u32,
    inline_bytes: u32,
    deep_sends: bool,
    deep_receives: bool,
}

#[rustfmt::skip]
const SHAPES: [Shape; 5] = [
    Shape { name: "both/id16", id_bits: 16, inline_bytes: 32, deep_sends: true, deep_receives: true },
    Shape { name: "send/id16", id_bits: 16, inline_bytes: 32, deep_sends: true, deep_receives: false },
    Shape { name: "send/id64", id_bits: 64, inline_bytes: 32, deep_sends: true, deep_receives: false },
    Shape { name: "inline80/id64", id_bits: 64, inline_bytes: 80, deep_sends: true, deep_receives: false },
    Shape { name: "recv/id16", id_bits: 16, inline_bytes: 32, deep_sends: false, deep_receives: true },
];

impl Shape {
    /// The limit in the benchmark's profiles.
    fn greatest_depth(&self) -> u32 {
        match (self.deep_sends, self.inline_bytes) {
            (false, _) => 32768,
            (true, ..=32) => 4096,
            (true, _) => 2048,
        }
    }

    /// Bytes per QP. Each figure has a process of its own, whose heap holds nothing to reuse.
    fn weigh(&self, bench: &Bench, provider: Provider, depth: u32) -> Result<f64> {
        let device = Device { sub_cqs: 1, id_bits: self.id_bits };
        let [sends, receives] = [self.deep_sends, self.deep_receives].map(|deep| if deep { depth } else { 1 });
        let mut worker = Worker::start(bench.verbs_command(provider, device, &[])?)?;
        let answer = worker.ask(&format!("weigh {sends} {receives} {}", self.inline_bytes))?;
        worker.finish()?;
        Ok(answer.figure)
    }
}

fn memory(bench: &Bench) -> Result<Report> {
    let shapes: Vec<&Shape> = SHAPES.iter().filter(|shape| bench.selects(shape.name)).collect();
    let Some(greatest_depth) = shapes.iter().map(|shape| shape.greatest_depth()).max() else {
        return Ok(Report::default());
    };
    let mut table = Table::new(["Depth"].into_iter().chain(shapes.iter().map(|shape| shape.name))).text_columns(0);
    let mut worst = (0.0, String::new());
    let powers = (0..=greatest_depth.ilog2()).step_by(if bench.quick { 3 } else { 1 });
    for depth in powers.map(|power| 1 << power) {
        let mut row = vec![depth.to_string()];
        for shape in &shapes {
            if depth > shape.greatest_depth() {
                row.push(String::new());
                continue;
            }
            let stock = shape.weigh(bench, Provider::Stock, depth)?;
            let ours = shape.weigh(bench, Provider::Ours, depth)?;
            row.push(format!("{stock:.0} / {ours:.0}"));
            if ours / stock > worst.0 {
                worst = (ours / stock, format!("{}, depth {depth}", shape.name));
            }
        }
        table.row(row);
    }
    let (share, place) = worst;
    let figure = format!("{:.1}% of C's ({place})", 100.0 * share);
    Ok(Report::new(table, [Finding::new("Memory per QP, worst case", figure)]))
}

/// Opening a device talks to `efa-sim`'s own process, and takes half as long again when that is on another CPU.
fn on_one_cpu<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (allowed, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    one.set(sched_getcpu());
    sched_setaffinity(None, &one)?;
    let result = work();
    sched_setaffinity(None, &allowed)?;
    result
}

fn creation(bench: &Bench) -> Result<Report> {
    let [device, _] = Device::both_widths(1);
    let (names, jobs) = bench.select_jobs(&[
        ("open_device", device, "create context 0"),
        ("create_cq/256", device, "create cq 256"),
        ("create_cq/16384", device, "create cq 16384"),
        ("create_qp/256", device, "create qp 256"),
        ("create_qp/4096", device, "create qp 4096"),
    ]);
    let effort = Effort { launches: 10, passes: 4, rounds: 16 };
    let timings = on_one_cpu(|| bench.time(&jobs, effort))?;
    let stock_counts = bench.count(&jobs, Side::Provider(Provider::Stock))?;
    let our_counts = bench.count(&jobs, Side::Provider(Provider::Ours))?;

    let mut table = Table::new(["Case", "C, µs", "Rust, µs", "Speed-up", "C, instructions", "Rust, instructions"]);
    for (i, timing) in timings.iter().enumerate() {
        let [stock, ours] = [timing.stock(), timing.ours()].map(|ns| number(ns / 1e3, 1));
        let [stock_count, our_count] = [stock_counts[i], our_counts[i]].map(|count| number(count, 0));
        table.row([names[i].to_owned(), stock, ours, timing.verdict(), stock_count, our_count]);
    }
    let worst = Finding::least_speed_up("Speed-up in opening and creating, worst case", names.iter().zip(&timings));
    Ok(Report::new(table, worst))
}
