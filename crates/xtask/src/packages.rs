// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `cargo xtask dist` and `cargo xtask test-packages`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dist::portable::{self, Architecture, Binaries, Packages, Tools};
use dist::{debs, tarball};
use testbed::{CommandExt, artefacts, cargo};

/// The arguments of `cargo xtask dist`.
#[derive(clap::Args)]
pub struct Args {
    /// Make only the source tarball
    #[arg(long, conflicts_with = "scratch_root")]
    source_only: bool,
    /// Build in a scratch Debian 12 root, as root, and run lintian [default: only if the host lacks the build tools]
    #[arg(long)]
    scratch_root: bool,
    /// Make a tarball, an RPM, a .deb and a wheel of binaries that need only glibc 2.28, and nothing else
    #[arg(long, conflicts_with_all = ["source_only", "scratch_root"])]
    portable: bool,
    /// With --portable, build for this architecture alone [default: both]
    #[arg(long, value_name = "NAME", requires = "portable")]
    arch: Option<Architecture>,
}

/// Makes the packages, and prints their paths.
pub fn run(args: &Args) -> Result<()> {
    let architectures = args.arch.map_or(Architecture::ALL.into(), |only| vec![only]);
    if args.portable {
        // A missing cross compiler should be named now, and not after the other architecture's build.
        architectures.iter().try_for_each(|architecture| architecture.linker().map(drop))?;
    }
    let out = artefacts::target_dir().join("dist");
    // Packages of an earlier version would match the user's *.deb too.
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir_all(&out)?;

    let mut files = if args.portable { build_portable(&architectures, &out)? } else { build_from_source(args, &out)? };
    files.push(portable::write_checksums(&out, &files)?);
    for file in files {
        println!("{}", file.display());
    }
    Ok(())
}

/// Makes the source tarball, and the Debian packages from it.
fn build_from_source(args: &Args, out: &Path) -> Result<Vec<PathBuf>> {
    let tarball = tarball::make(out)?;
    let packages = if args.source_only {
        Vec::new()
    } else if args.scratch_root {
        debs::build_in_scratch_root(&tarball, out)?
    } else if let Err(lack) = debs::check_host() {
        eprintln!("This host cannot build the packages, so a scratch root will: {lack:#}");
        debs::build_in_scratch_root(&tarball, out)
            .context("the scratch root's build failed; to build on this host, run `sudo apt-get build-dep ./`")?
    } else {
        debs::build_on_host(&tarball, out)?
    };
    Ok([vec![tarball], packages].concat())
}

fn build_portable(architectures: &[Architecture], out: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for &architecture in architectures {
        eprintln!("Building the packages for {architecture}");
        files.extend(Packages::make(&Binaries::build(architecture, Tools::Optimised)?, out)?.into_files());
    }
    Ok(files)
}

/// The arguments of `cargo xtask test-packages`.
#[derive(clap::Args)]
pub struct TestArgs {
    /// Run only the tests whose names contain one of these, such as portable, rpm, deb, wheel, tarball or git
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

/// Runs the packaging tests that are too long for `cargo xtask test`, or need root.
pub fn test(args: &TestArgs) -> Result<()> {
    cargo()
        .args(["test", "--locked", "--package=tests", "--test=packaging"])
        .args(["--", "--ignored", "--test-threads=1"])
        .args(&args.names)
        .run()
}
