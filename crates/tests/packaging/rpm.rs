// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The RPM's life in a scratch root that is laid out as an RPM distribution's, with stand-ins for its libibverbs.

use std::fs;

use anyhow::Result;
use dist::portable::{Architecture, rpmbuild};
use dist::{ScratchRoot, VERSION};
use testbed::{CommandExt, RdmaCore, or_skip};

use crate::portable::{TARBALL_SIM, UNPACK_TARBALL, released};
use crate::stand_in::StandIn;
use crate::system::System;

/// Without the first option, Debian's rpm prints a warning.
const INSTALL: &str = "rpm --force-debian --upgrade --replacepkgs /packages/libefa-rs-*.rpm";
/// Prints nothing unless a file of the stock package has changed.
const VERIFY_STOCK: &str = "rpm --verify libibverbs";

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
    fs::create_dir(tree.join("usr/bin"))?;
    fs::copy(RdmaCore::conda(56)?.program("ibv_ud_pingpong"), tree.join("usr/bin/ibv_ud_pingpong"))?;
    fs::write(&spec, STOCK_SPEC)?;
    rpmbuild(top.path())?
        .arg(format!("--define=stock_version {}", stand_in.package_version()))
        .args(["--define=__os_install_post %{nil}", "--define=_build_id_links none"])
        .arg(spec)
        .stdout_text()?;
    system.run(&format!("rpm --upgrade --oldpackage /tmp/.tmp*/libibverbs-*.rpm 2>&1; {VERIFY_STOCK}"))
}

/// On a file system that hashes names, the place of a `.driver` file in its folder is a matter of chance.
fn ours_loads_first_among_any_other_files(system: &System) -> Result<()> {
    let served = system.run(&format!(
        "for round in $(seq 20); do
            rm /etc/libibverbs.d/libefa-rs-*
            for number in $(seq $round); do echo '#' >/etc/libibverbs.d/other-$round-$number; done
            /usr/lib64/libefa-rs/switch on
            {TARBALL_SIM} run -- /probes/plain
            rm /etc/libibverbs.d/other-*
        done"
    ))?;
    assert_eq!(served.matches("/libefa-rs/libefa.so.1.999.").count(), 20, "{served}");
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
    assert_eq!(system.run(&format!("{INSTALL} 2>&1; {VERIFY_STOCK}; rpm --verify libefa-rs"))?.trim(), "");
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
    ours_loads_first_among_any_other_files(&system)?;
    system.meet_upgrades(|stand_in| install_stock(&system, stand_in))?;

    system.run("rpm --erase libefa-rs")?;
    system.assert_provider(StandIn::Vendor.stock_library())?;
    assert_eq!(system.run("find /etc /usr -name '*libefa-rs*'")?, "");
    system.run(INSTALL)?;
    system.assert_ours()
}
