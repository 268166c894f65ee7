//! Building for aarch64 on another architecture, and running the result under qemu-user.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

use crate::{CommandExt, Missing, RdmaCore, artefacts, cache, conda, debian, find_program};

pub(crate) const CC: &str = "aarch64-linux-gnu-gcc";
const QEMU: &str = "qemu-aarch64-static";
const TRIPLE: &str = "aarch64-unknown-linux-gnu";
/// The same release as in the test of the oldest Rust, so that it is downloaded once.
const RUST: &str = env!("CARGO_PKG_RUST_VERSION");
const PACKAGES: [&str; 3] = ["ibverbs-utils", "libibverbs-dev", "ibverbs-providers"];

/// `cargo SUBCOMMAND` for aarch64. It runs tests under qemu-user.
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

/// Makes the release build of the provider, and returns its path.
pub fn build_provider() -> Result<PathBuf> {
    cargo("build")?.args(["--release", "--package=libefa"]).run()?;
    provider()
}

pub(crate) fn provider() -> Result<PathBuf> {
    Ok(target_dir().join(TRIPLE).join("release/libefa.so").canonicalize()?)
}

/// What `efa-sim run` must be told if `rdma` is emulated.
pub(crate) fn sim_options(rdma: &RdmaCore) -> Vec<OsString> {
    let library = target_dir().join(TRIPLE).join("debug/libefa_sim.so");
    rdma.sysroot.as_ref().map_or_else(Vec::new, |_| vec!["--library".into(), library.into()])
}

/// The words that start `program`, under the emulator if `rdma` needs it.
pub(crate) fn command_line(rdma: &RdmaCore, program: &OsStr) -> Vec<OsString> {
    match &rdma.sysroot {
        Some(sysroot) => vec![QEMU.into(), "-L".into(), sysroot.into(), program.into()],
        None => vec![program.into()],
    }
}

/// Debian's arm64 rdma-core. [`CProgram`](crate::CProgram), [`Sim`](crate::Sim) and
/// [`Pair`](crate::Pair) cross-compile and emulate when they are given it.
///
/// This also builds our provider and `efa-sim`'s library for it.
pub fn rdma_core() -> Result<RdmaCore> {
    build_provider()?;
    cargo("build")?.args(["--package=efa-sim-preload", "--package=efa-sim-audit"]).run()?;
    RdmaCore::emulated(&sysroot()?)
}

fn sysroot() -> Result<PathBuf> {
    cache::entry("debian-arm64", unpack_packages)
}

fn target_dir() -> PathBuf {
    artefacts::target_dir().join("aarch64")
}

/// Downloads the packages and all that they need, with an apt state of its own, and unpacks them.
fn unpack_packages(sysroot: &Path) -> Result<()> {
    if find_program("apt-get").is_none() {
        bail!(Missing("Debian's arm64 packages can be fetched only where there is apt".into()));
    }
    eprintln!("Getting Debian's arm64 rdma-core into {}", sysroot.display());
    let state = tempfile::tempdir()?;
    let (lists, archives) = (state.path().join("lists"), state.path().join("archives"));
    for dir in [&lists, &archives] {
        fs::create_dir_all(dir.join("partial"))?;
    }
    let apt_get = || {
        let mut command = Command::new("apt-get");
        for option in [
            "APT::Architecture=arm64".to_owned(),
            "APT::Architectures=arm64".to_owned(),
            "Debug::NoLocking=true".to_owned(),
            "Dir::State::status=/dev/null".to_owned(),
            format!("Dir::State={}", state.path().display()),
            format!("Dir::State::lists={}", lists.display()),
            format!("Dir::Cache={}", state.path().display()),
            format!("Dir::Cache::archives={}", archives.display()),
        ] {
            command.arg("-o").arg(option);
        }
        command
    };
    debian::update(apt_get());
    apt_get().args(["install", "--yes", "--download-only", "--no-install-recommends"]).args(PACKAGES).stdout_text()?;
    for entry in fs::read_dir(&archives)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "deb") {
            Command::new("dpkg-deb").arg("--extract").arg(path).arg(sysroot).run()?;
        }
    }
    Ok(())
}
