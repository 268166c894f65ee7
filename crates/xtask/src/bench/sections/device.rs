// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The speed of `efa-sim` itself.

use anyhow::{Result, ensure};
use testbed::{CProgram, CommandExt, Provider, Sim};

use crate::bench::report::number;
use crate::bench::section::Section;
use crate::bench::{Bench, Report, Table};

pub const DEVICE: Section = Section { name: "device", title: "The speed of efa-sim itself", measure: speed };

/// The name and the decimals of each figure, in the order in which the program prints them.
const FIGURES: [(&str, usize); 5] = [
    ("RDMA write of 1 MiB, GB/s", 1),
    ("RDMA read of 1 MiB, GB/s", 1),
    ("64-byte messages a second", 0),
    ("Polling round trip, µs", 0),
    ("Idle, % of a core", 1),
];

fn speed(bench: &Bench) -> Result<Report> {
    if !bench.selects("device") {
        return Ok(Report::default());
    }
    let program = CProgram::new("bench-device").harness().source("crates/xtask/bench/c/device.c").build(&bench.rdma)?;
    let seconds_each = if bench.quick { "0.1" } else { "2" };
    let measure = |sim: Sim| -> Result<Vec<f64>> {
        let output = sim.option("--strict").command(&program)?.arg(seconds_each).stdout_text()?;
        let values = output.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        ensure!(values.len() == FIGURES.len(), "unexpected output: {output}");
        Ok(values)
    };
    let sim = Sim::new(&bench.rdma, Provider::Ours);
    let (shuffled, ordered) = (measure(sim.clone())?, measure(sim.option("--reorder=0"))?);

    let mut table = Table::new(["Measure", "Default", "`--reorder=0`", "Ratio"]);
    for (((name, decimals), shuffled), ordered) in FIGURES.into_iter().zip(shuffled).zip(ordered) {
        table.row([name, &number(shuffled, decimals), &number(ordered, decimals), &number(shuffled / ordered, 2)]);
    }
    Ok(Report::new(table, []))
}
