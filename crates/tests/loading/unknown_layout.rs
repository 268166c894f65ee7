// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A libibverbs whose private layout is not in the provider's table is refused, not guessed at.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use testbed::{CProgram, RdmaCore, artefacts, describe, or_skip, time_limited};
use tests::Suite;
use tests::elf::Elf;

/// Builds `altered_libibverbs.c` with the real library's symbols, under private ABI number `abi`.
fn build_library(rdma: &RdmaCore, real: &Path, abi: u32) -> Result<PathBuf> {
    let renamed = |name: &str| name.replace(&format!("_{}", rdma.release), &format!("_{abi}"));
    let mut versions = BTreeMap::<String, String>::new();
    let mut stubs = String::from("#include <stdio.h>\n#include <stdlib.h>\n");
    for export in Elf::read(real)?.exports.iter().filter(|export| export.is_function && export.is_default) {
        let (name, version) = (renamed(&export.name), renamed(&export.version));
        write!(versions.entry(version).or_default(), "{name}; ")?;
        writeln!(stubs, "__attribute__((weak)) void {name}(void) {{ perror(__func__); abort(); }}")?;
    }
    let mut script = String::new();
    for (version, names) in versions {
        writeln!(script, "{version} {{ {names}}};")?;
    }

    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("libibverbs-{abi}"));
    let _lock = testbed::cache::lock("altered-libibverbs")?;
    fs::create_dir_all(&dir)?;
    fs::write(dir.join("stubs.c"), stubs)?;
    fs::write(dir.join("versions.map"), script)?;
    CProgram::new("libibverbs.so.1")
        .standalone()
        .source("crates/tests/loading/c/altered_libibverbs.c")
        .source(dir.join("stubs.c"))
        .flag("-fPIC")
        .flag(format!("-DREGISTER_DRIVER=verbs_register_driver_{abi}"))
        .library("-shared")
        .library("-Wl,-soname,libibverbs.so.1")
        .library(format!("-Wl,--version-script={}", dir.join("versions.map").display()))
        .library("-ldl")
        .build(rdma)
}

/// Loads our provider into the altered library and calls each `efadv` function that can fail,
/// expecting EOPNOTSUPP. Gives `check` the standard output and error.
fn load(abi: u32, alteration: &str, check: impl FnOnce(&str, &str)) -> Result<()> {
    let what = format!("the altered libibverbs {abi} ({alteration})");
    let Some(rdma) = or_skip(&what, RdmaCore::latest())? else {
        return Ok(());
    };
    let (real, provider) = (rdma.lib_dir.join("libibverbs.so.1"), artefacts::provider()?);
    let altered = build_library(&rdma, &real, abi)?;
    let output = time_limited("env", Duration::from_secs(60))
        .arg(format!("LD_PRELOAD={}:{}", altered.display(), provider.display()))
        .arg(Suite::with_stock_header(&rdma)?.program())
        .arg("device::efadv_calls_refuse_another_vendors_device")
        .env("ALTERATION", alteration)
        .env("REAL_LIBIBVERBS", real)
        .env("EFA_TEST_PROVIDER", provider)
        .output()?;

    assert!(output.status.success(), "{}", describe(&output));
    check(&String::from_utf8(output.stdout)?, &String::from_utf8(output.stderr)?);
    Ok(())
}

fn check_refused(abi: u32, alteration: &str) -> Result<()> {
    load(abi, alteration, |stdout, stderr| {
        println!("{stderr}");
        assert_eq!(stdout, "");
        assert_eq!(stderr.lines().count(), 1);
        assert!(stderr.starts_with("libefa: EFA devices are disabled: libibverbs has "));
        assert_eq!(stderr.contains("an unknown layout"), abi == 65);
        assert!(stderr.ends_with("knows rdma-core up to 65; found no stock provider\n"));
    })
}

/// Shows that the others are refused for their alteration, and not for being imitations.
#[test]
fn the_unaltered_layout_is_accepted_in_silence() -> Result<()> {
    load(65, "none", |stdout, stderr| assert_eq!((stdout, stderr), ("registered efa\n", "")))
}

#[test]
fn a_new_abi_number_is_refused() -> Result<()> {
    check_refused(66, "none")
}

#[test]
fn a_moved_slot_is_refused() -> Result<()> {
    ["first_slot", "slot_before_post_send", "slot_after_post_send"]
        .into_iter()
        .try_for_each(|alteration| check_refused(65, alteration))
}

#[test]
fn a_larger_context_is_refused() -> Result<()> {
    check_refused(65, "larger_context")
}

#[test]
fn a_larger_qp_is_refused() -> Result<()> {
    check_refused(65, "larger_qp")
}
