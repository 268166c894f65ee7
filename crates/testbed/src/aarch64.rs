// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Building for aarch64 on another architecture, and running the result under qemu-user.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{CommandExt, RdmaCore, artefacts, conda, debian};

pub(crate) const CC: &str = "aarch64-linux-gnu-gcc";
const PROVIDER_VARIABLE: &str = "LIBEFA_PROVIDER_AARCH64";
const QEMU: &str = "qemu-aarch64-static";
const TRIPLE: &str = "aarch64-unknown-linux-gnu";
/// The same release as in the test of the oldest Rust, so that it is downloaded once.
const RUST: &str = env!("CARGO_PKG_RUST_VERSION");
const PACKAGES: [&str; 3] = ["ibverbs-utils", "libibverbs-dev", "ibverbs-providers"];

/// Returns the command `cargo SUBCOMMAND`, set to build for aarch64. It runs tests under qemu-user.
pub fn cargo(subcommand: &str) -> Result<Command> {
    debian::ensure(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user-static"])?;
    let prefix = conda::environment(&[&format!("rust={RUST}"), &format!("rust-std-{TRIPLE}={RUST}")])?;
    let mut command = conda::cargo(&prefix)?;
    command
        .args([subcommand, "--locked", "--target", TRIPLE, "--target-dir"])
        .arg(target_dir())
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", CC)
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", QEMU)
        .env("QEMU_LD_PREFIX", sysroot()?);
    Ok(command)
}

/// Makes the release build of the provider and returns its path, unless `$LIBEFA_PROVIDER_AARCH64` names another.
pub fn build_provider() -> Result<PathBuf> {
    if env::var_os(PROVIDER_VARIABLE).is_none() {
        cargo("build")?.args(["--release", "--package=libefa"]).run()?;
    }
    provider()
}

pub(crate) fn provider() -> Result<PathBuf> {
    let built = || target_dir().join(TRIPLE).join("release/libefa.so");
    let path = env::var_os(PROVIDER_VARIABLE).map_or_else(built, |path| crate::root().join(path));
    path.canonicalize().with_context(|| format!("no {}", path.display()))
}

/// Returns the options that `efa-sim run` needs if `rdma` is emulated.
pub(crate) fn sim_options(rdma: &RdmaCore) -> Vec<OsString> {
    let library = target_dir().join(TRIPLE).join("debug/libefa_sim.so");
    rdma.sysroot.as_ref().map_or_else(Vec::new, |_| vec!["--library".into(), library.into()])
}

/// Returns the words that start `program`, under the emulator if `rdma` needs it.
pub(crate) fn command_line(rdma: &RdmaCore, program: &OsStr) -> Vec<OsString> {
    match &rdma.sysroot {
        Some(sysroot) => vec![QEMU.into(), "-L".into(), sysroot.into(), program.into()],
        None => vec![program.into()],
    }
}

/// Gets Debian's arm64 rdma-core. [`CProgram`](crate::CProgram), [`Sim`](crate::Sim) and
/// [`Pair`](crate::Pair) cross-compile and emulate when they are given it.
///
/// This also builds our provider and `efa-sim`'s library for it.
pub fn rdma_core() -> Result<RdmaCore> {
    build_provider()?;
    cargo("build")?.args(["--package=efa-sim-preload", "--package=efa-sim-audit"]).run()?;
    RdmaCore::emulated(&sysroot()?)
}

fn sysroot() -> Result<PathBuf> {
    debian::Archive::host().architecture("arm64").unpack(&PACKAGES)
}

fn target_dir() -> PathBuf {
    artefacts::target_dir().join("aarch64")
}
