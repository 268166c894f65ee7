// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Missing prerequisites: a named skip on a developer's machine, a failure in CI.

use std::io::Write;
use std::{env, fmt, fs};

use anyhow::Result;

use crate::progress;

/// Names a file that takes the skips in place of standard error, so that `cargo xtask test` can list them at its end.
/// Each line has what was skipped, a tab, and the reason.
pub const SKIP_LOG_VARIABLE: &str = "LIBEFA_SKIP_LOG";

/// The error for a prerequisite that is not installed. Its text says what to install.
#[derive(Debug)]
pub struct Missing(pub String);

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Missing {}

/// Tells whether the `CI` variable is set.
pub fn in_ci() -> bool {
    env::var("CI").is_ok_and(|value| !matches!(value.as_str(), "" | "0" | "false"))
}

/// Outside CI, turns a [`Missing`] error into `None` and reports that `what` is skipped.
pub fn or_skip<T>(what: &str, result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if !error.is::<Missing>() => Err(error),
        Err(error) if in_ci() => Err(error.context(format!("CI may not skip {what}"))),
        Err(error) => {
            match env::var_os(SKIP_LOG_VARIABLE) {
                Some(path) => {
                    let line = format!("{what}\t{}\n", error.root_cause().to_string().replace('\n', " "));
                    fs::File::options().create(true).append(true).open(path)?.write_all(line.as_bytes())?;
                }
                None => progress(&format!("skipped {what}: {error:#}")),
            }
            Ok(None)
        }
    }
}
