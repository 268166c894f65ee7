// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor compare`, which gets each provider from the `libefa-run` beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use serde_json::{Value, json};
use testbed::{CommandExt, RdmaCore, artefacts, describe};

use crate::host::Host;
use crate::report::{Report, assert_reads, assert_refused, list, text};

const MODEL_S_GUESSES: &str = include_str!("../../../docs/efa-sim.md");

/// No key that can be read has the value that it has in `full`, but for those that the checks need.
const ODD: &str = "part_id = 0xefa3\nlink_gbps = 400\nmax_qp = 77\nmax_cq = 91\nmax_pd = 33\nmax_ah = 19\nmax_mr = 4099
    max_counters = 5\nmax_cq_depth = 8192\nmax_sq_depth = 512\nmax_rq_depth = 2048\nmax_rq_sge = 2\nsub_cqs = 3
    comp_vectors = 7\nmin_sq_wr = 8\nmax_tx_batch = 12\ninline_size = 24\ninline_size_ex = 72\nmax_llq_size = 65536
    max_message_size = 3001\nmax_rdma_size = 70001\nmax_mr_size = 1234567890\nrnr_retry = false\ncq_sgid = false
    cq_external_memory = false\ndata_polling_128 = false\nrequest_id_64 = false\nmax_counter_value = 50\ncounter_ops = 0x37
    port_speed = false\ndmabuf = false\nnetlink = false\ncq_doorbell = false\nsq_doorbell_offset = 0x204
    rq_doorbell_offset = 0x308\nllq_offset = 0x440\nqp_number_reuse = false\nmemlock = true";

fn host_on(rdma: &RdmaCore) -> Result<Host> {
    Ok(Host::on(rdma, None)?.after(r#"export XDG_CACHE_HOME="$PWD""#))
}

fn host() -> Result<Host> {
    host_on(&RdmaCore::latest()?)
}

/// Makes the shortest comparison, which also writes its files to `out`.
fn compare(host: &Host, more: &[&str]) -> Result<Report> {
    Report::of(&host.output(&[&["compare", "--json", "--duration=0", "--report=out"], more].concat())?)
}

/// The names of the checks that have this result on the provider.
fn checks<'a>(report: &'a Report, provider: &str, result: &str) -> Vec<&'a str> {
    let checks = list(&report.json["checks"]).iter().filter(|check| check[provider]["result"] == result);
    checks.map(|check| text(&check["name"])).collect()
}

/// The questions to which the device has another answer than the model.
fn surprises(report: &Report) -> Vec<&str> {
    let answered = list(&report.json["experiments"]).iter().filter(|it| !it["device"].is_null());
    answered.filter(|it| it["device"] != it["model"]).map(|it| text(&it["question"])).collect()
}

/// Every key of a profile, as `efa-sim` understands it.
fn settings(profile: &Path) -> Result<BTreeMap<String, String>> {
    let all = Command::new(artefacts::efa_sim()?).arg("profiles").arg(profile).stdout_text()?;
    let pairs = all.lines().filter_map(|line| line.split_once(" = "));
    let pairs = pairs.filter(|(key, _)| !["version", "description"].contains(key));
    Ok(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect())
}

#[test]
fn an_odd_device_passes_between_two_hosts_and_its_profile_is_recovered() -> Result<()> {
    let host = host()?.profile(ODD)?.sim("--hosts=alpha-host,beta-host").sim("--devices=2").sim("--reorder=0");
    let far_end = r#"exec "$SIM" run --join "$EFA_SIM_FOLDER" --host beta-host -- "$DOCTOR" "$2""#;
    let report = compare(&host, &["--no-speed", "--remote-device=rdmap80s0", "--", "sh", "-c", far_end, "sh"])?;
    report.assert_healthy();
    for (provider, implementation) in [("stock", "rdma-core"), ("ours", "libefa-rs")] {
        assert_eq!(checks(&report, provider, "passed").len(), list(&report.json["checks"]).len(), "{:#}", report.json);
        let ends = &report.json["providers"][provider];
        assert_eq!([&ends["local"]["implementation"], &ends["remote"]["implementation"]], [implementation; 2]);
    }

    // The device's own view: the far NIC carried the work of both providers, and all was destroyed.
    let stats = host.stats()?;
    let ours = artefacts::efa_doctor()?.with_file_name("libefa.so");
    let is_ours = |pid: &Value| {
        let process = list(&stats["processes"]).iter().find(|process| process["pid"] == *pid);
        process.is_some_and(|process| list(&process["providers"]).iter().any(|path| Path::new(text(path)) == ours))
    };
    let [stock_reads, our_reads] = [false, true].map(|wanted| {
        let far = list(&stats["qps"]).iter().filter(|qp| qp["host"] == "beta-host" && qp["device"] == "rdmap80s0");
        far.filter(|qp| is_ours(&qp["pid"]) == wanted).filter_map(|qp| qp["read"]["bytes"].as_u64()).sum::<u64>()
    });
    assert!(stock_reads > 1 << 20 && stock_reads == our_reads, "{stock_reads} and {our_reads}");
    assert!(list(&stats["processes"]).iter().all(|process| process["undestroyed"] == json!({})), "{stats:#}");

    // Whether EFA takes an empty buffer with a bad key is what those experiments ask.
    let hazards: BTreeSet<_> = list(&stats["hazards"]).iter().map(|hazard| text(&hazard["kind"])).collect();
    assert_eq!(hazards, ["unproven-request"].into());

    let real = settings(&host.folder().join("profile.toml"))?;
    assert_eq!(settings(&host.folder().join("out/profile.toml"))?, real);
    let keys = report.json["profile"].as_object().into_iter().flatten().map(|(key, _)| key);
    assert_eq!(keys.collect::<BTreeSet<_>>(), real.keys().collect(), "a key is neither read nor called unreadable");

    assert_eq!(surprises(&report), [""; 0], "{:#}", report.json["experiments"]);
    let experiments = list(&report.json["experiments"]);
    assert_eq!(experiments.iter().filter(|it| it["device"].is_null()).count(), 3, "{experiments:#?}");
    let table = MODEL_S_GUESSES.lines().skip_while(|line| !line.starts_with("| Question | Choice")).skip(2);
    let rows: BTreeSet<_> = table.map_while(|line| Some(line.split('|').nth(1)?.trim())).collect();
    assert_eq!(experiments.iter().map(|it| text(&it["topic"])).collect::<BTreeSet<_>>(), rows);

    let public = fs::read_to_string(host.folder().join("out/report.json"))?;
    assert_eq!(serde_json::from_str::<Value>(&public)?, report.json);
    assert_public(&public, &["alpha-host", "beta-host", "fe80"]);
    Ok(())
}

/// The text names none of these, and no file.
#[track_caller]
fn assert_public(report: &str, secrets: &[&str]) {
    let home = env::var("HOME").ok().filter(|home| home.len() > 1);
    for secret in secrets.iter().copied().chain(home.as_deref()).chain(["\"/", " /"]) {
        assert!(!report.contains(secret), "{secret:?} is in {report}");
    }
}

#[test]
#[ignore = "takes a minute: cargo xtask test-doctor compare"]
fn stock_is_no_different_from_stock() -> Result<()> {
    let report = compare(&host()?.sim("--profile=efa0").sim("--reorder=0"), &["--control", "--only=bare"])?;
    report.assert_healthy();
    assert_eq!(report.json["providers"]["ours"]["local"]["implementation"], "rdma-core");
    assert!(checks(&report, "ours", "lacking").contains(&"rdma-write/bare"), "{:#}", report.json);
    let differences: Vec<_> = list(&report.json["speed"]).iter().map(|it| text(&it["speedup"]["difference"])).collect();
    assert_eq!(differences, ["none"; 6], "{:#}", report.json["speed"]);
    Ok(())
}

#[test]
fn a_planted_fault_is_caught_and_a_changed_model_is_reported() -> Result<()> {
    let host = host()?.with_planted("swapped-buffers")?.fault("counter-lag:time=50ms").sim("--reorder=0");
    let output = host.text(&["compare", "--duration=0", "--only=gathered"], 1)?;
    let phrases = [
        "send-srd/gathered passed FAILED",
        "bytes succeeded, but byte 0 is wrong [provider-worse]",
        "Payload, then counter, then CQE yes no: the counter is late DIFFERS",
        "Faster? Not measured.",
        "Do not switch",
    ];
    assert_reads(&output, &phrases);
    assert_eq!(output.matches("FAILED").count(), 1, "{output}");
    Ok(())
}

#[test]
fn a_wrong_field_of_a_completion_is_caught_even_once_and_ends_the_soak() -> Result<()> {
    let host = host()?.with_planted("status opcode")?.sim("--profile=efa1").sim("--reorder=0");
    let output = host.text(&["compare", "--duration=1h", "--no-speed", "--only=rdma-read/"], 1)?;
    let status = "Ours: an RDMA read with the key of another domain: status 19 and vendor_err 5";
    assert_reads(&output, &["rdma-read/errors ends differently", status, "Ours: an RDMA read: opcode 5"]);
    Ok(())
}

#[test]
fn a_provider_that_is_not_the_one_asked_for_is_never_tested_in_its_place() -> Result<()> {
    let idle_launcher = r#"cp "$DOCTOR" .; printf '#!/bin/sh\nshift; exec "$@"\n' >libefa-run; chmod +x libefa-run
        exec env LD_LIBRARY_PATH="$LIBRARIES" ./efa-doctor compare --json --report=out"#;
    let host = host()?.after(idle_launcher);
    let report = Report::of(&host.output(&[])?)?;
    let finding = report.assert_finds("provider-worse", "rdma-core serves the device in place of libefa-rs", "Stay");
    assert!(text(&finding["log"][0]).starts_with('/'), "{finding:#}");
    assert_public(&fs::read_to_string(host.folder().join("out/report.json"))?, &[]);
    Ok(())
}

#[test]
fn mistakes_are_refused_before_any_work() -> Result<()> {
    let host = host()?;
    fs::write(host.folder().join("report.json"), "mine")?;
    for (arguments, message) in [
        ("--report=.", "report.json exists"),
        ("--report=report.json/below", "cannot write to the folder"),
        ("--duration=soon", "expected a time such as 90s"),
        ("--only=atomics", "no check has that in its name"),
        ("--device=efa9", "no EFA device is named efa9"),
    ] {
        assert_refused(&host.output(&["compare", arguments])?, message);
    }
    let first_generation = self::host()?.sim("--profile=efa0");
    assert_refused(&first_generation.output(&["compare", "--only=rdma-write"])?, "offers no RDMA write");
    let lonely = host.after(r#"cp "$DOCTOR" .; exec env LD_LIBRARY_PATH="$LIBRARIES" ./efa-doctor compare"#);
    assert_refused(&lonely.output(&[])?, "libefa-run, which chooses the provider, is not beside efa-doctor");
    Ok(())
}

#[test]
fn a_signal_ends_a_soak_and_all_its_processes() -> Result<()> {
    // The last command lists this test's agents and workers.
    let script = r#"mkfifo progress
        env --default-signal "$@" 2>progress & doctor=$!
        { grep -q Correct; kill -INT $doctor; cat >/dev/null; } <progress
        wait $doctor || echo "status $?"
        grep -l "XDG_CACHE_HOME=$PWD" $(grep -l 'compare-[aw]' /proc/[0-9]*/cmdline | sed s/cmdline/environ/) /dev/null || :
        exit"#;
    let output = host()?.after(script).output(&["compare", "--duration=1h"])?;
    let said = String::from_utf8_lossy(&output.stdout);
    assert_eq!((said.trim(), output.status.signal()), ("status 130", None), "{}", describe(&output));
    Ok(())
}

#[test]
#[ignore = "takes a minute: cargo xtask test-doctor compare"]
fn each_built_in_profile_passes_and_is_recovered() -> Result<()> {
    for profile in ["efa0", "efa1", "full"] {
        let host = host()?.sim("--profile").sim(profile);
        let report = compare(&host, &["--no-speed"])?;
        assert_eq!((report.problem_ids(), surprises(&report)), (vec![], vec![]), "{:#}", report.json);
        assert_eq!(checks(&report, "ours", "passed"), checks(&report, "stock", "passed"));
        assert_eq!(settings(&host.folder().join("out/profile.toml"))?, settings(profile.as_ref())?);
    }
    Ok(())
}

#[test]
#[ignore = "takes a minute: cargo xtask test-doctor compare"]
fn ours_does_all_that_each_release_s_provider_does() -> Result<()> {
    for rdma in RdmaCore::all()? {
        let report = compare(&host_on(&rdma)?.sim("--reorder=0"), &["--no-speed"])?;
        assert!(report.json["healthy"] == true && checks(&report, "stock", "passed").len() > 10, "{:#}", report.json);
        // The device has every capability, so one that this libibverbs hides must be unread.
        for key in ["counters", "cq_external_memory", "data_polling_128", "port_speed"] {
            assert_ne!(report.json["profile"][key], false, "{key} on release {}", rdma.release);
        }
    }
    Ok(())
}

#[test]
#[ignore = "takes a minute: cargo xtask test-doctor compare"]
fn faults_of_threads_and_of_inline_writes_are_caught() -> Result<()> {
    let report = compare(&host()?.with_planted("threads")?, &["--only=rdma-write"])?;
    assert_eq!(checks(&report, "ours", "failed"), ["rdma-write/shared-qp", "rdma-write/shared-qp-inline"]);
    let report = compare(&host()?.with_planted("inline-data")?, &["--only=rdma-write"])?;
    report.assert_finds("provider-worse", "rdma-write/shared-qp-inline fails on ours", "Stay");
    Ok(())
}

#[test]
#[ignore = "takes a minute: cargo xtask test-doctor compare"]
fn churn_stays_clear_of_the_stock_provider_s_race_for_a_qp_s_number() -> Result<()> {
    compare(&host()?.with_planted("late-forgetting in-stock")?, &["--no-speed", "--only=/threads"])?.assert_healthy();
    Ok(())
}

#[test]
#[ignore = "takes a minute: cargo xtask test-doctor compare"]
fn only_a_datagram_that_the_network_may_have_lost_is_forgiven() -> Result<()> {
    let with = |faults| compare(&host()?.with_planted(faults)?, &["--timeout=3", "--no-speed", "--only=send-ud"]);
    with("lost-datagram in-stock")?.assert_healthy();
    with("lost-datagram")?.assert_cannot_tell("lost 1 time on ours, and 0 times on stock", "--only send-ud");
    with("lost-completion")?.assert_finds("provider-worse", "a send did not complete", "Stay");
    Ok(())
}

#[test]
#[ignore = "takes a minute: cargo xtask test-doctor compare"]
fn failures_of_the_stock_provider_do_not_excuse_ours() -> Result<()> {
    let host = host()?.with_planted("swapped-buffers in-stock")?;
    let report = Report::of(&host.output(&["compare", "--json", "--duration=15s", "--only=gathered"])?)?;
    report.assert_warns("stock-failed", "send-srd/gathered fails on stock", "Compare again");
    let transfers = report.json["checks"][1]["ours"]["transfers"].as_u64();
    assert!(transfers > Some(24 * 4), "the soak ended after its first pass: {:#}", report.json);

    let report =
        compare(&self::host()?.with_planted("inline-data threads swapped-buffers in-stock")?, &["--no-speed"])?;
    report.assert_cannot_tell("some checks were not run", "compare again");
    Ok(())
}

#[test]
#[ignore = "takes a minute: cargo xtask test-doctor compare"]
fn a_crash_a_slow_provider_and_a_bad_device_are_told_apart() -> Result<()> {
    let crashing = host()?.with_planted("crash")?;
    let report = compare(&crashing, &["--timeout=3", "--only=bare"])?;
    report.assert_finds("provider-worse", "rdma-write/bare fails on ours: at the local end, the process ended", "Stay");
    assert_public(&fs::read_to_string(crashing.folder().join("out/report.json"))?, &[]);

    let report = compare(&host()?.with_planted("slow")?.sim("--reorder=0"), &["--only=bare"])?;
    assert_eq!(report.json["healthy"], true);
    report.assert_has("provider-slower", "longer on ours", "Time your own job");

    let report = compare(&host()?.fault("status:code=bad-response,share=0.2"), &["--timeout=3"])?;
    assert_eq!(report.json["healthy"], Value::Null, "{:#}", report.json);
    report.assert_has("cannot-tell", "fails on both", "efa-doctor peer");
    Ok(())
}
