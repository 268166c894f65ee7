// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The provider loads wherever the stock one does, whatever else is in the process, and stands aside there too.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use testbed::{CProgram, CommandExt, Missing, RdmaCore, artefacts, debian, or_skip, time_limited};

use crate::host::Setup::{Installed, Launched, Preloaded, Stock};
use crate::host::{Host, client, host_program, listed_by, served_by};

/// Calls `check` with each kind of host, and the provider that its programs must get.
fn on_every_host(check: impl Fn(Host, &Path) -> Result<()>) -> Result<()> {
    for setup in [Stock, Launched, Preloaded, Installed] {
        for (abi, disable) in [("65", "0"), ("65", "1"), ("66", "0")] {
            let host = Host::new(65, abi, setup)?.env("LIBEFA_DISABLE", disable);
            let provider = if (abi, disable) == ("65", "0") { host.provider() } else { &host.stock }.to_owned();
            check(host, &provider)?;
        }
    }
    Ok(())
}

fn allocator(package: &str, installed: &str) -> Result<Option<PathBuf>> {
    or_skip(package, debian::ensure(&[package]).map(|()| debian::path(installed)))
}

/// gVisor's vDSO is linked so. Its addresses are above the base at which it is loaded, as relocated ones would be.
#[test]
fn beside_a_library_that_is_linked_for_a_high_address() -> Result<()> {
    let library = CProgram::new("libhigh.so").standalone().source(artefacts::generated_file("high.c", "int high;\n")?);
    let library = library.flag("-fPIC").library("-shared").library("-Wl,--default-symver,-soname,libhigh.so");
    let library = library.library("-Wl,-Ttext-segment=0xffffffffff700000").build(&RdmaCore::latest()?)?;
    on_every_host(|host, provider| {
        assert_eq!(host.preload(library.clone()).run_linked()?.stdout, [served_by(provider)]);
        Ok(())
    })
}

/// There is no device in there, so this only loads.
#[test]
fn under_gvisor() -> Result<()> {
    let gvisor = || {
        let mut command = time_limited("runsc", Duration::from_secs(120));
        command.args(["--rootless", "--network=none", "do"]).current_dir("/");
        command
    };
    let works = debian::ensure_program("runsc", "runsc")
        .and_then(|()| gvisor().arg("true").stdout_text().map_err(|error| Missing(format!("{error:#}")).into()));
    if or_skip("gVisor", works)?.is_none() {
        return Ok(());
    }
    let (rdma, script) = (RdmaCore::latest()?, r#"for library; do "$0" "local=$library" || exit; echo loaded; done"#);
    let mut command = gvisor();
    command.arg("env").arg(format!("LD_LIBRARY_PATH={}", rdma.lib_dir.display())).arg(artefacts::libefa_run()?);
    command.args(["sh", "-c", script]).arg(host_program().build(&rdma)?);
    assert_eq!(command.args([rdma.stock_provider()?, artefacts::provider()?]).stdout_text()?, "loaded\nloaded\n");
    Ok(())
}

#[test]
fn on_tcmalloc() -> Result<()> {
    let path = format!("/usr/lib/{}-linux-gnu/libtcmalloc_minimal.so.4", env::consts::ARCH);
    let Some(tcmalloc) = allocator("libtcmalloc-minimal4", &path)? else { return Ok(()) };
    on_every_host(|host, provider| {
        assert_eq!(host.run_linked_with(&[&tcmalloc, &client()?])?.stdout, [served_by(provider)]);
        assert_eq!(host.preload(tcmalloc.clone()).run_linked()?.stdout, [served_by(provider)]);
        Ok(())
    })
}

/// A read before a block, or in the other mode after it, is a fault.
#[test]
fn on_electric_fence() -> Result<()> {
    let Some(fence) = allocator("electric-fence", "/usr/lib/libefence.so.0")? else { return Ok(()) };
    for (setup, below) in [(Stock, "1"), (Installed, "1"), (Stock, "0"), (Installed, "0")] {
        let host = Host::new(65, "65", setup)?.preload(fence.clone()).env("EF_PROTECT_BELOW", below);
        let host = host.env("EF_ALIGNMENT", "16").env("EF_ALLOW_MALLOC_0", "1");
        assert_eq!(host.run_linked()?.stdout, [served_by(host.provider())]);
    }
    Ok(())
}

/// That is 16 KiB on x86-64.
#[test]
fn from_a_thread_with_the_least_stack() -> Result<()> {
    let (libibverbs, client) = (Path::new("libibverbs.so.1"), client()?);
    on_every_host(|host, provider| {
        for library in [&client, libibverbs] {
            let printed = host.load(&[("small", library), ("list", libibverbs)])?;
            assert_eq!(printed.stdout, [listed_by(provider)]);
        }
        Ok(())
    })
}
