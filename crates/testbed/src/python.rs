// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Python environments with wheels from PyPI.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::{CommandExt, cache, conda, progress};

/// The interpreter is conda-forge's, so that every host has the same one and needs none of its own.
const PYTHON: &str = "python=3.12";

/// Returns the prefix of a cached virtual environment. Its programs, `python` among them, are in `bin`.
///
/// `requirements` are arguments of `pip install`, such as `["ruff==0.14.0"]` or `["--no-deps", "nixl==1.0"]`.
/// All checkouts share the environment, so install nothing more into it.
pub fn environment(requirements: &[&str]) -> Result<PathBuf> {
    cache::entry(&cache::name_for(&[&["venv", PYTHON], requirements].concat()), |prefix| {
        let python = conda::environment(&[PYTHON])?.join("bin/python");
        Command::new(python).args(["-m", "venv"]).arg(prefix).stdout_text()?;
        if !requirements.is_empty() {
            progress(&format!("Getting {} from PyPI into {}", requirements.join(" "), prefix.display()));
            Command::new(prefix.join("bin/python"))
                .args(["-m", "pip", "install", "--only-binary=:all:"])
                .args(requirements)
                .stdout_text()?;
        }
        Ok(())
    })
}
