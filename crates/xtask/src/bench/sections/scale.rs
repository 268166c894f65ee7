// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How the cost of `efa-sim` grows with the size of a cluster.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tempfile::TempDir;
use testbed::{CProgram, Profile, Provider, Sim, artefacts};

use super::Section;
use crate::bench::report::number;
use crate::bench::worker::Worker;
use crate::bench::{Bench, Report, Table};

pub const SCALE: Section = Section {
    name: "scale",
    title: "How efa-sim scales",
    method: "\
One `efa-sim serve` in /dev/shm, and one process on each host. Set-up is the wall time from starting the server until every NIC has a
context, a PD, a CQ, a region and an AH, and every QP is ready to send. The other figures are the
server's processor time, each on a new cluster. The rows for contexts and sends have one host with one NIC. These figures
say nothing about EFA hardware.",
    measure,
};

const NICS: usize = 32;

/// A running cluster, with a worker on each host.
struct Cluster {
    server: Child,
    workers: Vec<Worker>,
    _folder: TempDir,
}

impl Cluster {
    fn start(bench: &Bench, program: &Path, hosts: usize, nics: usize) -> Result<Self> {
        // On a disk, the time would be the file system's.
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
        let (path, names) =
            (folder.path().to_owned(), (0..hosts).map(|host| format!("host{host}")).collect::<Vec<_>>());
        let mut serve = Command::new(artefacts::efa_sim()?);
        serve.arg("serve").arg(&path).args(["--hosts", &names.join(","), "--devices", &nics.to_string()]);
        serve.arg("--profile").arg(Profile::default().with("max_ah=65535").file()?).stdout(Stdio::piped());
        let mut cluster = Self { server: serve.spawn()?, workers: Vec::new(), _folder: folder };
        let ready = cluster.server.stdout.as_mut().expect("the output is piped").read_exact(&mut [0; 6]);
        ready.context("the cluster did not start")?;
        for name in names {
            let sim = Sim::new(&bench.rdma, Provider::Ours).time_limit(Duration::from_secs(600));
            let mut command = sim.option("--join").option(&path).option("--host").option(name).command(program)?;
            command.arg(cluster.server.id().to_string());
            cluster.workers.push(Worker::start(command)?);
        }
        cluster.ask("devices", nics * hosts)?;
        Ok(cluster)
    }

    /// Shares a request among all the hosts, and returns the server's processor time in seconds.
    fn ask(&mut self, what: &str, count: usize) -> Result<f64> {
        let before = self.workers[0].ask("idle 0")?.figure;
        let request = &format!("{what} {}", count / self.workers.len());
        std::thread::scope(|scope| {
            let asked: Vec<_> = self.workers.iter_mut().map(|worker| scope.spawn(|| worker.ask(request))).collect();
            asked.into_iter().try_for_each(|thread| thread.join().expect("asking does not panic").map(drop))
        })?;
        Ok(self.workers[0].ask("idle 0")?.figure - before)
    }

    /// The same, with only the first host at work.
    fn ask_one(&mut self, what: &str, count: usize) -> Result<f64> {
        let before = self.workers[0].ask("idle 0")?.figure;
        Ok(self.workers[0].ask(&format!("{what} {count}"))?.figure - before)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // The figures have been taken, or an error is already on its way.
        self.workers.drain(..).for_each(|worker| _ = worker.finish());
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

fn program(bench: &Bench) -> Result<PathBuf> {
    CProgram::new("bench-scale").rig().source("crates/xtask/bench/c/scale.c").build(&bench.rdma)
}

fn measure(bench: &Bench) -> Result<Report> {
    if !bench.selects("scale") {
        return Ok(Report::default());
    }
    let (program, shrink) = (program(bench)?, if bench.quick { 8 } else { 1 });
    let start = |hosts, nics| Cluster::start(bench, &program, hosts, nics);
    let (hosts, qps, contexts, ahs) = (16 / shrink, 16_000 / shrink, 2_000 / shrink, 40_000 / shrink);
    let (sends, idle_ms) = (256_000 / shrink, 2_000 / shrink);

    let began = Instant::now();
    let mut large = start(hosts, NICS)?;
    let many_qps = large.ask("qps", qps)?;
    let set_up = began.elapsed().as_secs_f64();
    // The device slows down over the first fraction of a second.
    large.ask_one("idle", idle_ms / 4)?;
    let idle = large.ask_one("idle", idle_ms)? / (idle_ms as f64 / 1e3);
    let sends_among_many = large.ask_one("sends", sends)?;
    drop(large);
    let mut small = start(hosts, NICS)?;
    let few_qps = small.ask("qps", qps / 8)?;
    let sends_among_few = small.ask_one("sends", sends)?;
    drop(small);

    let opening = |count| start(1, 1)?.ask("contexts", count);
    let sending = |count| {
        let mut cluster = start(1, 1)?;
        cluster.ask("ahs", count)?;
        cluster.ask("sends", sends)
    };
    let count = |value: usize| number(value as f64, 0);
    let rows = [
        ("Making QPs".to_owned(), [qps / 8, qps], [few_qps, many_qps]),
        ("Opening contexts".to_owned(), [contexts / 10, contexts], [opening(contexts / 10)?, opening(contexts)?]),
        (format!("{} sends, among idle QPs", count(sends)), [qps / 8, qps], [sends_among_few, sends_among_many]),
        (format!("{} sends, among AHs", count(sends)), [ahs / 40, ahs], [sending(ahs / 40)?, sending(ahs)?]),
    ];
    let mut table = Table::new(["Work", "Few", "Many", "Few, ms", "Many, ms", "Ratio"]);
    for (work, [few, many], [less, more]) in rows {
        table.row([
            work,
            count(few),
            count(many),
            number(less * 1e3, 0),
            number(more * 1e3, 0),
            number(more / less, 1),
        ]);
    }
    let (qps, set_up, idle) = (count(qps), number(set_up, 1), number(idle * 100.0, 1));
    let summary = format!(
        "{hosts} hosts of {NICS} NICs, with {qps} QPs, are set up in {set_up} s, and idle at {idle}% of a core."
    );
    Ok(Report::new(format!("{summary}\n\n{table}"), []))
}
