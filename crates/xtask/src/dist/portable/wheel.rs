// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The wheel, which the build backend in `pyproject.toml` makes of the portable binaries.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use testbed::{CommandExt, python, root};

use super::{Architecture, Binaries, OLDEST_GLIBC};

/// The wheel's platform tag, which tells pip what glibc it needs.
pub fn platform(architecture: Architecture) -> String {
    format!("manylinux_{}_{architecture}", OLDEST_GLIBC.replace('.', "_"))
}

/// Writes the wheel. `python/hatch_build.py` reads the variables.
pub fn write(binaries: &Binaries, notices: &Path, file: &Path) -> Result<()> {
    Command::new(python::environment(&["hatchling==1.27.0"])?.join("bin/python"))
        .args(["-B", "-m", "hatchling", "build", "--target=wheel", "--directory"])
        .args(file.parent())
        .current_dir(root())
        .env("LIBEFA_WHEEL_BINARIES", binaries.folder())
        .env("LIBEFA_WHEEL_PLATFORM", platform(binaries.architecture))
        .env("LIBEFA_WHEEL_NOTICES", notices)
        .stdout_text()?;
    ensure!(file.is_file(), "hatchling made no {}", file.display());
    Ok(())
}
