// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Options, `explain`, and the exit status of a mistake.

use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use testbed::CommandExt;
use testbed::artefacts::efa_doctor;

use crate::host::Host;
use crate::report::{assert_refused, list, text};

fn explain(arguments: &[&str]) -> Result<String> {
    Command::new(efa_doctor()?).arg("explain").args(arguments).stdout_text()
}

#[test]
fn a_status_is_explained_by_number_or_name() -> Result<()> {
    let expected = "14 REMOTE_ERROR_UNKNOWN_PEER\n  \
        Cause: the RDMA target has no address handle for this sender.\n  \
        Fix: Have the target create an address handle for the initiator before any RDMA.\n";
    for status in ["14", "0xe", "remote_error_unknown_peer", "EFA_IO_COMP_STATUS_REMOTE_ERROR_UNKNOWN_PEER"] {
        assert_eq!(explain(&[status])?, expected);
    }
    Ok(())
}

#[test]
fn all_statuses_are_listed() -> Result<()> {
    let glossary: Value = serde_json::from_str(&explain(&["--json"])?)?;
    let numbers: Vec<_> = list(&glossary["statuses"]).iter().map(|entry| entry["status"].clone()).collect();
    assert_eq!(numbers, (0..=15).chain([18]).collect::<Vec<_>>());
    assert_eq!(glossary["statuses"][10]["name"], "REMOTE_ERROR_RNR");
    Ok(())
}

#[test]
fn mistakes_are_refused() -> Result<()> {
    for (arguments, expected) in [
        (["explain", "16"], "status 16 is not known"),
        (["explain", "256"], "from 0 to 255"),
        (["explain", "%s"], "from 0 to 255"),
        (["peer", "node2"], "give a command that leads there: `-- ssh node2`"),
        (["job", "node2"], "give a command that leads there: `-- ssh node2`"),
        (["job", "--time-limit=1"], "at least three times --interval"),
        (["peer", "--hosts=a,a"], "at least two hosts"),
        (["peer", "--hosts=a,-b"], "would be taken for an option"),
        (["peer", "--hostfile=/nonexistent"], "the host file /nonexistent: No such file"),
        (["peer", "{}"], "name the hosts with --hosts"),
        (["--passive", "explain"], "for the check of a host"),
        (["--expect-provider", "mlx5"], "libefa-rs, rdma-core"),
        (["--timeout", "0"], "seconds above 0"),
        (["--timeout", "nan"], "seconds above 0"),
        (["--timeout", "1e99"], "up to 3600"),
    ] {
        assert_refused(&Command::new(efa_doctor()?).args(arguments).output()?, expected);

        let output = Command::new(efa_doctor()?).arg("--json").args(arguments).output()?;
        let json: Value = serde_json::from_slice(&output.stdout)?;
        assert_eq!(
            (output.status.code(), &json["version"], json.get("healthy")),
            (Some(2), &1.into(), Some(&Value::Null))
        );
        assert!(text(&json["error"]).contains(expected), "{json}");
    }
    let output = Host::new()?.output(&["--device", "mlx5_0"])?;
    assert_refused(&output, "no EFA device is named mlx5_0 (found: rdmap79s0)");
    Ok(())
}

#[test]
fn devices_can_be_chosen() -> Result<()> {
    let report = Host::new()?.sim("--devices=3").argument("--device=rdmap80s0").examine()?;
    report.assert_healthy();
    assert_eq!(list(&report.json["devices"]).len(), 1);
    let qps = list(&report.stats["qps"]);
    assert!(!qps.is_empty() && qps.iter().all(|qp| qp["device"] == "rdmap80s0"));
    Ok(())
}

#[test]
fn another_zone_is_not_given_as_a_cause_of_status_15() -> Result<()> {
    let text = explain(&["15"])?;
    assert!(text.contains("security group") && !text.contains("Zone"), "{text}");
    Ok(())
}
