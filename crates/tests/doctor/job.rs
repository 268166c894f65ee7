// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor job`, on ranks that are cases of `job.c` with a launcher's variables.

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{RdmaCore, job};

use crate::cases::program;
use crate::cluster::Cluster;
use crate::report::{Report, assert_reads, list};

const BRIEFLY: &str = "--interval=0.3 --timeout=1";

/// Runs `test` beside a job that has a rank on each of `a` to `d`, in these cases.
fn beside(cases: [&str; 4], test: impl FnOnce(&mut Cluster) -> Result<()>) -> Result<()> {
    job::with(RdmaCore::latest(), |rdma| {
        let mut cluster = Cluster::start(rdma, Ok)?;
        let program = program(rdma)?;
        for (rank, (host, case)) in ["a", "b", "c", "d"].into_iter().zip(cases).enumerate() {
            let rank = format!("RANK={rank} WORLD_SIZE=4 EFA_TEST_command='echo $JOB >pid-{rank}; sleep 600'");
            cluster.run(&format!("on {host} env {rank} '{}' job::{case} >>log 2>&1 &", program.display()))?;
        }
        cluster.run("await pid-0 pid-1 pid-2 pid-3")?;
        test(&mut cluster)
    })
}

fn states(report: &Report) -> Vec<Value> {
    list(&report.json["processes"])
        .iter()
        .map(|process| json!([process["rank"], process["host"], process["state"]]))
        .collect()
}

#[test]
fn a_working_job_is_healthy_only_if_all_of_it_is_seen() -> Result<()> {
    beside(["busy", "busy", "forked", "busy"], |cluster| {
        let report = cluster.job("")?;
        report.assert_healthy();
        let expected = ["a", "b", "c", "d"].into_iter().zip(0..).map(|(host, rank)| json!([rank, host, "working"]));
        assert_eq!((states(&report), &report.json["links_tested"]), (expected.collect(), &json!(0)));
        assert_reads(&String::from_utf8(cluster.job_output("")?.stdout)?, &["working ranks 0-3, on a, b, c, d"]);

        let report = Report::of(&cluster.output(r#"on b "$DOCTOR" job --json"#)?)?;
        report.assert_cannot_tell("ranks 0, 2-3 of 4 are not among", "--hosts");
        assert_eq!(states(&report), [json!([1, "b", "working"])]);
        Report::of(&cluster.output(r#""$DOCTOR" job --json"#)?)?
            .assert_cannot_tell("no process", "fallen back to sockets");
        cluster.job("--device=mlx5_0")?.assert_cannot_tell("a device that --device names", "");
        Ok(())
    })
}

#[test]
fn a_host_that_does_not_answer_holds_up_no_other_and_nothing_is_left() -> Result<()> {
    beside(["busy"; 4], |cluster| {
        let count =
            "cat /proc/[0-9]*/cmdline | tr '\\0' ' ' | grep -o -e 'efa-docto[r] agent' -e 'slee[p] 600' | wc -l";
        let before = cluster.run(count)?;
        let report = cluster.job("--hosts=silent --timeout=5")?;
        assert_eq!(report.assert_finds("agent-lost", "host silent gives no answer", "connection")["host"], "silent");
        assert_eq!((states(&report).len(), cluster.run(count)?), (4, before));
        Ok(())
    })
}

#[test]
fn a_job_that_stands_still_for_no_visible_reason_is_not_healthy() -> Result<()> {
    beside(["idle"; 4], |cluster| {
        let report = cluster.job(BRIEFLY)?;
        report.assert_cannot_tell("in ranks 0-3. None is seen to poll", "--timeout");
        assert_eq!([&report.json["links_tested"], &report.json["links_failed"]], [6, 0]);

        let pid: i64 = cluster.run("kill -STOP $(cat pid-2); cat pid-2")?.trim().parse()?;
        let report = cluster.job(BRIEFLY)?;
        let cause = report.assert_finds("process-stopped", "rank 2 (process", "kill -CONT");
        assert_eq!(json!([cause["host"], cause["pid"], cause["rank"]]), json!(["c", pid, 2]));
        assert_eq!(states(&report)[1..3], [json!([1, "b", "waiting"]), json!([2, "c", "stuck"])]);
        cluster.assert_on_our_provider()
    })
}

#[test]
fn a_rank_that_does_not_poll_is_not_blamed_while_nobody_waits() -> Result<()> {
    beside(["idle", "unpolled", "idle", "idle"], |cluster| {
        let report = cluster.job(BRIEFLY)?;
        report.assert_cannot_tell("may be a long computation", "--timeout");
        report.assert_has("cq-not-polled", "rank 1 (process", "py-spy");
        Ok(())
    })
}

#[test]
fn a_rank_that_is_at_work_while_another_waits_is_only_a_suspect() -> Result<()> {
    beside(["missing_receive", "computing", "saving", "idle"], |cluster| {
        let report = cluster.job(BRIEFLY)?;
        report.assert_cannot_tell("nothing has moved", "--timeout");
        report.assert_has("cq-not-polled", "on b) computes and does not poll, which holds up rank 0:", "py-spy");
        report.assert_has("cq-not-polled", "The same holds for rank 2", "");
        assert_eq!(report.findings()[0]["rank"], 1);
        Ok(())
    })
}

#[test]
fn a_wait_that_the_time_limit_leaves_unjudged_is_not_healthy() -> Result<()> {
    beside(["partly_stuck", "idle", "idle", "idle"], |cluster| {
        let report = Report::of(&cluster.output(r#"on a "$DOCTOR" job --json --timeout=600 --time-limit=16"#)?)?;
        assert_eq!(states(&report), [json!([0, "a", "cannot-tell"])]);
        assert!(report.json["findings"].to_string().contains("Raise --time-limit"), "{:#}", report.json);
        Ok(())
    })
}

#[test]
fn ranks_that_are_gone() -> Result<()> {
    beside(["idle"; 4], |cluster| {
        cluster.run("kill -KILL $(cat pid-3)")?;
        cluster.job(BRIEFLY)?.assert_finds("rank-gone", "rank 3 is gone from d", "dmesg");
        let on_one_device = cluster.job(&format!("{BRIEFLY} --device=rdmap79s0"))?;
        on_one_device.assert_cannot_tell("rank 3 of 4 is not among", "no --device");

        cluster.run(r#"for host in a b c; do "$SIM" ctl partition $host d; done"#)?;
        let report = cluster.job(BRIEFLY)?;
        assert_eq!(report.problem_ids(), ["peer-unreachable", "rank-gone"]);
        report.assert_has("peer-unreachable", "d cannot reach any other host", "security group");

        cluster.run(r#""$SIM" ctl heal; kill -KILL $(cat pid-1 pid-2)"#)?;
        cluster.job(BRIEFLY)?.assert_cannot_tell("ranks 1-3 of 4 are not among", "or have ended");
        Ok(())
    })
}
