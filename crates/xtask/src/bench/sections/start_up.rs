// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How long `efa-sim` takes to start a cluster and to end it.

use std::time::Instant;

use anyhow::{Result, ensure};
use testbed::{CommandExt, Provider, Sim, artefacts, job};

use crate::bench::report::number;
use crate::bench::section::Section;
use crate::bench::statistics::median;
use crate::bench::{Bench, Report, Table};

pub const START_UP: Section = Section { name: "start-up", title: "The time to start two hosts", measure: start_up };

/// Each cluster's name, its option, and the NICs of one host.
const CLUSTERS: [(&str, &str, usize); 2] =
    [("Two plain hosts", "--devices=1", 1), ("Two p5.48xlarge", "--instance=p5.48xlarge", 32)];

fn start_up(bench: &Bench) -> Result<Report> {
    if !bench.selects("start-up") {
        return Ok(Report::default());
    }
    job::ensure_isolation()?;
    let mut table = Table::new(["Cluster", "Seconds"]);
    for (name, option, nics) in CLUSTERS {
        let time_one = |_| {
            let mut command =
                Sim::new(&bench.rdma, Provider::Ours).option("--hosts=a,b").option(option).command("sh")?;
            command.args(["-c", r#""$1" && "$0" ssh b '"$LIST"'"#]).arg(artefacts::efa_sim()?);
            let list = bench.rdma.program("ibv_devices");
            let start = Instant::now();
            let output = command.arg(&list).env("LIST", list).env("SHELL", "/bin/sh").stdout_text()?;
            ensure!(output.matches("rdmap").count() == 2 * nics, "unexpected output: {output}");
            Ok(start.elapsed().as_secs_f64())
        };
        let times = (0..if bench.quick { 1 } else { 5 }).map(time_one).collect::<Result<Vec<_>>>()?;
        table.row([name, &number(median(times), 2)]);
    }
    Ok(Report::new(table, []))
}
