// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Libraries that are missing, broken, mismatched or doubled.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::Result;
use serde_json::json;
use testbed::rebuilt::VENDORS_ABI;
use testbed::{RdmaCore, artefacts, or_skip};

use crate::host::Host;
use crate::report::{Report, assert_reads, list, text};

#[test]
fn no_libibverbs() -> Result<()> {
    let report = Host::unforced()?.without("libibverbs.so")?.examine()?;
    report.assert_finds("libibverbs-missing", "libibverbs.so.1", "libibverbs1");
    assert_eq!(report.json["libibverbs"], json!(null));
    // What needs no library is still reported.
    assert_eq!(report.json["devices"][0]["accessible"], true);
    Ok(())
}

#[test]
fn a_truncated_library() -> Result<()> {
    for (name, id) in [("libibverbs.so.1", "libibverbs-broken"), ("libefa.so.1", "provider-broken")] {
        let host = Host::unforced()?;
        let file = host.folder().join(name);
        fs::write(&file, "\x7fELF")?;
        host.examine()?.assert_finds(id, &file.to_string_lossy(), "Reinstall");
    }
    Ok(())
}

#[test]
fn no_provider() -> Result<()> {
    let report = Host::unforced()?.without("libefa.so libefa-rdmav")?.examine()?;
    report.assert_finds("provider-missing", "libefa.so.1", "ibverbs-providers");
    assert_eq!(report.json["providers"], json!([]));
    Ok(())
}

#[test]
fn no_plugin_link() -> Result<()> {
    let report = Host::unforced()?.without("libefa-rdmav")?.examine()?;
    let plugin = format!("libefa-rdmav{}.so", text(&report.json["libibverbs"]["private_abi"]));
    let finding = report.assert_finds("provider-not-configured", "link libefa", &plugin);
    assert!(list(&finding["log"]).iter().any(|line| text(line).contains("couldn't load driver")));
    assert_eq!(report.tests(0, "failed"), "");
    Ok(())
}

#[test]
fn a_provider_of_another_release() -> Result<()> {
    let releases = RdmaCore::latest().and_then(|new| Ok((new, RdmaCore::conda(56)?)));
    let Some((new, old)) = or_skip("mixed releases", releases)? else {
        return Ok(());
    };
    let host = Host::on(&new, None)?;
    symlink(old.stock_provider()?, host.folder().join("libefa.so.1"))?;
    host.examine()?.assert_finds("provider-mismatch", "IBVERBS_PRIVATE_34", "one installation");
    Ok(())
}

#[test]
fn two_providers() -> Result<()> {
    let host = Host::unforced()?;
    let (ours, stock) = (artefacts::provider()?, host.rdma.stock_provider()?);
    symlink(&ours, host.folder().join("libefa.so.1"))?;
    let report = host.examine()?;
    let both = format!("{} and {}", ours.display(), stock.display());
    report.assert_finds("second-provider", &both, "links to one file");
    let roles = list(&report.json["providers"]).iter().map(|found| json!([found["linked"], found["plugin"]]));
    assert_eq!(roles.collect::<Vec<_>>(), [json!([true, false]), json!([false, true])]);
    Ok(())
}

#[test]
fn a_part_that_the_provider_does_not_know() -> Result<()> {
    let report = Host::new()?.profile("netlink = false\npart_id = 0xefaf")?.examine()?;
    report.assert_finds("device-unclaimed", "does not list it", "update it");
    Ok(())
}

#[test]
fn a_library_that_crashes() -> Result<()> {
    let report = Host::new()?.preload_fault("crash-on-load")?.examine()?;
    report.assert_finds("crash", "loading the libraries crashed", "report it");
    Ok(())
}

/// Runs `test` on a host whose libibverbs calls its private ABI `abi`, with our provider preloaded.
fn with_abi(abi: &str, test: impl FnOnce(Host) -> Result<()>) -> Result<()> {
    let Some(rdma) = or_skip("a renamed libibverbs", RdmaCore::latest().and_then(|rdma| rdma.with_abi(abi)))? else {
        return Ok(());
    };
    let host = Host::on(&rdma, None)?;
    fs::copy(artefacts::provider()?, host.folder().join("ours.so"))?;
    test(host)
}

/// Whose each provider is that serves the devices.
fn servers(report: &Report) -> Vec<&str> {
    let serving = list(&report.json["providers"]).iter().filter(|found| found["serves"] == true);
    serving.map(|found| text(&found["implementation"])).collect()
}

#[test]
fn a_vendor_s_libibverbs() -> Result<()> {
    with_abi(VENDORS_ABI, |host| {
        let report = host.preloading("ours.so").examine()?;
        report.assert_healthy();
        assert_eq!((text(&report.json["libibverbs"]["private_abi"]), servers(&report)), ("64amzn0", vec!["libefa-rs"]));
        assert_eq!(report.tests(0, "skipped"), "");
        Ok(())
    })?;
    with_abi(VENDORS_ABI, |host| {
        let report = host.without("libefa-rdmav")?.examine()?;
        report.assert_finds("provider-not-configured", "link libefa", "libefa-rdmav64amzn0.so");
        Ok(())
    })
}

#[test]
fn our_provider_stands_aside() -> Result<()> {
    for (abi, setting, fix, log) in [
        ("66", "true", "update it", Some("unknown ABI IBVERBS_PRIVATE_66")),
        ("65", "export LIBEFA_DISABLE=1", "LIBEFA_DISABLE is set", None),
    ] {
        with_abi(abi, |host| {
            let host = host.preloading("ours.so").after(setting);
            let report = host.examine()?;
            let finding =
                report.assert_warns("provider-stood-aside", &host.rdma.stock_provider()?.to_string_lossy(), fix);
            assert!(log.is_none_or(|log| text(&finding["log"][0]).contains(log)), "{finding:#}");
            assert_eq!((servers(&report), report.tests(0, "failed")), (vec!["rdma-core"], String::new()));
            assert_reads(&host.text(&[], 0)?, &["ours.so (loaded, but serves no device)", "(serves the devices)"]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_newline_in_a_library_s_path_makes_no_second_library() -> Result<()> {
    let host = Host::unforced()?.argument("--passive");
    let copy = host.folder().join("one\ntwo/libefa.so.1");
    fs::create_dir(host.folder().join("one\ntwo"))?;
    fs::copy(artefacts::provider()?, &copy)?;
    symlink(&copy, host.folder().join("libefa.so.1"))?;
    let host = host.preloading("libefa.so.1");
    let report = Report::of(&host.output(&["--json"])?)?;
    let ours = list(&report.json["providers"]).iter().filter(|found| text(&found["path"]).contains("two"));
    assert_eq!(ours.map(|found| &found["path"]).collect::<Vec<_>>(), [&json!(copy)]);
    Ok(())
}
