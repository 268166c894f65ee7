// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What is reported when nothing is wrong.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use serde_json::json;
use testbed::{Provider, RdmaCore, artefacts, or_skip};

use crate::host::Host;
use crate::report::{assert_reads, list, text};

const ALL_TESTS: &str = "send-ud send-srd rdma-read rdma-write events counters";

#[test]
fn every_release_passes_on_both_providers() -> Result<()> {
    for rdma in RdmaCore::all()? {
        for provider in Provider::BOTH {
            let report = Host::on(&rdma, Some(provider))?.examine()?;
            report.assert_healthy();
            let skipped = match (provider, rdma.release) {
                (_, 65..) => "",
                (Provider::Stock, ..46) => "rdma-write counters",
                _ => "counters",
            };
            assert_eq!(report.tests(0, "skipped"), skipped, "{provider} on {}", rdma.release);

            let library = &report.json["libibverbs"];
            let path = rdma.lib_dir.join("libibverbs.so.1").canonicalize()?;
            assert_eq!(library["path"], json!(path));
            assert!(text(&library["release"]).starts_with(&format!("{}.", rdma.release)));
            let plugin = format!("libibverbs/libefa-rdmav{}.so", text(&library["private_abi"]));
            assert!(rdma.lib_dir.join(&plugin).exists(), "release {} has no {plugin}", rdma.release);
            let (implementation, version) = match provider {
                Provider::Stock => ("rdma-core", text(&library["release"])),
                Provider::Ours => ("libefa-rs", env!("CARGO_PKG_VERSION")),
            };
            let expected = json!([{
                "path": provider.path(&rdma)?, "implementation": implementation, "version": version,
                "linked": true, "plugin": true, "serves": true,
            }]);
            assert_eq!(report.json["providers"], expected);
        }
    }
    Ok(())
}

#[test]
fn the_traffic_goes_through_the_device_and_nothing_is_left_behind() -> Result<()> {
    let report = Host::new()?.sim("--strict").examine()?;
    report.assert_healthy();
    let qps = list(&report.stats["qps"]);
    for (transport, kind, longest) in
        [("ud", "send", 4096), ("srd", "send", 8928), ("srd", "read", 16384), ("srd", "write", 16384)]
    {
        let bytes = 24 * (1 + 32 + 1001 + longest);
        let did_it = |qp: &serde_json::Value| qp["transport"] == transport && qp[kind]["bytes"] == bytes;
        assert!(qps.iter().any(did_it), "{transport} {kind}: {:#}", report.stats);
    }
    for process in list(&report.stats["processes"]) {
        assert_eq!(process["undestroyed"], json!({}), "{process:#}");
    }
    Ok(())
}

#[test]
fn each_limit_and_capability_is_the_device_s() -> Result<()> {
    let Some(rdma) = or_skip("the report on counters", RdmaCore::latest())? else {
        return Ok(());
    };
    let keys = "part_id = 0xefa2\nmax_qp = 64\nmax_cq = 65\nmax_pd = 66\nmax_ah = 67\nmax_mr = 68\n\
        max_cq_depth = 2048\nmax_sq_depth = 512\nmax_rq_depth = 1024\nmax_message_size = 5000\n\
        max_rdma_size = 6000\nmax_mr_size = 7000000000\nrnr_retry = false\nmax_counters = 9\n\
        max_counter_value = 15\ncounter_ops = 0x17";
    for provider in Provider::BOTH {
        let report = Host::on(&rdma, Some(provider))?.profile(keys)?.examine()?;
        report.assert_healthy();
        assert_eq!(report.tests(0, "passed"), ALL_TESTS);
        let device = &report.json["devices"][0];
        assert_eq!(device["name"], "rdmap79s0");
        assert_eq!(device["pci_device_id"], 0xefa2);
        assert_eq!(device["node"], "/dev/infiniband/uverbs0");
        assert_eq!(device["accessible"], true);
        let attributes = &device["attributes"];
        let limits = json!({
            "qps": 64, "cqs": 65, "pds": 66, "ahs": 67, "mrs": 68,
            "cq_depth": 2048, "send_depth": 512, "receive_depth": 1024,
            "send_sges": 2, "receive_sges": 3, "rdma_sges": 1,
            "inline_bytes": 80, "mtu_bytes": 4096, "message_bytes": 5000, "rdma_bytes": 6000,
            "mr_bytes": 7_000_000_000_u64,
        });
        assert_eq!(attributes["limits"], limits);
        let capabilities = json!([
            "rdma-read",
            "rdma-write",
            "source-gid",
            "unsolicited-write-receive",
            "cq-in-dmabuf",
            "events",
            "counters",
        ]);
        assert_eq!(attributes["capabilities"], capabilities);
        let counters = json!({
            "max_counters": 9, "max_value": 15, "operations": ["send", "receive", "read", "write"],
        });
        assert_eq!(attributes["counters"], counters);
    }
    Ok(())
}

#[test]
fn what_a_device_lacks_is_skipped() -> Result<()> {
    let old_part = Host::new()?.sim("--profile=efa0").examine()?;
    old_part.assert_healthy();
    assert_eq!(old_part.tests(0, "skipped"), "rdma-write counters");

    let keys = "rdma_read = false\nrdma_write = false\ncq_notifications = false";
    let bare = Host::new()?.profile(keys)?.examine()?;
    bare.assert_healthy();
    assert!(bare.tests(0, "skipped").starts_with("rdma-read rdma-write events"));
    Ok(())
}

#[test]
fn a_provider_is_found_whatever_its_file_is_called() -> Result<()> {
    let host = Host::unforced()?;
    let copy = host.folder().canonicalize()?.join("candidate.so");
    fs::copy(artefacts::provider()?, &copy)?;
    let report = host.preloading("candidate.so").examine()?;
    report.assert_healthy();
    assert_eq!(report.json["providers"][0]["path"], json!(copy));
    assert_eq!(report.tests(0, "failed"), "");
    assert!(report.tests(0, "passed").starts_with("send-ud"));
    Ok(())
}

#[test]
fn the_library_that_libefa_run_preloads_is_no_provider() -> Result<()> {
    let launcher = artefacts::libefa_run()?;
    // The script's arguments are `env`, the library path and then the doctor.
    let launch = format!(r#"export "$2"; shift 2; set -- '{}' "$@""#, launcher.display());
    let report = Host::unforced()?.after(&launch).argument("--passive").examine()?;
    report.assert_healthy();
    let ours = list(&report.json["providers"]).iter().filter(|found| found["implementation"] == "libefa-rs");
    let ours: Vec<_> = ours.map(|found| json!([found["path"], found["serves"]])).collect();
    assert_eq!(ours, [json!([launcher.with_file_name("libefa.so"), true])]);
    Ok(())
}

#[test]
fn counters_may_lag() -> Result<()> {
    let Some(rdma) = or_skip("lagging counters", RdmaCore::latest())? else {
        return Ok(());
    };
    let report = Host::on(&rdma, Some(Provider::Ours))?.fault("counter-lag:time=20ms").examine()?;
    assert_eq!(report.tests(0, "passed"), ALL_TESTS);
    Ok(())
}

#[test]
fn the_text_says_it_in_words() -> Result<()> {
    let host = Host::new()?.sim("--profile=efa0").fault("status:code=15,nth=1");
    let too_old = if host.rdma.release < 59 { "CQs in dmabuf memory, " } else { "" };
    assert_reads(
        &host.text(&[], 1)?,
        &[
            &format!("libibverbs release {}.", host.rdma.release),
            concat!("Provider libefa-rs ", env!("CARGO_PKG_VERSION")),
            "Locked memory",
            "rdmap79s0 part 0xefa0",
            "Node /dev/infiniband/uverbs0 opens for reading and writing",
            "4096 sends, 32768 receives, 32768 completions",
            "Has RDMA read, RNR retry",
            &format!("Lacks RDMA write, unsolicited write-receive, {too_old}completion counters"),
            "Test send-ud failed: a send failed with status 15",
            "Test send-srd passed",
            "Test rdma-write skipped",
            "PROBLEM rdmap79s0: a send failed with status 15 (LOCAL_ERROR_UNREACH_REMOTE)",
            "[completion-failed] Log rdmap79s0: QP",
            "Fix Give the interface a security group",
        ],
    );
    Ok(())
}

#[test]
fn identical_devices_are_shown_once() -> Result<()> {
    // A test that is skipped takes as many lines as one that passes, and no time.
    let keys = "rdma_read = false\nrdma_write = false\ncq_notifications = false\ncounters = false";
    let text = Host::new()?.profile(keys)?.sim("--devices=32").text(&[], 0)?;
    assert!(text.lines().count() <= 40, "{text}");
    assert_reads(&text, &["32 devices part 0xefa", "rdmap79s0 rdmap80s0", "rdmap110s0", "Test send-srd passed"]);

    let host = Host::new()?.sim("--devices=3");
    assert_eq!(host.text(&["--verbose"], 0)?.matches("  GID ").count(), 3);
    let text = host.fault("status:code=2,nth=1").text(&[], 1)?;
    assert_reads(&text, &["rdmap79s0 part 0xefa", "Test send-ud failed", "2 devices part 0xefa"]);
    Ok(())
}

#[test]
fn a_library_s_path_need_not_be_utf8() -> Result<()> {
    let host = Host::unforced()?;
    let folder = host.folder().canonicalize()?.join(OsStr::from_bytes(b"caf\xe9"));
    fs::create_dir(&folder)?;
    fs::copy(artefacts::provider()?, folder.join("libefa.so.1"))?;
    let report = host.preloading(r"$(printf 'caf\351')/libefa.so.1").examine()?;
    report.assert_healthy();
    assert_eq!(report.json["providers"][0]["path"], json!(folder.join("libefa.so.1").to_string_lossy()));
    assert_eq!(report.json["providers"][0]["implementation"], "libefa-rs");
    assert!(report.tests(0, "passed").starts_with("send-ud send-srd"));
    Ok(())
}
