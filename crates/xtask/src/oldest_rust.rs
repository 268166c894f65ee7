// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The library builds with the oldest supported Rust, where there is no libibverbs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use testbed::{CommandExt, artefacts, conda};

use crate::subject;

fn prefix() -> Result<PathBuf> {
    conda::environment(&[concat!("rust=", env!("CARGO_PKG_RUST_VERSION"))])
}

fn target_dir() -> PathBuf {
    artefacts::target_dir().join("oldest-rust")
}

/// Returns the cargo of the oldest supported Rust, with an output folder of its own.
pub fn cargo() -> Result<Command> {
    let mut cargo = conda::cargo(&prefix()?)?;
    cargo.env("CARGO_TARGET_DIR", target_dir());
    Ok(cargo)
}

/// Builds the library with the oldest Rust, and tests what was built.
pub fn check() -> Result<()> {
    let bin = prefix()?.join("bin");
    // conda's compiler has a sysroot of its own, which stands for a machine without rdma-core.
    let cc = bin.join(format!("{}-conda-linux-gnu-gcc", env::consts::ARCH));
    let found = Command::new(&cc).arg("-print-file-name=libibverbs.so").stdout_text()?;
    ensure!(found.trim() == "libibverbs.so", "{} can find {found}", cc.display());

    let triple = format!("{}_UNKNOWN_LINUX_GNU", env::consts::ARCH.to_uppercase());
    cargo()?
        .args(["build", "--release", "--locked", "--package=libefa"])
        .env(format!("CARGO_TARGET_{triple}_LINKER"), cc)
        .run()?;

    // The library must behave the same when another compiler and linker have made it.
    let built = target_dir().join("release/libefa.so");
    [("loading", "library::"), ("conformance", "ours::")].into_iter().try_for_each(|(name, filter)| {
        subject::command(name).args(["--quiet", filter]).env("LIBEFA_PROVIDER", &built).run()
    })
}
