// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How long `efa-doctor` takes over many simulated hosts, and how much it prints.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use testbed::{CProgram, CommandExt, Provider, Sim, artefacts};

use crate::bench::report::number;
use crate::bench::section::Section;
use crate::bench::{Bench, Report, Table};

pub const DOCTOR: Section = Section { name: "doctor", title: "efa-doctor on 64 hosts", measure };

/// Starts a rank on each host, and leaves each run's report in a file. It prints when each run starts and ends.
const SCRIPT: &str = r#"
    on() { "$SIM" run --join "$EFA_SIM_FOLDER" --host "$@"; }
    run() {
        date +%s.%N
        "$DOCTOR" $2 --hosts $HOSTS $OPTIONS -- "$SIM" run --join "$EFA_SIM_FOLDER" --host {} -- >$1 2>/dev/null
        date +%s.%N
    }
    names=$(echo $HOSTS | tr , ' ')
    for host in $names; do on $host -- env RANK=${host#h} WORLD_SIZE=$SIZE "$PROGRAM" rank::run >$host 2>&1 & done
    for host in $names; do until [ -s $host ]; do sleep 0.1; done; done
    run 0 job; run 1 peer
    "$SIM" ctl fault firmware-hang --on h5; "$SIM" ctl partition h2 h7
    run 2 job; run 3 peer"#;

/// Each run of the script, and what its report must say.
const RUNS: [(&str, &[&str]); 4] = [
    ("job, healthy", &["No problems found."]),
    ("peer, healthy", &["No problems found."]),
    ("job, a hung NIC and a cut", &["on h5, NIC rdmap79s0 has stopped", "h2 cannot reach h7", "2 problems found."]),
    ("peer, a hung NIC and a cut", &["host h5 cannot use NIC rdmap79s0", "h2 cannot reach h7", "2 problems found."]),
];

fn measure(bench: &Bench) -> Result<Report> {
    if !bench.selects("doctor") {
        return Ok(Report::default());
    }
    let (size, options) = if bench.quick { (8, "--timeout=3") } else { (64, "") };
    let hosts = (0..size).map(|index| format!("h{index}")).collect::<Vec<_>>().join(",");
    let program = CProgram::new("bench-rank").rig().cases().source("crates/xtask/bench/c/rank.c").build(&bench.rdma)?;
    let sim = Sim::new(&bench.rdma, Provider::Ours).option(format!("--hosts=head,{hosts}"));
    let (mut command, folder) = (sim.time_limit(Duration::from_secs(600)).command("sh")?, tempfile::tempdir()?);
    command.args(["-c", SCRIPT]).current_dir(folder.path()).env("LD_LIBRARY_PATH", &bench.rdma.lib_dir);
    command.envs([("HOSTS", hosts), ("SIZE", size.to_string()), ("OPTIONS", options.to_owned())]);
    command.envs([("SIM", artefacts::efa_sim()?), ("DOCTOR", artefacts::efa_doctor()?), ("PROGRAM", program)]);
    let times = command.stdout_text()?.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;

    let mut table = Table::new([format!("{size} hosts"), "Seconds".to_owned(), "Lines".to_owned()]);
    for (index, (name, expected)) in RUNS.into_iter().enumerate() {
        let report = fs::read_to_string(folder.path().join(index.to_string()))?;
        ensure!(expected.iter().all(|phrase| report.contains(phrase)), "{name} reported:\n{report}");
        let span = times.get(2 * index..2 * index + 2).context("a time is missing")?;
        table.row([name, &number(span[1] - span[0], 1), &report.lines().count().to_string()]);
    }
    Ok(Report::new(table, []))
}
