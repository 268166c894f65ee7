// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The provider and `libefa-run`'s stand-in for it, as the dynamic loader sees their files.

use std::path::Path;

use anyhow::Result;
use testbed::{RdmaCore, artefacts, or_skip};
use tests::elf::Elf;

use crate::host::beside_launcher;

fn needed_besides_libc(library: &Path) -> Result<Vec<String>> {
    // Before glibc 2.34 it was several files.
    let is_libc = |name: &String| ["libc.so.6", "libdl.so.2", "libpthread.so.0"].contains(&name.as_str());
    Ok(Elf::read(library)?.needed.into_iter().filter(|name| !is_libc(name)).collect())
}

#[test]
fn exports_versions_and_soname_equal_the_stock_librarys() -> Result<()> {
    let Some(rdma) = or_skip("the comparison with the stock library", RdmaCore::latest())? else {
        return Ok(());
    };
    let stock = Elf::read(&rdma.stock_provider()?)?;
    assert_eq!(stock.exports.iter().filter(|export| export.is_function).count(), 13);
    assert_eq!(stock.versions.last().unwrap(), &["EFA_1.7", "EFA_1.6"]);
    assert_eq!(stock.soname.as_deref(), Some("libefa.so.1"));
    for library in [artefacts::provider()?, beside_launcher("libefa_run.so")?] {
        let ours = Elf::read(&library)?;
        assert_eq!((&ours.exports, &ours.versions, &ours.soname), (&stock.exports, &stock.versions, &stock.soname));
    }
    Ok(())
}

#[test]
fn only_the_provider_needs_libibverbs_and_none_needs_more() -> Result<()> {
    let ours = artefacts::provider()?;
    assert_eq!(needed_besides_libc(&ours)?, ["libibverbs.so.1"]);
    assert!(Elf::read(&ours)?.needed_versions.iter().all(|version| version.starts_with("GLIBC_")));
    for preloaded in ["libefa_run.so", "libefa_require.so"] {
        assert_eq!(needed_besides_libc(&beside_launcher(preloaded)?)?, [""; 0]);
    }
    Ok(())
}
