// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Faults that only the self-test shows.

use anyhow::Result;
use serde_json::Value;
use testbed::{Provider, RdmaCore, or_skip};

use crate::host::Host;
use crate::report::{list, text};

#[test]
fn a_refused_command() -> Result<()> {
    for (command, errno, verb, fix) in [
        ("get-context", "EPERM", "ibv_open_device", "security policy"),
        ("query-port", "EINVAL", "ibv_query_port", "report it"),
        ("alloc-pd", "EAGAIN", "ibv_alloc_pd", "rdma resource show"),
        ("reg-mr", "ENOMEM", "ibv_reg_mr", "budget of registered pages"),
        ("create-ah", "EOPNOTSUPP", "ibv_create_ah", "update the efa module"),
        ("destroy-qp", "EBUSY", "ibv_destroy_qp", "report it"),
    ] {
        let report = Host::new()?.fault(&format!("command:name={command},errno={errno}")).examine()?;
        let finding = report.assert_finds("call-failed", &format!("{verb} failed"), fix);
        assert!(text(&finding["log"][0]).contains(verb), "{finding:#}");
        assert_eq!(report.findings().len(), 1, "one cause is one finding");
    }
    Ok(())
}

#[test]
fn a_device_whose_qps_are_used_up() -> Result<()> {
    let report = Host::new()?.profile("max_qp = 1")?.examine()?;
    report.assert_finds("call-failed", "ibv_create_qp failed: Cannot allocate memory", "run out");
    Ok(())
}

#[test]
fn a_failed_completion_on_either_provider() -> Result<()> {
    let rdma = RdmaCore::latest_or_system()?;
    for provider in Provider::BOTH {
        // The first two tests make 96 requests each.
        for (fault, summary, fix, test) in [
            ("code=15,nth=1", "a send failed with status 15 (LOCAL_ERROR_UNREACH", "security group", "send-ud"),
            ("code=99,nth=100", "a send failed with status 99", "report it", "send-srd"),
            ("code=14,nth=200", "an RDMA read failed with status 14 (REMOTE_ERROR", "report it", "rdma-read"),
        ] {
            let report = Host::on(&rdma, Some(provider))?.fault(&format!("status:{fault}")).examine()?;
            report.assert_finds("completion-failed", summary, fix);
            assert_eq!(report.tests(0, "failed"), test);
        }
    }
    Ok(())
}

#[test]
fn a_completion_that_never_comes() -> Result<()> {
    let silent = Host::new()?.sim("--passive").argument("--timeout=0.05").examine()?;
    silent.assert_finds("completion-missing", "a send did not complete within 50ms", "security group");
    assert_eq!(silent.tests(0, "failed"), "send-ud send-srd");
    assert_eq!(silent.tests(0, "passed"), "");

    let lossy = Host::new()?.fault("ud-loss").argument("--timeout=1").examine()?;
    lossy.assert_finds("completion-missing", "a receive did not complete", "security group");
    assert_eq!(lossy.tests(0, "failed"), "send-ud");
    Ok(())
}

#[test]
fn one_lost_datagram_is_no_problem() -> Result<()> {
    let report = Host::new()?.fault("ud-loss:nth=5").examine()?;
    report.assert_healthy();
    let datagrams = list(&report.stats["qps"]).iter().filter(|qp| qp["transport"] == "ud");
    assert!(report.tests(0, "passed").starts_with("send-ud") && datagrams.count() > 2, "{:#}", report.stats);
    Ok(())
}

#[test]
fn a_completion_with_a_wrong_field() -> Result<()> {
    for (fault, summary) in [
        ("wrong-id", "which is not in flight"),
        ("wrong-length", "has length 42, not 41"),
        ("wrong-sender", "is from QP"),
        ("wrong-immediate", "has immediate data 0x1000000"),
    ] {
        Host::new()?.preload_fault(fault)?.examine()?.assert_finds("completion-wrong", summary, "report it");
    }
    Ok(())
}

#[test]
fn data_that_goes_astray() -> Result<()> {
    let report = Host::new()?.preload_fault("other-pages")?.examine()?;
    report.assert_finds("data-corrupt", "byte 0 is wrong", "report it");
    assert!(report.tests(0, "failed").starts_with("send-ud send-srd rdma-read rdma-write events"));
    Ok(())
}

#[test]
fn an_event_that_never_comes() -> Result<()> {
    let report = Host::new()?.preload_fault("no-event")?.argument("--timeout=3").examine()?;
    report.assert_finds("event-missing", "no event within 3s", "/proc/interrupts");
    assert_eq!(report.tests(0, "failed"), "events");
    Ok(())
}

#[test]
fn a_counter_that_does_not_count() -> Result<()> {
    let Some(rdma) = or_skip("a stuck counter", RdmaCore::latest())? else {
        return Ok(());
    };
    let host = Host::on(&rdma, Some(Provider::Ours))?.fault("counter-lag:time=1h");
    let report = host.argument("--timeout=3").examine()?;
    report.assert_finds("counter-wrong", "is 0, not 8", "report it");
    assert_eq!(report.tests(0, "failed"), "counters");
    Ok(())
}

#[test]
fn a_device_that_stops_spares_the_others() -> Result<()> {
    let host = Host::new()?.sim("--devices=2").fault("firmware-hang:request=1,device=0");
    let report = host.argument("--timeout=3").examine()?;
    let problems = report.findings();
    assert!(problems.iter().all(|finding| finding["device"] == "rdmap79s0"), "{:#}", report.json);
    assert!(problems.iter().any(|finding| finding["id"] == "device-gone"), "{:#}", report.json);
    assert_eq!(list(&report.json["devices"][0]["tests"])[2]["detail"], "the device is gone");
    assert!(report.tests(1, "passed").starts_with("send-ud send-srd rdma-read rdma-write events"));
    Ok(())
}

#[test]
fn a_self_test_that_dies_spares_the_others() -> Result<()> {
    for (fault, summary) in [("crash", "send-ud crashed (signal: 11"), ("exit", "send-ud ended early")] {
        let report = Host::new()?.preload_fault(fault)?.examine()?;
        report.assert_finds("crash", summary, "report it");
        assert_eq!(report.tests(0, "failed"), "send-ud");
    }
    Ok(())
}

#[test]
fn a_self_test_that_hangs() -> Result<()> {
    let report = Host::new()?.preload_fault("hang")?.argument("--timeout=0.5").examine()?;
    report.assert_finds("hang", "send-ud hung, and was ended after 6s", "report it");
    assert_eq!(report.tests(0, "skipped"), "send-srd rdma-read rdma-write events counters");
    Ok(())
}

#[test]
fn earlier_timeouts_are_a_warning() -> Result<()> {
    let peer = "peer -d rdmap79s0 --remote-device rdmap80s0 -- env";
    let earlier_job = &format!(r#"LD_LIBRARY_PATH="$LIBRARIES" "$DOCTOR" {peer} >/dev/null 2>&1 || true"#);
    let cut = Host::new()?.sim("--devices=3").after(r#""$SIM" ctl partition local/0 local/1"#);
    let report = cut.after(earlier_job).examine()?;
    report.assert_warns("peer-timeouts", "on rdmap79s0 (retrans_timeout_events", "security group");
    let timeouts = |device: &Value| device["hw_counters"]["unresponsive_remote_events"].as_u64();
    assert_eq!(list(&report.json["devices"]).iter().map(timeouts).collect::<Vec<_>>(), [Some(1), Some(1), Some(0)]);
    Ok(())
}
