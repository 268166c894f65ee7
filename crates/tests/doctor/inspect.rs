// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor inspect`, on the jobs of `job.c` and on real programs.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};
use testbed::job::{self, Job};
use testbed::{Profile, Provider, artefacts, debian, describe, root, time_limited};

use crate::cases::{INSPECT, Jobs};
use crate::host::give_up;
use crate::report::{Report, assert_reads, assert_refused, list, text};

/// The counts of a work queue: posted, outstanding, and in the device.
fn counts(queue: &Value) -> Value {
    json!([queue["posted"], queue["outstanding"], queue["in_device"]])
}

#[test]
fn an_idle_job_on_each_kind_of_device() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        for profile in ["--profile=full", "--profile=efa1", "--profile=efa0"] {
            let report = jobs.with(profile).inspect("idle")?;
            report.assert_healthy();
            let ([qp], [cq]) = (list(&report.json["qps"]), list(&report.json["cqs"])) else {
                panic!("{:#}", report.json)
            };
            assert_eq!([&qp["device"], &qp["transport"], &qp["state"]], ["rdmap79s0", "srd", "RTS"]);
            assert_eq!([counts(&qp["send"]), counts(&qp["receive"])], [json!([50, 0, 0]), json!([55, 5, 5])]);
            assert_eq!([&qp["receive"]["depth"], &qp["receive"]["cq"]], [16, 0]);
            assert_eq!([&cq["depth"], &cq["polled"], &cq["unpolled"]], [32, 100, 0]);
            let receive = list(&cq["recent"]).iter().rfind(|found| found["queue"] == "receive").expect("a receive");
            assert_eq!(json!([receive["vendor_err"], receive["length"], receive["polled"]]), json!([0, 8, true]));
            assert_eq!([&receive["qp"], &receive["source_qp"]], [&qp["number"]; 2]);
            assert_eq!([&report.json["moving"], &report.json["partial"]], [false; 2]);
            assert_eq!(report.json["state"], "waiting");
        }
        assert_reads(
            &jobs.text("idle")?,
            &["libefa libefa-rs 0.", "no message came for 5 posted receives", "SRD RTS", "5 of 16"],
        );
        Ok(())
    })
}

#[test]
fn a_busy_job_is_healthy() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let report = Report::of(&jobs.run("busy", r#""$EFA_TEST_doctor" inspect --json $JOB"#)?)?;
        report.assert_healthy();
        assert_eq!((&report.json["moving"], text(&report.json["state"])), (&true.into(), "working"));
        assert!(report.json["devices"][0]["hw_counters_rise"]["send_wrs"].as_u64() > Some(0), "{:#}", report.json);
        Ok(())
    })
}

#[test]
fn a_missing_receive() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let report = jobs.inspect("missing_receive")?;
        let [sender, receiver] = list(&report.json["qps"]) else { panic!("{:#}", report.json) };
        assert_eq!([counts(&sender["send"]), counts(&receiver["receive"])], [json!([4, 3, 3]), json!([1, 0, 0])]);
        assert_eq!(report.problem_ids(), ["sends-stuck", "no-receives"]);
        report.assert_has("sends-stuck", &format!("QP {} (3 requests)", sender["number"]), "no receive posted");
        report.assert_has("no-receives", &format!("posted on QP {}", receiver["number"]), "post receives");
        Ok(())
    })
}

#[test]
fn datagrams_that_are_dropped() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let report = Report::of(&jobs.run("dropping", r#""$EFA_TEST_doctor" inspect --json $JOB"#)?)?;
        report.assert_has("no-receives", "on QP 0, and the NIC counted rx_drops", "post receives");
        assert_eq!(report.problem_ids(), ["no-receives"]);

        let examine = format!(r#"LD_LIBRARY_PATH='{}' "$EFA_TEST_doctor" --json"#, jobs.rdma.lib_dir.display());
        let report = Report::of(&jobs.run("dropping", &examine)?)?;
        assert_eq!(report.assert_warns("packets-dropped", "loaded (rx_drops ", "inspect")["device"], "rdmap79s0");
        Ok(())
    })
}

#[test]
fn a_cq_that_nobody_polls() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let report = jobs.inspect("unpolled")?;
        report.assert_finds("cq-not-polled", "CQ 0 (6 completions waiting)", "even when counters are used");
        let qp = &report.json["qps"][0];
        assert_eq!([counts(&qp["send"]), counts(&qp["receive"])], [json!([3, 3, 0]), json!([8, 8, 5])]);
        let polled: Vec<_> = list(&report.json["cqs"][0]["recent"]).iter().map(|found| &found["polled"]).collect();
        assert_eq!(polled, [false; 6]);
        assert_eq!([&report.json["counters"][0]["completions"], &report.json["counters"][0]["errors"]], [6, 0]);
        Ok(())
    })
}

#[test]
fn a_failed_send_on_either_provider() -> Result<()> {
    Provider::BOTH.into_iter().try_for_each(|provider| {
        Jobs::on(provider, |jobs| {
            for (jobs, status, id, fix) in [
                (jobs.with("--seed=0"), 10, "peer-no-receives", "Post receives"),
                (jobs.with("--fault=status:code=15"), 15, "peer-silent", "security group"),
                (jobs.with("--fault=status:code=14"), 14, "completion-failed", "address handle"),
            ] {
                let report = jobs.inspect("failed_send")?;
                report.assert_has(id, &format!("the latest completion on QP 0 has status {status} ("), fix);
                assert_eq!(report.problem_ids(), [id]);
                assert_eq!(report.json["cqs"][0]["recent"][0]["vendor_err"], status);
            }
            let report = jobs.with("--fault=status:code=13,nth=1").inspect("recovered")?;
            report.assert_has("peer-silent", "an earlier completion", "peer's process");
            assert!(report.problem_ids().is_empty());
            Ok(())
        })
    })
}

#[test]
fn a_peer_that_is_cut_off() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let command = r#""$EFA_TEST_doctor" inspect --json --timeout=1 --device=rdmap79s0 $JOB"#;
        let report = Report::of(&jobs.with("--devices=2").run("cut_off", command)?)?;
        report.assert_has("peer-silent", "the peer does not answer", "security group");
        report.assert_has("peer-timeouts", "unresponsive_remote_events", "security group");
        assert_eq!([list(&report.json["devices"]).len(), list(&report.json["qps"]).len()], [1, 1]);
        Ok(())
    })
}

#[test]
fn a_peer_that_is_cut_off_before_any_send_has_failed() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        // The NIC retransmits several times before it gives up, and the watch ends at the first that it sees.
        let profile = Profile::default().with("response_timeout_us=16000000");
        let jobs = Jobs { sim: jobs.sim.device(&profile)?.option("--devices=2"), ..jobs };
        let output = jobs.run("cut_off", &format!("{INSPECT} --watch --json | grep -m1 peer-silent"))?;
        let report = Report::parse(&output.stdout)?;
        report.assert_has("peer-silent", "sends wait on QP 0 (1 request)", "If it has never answered");
        Ok(())
    })
}

#[test]
fn qps_that_were_reset_failed_or_destroyed() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let report = jobs.with("--devices=2").inspect("states")?;
        let [reset, failed] = list(&report.json["qps"]) else { panic!("{:#}", report.json) };
        assert_eq!(counts(&reset["receive"]), json!([2, 2, 2]));
        assert_eq!([&failed["device"], &failed["transport"], &failed["state"]], ["rdmap80s0", "ud", "ERR"]);
        assert_eq!(report.assert_warns("qp-in-error", "error state", "RESET")["device"], "rdmap80s0");
        Ok(())
    })
}

#[test]
fn the_stock_provider_shows_its_rings() -> Result<()> {
    Jobs::on(Provider::Stock, |jobs| {
        for profile in ["--profile=efa1", "--profile=efa0"] {
            let report = jobs.with(profile).inspect("idle")?;
            report.assert_cannot_tell("does not describe its objects", "libefa-run COMMAND");
            assert_eq!(json!([report.json["qps"], report.json["devices"][0]["described"]]), json!([[], false]));
            let [cq] = list(&report.json["cqs"]) else { panic!("{:#}", report.json) };
            assert_eq!(cq["unpolled"], Value::Null);
            assert!(list(&cq["recent"]).len() >= 16 && list(&cq["recent"]).iter().all(|found| found["status"] == "OK"));
            let libefa =
                list(&report.json["libraries"]).iter().find(|found| found["kind"] == "libefa").expect("libefa");
            assert_eq!(
                json!([libefa["path"], libefa["implementation"]]),
                json!([jobs.rdma.stock_provider()?, "rdma-core"])
            );
        }
        assert_reads(&jobs.text("idle")?, &["8 bytes from QP", "Cannot tell whether all is well."]);
        Ok(())
    })
}

#[test]
fn libfabric_on_and_off_its_direct_path() -> Result<()> {
    job::with(debian::ensure(&["libfabric-bin"]).and_then(|()| job::conda_stack()), |rdma| {
        for direct in [true, false] {
            let job = Job::new(root().join("crates/tests/doctor/stopped_peer.sh"), "").arg(artefacts::efa_doctor()?);
            let job = job.env("LD_LIBRARY_PATH", &rdma.lib_dir).env("FI_EFA_ENABLE_SHM_TRANSFER", "0");
            let text =
                job.env("FI_EFA_USE_DATA_PATH_DIRECT", u8::from(direct).to_string()).run(rdma, Provider::Ours)?.text;
            let report: Value = serde_json::Deserializer::from_str(&text).into_iter().next().expect("a report")?;

            let [qp] = list(&report["qps"]) else { panic!("{report:#}") };
            assert_eq!([&qp["send"]["direct"], &qp["receive"]["direct"]], [direct; 2]);
            assert_eq!(qp["send"]["outstanding"], 0, "{report:#}");
            assert!(
                qp["receive"]["in_device"].as_u64() > Some(0) && qp["send"]["posted"].as_u64() > Some(0),
                "{report:#}"
            );
            let cq = &report["cqs"][qp["receive"]["cq"].as_u64().expect("a CQ") as usize];
            assert_eq!(cq["unpolled"], 0);
            // It waits for a peer that is stopped, which cannot be seen from here.
            assert_eq!(
                json!([report["healthy"], report["state"], report["activity"]]),
                json!([null, "cannot-tell", "polling"])
            );
            assert!(list(&cq["recent"]).iter().any(|found| found["length"] == 64), "{report:#}");
            let kinds: Vec<_> = list(&report["libraries"]).iter().map(|found| &found["kind"]).collect();
            assert_eq!(kinds, ["libibverbs", "libefa", "libfabric"]);
        }
        Ok(())
    })
}

#[test]
fn receives_that_were_posted_without_the_provider() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let report = jobs.inspect("direct")?;
        let qp = &report.json["qps"][0];
        assert_eq!([counts(&qp["send"]), counts(&qp["receive"])], [json!([null, null, null]), json!([2, 0, 0])]);
        report.assert_has("no-receives", &format!("QP {}", qp["number"]), "post receives");
        report.assert_cannot_tell("it drives rings itself", "FI_EFA_USE_DATA_PATH_DIRECT=0");
        assert_reads(&jobs.text("direct")?, &["? of 64"]);
        Ok(())
    })
}

/// Each report is a line, and the watch ends when nobody reads it.
fn watch(jobs: &Jobs, case: &str, reports: usize) -> Result<Vec<Value>> {
    let command = format!(
        r#""$EFA_TEST_doctor" inspect --json --watch --interval=0.001 --timeout=0.001 $JOB | head -n {reports}"#
    );
    let output = jobs.run(case, &command)?;
    let lines: Vec<Value> =
        output.stdout.trim_ascii().split(|&byte| byte == b'\n').flat_map(serde_json::from_slice).collect();
    assert!(lines.len() == reports && output.stderr.is_empty(), "{}", describe(&output));
    Ok(lines)
}

#[test]
fn a_job_that_changes_meanwhile() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let mut whole = watch(&jobs, "churning", 100)?;
        whole.retain(|report| report["partial"] == false);
        assert!(!whole.is_empty(), "every report is partial");
        for report in whole {
            assert!((1..=2).contains(&list(&report["qps"]).len()), "{report:#}");
        }
        assert_eq!(jobs.inspect("without_main_thread")?.json["qps"][0]["receive"]["outstanding"], 3);
        Ok(())
    })
}

#[test]
fn records_that_are_damaged_or_of_a_later_version() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let reports = watch(&jobs, "damaged_records", 200)?;
        assert!(reports.iter().any(|report| report["partial"] == true && !list(&report["qps"]).is_empty()));
        let text = jobs.text("damaged_records")?;
        assert!(text.contains("libefa-rs 9.9") && !text.contains('\x1b'), "{text}");
        assert_refused(
            &jobs.run("later_records", INSPECT)?,
            "records are of version 3, and this efa-doctor reads version 2",
        );
        Ok(())
    })
}

#[test]
fn a_process_that_is_absent_or_forbidden() -> Result<()> {
    let inspect = |arguments: &[&str]| {
        anyhow::Ok(Command::new(artefacts::efa_doctor()?).arg("inspect").args(arguments).output()?)
    };
    assert_refused(&inspect(&["2147483647"])?, "no running process has the id 2147483647");
    assert_refused(&inspect(&["0"])?, "invalid value");

    give_up(CapabilitySet::SYS_PTRACE)?;
    Jobs::on(Provider::Ours, |jobs| {
        assert_refused(&jobs.run("idle", &format!("{INSPECT} -d mlx5_0"))?, "no EFA device named mlx5_0 open");
        assert_refused(&jobs.run("unreadable", INSPECT)?, "a debugger's permission");
        Ok(())
    })
}

#[test]
fn a_watch_ends_with_its_process() -> Result<()> {
    // The shell becomes the doctor, and so may read its child. The child ends once there is a report.
    let script = r#"(until [ -s report ]; do sleep 0.05; done) & exec "$0" inspect --watch --interval=0.1 $! >report"#;
    let folder = tempfile::tempdir()?;
    let mut shell = time_limited("sh", Duration::from_secs(60));
    shell.args(["-c", script]).arg(artefacts::efa_doctor()?).current_dir(folder.path());
    assert_eq!(shell.status()?.code(), Some(2));
    assert_reads(
        &fs::read_to_string(folder.path().join("report"))?,
        &["it has no EFA device open", "`efa-doctor job`", "Cannot tell"],
    );
    Ok(())
}

#[test]
fn a_bundled_copy_of_libibverbs() -> Result<()> {
    Jobs::on(Provider::Ours, |jobs| {
        let folder = tempfile::tempdir()?;
        let copy = folder.path().join("libibverbs-0a1b2c3d.so.1.14.48.0");
        fs::copy(jobs.rdma.lib_dir.join("libibverbs.so.1"), &copy)?;
        let jobs = Jobs { sim: jobs.sim.setting("library", &copy.to_string_lossy()), ..jobs };
        let report = jobs.inspect("second_library")?;
        report.assert_has("library-conflict", "2 copies of libibverbs", "Python wheel");
        let found = list(&report.json["libraries"]).iter().find(|found| found["bundled"] == true).expect("the copy");
        assert_eq!([text(&found["version"]), text(&found["private_abi"])], ["48.0", "65"]);
        Ok(())
    })
}
