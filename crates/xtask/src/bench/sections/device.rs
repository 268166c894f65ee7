//! The speed of `efa-sim` itself.

use anyhow::{Result, ensure};
use testbed::{CProgram, CommandExt, Provider, Sim};

use crate::bench::report::{Table, Target, number};
use crate::bench::{Bench, Report};

enum Goal {
    AtLeast(f64),
    Under(f64),
}

/// In the order in which the program prints them: a name, its decimals, its goal.
const FIGURES: [(&str, usize, Goal); 5] = [
    ("RDMA write of 1 MiB, GB/s", 1, Goal::AtLeast(1.0)),
    ("RDMA read of 1 MiB, GB/s", 1, Goal::AtLeast(1.0)),
    ("64-byte messages a second", 0, Goal::AtLeast(200_000.0)),
    ("Polling round trip, µs", 0, Goal::Under(300.0)),
    ("Idle, % of a core", 1, Goal::Under(5.0)),
];

pub fn speed(bench: &Bench) -> Result<Report> {
    if !bench.selects("device") {
        return Ok(Report::default());
    }
    let program = CProgram::new("bench-device").harness().source("crates/xtask/bench/c/device.c").build(&bench.rdma)?;
    let seconds_each = if bench.quick { "0.1" } else { "2" };
    let output = Sim::new(&bench.rdma, Provider::Ours).command(program)?.arg(seconds_each).stdout_text()?;
    let values = output.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    ensure!(values.len() == FIGURES.len(), "unexpected output: {output}");

    let (mut table, mut targets) = (Table::new(["Measure", "Result"]), Vec::new());
    for ((name, decimals, goal), value) in FIGURES.into_iter().zip(values) {
        let (goal, met) = match goal {
            Goal::AtLeast(least) => (format!("≥ {least}"), value >= least),
            Goal::Under(limit) => (format!("< {limit}"), value < limit),
        };
        let figure = number(value, decimals);
        table.row([name, &figure]);
        targets.push(Target::new(format!("efa-sim: {name}"), figure, goal, met));
    }
    Ok(Report::new(table, targets))
}
