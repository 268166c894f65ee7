// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The files of `efa-doctor compare --report`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};
use serde::Serialize;

use crate::gather::compare::profile::Profile;

const REPORT: &str = "report.json";
const PROFILE: &str = "profile.toml";

/// A folder that can take the two files.
pub struct ReportFolder(PathBuf);

impl ReportFolder {
    /// Makes the folder. It comes before the run, so that a mistake costs no time.
    pub fn prepare(folder: &Path) -> Result<Self> {
        let made = fs::create_dir_all(folder).and_then(|()| Ok(access(folder, Access::WRITE_OK)?));
        made.with_context(|| format!("cannot write to the folder {}", folder.display()))?;
        for file in [REPORT, PROFILE].map(|name| folder.join(name)) {
            ensure!(file.symlink_metadata().is_err(), "{} exists: remove it, or name another folder", file.display());
        }
        Ok(Self(folder.to_owned()))
    }

    /// Writes the report without the findings' logs, which are the only part that may name a host or a file.
    pub fn write(&self, document: impl Serialize, profile: Option<&Profile>) -> Result<()> {
        let mut json = serde_json::to_value(document)?;
        for finding in json["findings"].as_array_mut().into_iter().flatten() {
            finding["log"] = serde_json::json!([]);
        }
        self.create(REPORT, &format!("{json:#}\n"))?;
        profile.map_or(Ok(()), |profile| self.create(PROFILE, &profile.to_string()))
    }

    fn create(&self, name: &str, text: &str) -> Result<()> {
        let path = self.0.join(name);
        let written = File::create_new(&path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.with_context(|| format!("cannot write {}", path.display()))
    }
}
