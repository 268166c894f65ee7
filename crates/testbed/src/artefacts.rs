// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Building this project, and finding what was built.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::{CommandExt, cargo, root};

/// Returns Cargo's output folder.
pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Runs `cargo build --release`, which `cargo test` does not do for a shared library.
pub fn build() -> Result<()> {
    cargo().args(["build", "--release", "--locked"]).run()
}

/// Finds our provider: the release build, or the file that `$LIBEFA_PROVIDER` names.
pub fn provider() -> Result<PathBuf> {
    locate("LIBEFA_PROVIDER", "libefa.so")
}

/// Finds `efa-sim`: the release build, or the file that `$LIBEFA_SIM` names.
pub fn efa_sim() -> Result<PathBuf> {
    locate("LIBEFA_SIM", "efa-sim")
}

/// Finds `efa-doctor`: the release build, or the file that `$LIBEFA_DOCTOR` names.
pub fn efa_doctor() -> Result<PathBuf> {
    locate("LIBEFA_DOCTOR", "efa-doctor")
}

/// Finds `libefa-run`: the release build, or the file that `$LIBEFA_RUN` names. It runs a job on the `libefa.so` beside it.
pub fn libefa_run() -> Result<PathBuf> {
    locate("LIBEFA_RUN", "libefa-run")
}

/// Builds the program of `crates/efa-rs/bench` for release, and returns its path.
pub fn efa_rs_contender() -> Result<PathBuf> {
    cargo().args(["build", "--quiet", "--release", "--locked", "--package=efa-rs", "--example=contender"]).run()?;
    Ok(target_dir().join("release/examples/contender"))
}

/// Returns a file under `target` that is called `name` and holds `text`. The same text always has the same path.
pub fn generated_file(name: &str, text: &str) -> Result<PathBuf> {
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(text);
    let dir = target_dir().join(format!("generated/{hash:016x}"));
    let path = dir.join(name);
    if !path.exists() {
        // It is renamed into place, since another test may be about to read it.
        fs::create_dir_all(&dir)?;
        let partial = tempfile::NamedTempFile::new_in(&dir)?;
        fs::write(&partial, text)?;
        partial.persist(&path)?;
    }
    Ok(path)
}

fn locate(variable: &str, name: &str) -> Result<PathBuf> {
    let path = match env::var_os(variable) {
        Some(path) => root().join(path),
        None => target_dir().join("release").join(name),
    };
    path.canonicalize()
        .with_context(|| format!("no {}: run `cargo build --release`, or set {variable}", path.display()))
}
