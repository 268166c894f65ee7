// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The RPM's life in a scratch root that is laid out as an RPM distribution's, with stand-ins for its libibverbs.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use dist::portable::{Architecture, rpmbuild};
use dist::{ScratchRoot, VERSION, entries};
use testbed::{CommandExt, RdmaCore, artefacts, or_skip, root};

use crate::portable::{TARBALL_SIM, UNPACK_TARBALL, released};
use crate::stand_in::{StandIn, build_probes};
use crate::system::System;

/// Without the first option, Debian's rpm prints a warning.
const INSTALL: &str = "rpm --force-debian --upgrade --replacepkgs /packages/libefa-rs-*.rpm";
/// Prints nothing unless a file of the stock package has changed.
const VERIFY_STOCK: &str = "rpm --verify libibverbs";
/// The same, but for `efa.driver`, which has our line while we are installed.
const VERIFY_STOCK_CODE: &str = "rpm --verify --noconfig libibverbs";

/// The stand-in also provides the base packages, which in this root are Debian's and unknown to rpm.
const STOCK_SPEC: &str = "\
Name: libibverbs
Version: %{stock_version}
Release: 1
Summary: A stand-in for the libibverbs package of an RPM distribution
License: BSD-2-Clause OR GPL-2.0-only
AutoReqProv: no
Provides: glibc = 2.28, libgcc, coreutils, grep, sed, /bin/sh, /sbin/ldconfig
%description
%install
cp -a %{_topdir}/tree/. %{buildroot}
%post -p /sbin/ldconfig
%postun -p /sbin/ldconfig
%files
%dir /etc/libibverbs.d
%config(noreplace) /etc/libibverbs.d/*
/usr/bin/*
/usr/lib64/*
";

fn install_stock(system: &System, stand_in: StandIn) -> Result<String> {
    let top = tempfile::tempdir_in(system.root.path("/tmp"))?;
    let (tree, spec) = (top.path().join("tree"), top.path().join("stock.spec"));
    stand_in.write_libibverbs(&tree, "/usr/lib64", "/etc")?;
    stand_in.write_provider(&tree, "/usr/lib64", "/etc")?;
    symlink("libefa.so.1", tree.join("usr/lib64/libefa.so"))?;
    fs::create_dir(tree.join("usr/bin"))?;
    fs::copy(RdmaCore::conda(56)?.program("ibv_ud_pingpong"), tree.join("usr/bin/ibv_ud_pingpong"))?;
    fs::write(&spec, STOCK_SPEC)?;
    rpmbuild(top.path())?
        .arg(format!("--define=stock_version {}", stand_in.package_version()))
        .args(["--define=__os_install_post %{nil}", "--define=_build_id_links none"])
        .arg(spec)
        .stdout_text()?;
    system.run(&format!("rpm --upgrade --oldpackage /tmp/.tmp*/libibverbs-*.rpm 2>&1; {VERIFY_STOCK_CODE}"))
}

/// The order in which a folder lists its files differs between file systems, and between copies of one folder.
#[test]
fn the_switch_puts_ours_first_whatever_the_order_of_the_folder() -> Result<()> {
    if or_skip("the RPM's switch", RdmaCore::latest())?.is_none() {
        return Ok(());
    }
    let scratch = tempfile::tempdir()?;
    let top = scratch.path().canonicalize()?;
    let [libdir, etc, home, config] = ["lib", "etc", "lib/libefa-rs", "etc/libibverbs.d"].map(|name| top.join(name));
    let (libdir_name, etc_name) = (libdir.to_string_lossy(), etc.to_string_lossy());
    StandIn::Vendor.write_libibverbs("/".as_ref(), &libdir_name, &etc_name)?;
    StandIn::Vendor.write_provider("/".as_ref(), &libdir_name, &etc_name)?;
    build_probes(&top)?;
    fs::create_dir(&home)?;
    fs::copy(artefacts::provider()?, home.join("libefa.so.1"))?;
    fs::copy(root().join("scripts/rdma-core.sh"), home.join("rdma-core.sh"))?;
    let script = fs::read_to_string(root().join("rpm/switch"))?;
    fs::write(home.join("switch"), script.replace("=/etc/", &format!("={etc_name}/")).replace("/sbin/ldconfig", ":"))?;

    let provider_after = |state: &str| -> Result<PathBuf> {
        Command::new("sh").arg(home.join("switch")).arg(state).run()?;
        let mut plain = Command::new(artefacts::efa_sim()?);
        plain
            .arg("run")
            .arg(top.join("plain"))
            .env("LD_LIBRARY_PATH", env::join_paths([&libdir, &RdmaCore::latest()?.lib_dir])?);
        Ok(plain.stdout_text()?.trim_end().into())
    };
    let snapshot = || -> Result<Vec<_>> {
        entries(&config)?.into_iter().map(|file| Ok((fs::read(&file)?, file.metadata()?.modified()?, file))).collect()
    };
    // Each round adds a file that names the stock provider, at some other place in the order.
    for (round, text) in ["driver efa\n", "# EFA\n\tdriver  efa # stock\n\n"].iter().cycle().take(8).enumerate() {
        let before = snapshot()?;
        for state in ["on", "on"] {
            assert_eq!(provider_after(state)?, home.join("libefa.so.1"));
        }
        assert_eq!(entries(&config)?.len(), before.len(), "a file of our own could come anywhere in the order");
        assert_eq!(provider_after("off")?, libdir.join(StandIn::Vendor.stock_library()));
        assert_eq!(snapshot()?, before);
        fs::write(config.join(format!("{round}.driver")), text)?;
    }
    fs::remove_dir_all(&config)?;
    assert_eq!(provider_after("on")?, home.join("libefa.so.1"));
    Ok(())
}

#[test]
#[ignore = "needs root and the portable packages: cargo xtask test-packages"]
fn the_portable_rpm_installs_survives_upgrades_and_goes() -> Result<()> {
    let Some(root) = or_skip("the RPM", ScratchRoot::minimal("bookworm"))? else {
        return Ok(());
    };
    let packages = released(Architecture::HOST)?;
    let system = System::new(root, &[packages.rpm, packages.tarball], "rpm libnl-route-3-200", TARBALL_SIM)?;
    system.run(UNPACK_TARBALL)?;
    system.prepare_for_stand_ins()?;
    // On an RPM distribution, ldconfig scans /usr/lib64 after the folders that ld.so.conf.d names.
    system.run("echo /usr/lib64 >>/etc/ld.so.conf")?;

    install_stock(&system, StandIn::Distribution)?;
    system.assert_provider(StandIn::Distribution.stock_library())?;
    let stock = system.state(VERIFY_STOCK)?;
    assert_eq!(system.run(&format!("{INSTALL} 2>&1; {VERIFY_STOCK_CODE}; rpm --verify libefa-rs"))?.trim(), "");
    system.assert_ours()?;
    system.assert_tools()?;
    system.assert_disabling_gives(StandIn::Distribution.stock_library())?;
    system.run("rpm --erase libefa-rs")?;
    system.assert_state(VERIFY_STOCK, &stock)?;
    system.assert_provider(StandIn::Distribution.stock_library())?;

    // Installing it over itself runs the scripts of an upgrade.
    system.run(&format!("{INSTALL}; {INSTALL}"))?;
    assert_eq!(system.run("rpm --query --queryformat '%{VERSION}' libefa-rs")?, VERSION);
    system.assert_ours()?;
    let found = system.run("ldconfig --print-cache | grep -F 'libefa.so ('")?;
    assert!(found.lines().next().is_some_and(|first| first.ends_with("/libefa-rs/libefa.so")), "{found}");
    system.meet_upgrades(|stand_in| install_stock(&system, stand_in))?;

    system.run("rpm --erase libefa-rs")?;
    system.assert_provider(StandIn::Vendor.stock_library())?;
    assert_eq!(system.run("find /etc /usr -name '*libefa-rs*'")?, "");
    system.run(INSTALL)?;
    system.assert_ours()
}
