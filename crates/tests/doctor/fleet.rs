// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor peer --hosts`, on a simulated cluster.

use std::fs;

use anyhow::Result;
use serde_json::json;
use testbed::artefacts;

use crate::host::Host;
use crate::report::{Report, assert_reads, list};

/// Runs its arguments after the first on the host that the first names. Two hosts that the cluster lacks misbehave.
pub const ON_HOST: &str = r#"host=$1; shift
    case $host in
    silent) exec sleep 600 ;;
    refusing) echo 'Connection refused' >&2; exit 255 ;;
    "${ODD_HOST-}") export PRELOAD_FAULT=$ODD_FAULT ;;
    esac
    exec "$SIM" run --join "$EFA_SIM_FOLDER" --host "$host" -- "$@""#;

fn cluster() -> Result<Host> {
    Ok(Host::new()?.sim("--hosts=a,b,c,d,e").sim("--devices=2"))
}

fn arguments<'a>(options: &[&'a str]) -> Vec<&'a str> {
    [&["peer"], options, &["--", "sh", "-c", ON_HOST, "sh", "{}"]].concat()
}

fn test(host: &Host) -> Result<Report> {
    Report::of(&host.output(&arguments(&["--json", "--hosts=a,b,c,d,e"]))?)
}

#[test]
fn every_nic_of_a_sound_fleet_is_tested_with_two_neighbours() -> Result<()> {
    let host = cluster()?;
    fs::write(host.folder().join("hosts"), "# mpirun's\r\na slots=4\r\nb:4\r\n\r\nc\r\nd\r\nd\r\ne")?;
    let text = host.text(&arguments(&["--hostfile=hosts"]), 0)?;
    assert_reads(&text, &["5 of 5 answered, with 10 usable NICs", "40 of 40 carried", "10 of 10 pairs"]);
    let stats = host.stats()?;
    let readers = list(&stats["qps"]).iter().filter(|qp| qp["remote_read"]["bytes"].as_u64() > Some(16384));
    let mut places: Vec<_> = readers.map(|qp| format!("{} {}", qp["host"], qp["device"])).collect();
    places.sort();
    assert_eq!(places.chunk_by(PartialEq::eq).map(<[_]>::len).collect::<Vec<_>>(), [2; 10]);
    assert!(list(&stats["processes"]).iter().all(|process| process["undestroyed"] == json!({})), "{stats:#}");
    Ok(())
}

#[test]
fn the_bad_host_or_nic_is_named_and_not_its_pairs() -> Result<()> {
    let nic = json!("rdmap80s0");
    for (set_up, id, summary, device) in [
        (
            r#"for h in a b d e; do "$SIM" ctl partition $h c; done"#,
            "peer-unreachable",
            "c cannot reach any other",
            &json!(null),
        ),
        (
            r#"for h in a b d e; do "$SIM" ctl partition $h c/1; done"#,
            "peer-unreachable",
            "NIC rdmap80s0 of c cannot",
            &nic,
        ),
        (r#""$SIM" ctl partition c e"#, "peer-unreachable", "c cannot reach e:", &json!(null)),
        (r#""$SIM" ctl fault firmware-hang --on c/1"#, "nic-unusable", "host c cannot use NIC rdmap80s0", &nic),
        ("export ODD_FAULT=other-pages", "data-corrupt", "c cannot exchange data with any other", &json!(null)),
        ("export ODD_FAULT=no-rdma-write", "feature-mismatch", "RDMA write is lacking on c,", &json!(null)),
    ] {
        let report = test(&cluster()?.with_preload_library()?.after("export ODD_HOST=c ODD_FAULT=").after(set_up))?;
        let first = report.findings()[0];
        assert_eq!(
            (report.problem_ids(), &first["host"], &first["device"]),
            (vec![id], &json!("c"), device),
            "{first}"
        );
        report.assert_has(id, summary, "");
    }
    Ok(())
}

#[test]
fn a_slow_host_is_a_warning() -> Result<()> {
    // Measured figures would depend on the machine's load, so each agent's are replaced on their way back.
    let with_figures = r#"case $1 in c) seconds=4 ;; *) seconds=1 ;; esac
        sh -c "$0" sh "$@" | sed -uE 's/"Ok":[0-9]+/"Ok":1000/; s/"Ok":."secs":.*/"Ok":{"secs":'$seconds',"nanos":0}}/'"#;
    let doctor = artefacts::efa_doctor()?.display().to_string();
    let arguments = ["peer", "--json", "--hosts=a,b,c,d,e", "--", "sh", "-c", with_figures, ON_HOST, "{}", &doctor];
    let report = Report::of(&Host::new()?.sim("--hosts=a,b,c,d,e").output(&arguments)?)?;
    let finding = report.assert_warns("slow-nic", "NIC: NIC rdmap79s0 of c (4000.0 ms against 1000.0 ms)", "again");
    assert_eq!(finding["host"], "c");
    Ok(())
}

#[test]
fn hosts_that_do_not_answer_hold_up_no_other() -> Result<()> {
    let host = Host::new()?.sim("--hosts=a,b");
    let report = Report::of(&host.output(&arguments(&["--json", "--timeout=5", "--hosts=refusing,a,silent,b"]))?)?;
    report.assert_has("agent-lost", "hosts refusing, silent give no answer", "connection");
    report.assert_has("agent-lost", "Connection refused", "");
    assert_eq!((report.problem_ids(), &report.json["pairs"][0]["result"]), (vec!["agent-lost"], &json!("passed")));
    Ok(())
}
