//! `cargo xtask dist` and `cargo xtask test-packages`.

use std::fs;

use anyhow::{Context, Result};
use dist::{debs, tarball};
use testbed::{CommandExt, artefacts, cargo};

#[derive(clap::Args)]
pub struct Args {
    /// Make only the source tarball
    #[arg(long, conflicts_with = "scratch_root")]
    source_only: bool,
    /// Build in a scratch Debian 12 root, as root, and run lintian [default: only if the host lacks the build tools]
    #[arg(long)]
    scratch_root: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let out = artefacts::target_dir().join("dist");
    // Packages of an earlier version would match the user's *.deb too.
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir_all(&out)?;
    let tarball = tarball::make(&out)?;

    let files = if args.source_only {
        Vec::new()
    } else if args.scratch_root {
        debs::build_in_scratch_root(&tarball, &out)?
    } else if let Err(lack) = debs::check_host() {
        eprintln!("This host cannot build the packages, so a scratch root will: {lack:#}");
        debs::build_in_scratch_root(&tarball, &out)
            .context("the scratch root's build failed; to build on this host, run `sudo apt-get build-dep ./`")?
    } else {
        debs::build_on_host(&tarball, &out)?
    };
    for file in [tarball].iter().chain(&files) {
        println!("{}", file.display());
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct TestArgs {
    /// Run only the tests whose names contain one of these, such as packages, tarball or git
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

pub fn test(args: &TestArgs) -> Result<()> {
    cargo()
        .args(["test", "--locked", "--package=tests", "--test=packaging"])
        .args(["--", "--ignored", "--test-threads=1"])
        .args(&args.names)
        .run()
}
