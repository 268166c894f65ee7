// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor peer`, between the hosts of a simulated cluster. Every far end is started by a local command.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{Provider, RdmaCore, artefacts, describe};

use crate::host::Host;
use crate::report::{Report, assert_reads, assert_refused, list, text};

/// Runs its arguments on the host `b`.
const JOIN: &str = r#""$SIM" run --join "$EFA_SIM_FOLDER" --host b --provider "$PROVIDER" --"#;

/// Two hosts, of which the doctor runs on `a`.
fn cluster() -> Result<Host> {
    Ok(Host::new()?.sim("--hosts=a,b"))
}

/// Runs the doctor, with a far end that this shell command starts. It gets the far end's words as `"$@"`.
fn run(host: &Host, options: &[&str], far_end: &str) -> Result<Output> {
    host.output(&[&["peer"], options, &["--", "sh", "-c", far_end, "sh"]].concat())
}

fn test(host: &Host, options: &[&str]) -> Result<Report> {
    Report::of(&run(host, &[options, &["--json"]].concat(), &format!(r#"exec {JOIN} "$@""#))?)
}

fn results(report: &Report) -> Vec<&str> {
    list(&report.json["pairs"]).iter().map(|pair| text(&pair["result"])).collect()
}

/// The results of a direction's tests.
fn tests(direction: &Value) -> Vec<&str> {
    list(&direction["tests"]).iter().map(|test| text(&test["result"])).collect()
}

#[test]
fn every_pair_is_tested_both_ways() -> Result<()> {
    let old = RdmaCore::system()?;
    for (host, write) in [
        (Host::new()?, "passed"),
        (Host::on(&old, Some(Provider::Stock))?, if old.release < 46 { "skipped" } else { "passed" }),
    ] {
        let host = host.sim("--hosts=a,b").sim("--devices=2");
        let report = test(&host, &[])?;
        assert_eq!((report.problem_ids(), results(&report)), (vec![], vec!["passed"; 4]), "{:#}", report.json);
        for direction in
            list(&report.json["pairs"]).iter().flat_map(|pair| [&pair["from"]["local"], &pair["from"]["remote"]])
        {
            assert_eq!(tests(direction), ["passed", "passed", write]);
            assert!(
                direction["round_trip_us"].as_f64() > Some(0.0) && direction["bytes_per_second"].as_u64() > Some(0)
            );
        }
        // The device's own count shows that every NIC of both hosts was read from, and that nothing was left behind.
        let stats = host.stats()?;
        let mut readers: Vec<_> =
            list(&stats["qps"]).iter().filter(|qp| qp["remote_read"]["bytes"].as_u64() > Some(16384)).collect();
        readers.retain(|qp| qp["recv"]["messages"].as_u64() > Some(4));
        assert_eq!(["a", "b"].map(|name| readers.iter().filter(|qp| qp["host"] == name).count()), [4, 4], "{stats:#}");
        assert!(list(&stats["processes"]).iter().all(|process| process["undestroyed"] == json!({})), "{stats:#}");
    }
    Ok(())
}

#[test]
fn nics_can_be_chosen() -> Result<()> {
    let host = cluster()?.sim("--devices=3");
    let report = test(&host, &["--device=rdmap80s0", "--remote-device=rdmap81s0"])?;
    let [pair] = list(&report.json["pairs"]) else { panic!("{:#}", report.json) };
    assert_eq!([&pair["local"], &pair["remote"], &pair["result"]], ["rdmap80s0", "rdmap81s0", "passed"]);
    let output = run(&host, &["--remote-device=mlx5_0"], &format!(r#"exec {JOIN} "$@""#))?;
    assert_refused(&output, "on the remote host, no EFA device is named mlx5_0");
    Ok(())
}

#[test]
fn a_security_group_that_blocks_everything() -> Result<()> {
    let report = test(&cluster()?.sim("--devices=2").after(r#""$SIM" ctl partition a b"#), &[])?;
    report.assert_finds("peer-unreachable", "either direction (all 4 pairs)", "inbound rule and an outbound rule");
    assert_eq!((report.findings().len(), results(&report)), (1, vec!["failed"; 4]));
    assert!(text(&report.json["pairs"][0]["from"]["remote"]["tests"][0]["detail"]).contains("status 15"));
    Ok(())
}

#[test]
fn one_nic_that_is_cut_off() -> Result<()> {
    let host = cluster()?.sim("--devices=2").after(r#""$SIM" ctl partition a/1 b/0"#);
    let report = test(&host, &[])?;
    report.assert_has("peer-unreachable", "(local rdmap80s0 with remote rdmap79s0)", "security group");
    assert_eq!(results(&report), ["passed", "passed", "passed", "failed"]);
    Ok(())
}

#[test]
fn traffic_that_is_blocked_one_way() -> Result<()> {
    for (blocked, from, to) in [("a", "local", "remote"), ("b", "remote", "local")] {
        let report = test(&cluster()?.after(&format!(r#""$SIM" ctl fault status:code=15 --on {blocked}"#)), &[])?;
        let fix = format!("outbound rule of the {from} host's security group, and the inbound rule of the {to}");
        report.assert_finds("peer-unreachable", &format!("none from the {from} host"), &fix);
    }
    Ok(())
}

#[test]
fn another_zone() -> Result<()> {
    let report = test(&Host::new()?.sim("--hosts=a,b@far"), &[])?;
    report.assert_finds("other-zone", "ibv_create_ah refuses", "one zone");
    Ok(())
}

#[test]
fn a_p4d_and_another_type() -> Result<()> {
    let name_types = r#"for type in a/p4d.24xlarge b/p5.48xlarge; do
        host=$(dirname $type); mkdir $host
        "$SIM" run --join "$EFA_SIM_FOLDER" --host $host cp -a "$EFA_SIM_FOLDER/../$host/sys" $host
        mkdir -p $host/sys/devices/virtual/dmi/id; basename $type >$host/sys/devices/virtual/dmi/id/product_name
    done; export SYSFS_PATH="$PWD/a/sys"; "$SIM" ctl partition a b"#;
    let far_end = format!(r#"exec {JOIN} env SYSFS_PATH="$PWD/b/sys" "$@""#);
    let report = Report::of(&run(&cluster()?.after(name_types), &["--json"], &far_end)?)?;
    report.assert_finds("instance-mismatch", "p4d.24xlarge and p5.48xlarge", "on one type");
    Ok(())
}

#[test]
fn mismatched_features() -> Result<()> {
    let host = cluster()?.with_preload_library()?;
    let output = run(&host, &["--json"], &format!(r#"exec {JOIN} env PRELOAD_FAULT=no-rdma-write "$@""#))?;
    let report = Report::of(&output)?;
    report.assert_finds(
        "feature-mismatch",
        "the local NIC has RDMA write, and the remote NIC lacks it",
        "same instance type",
    );
    assert_eq!(tests(&report.json["pairs"][0]["from"]["local"]), ["passed", "passed", "skipped"]);

    let report = test(&cluster()?.fault("status:code=18,nth=19"), &[])?;
    report.assert_finds("feature-mismatch", "an RDMA write failed with status 18", "same instance type");
    Ok(())
}

#[test]
fn data_that_goes_astray_at_the_far_end() -> Result<()> {
    let host = cluster()?.with_preload_library()?;
    let report = Report::of(&run(&host, &["--json"], &format!(r#"exec {JOIN} env PRELOAD_FAULT=other-pages "$@""#))?)?;
    assert_eq!(report.assert_finds("data-corrupt", "byte 0 is wrong", "report it")["host"], "remote");
    Ok(())
}

#[test]
fn a_delay_shows_in_its_pair_s_round_trip() -> Result<()> {
    let host = cluster()?.sim("--devices=2").after(r#""$SIM" ctl delay a b/1 50ms"#);
    let output = run(&host, &["--json", "--device=rdmap79s0"], &format!(r#"exec {JOIN} "$@""#))?;
    let report = Report::of(&output)?;
    let pair = &report.json["pairs"][1];
    assert_eq!((report.problem_ids(), text(&pair["remote"])), (vec![], "rdmap80s0"));
    // A busy machine can only add to the delay.
    assert!(
        ["local", "remote"].iter().all(|side| pair["from"][side]["round_trip_us"].as_f64() >= Some(50e3)),
        "{pair:#}"
    );
    assert_reads(&String::from_utf8(output.stderr)?, &["0 of 2 pairs done"]);
    Ok(())
}

#[test]
fn a_far_end_that_is_chatty_or_this_host() -> Result<()> {
    let chatty = r#"printf 'Welcome\n\377\033[2J'; head -c 3000000 /dev/zero; seq 30000 >&2; printf '$ '; exec "$@""#;
    let report = Report::of(&run(&Host::new()?, &["--json"], chatty)?)?;
    report.assert_warns("same-host", "this host's own NICs", "ssh HOST");
    assert_eq!(results(&report), ["passed"]);
    Ok(())
}

#[test]
fn a_far_end_without_a_usable_nic() -> Result<()> {
    let host = cluster()?.with_preload_library()?;
    for (setting, id, summary) in [
        ("SYSFS_PATH=/nonexistent", "no-device", "the remote host has no EFA device"),
        ("PRELOAD_FAULT=node-mode", "nic-unusable", "the remote host cannot use NIC rdmap79s0"),
    ] {
        let report = Report::of(&run(&host, &["--json"], &format!(r#"exec {JOIN} env {setting} "$@""#))?)?;
        report.assert_finds(id, summary, "Run `efa-doctor` on the remote host");
    }
    Ok(())
}

#[test]
fn a_far_end_that_does_not_start() -> Result<()> {
    let later = r#"echo 'efa-doctor reply: {"protocol":99,"version":"7.0","more":0}'"#;
    for (far_end, expected) in [
        ("exec /nonexistent/efa-doctor", "Install efa-doctor on the other host"),
        (
            "echo 'Permission denied (publickey).' >&2; exit 255",
            "exit status: 255), after printing \"Permission denied",
        ),
        (later, "has efa-doctor \"7.0\", which speaks protocol 99"),
        ("echo 'efa-doctor reply: ]'", "makes no sense"),
        (r#"exec "$@" </dev/null"#, "kubectl exec -i"),
    ] {
        let output = Command::new(artefacts::efa_doctor()?).args(["peer", "--", "sh", "-c", far_end, "sh"]).output()?;
        assert_refused(&output, expected);
    }
    let output = Command::new(artefacts::efa_doctor()?).args(["peer", "--", "/nonexistent/ssh"]).output()?;
    assert_refused(&output, "cannot run /nonexistent/ssh");
    Ok(())
}

/// The process whose id is in this file has ended. On a busy machine, one that was killed takes a while to go.
fn assert_ended(pid_file: &Path) -> Result<()> {
    let (stat, start) = (format!("/proc/{}/stat", fs::read_to_string(pid_file)?.trim()), Instant::now());
    while let Some(state) = fs::read_to_string(&stat).ok().filter(|state| !state.contains(") Z ")) {
        assert!(start.elapsed() < Duration::from_secs(30), "still running: {state}");
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

#[test]
fn a_far_end_that_is_silent_is_ended_with_its_children() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut doctor = Command::new(artefacts::efa_doctor()?);
    doctor.args(["peer", "--time-limit=1", "--", "sh", "-c", "trap '' TERM; sleep 600 & echo $! >pid; wait", "sh"]);
    assert_refused(&doctor.current_dir(folder.path()).output()?, "did not answer within");
    assert_ended(&folder.path().join("pid"))
}

#[test]
fn a_far_end_that_dies_or_hangs_on_the_way() -> Result<()> {
    let host = cluster()?.with_preload_library()?;
    let far_end = |fault| format!(r#"exec {JOIN} env PRELOAD_FAULT={fault} sh -c 'echo $$ >pid; exec "$@"' sh "$@""#);
    let report = Report::of(&run(&host, &["--json"], &far_end("crash-on-register"))?)?;
    report.assert_finds("agent-lost", "1 of 1 pair untested, efa-doctor on the remote host ended", "connection");

    let report = Report::of(&run(&host, &["--json", "--time-limit=6"], &far_end("hang-on-register"))?)?;
    report.assert_finds("out-of-time", "time limit of 6s", "--time-limit");
    assert_eq!(results(&report), ["skipped"]);
    assert_ended(&host.folder().join("pid"))
}

#[test]
fn a_far_end_that_lists_many_nics_and_stops_reading() -> Result<()> {
    let host = Host::new()?;
    let mut description = Report::of(&run(&host, &["--json"], r#"exec "$@""#)?)?.json["remote"].clone();
    description["devices"] = vec![description["devices"][0].clone(); 1200].into();
    fs::write(host.folder().join("reply"), format!("efa-doctor reply: {}\n", json!({ "Ok": description })))?;
    // The real agent greets. The request that follows the description is more than a pipe holds.
    let far_end = r#""$DOCTOR" agent </dev/null; cat reply; echo $$ >pid; exec sleep 600"#;
    let report = Report::of(&run(&host, &["--json", "--time-limit=5"], far_end)?)?;
    report.assert_has("out-of-time", "1200 of 1200 pairs untested", "--time-limit");
    assert_ended(&host.folder().join("pid"))?;

    let host = host.after("rm pid; (until [ -s pid ]; do sleep 0.05; done; sleep 0.5; kill $$) &");
    let output = run(&host, &["--timeout=3600", "--time-limit=3600"], far_end)?;
    assert!(
        output.status.signal() == Some(libc::SIGTERM) || output.status.code() == Some(143),
        "{}",
        describe(&output)
    );
    assert_ended(&host.folder().join("pid"))
}
