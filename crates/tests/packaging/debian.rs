// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The life of the Debian packages, built from source or portable, on scratch Debian systems.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::Result;
use dist::portable::Architecture;
use dist::{ScratchRoot, VERSION, debs, entries, library_name, loaded_providers, tarball};
use testbed::{CommandExt, artefacts, or_skip, root};

use crate::portable::{TARBALL_SIM, UNPACK_TARBALL, released};
use crate::stand_in::StandIn;
use crate::system::{APT_INSTALL, System};

/// Names a folder of packages to test, in place of building them.
const PACKAGES_VARIABLE: &str = "LIBEFA_DEBS";

const INSTALL: &str = "dpkg --install /packages/libefa-rs_*.deb /packages/libefa-rs-dev_*.deb";
const DPKG_STATE: &str = "dpkg-divert --list; dpkg --verify ibverbs-providers libibverbs-dev";

/// Requires that Debian's `ibv_devinfo` loads the EFA provider with this file name alone, and still loads others.
fn assert_provider(system: &System, name: &str) -> Result<()> {
    system.run("ldconfig")?;
    system.assert_provider(name)?;
    let output = system.run(&format!("{} run -- env LD_DEBUG=files ibv_devinfo 2>&1", system.sim))?;
    assert!(output.contains("PORT_ACTIVE"), "{output}");
    let is_another = |line: &str| line.contains("calling init:") && line.contains("libmlx5");
    assert!(output.lines().any(is_another), "mlx5 did not load");

    let loaded = Vec::from_iter(loaded_providers(&output));
    assert_eq!(loaded.len(), 1, "{loaded:?}");
    let files = system.run(&format!("realpath {} /usr/lib/*/libefa.so.1", loaded[0]))?;
    assert!(files.lines().all(|file| file.ends_with(&format!("/{name}"))), "{files} is not {name}");
    Ok(())
}

fn assert_ours(system: &System) -> Result<()> {
    assert_provider(system, &library_name())
}

fn stock_library(system: &System) -> Result<String> {
    Ok(system.run(r"dpkg --listfiles ibverbs-providers | grep -o 'libefa\.so\.1\..*'")?.trim().into())
}

fn assert_stock(system: &System) -> Result<()> {
    assert_provider(system, &stock_library(system)?)?;
    assert_eq!(system.run("dpkg-divert --list '*efa*'")?, "");
    Ok(())
}

fn packages() -> Result<Vec<PathBuf>> {
    if let Some(dir) = env::var_os(PACKAGES_VARIABLE) {
        return entries(&root().join(dir));
    }
    let out = artefacts::target_dir().join("test-packages");
    fs::create_dir_all(&out)?;
    debs::build_in_scratch_root(&tarball::make(&out)?, &out)
}

fn install_then_remove_or_purge(system: &System, install: &str, names: &str) -> Result<()> {
    assert_stock(system)?;
    let stock = system.state(DPKG_STATE)?;
    for way_out in ["--remove", "--purge"] {
        system.run(install)?;
        assert_ours(system)?;
        system.assert_tools()?;
        system.assert_disabling_gives(&stock_library(system)?)?;
        system.run(&format!("dpkg {way_out} {names}"))?;
        system.assert_state(DPKG_STATE, &stock)?;
        assert_stock(system)?;
    }
    Ok(())
}

/// The call is one that Debian 12's own header and library lack.
fn build_a_program(system: &System) -> Result<()> {
    system.run(INSTALL)?;
    let program = r#"#include <infiniband/efadv.h>
        int main(void) {
            struct efadv_sq_depth_attr attr = { 0 };
            struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
            return efadv_get_max_sq_depth(context, &attr, sizeof(attr)) <= 0;
        }"#;
    fs::write(system.root.path("/tmp/depth.c"), program)?;
    let page = system.run(
        "cc -Wall -Werror /tmp/depth.c -o /tmp/depth $(pkg-config --cflags --libs 'libefa >= 1.7' libibverbs)
        efa-sim run -- /tmp/depth
        efa-sim run -- efa-doctor >&2
        zcat /usr/share/man/man7/efadv.7.gz",
    )?;
    assert!(page == fs::read_to_string(root().join("man/efadv.7"))?);
    Ok(())
}

/// The first release shipped and diverted a link for every private ABI. Those that are not in use must go.
fn upgrade_from_the_first_release(system: &System) -> Result<()> {
    system.run(&format!(
        r#"dpkg --purge libefa-rs-dev libefa-rs
        dpkg-deb --raw-extract /packages/libefa-rs_*.deb /tmp/first
        cd /tmp/first
        sed -i 's/^Version: .*/Version: 0.0.1/' DEBIAN/control
        plugins=$(echo usr/lib/*-gnu)/libibverbs
        mkdir $plugins
        for abi in 34 57; do
            ln -s ../{} $plugins/libefa-rdmav$abi.so
            sed -i "s|^shipped='|&/$plugins/libefa-rdmav$abi.so |" DEBIAN/p*
        done
        dpkg-deb -Znone --build . /tmp/first.deb
        dpkg --install /tmp/first.deb
        dpkg-divert --list '*rdmav57*' | grep -q rdmav57"#,
        library_name()
    ))?;
    system.run(INSTALL)?;
    assert_eq!(system.run("dpkg-divert --list '*rdmav57*'")?, "");
    assert_ours(system)
}

/// Installs a stand-in as `libibverbs1` and `ibverbs-providers`, each in a run of dpkg of its own.
fn install_stand_in(system: &System, stand_in: StandIn) -> Result<String> {
    let libdir = format!("/usr/lib/{}-linux-gnu", Architecture::HOST);
    let trees = system.root.path("/tmp/stand-in");
    stand_in.write_libibverbs(&trees.join("libibverbs1"), &libdir, "/etc")?;
    stand_in.write_provider(&trees.join("ibverbs-providers"), &libdir, "/etc")?;
    system.run(&format!(
        r#"cd /tmp/stand-in
        for package in libibverbs1 ibverbs-providers; do
            mkdir $package/DEBIAN
            printf '%s\n' "Package: $package" 'Version: {}-1' "Architecture: $(dpkg --print-architecture)" \
                'Maintainer: none' 'Description: a stand-in' >$package/DEBIAN/control
            echo 'activate-noawait ldconfig' >$package/DEBIAN/triggers
            dpkg-deb -Znone --build $package
            dpkg --install $package.deb 2>&1
        done
        rm -r /tmp/stand-in
        # The stand-in has no other provider.
        find /etc/libibverbs.d -name '*.driver' ! -name efa.driver -delete
        apt-get check"#,
        stand_in.package_version()
    ))
}

/// Ends with a vendor's rdma-core, on which `install` puts our package again after its removal.
fn meet_other_builds_of_rdma_core(system: &System, install: &str) -> Result<()> {
    system.prepare_for_stand_ins()?;
    system.meet_upgrades(|stand_in| install_stand_in(system, stand_in))?;
    let diversions = system.run("dpkg-divert --list '*rdmav*'")?;
    for stand_in in [StandIn::Distribution, StandIn::Vendor, StandIn::UnknownAbi] {
        assert_eq!(diversions.contains(&stand_in.plugin()), stand_in == StandIn::Vendor, "{diversions}");
    }

    for stand_in in [StandIn::LaterSymbols, StandIn::Vendor] {
        install_stand_in(system, stand_in)?;
        system.run("dpkg --remove libefa-rs")?;
        system.assert_provider(stand_in.stock_library())?;
        let left = "dpkg-divert --list '*efa*'; find /etc /usr/lib -name '*libefa-rs*' -o -name 'libefa*' -xtype l";
        assert_eq!(system.run(left)?, "");
        system.run(install)?;
    }
    system.assert_ours()
}

fn upgrade_to_debian_13s_rdma_core(system: &System) -> Result<()> {
    let upgrade = format!(
        "sed -i s/bookworm/trixie/ /etc/apt/sources.list
        apt-get update
        {APT_INSTALL} libibverbs1 ibverbs-providers ibverbs-utils"
    );
    system.root.online(&upgrade).stdout_text()?;
    let release = system.run("realpath /usr/lib/*/libibverbs.so.1")?;
    assert!(release.contains(".56."), "{release}");
    assert_ours(system)?;
    system.run("dpkg --remove libefa-rs")?;
    assert_eq!(system.run("dpkg --verify ibverbs-providers")?, "");
    assert_stock(system)
}

#[test]
#[ignore = "needs root and a release build of its own: cargo xtask test-packages"]
fn the_packages_build_install_upgrade_and_go() -> Result<()> {
    let Some(root) = or_skip("the Debian packages", ScratchRoot::minimal("bookworm"))? else {
        return Ok(());
    };
    let files = packages()?;
    let stock = "ibverbs-utils libibverbs-dev gcc libc6-dev pkgconf /packages/libefa-rs-tools_*.deb";
    let system = System::new(root, &files, stock, "efa-sim")?;
    install_then_remove_or_purge(&system, INSTALL, "libefa-rs-dev libefa-rs")?;
    build_a_program(&system)?;
    upgrade_from_the_first_release(&system)?;
    system.run("dpkg --remove libefa-rs-dev libibverbs-dev")?;
    upgrade_to_debian_13s_rdma_core(&system)?;

    let install = "dpkg --install /packages/libefa-rs_*.deb";
    system.run(install)?;
    meet_other_builds_of_rdma_core(&system, install)
}

fn the_portable_deb_on(suite: &str) -> Result<()> {
    let Some(root) = or_skip("the portable .deb", ScratchRoot::minimal(suite))? else {
        return Ok(());
    };
    let packages = released(Architecture::HOST)?;
    let system = System::new(root, &[packages.deb, packages.tarball], "ibverbs-utils libibverbs-dev", TARBALL_SIM)?;
    system.run(UNPACK_TARBALL)?;
    let install = format!("{APT_INSTALL} /packages/libefa-rs_*.deb");
    install_then_remove_or_purge(&system, &install, "libefa-rs")?;

    system.run(&format!("{install}; {install} --reinstall; dpkg --remove libibverbs-dev"))?;
    assert_eq!(system.run("dpkg --verify libefa-rs")?, "");
    assert_ours(&system)?;
    meet_other_builds_of_rdma_core(&system, &install)
}

#[test]
#[ignore = "needs root and the portable packages: cargo xtask test-packages"]
fn the_portable_deb_works_on_debian_12() -> Result<()> {
    the_portable_deb_on("bookworm")
}

#[test]
#[ignore = "needs root and the portable packages: cargo xtask test-packages"]
fn the_portable_deb_works_on_debian_13() -> Result<()> {
    the_portable_deb_on("trixie")
}

/// These repeat what the Rust sources say, and only the long test would notice a difference.
#[test]
fn the_control_files_are_up_to_date() -> Result<()> {
    let read = |name| fs::read_to_string(root().join(name));
    assert!(read("debian/changelog")?.starts_with(&format!("libefa-rs ({VERSION}-")));

    let mut exported = BTreeSet::new();
    for line in read("libefa.map")?.lines().filter(|l| l.starts_with("EFA_")) {
        let mut words = line.split([' ', ';']);
        let node = words.next().unwrap_or_default();
        let functions = words.filter(|word| word.starts_with("efadv_"));
        exported.extend(functions.chain([node]).map(|name| format!("{name}@{node}")));
    }
    let symbols = read("debian/libefa-rs.symbols")?;
    let listed = symbols.split_whitespace().filter(|word| word.contains('@'));
    assert_eq!(listed.map(String::from).collect::<BTreeSet<_>>(), exported);
    Ok(())
}
