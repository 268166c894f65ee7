// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Finding a profile by its name or file, and `efa-sim profiles`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use efa_sim_model::profile::{BUILT_IN, Profile};

use crate::output;

/// The built-in profile of this name, or else the one in this file.
pub fn load(source: &Path) -> Result<Profile> {
    if let Some(profile) = source.to_str().and_then(Profile::built_in) {
        return Ok(profile);
    }
    let shown = source.display();
    if !source.exists() {
        bail!("the profile {shown} is neither a file nor one of {}", BUILT_IN.map(|(name, _)| name).join(", "));
    }
    let text = std::fs::read_to_string(source).with_context(|| format!("cannot read {shown}"))?;
    Profile::parse(&text).with_context(|| shown.to_string())
}

/// Prints one profile in full, or else lists the built-in ones.
pub fn print(source: Option<&Path>) -> Result<ExitCode> {
    let mut text = String::new();
    match source {
        Some(source) => text = load(source)?.to_string(),
        None => {
            for (name, _) in BUILT_IN {
                text += &format!("{name}  {}\n", load(name.as_ref())?.description);
            }
        }
    }
    output::print(&text)?;
    Ok(ExitCode::SUCCESS)
}
