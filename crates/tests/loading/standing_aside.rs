// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Where the provider cannot serve, or is asked not to, a program works as it would without it.

use std::fs;
use std::path::Path;
use std::slice;

use anyhow::Result;

use crate::host::Setup::{self, Installed, Launched, Preloaded, Stock, Upgraded};
use crate::host::{Host, Printed, client, listed_by, served_by};

const WITH_OURS: [Setup; 4] = [Launched, Preloaded, Installed, Upgraded];
const UNKNOWN_ABI: &str = "libibverbs has the unknown ABI IBVERBS_PRIVATE_66, and libefa-rs knows rdma-core up to 65";

/// These lines, and the one that says why `stock` has the device.
#[track_caller]
fn assert_stood_aside(printed: Printed, stdout: &[String], stock: &Path, why: &str) {
    assert_eq!(printed.stdout, stdout);
    let [line] = &printed.stderr[..] else { panic!("not one line: {:?}", printed.stderr) };
    let said =
        line.strip_prefix("libefa: standing aside for the stock provider ").and_then(|rest| rest.split_once(": "));
    assert_eq!(said.map(|(path, why)| (fs::canonicalize(path).unwrap(), why)), Some((stock.to_owned(), why)), "{line}");
}

#[test]
fn on_an_unknown_abi() -> Result<()> {
    for setup in WITH_OURS {
        let host = Host::new(65, "66", setup)?;
        let (listed, served) = (listed_by(&host.stock), served_by(&host.stock));
        assert_stood_aside(host.run_linked()?, slice::from_ref(&served), &host.stock, UNKNOWN_ABI);
        let printed = host.load(&[("list", Path::new("libibverbs.so.1")), ("exercise", &client()?)])?;
        match setup {
            // The new plugin has our SONAME, so the client's dependency is met and we are never loaded.
            Upgraded => assert_eq!(printed, Printed::only(&[listed, served])),
            _ => assert_stood_aside(printed, &[listed, served], &host.stock, UNKNOWN_ABI),
        }
    }
    Ok(())
}

#[test]
fn wherever_the_stock_file_has_been_kept() -> Result<()> {
    for folder in ["", "libefa-rs-stock"] {
        let host = Host::new(65, "66", Installed)?;
        fs::remove_file(host.rdma.lib_dir.join("libefa-rs-stock/libefa-rdmav66.so"))?;
        let stock = host.rdma.lib_dir.join(folder).join(host.stock.file_name().unwrap());
        fs::rename(&host.stock, &stock)?;
        // The provider of an earlier release is passed over.
        fs::copy(
            testbed::RdmaCore::conda(64)?.stock_provider()?,
            host.rdma.lib_dir.join("libefa-rs-stock/libefa.so.1.0"),
        )?;
        assert_stood_aside(host.run_linked()?, &[served_by(&stock)], &stock, UNKNOWN_ABI);
    }
    Ok(())
}

#[test]
fn efa_is_disabled_only_if_there_is_no_stock_provider() -> Result<()> {
    for (abi, disable, why) in [("66", "", UNKNOWN_ABI), ("65", "1", "LIBEFA_DISABLE is set")] {
        let host = Host::new(65, abi, Installed)?.env("LIBEFA_DISABLE", disable);
        fs::remove_file(&host.stock)?;
        let stderr = vec![format!("libefa: EFA devices are disabled: {why}; found no stock provider")];
        assert_eq!(host.run_linked()?, Printed { stdout: vec!["no device".into()], stderr });
    }
    Ok(())
}

#[test]
fn quietly_on_request() -> Result<()> {
    for setup in [Launched, Preloaded, Installed] {
        let host = Host::new(65, "65", setup)?.env("LIBEFA_DISABLE", "1");
        assert_eq!(host.run_linked()?, Printed::only(&[served_by(&host.stock)]));
        assert_eq!(host.load(&[("list", Path::new("libibverbs.so.1"))])?, Printed::only(&[listed_by(&host.stock)]));
        let host = host.env("LIBEFA_DISABLE", "0");
        assert_eq!(host.run_linked()?, Printed::only(&[served_by(&host.ours)]));
    }
    Ok(())
}

/// A preloaded library's constructor runs last, by when libibverbs has loaded its own plugin.
#[test]
fn when_another_constructor_has_listed_the_devices_first() -> Result<()> {
    for setup in [Stock, Launched, Preloaded, Installed] {
        let host = Host::new(65, "65", setup)?;
        let twice = |provider| [served_by(provider), served_by(provider)];
        match setup {
            Preloaded => assert_stood_aside(host.run_early()?, &twice(&host.stock), &host.stock, "it was loaded first"),
            _ => assert_eq!(host.run_early()?, Printed::only(&twice(host.provider()))),
        }
    }
    Ok(())
}

#[test]
fn when_the_program_has_loaded_the_stock_provider_first() -> Result<()> {
    let host = Host::new(65, "65", Installed)?;
    let printed = host.load(&[("local", &host.stock), ("global", &host.ours), ("exercise", &client()?)])?;
    assert_stood_aside(printed, &[served_by(&host.stock)], &host.stock, "it was loaded first");
    Ok(())
}

/// One process, in which the same `efadv_*` functions serve one device and forward for the other.
#[test]
fn for_one_libibverbs_while_serving_another() -> Result<()> {
    let host = Host::new(65, "66", Installed)?;
    let (bundle, client) = (host.bundle(56)?, client()?);
    let printed = host.load(&[("local", &bundle.libibverbs), ("exercise", &bundle.client), ("exercise", &client)])?;
    let expected = [served_by(&host.ours) + " without counters", served_by(&host.stock)];
    assert_stood_aside(printed, &expected, &host.stock, UNKNOWN_ABI);
    Ok(())
}

/// Printing the line is a cancellation point, and the thread holds the dynamic loader's lock.
#[test]
fn from_a_thread_that_has_been_cancelled() -> Result<()> {
    let host = Host::new(65, "66", Installed)?;
    // The constructors of libibverbs' own dependencies are not safe from cancellation, so they run beforehand.
    let printed = host.load(&[
        ("local", Path::new("libibverbs.so.1")),
        ("cancelled", Path::new("libefa.so.1")),
        ("exercise", &client()?),
    ])?;
    assert_stood_aside(printed, &[served_by(&host.stock)], &host.stock, UNKNOWN_ABI);
    Ok(())
}
