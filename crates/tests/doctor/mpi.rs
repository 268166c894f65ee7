// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor job` and `inspect` beside Open MPI on four hosts, healthy and with each fault.
//!
//! The tests that are ignored have 16 ranks and efa-doctor's default times. `cargo xtask test-doctor` runs them.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{CProgram, Profile, job};

use crate::cluster::Cluster;
use crate::report::{Report, list, text};

/// The settings with which MPI takes each path to the device.
const DIRECT: &str =
    "FI_EFA_ENABLE_SHM_TRANSFER=0 OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi OMPI_MCA_mtl_ofi_provider_include=efa";
const VERBS: &str = "FI_EFA_ENABLE_SHM_TRANSFER=0 OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi OMPI_MCA_mtl_ofi_provider_include=efa \
    FI_EFA_USE_DATA_PATH_DIRECT=0";
const UCX: &str = "UCX_TLS=srd,self OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any";

#[derive(Clone, Copy, Debug)]
enum Fault {
    StoppedPolling,
    Killed,
    NicHangs,
    Partition,
}

/// A running job of `steps.c`.
struct Mpi {
    cluster: Cluster,
    per_host: usize,
    /// The options of efa-doctor.
    options: &'static str,
}

impl Mpi {
    fn run(path: &str, per_host: usize, test: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        // The ranks spin, so several jobs at once only make each one slower.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        job::with(job::conda_stack(), |rdma| {
            let program =
                CProgram::new("mpi-steps").source("crates/tests/doctor/c/steps.c").mpi(&rdma.prefix).build(rdma)?;
            // A send that timed out would end the job, and there would be no hang to explain.
            let mut cluster =
                Cluster::start(rdma, |sim| sim.device(&Profile::default().with("response_timeout_us=4000000000")))?;
            let ranks = ["a", "b", "c", "d"]
                .map(|host| format!(r#"-n {per_host} sh -c "$ON_HOST" sh {host} '{}'"#, program.display()));
            cluster.run(&format!(
                "{path} nice -n 19 '{}' --allow-run-as-root --oversubscribe --runtime-options recoverable \
                 --mca btl self --mca osc ^ucx {} >log 2>&1 &",
                rdma.program("mpirun").display(),
                ranks.join(" : ")
            ))?;
            cluster.run(&format!("await $(seq -f pid-%g 0 {})", 4 * per_host - 1))?;
            let report = Report::of(
                &cluster.output(r#"on a "$DOCTOR" inspect --json --interval=0.01 --timeout=60 $(cat pid-0)"#)?,
            )?;
            assert!(
                list(&report.json["qps"]).iter().all(|qp| qp["send"]["direct"] == (path == DIRECT)),
                "{:#}",
                report.json
            );
            cluster.assert_on_our_provider()?;
            test(&mut Self { cluster, per_host, options: if per_host == 1 { "--timeout=3" } else { "" } })
        })
    }

    /// Looks so many times at the job while it is busy, and as often while it computes between steps.
    fn is_healthy(&mut self, looks: usize) -> Result<()> {
        for command in ["true", "touch compute"] {
            self.cluster.run(command)?;
            for _ in 0..looks {
                let report = self.cluster.job("")?;
                report.assert_healthy();
                let working = list(&report.json["processes"]).iter().filter(|process| process["state"] == "working");
                assert_eq!(working.count(), 4 * self.per_host, "{:#}", report.json);
            }
        }
        self.inspect(0, "")?.assert_healthy();
        println!("No finding in {} looks", 2 * looks);
        self.cluster.run("rm compute").map(drop)
    }

    fn inspect(&mut self, rank: usize, options: &str) -> Result<Report> {
        let host = ["a", "b", "c", "d"][rank / self.per_host];
        Report::of(&self.cluster.output(&format!(r#"on {host} "$DOCTOR" inspect --json {options} $(cat pid-{rank})"#))?)
    }

    /// Causes a fault, and checks that the doctor gives it as the cause.
    fn is_diagnosed(&mut self, fault: Fault) -> Result<()> {
        if matches!(fault, Fault::Killed) {
            // Open MPI ends each rank whose send to a dead one fails, so no send may be still to come.
            self.is_diagnosed(Fault::StoppedPolling)?;
        }
        // The last rank of the host `b`.
        let rank = 2 * self.per_host - 1;
        let pid: i64 = self.cluster.run(&format!("cat pid-{rank}"))?.trim().parse()?;
        let (command, id, summary, expected) = match fault {
            Fault::StoppedPolling => (
                format!("mkfifo pause-{rank}; await paused"),
                "cq-not-polled",
                format!("rank {rank} (process {pid} on b) has stopped polling, which holds up rank"),
                json!(["b", "rdmap79s0", pid, rank]),
            ),
            Fault::Killed => (
                format!("kill -KILL {pid}"),
                "rank-gone",
                format!("rank {rank} is gone from b"),
                json!(["b", null, null, rank]),
            ),
            Fault::NicHangs => (
                r#""$SIM" ctl fault firmware-hang --on c"#.to_owned(),
                "firmware-silent",
                "on c, NIC rdmap79s0 has stopped".to_owned(),
                json!(["c", "rdmap79s0", null, null]),
            ),
            Fault::Partition => (
                r#""$SIM" ctl partition b d"#.to_owned(),
                "peer-unreachable",
                "b cannot reach d".to_owned(),
                json!(["b", null, null, null]),
            ),
        };
        self.cluster.run(&command)?;
        // The step that was under way may still move a little.
        self.cluster.job("--interval=0.5 --timeout=0.5")?;
        let report = self.cluster.job(self.options)?;
        let cause = report.findings().first().copied().unwrap_or(&Value::Null);
        assert!(cause["id"] == id && text(&cause["summary"]).starts_with(&summary), "{fault:?}: {:#}", report.json);
        assert_eq!(json!([cause["host"], cause["device"], cause["pid"], cause["rank"]]), expected);
        assert_eq!(cause["severity"], "problem");
        println!("{fault:?}: {}", cause["summary"]);

        // A rank that only waits shows no cause, and must not pass for healthy.
        assert_ne!(self.inspect(0, "--interval=0.3 --timeout=0.5")?.json["healthy"], true, "{fault:?}");
        Ok(())
    }

    /// Has one rank compute for longer than the timeout, which a healthy job may do.
    fn suspects_a_rank_that_computes(&mut self) -> Result<()> {
        self.cluster.run("touch pause-0; await paused")?;
        self.cluster.job("--interval=0.5 --timeout=0.5")?;
        let report = self.cluster.job(self.options)?;
        report.assert_cannot_tell("may wait for rank", "--timeout");
        report.assert_has("cq-not-polled", "on a) computes and does not poll, which holds up rank", "py-spy");
        assert_eq!(report.findings()[0]["rank"], 0, "{:#}", report.json);
        println!("A long computation: {}", report.findings()[0]["summary"]);
        self.cluster.run("rm pause-0 paused").map(drop)
    }

    /// Goes through the two faults that can be undone, and checks that the job is healthy after each.
    fn recovers(&mut self) -> Result<()> {
        for (fault, cure) in [
            (Fault::StoppedPolling, "mv pause-* fifo; rm paused; true <>fifo"),
            (Fault::Partition, r#""$SIM" ctl heal"#),
        ] {
            self.is_diagnosed(fault)?;
            self.cluster.run(cure)?;
            self.cluster.job("")?.assert_healthy();
        }
        Ok(())
    }
}

#[test]
fn four_ranks_on_libfabric_s_direct_path() -> Result<()> {
    Mpi::run(DIRECT, 1, |mpi| {
        mpi.is_healthy(1)?;
        mpi.recovers()?;
        mpi.is_diagnosed(Fault::NicHangs)
    })
}

#[test]
fn four_ranks_on_ucx() -> Result<()> {
    Mpi::run(UCX, 1, |mpi| mpi.is_diagnosed(Fault::Killed))
}

fn sixteen_ranks(path: &str) -> Result<()> {
    Mpi::run(path, 4, |mpi| {
        mpi.is_healthy(10)?;
        mpi.suspects_a_rank_that_computes()?;
        mpi.recovers()?;
        mpi.is_diagnosed(Fault::Killed)
    })?;
    Mpi::run(path, 4, |mpi| mpi.is_diagnosed(Fault::NicHangs))
}

#[test]
#[ignore = "takes minutes"]
fn sixteen_ranks_on_libfabric_s_direct_path() -> Result<()> {
    sixteen_ranks(DIRECT)
}

#[test]
#[ignore = "takes minutes"]
fn sixteen_ranks_on_libfabric_s_verbs_path() -> Result<()> {
    sixteen_ranks(VERBS)
}

#[test]
#[ignore = "takes minutes"]
fn sixteen_ranks_on_ucx() -> Result<()> {
    sixteen_ranks(UCX)
}
