// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The provider serves the libibverbs that calls it, however either came into the process.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::slice;

use anyhow::Result;
use testbed::rebuilt::VENDORS_ABI;

use crate::host::Setup::{self, Installed, Launched, Preloaded, Stock};
use crate::host::{Host, Printed, client, listed_by, served_by};

const EACH: [Setup; 4] = [Stock, Launched, Preloaded, Installed];

fn installed_libibverbs() -> &'static Path {
    Path::new("libibverbs.so.1")
}

#[test]
fn linked_or_loaded_in_any_scope() -> Result<()> {
    for setup in EACH {
        let (host, client) = (Host::new(65, "65", setup)?, client()?);
        let (listed, served) = (listed_by(host.provider()), served_by(host.provider()));
        assert_eq!(host.run_linked()?, Printed::only(slice::from_ref(&served)));
        assert_eq!(host.load(&[("exercise", &client)])?, Printed::only(slice::from_ref(&served)));
        for scope in ["local", "global"] {
            let by_the_program = [(scope, Path::new("libefa.so.1")), ("list", installed_libibverbs())];
            assert_eq!(host.load(&by_the_program)?, Printed::only(slice::from_ref(&listed)));
            let by_libibverbs =
                [(scope, installed_libibverbs()), ("list", installed_libibverbs()), ("exercise", &client)];
            assert_eq!(host.load(&by_libibverbs)?, Printed::only(&[listed.clone(), served.clone()]));
        }
    }
    Ok(())
}

/// UCCL opens the development link, `libefa.so`.
#[test]
fn every_name_leads_to_the_provider_that_has_the_device() -> Result<()> {
    let mut forced = Host::new(65, "65", Stock)?;
    forced.sim_options = vec!["--provider".into(), forced.ours.clone().into()];
    let hosts = [Stock, Launched, Installed].map(|setup| Host::new(65, "65", setup)).into_iter();
    for host in hosts.chain([Ok(forced)]) {
        let host = host?;
        let provider = if host.sim_options.is_empty() { host.provider() } else { &host.ours };
        let [link, soname] = ["libefa.so", "libefa.so.1"].map(Path::new);
        let printed =
            host.load(&[("local", link), ("list", installed_libibverbs()), ("query", link), ("query", soname)])?;
        assert_eq!(
            printed,
            Printed::only(&[listed_by(provider), "queried: Success".into(), "queried: Success".into()])
        );
    }
    Ok(())
}

#[test]
fn a_vendors_build_is_served_with_its_backported_counters() -> Result<()> {
    for setup in EACH {
        let host = Host::new(65, VENDORS_ABI, setup)?;
        assert_eq!(host.run_linked()?, Printed::only(&[served_by(host.provider())]));
        assert_eq!(host.load(&[("list", installed_libibverbs())])?, Printed::only(&[listed_by(host.provider())]));
    }
    Ok(())
}

#[test]
fn a_vendors_build_without_counters_is_served_without_them() -> Result<()> {
    let host = Host::new(64, VENDORS_ABI, Installed)?;
    assert_eq!(host.run_linked()?, Printed::only(&[served_by(&host.ours) + " without counters"]));
    Ok(())
}

#[test]
fn a_bundled_libibverbs_in_the_global_scope_leaves_the_installed_one_working() -> Result<()> {
    for setup in EACH {
        let host = Host::new(65, "65", setup)?;
        let bundle = host.bundle(56)?;
        let steps =
            [("global", &*bundle.libibverbs), ("local", Path::new("libefa.so.1")), ("list", installed_libibverbs())];
        assert_eq!(host.load(&steps)?, Printed::only(&[listed_by(host.provider())]));
    }
    Ok(())
}

/// NIXL's wheel is built so. The C provider cannot serve it, because its ABI is another.
#[test]
fn a_client_of_a_bundled_libibverbs_is_served_beside_one_of_the_installed() -> Result<()> {
    for scope in ["local", "global"] {
        let host = Host::new(65, "65", Installed)?;
        let bundle = host.bundle(56)?;
        let steps = [(scope, &*bundle.libibverbs), ("exercise", &bundle.client), ("list", installed_libibverbs())];
        let expected = [served_by(&host.ours) + " without counters", listed_by(&host.ours)];
        assert_eq!(host.load(&steps)?, Printed::only(&expected));
    }
    Ok(())
}

#[test]
fn a_bundled_libibverbs_may_load_the_installed_plugin() -> Result<()> {
    // The second host has the bundle's ABI, with another layout.
    for (installed, abi, bundled) in [(65, "65", 56), (63, "59", 59)] {
        let host = Host::new(installed, abi, Installed)?;
        let bundle = host.bundle(bundled)?;
        fs::remove_file(&bundle.plugin)?;
        symlink(&host.ours, &bundle.plugin)?;
        let printed = host.load(&[("list", &bundle.libibverbs), ("list", installed_libibverbs())])?;
        assert_eq!(printed, Printed::only(&[listed_by(&host.ours), listed_by(&host.ours)]));
    }
    Ok(())
}

/// The installed libibverbs then calls the bundle's private functions, which would overrun its smaller table.
#[test]
fn a_libibverbs_that_another_shadows_is_left_alone() -> Result<()> {
    let host = Host::new(59, "59", Installed)?;
    let bundle = host.bundle(63)?;
    fs::remove_file(&bundle.plugin)?;
    let steps = [("global", &*bundle.libibverbs), ("exercise", &bundle.client), ("list", installed_libibverbs())];
    let expected = [served_by(&host.ours) + " without counters", "no device".into()];
    assert_eq!(host.load(&steps)?, Printed::only(&expected));
    Ok(())
}

#[test]
fn a_bundled_provider_keeps_the_devices_of_its_own_libibverbs() -> Result<()> {
    for setup in [Stock, Installed] {
        let host = Host::new(65, "65", setup)?;
        let bundle = host.bundle(56)?;
        let printed = host.load(&[("local", &bundle.stock), ("exercise", &client()?), ("list", &bundle.libibverbs)])?;
        assert_eq!(printed, Printed::only(&[served_by(host.provider()), listed_by(&bundle.stock)]));
    }
    Ok(())
}
