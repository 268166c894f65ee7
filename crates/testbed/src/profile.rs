// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Device profiles that a test puts together.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;

use crate::{CommandExt, artefacts};

/// The keys of an `efa-sim` profile that differ from its base, which is `full` unless the key `base` names another.
#[derive(Clone, Debug, Default)]
pub struct Profile(BTreeMap<String, String>);

impl Profile {
    /// Sets `keys`, which are words of the form `KEY=VALUE` with each value in TOML's syntax.
    pub fn with(mut self, keys: &str) -> Self {
        self.0.extend(pairs(keys.split_whitespace()));
        self
    }

    /// Returns every key and its value, whether it was changed or not.
    pub fn settings(&self) -> Result<BTreeMap<String, String>> {
        static BASES: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
        let base = self.0.get("base").map_or("full", |name| name.trim_matches(['"', '\'']));
        let mut bases = BASES.lock().unwrap_or_else(PoisonError::into_inner);
        if !bases.contains_key(base) {
            bases.insert(base.to_owned(), Command::new(artefacts::efa_sim()?).args(["profiles", base]).stdout_text()?);
        }
        Ok(pairs(bases[base].lines()).chain(self.0.clone()).collect())
    }

    /// Writes the profile's file. It is kept under `target`, so that a failed run can be repeated by hand.
    pub fn file(&self) -> Result<PathBuf> {
        let mut text = String::from("version = 1\n");
        for (key, value) in &self.0 {
            writeln!(text, "{key} = {value}")?;
        }
        artefacts::generated_file("profile.toml", &text)
    }
}

fn pairs<'a>(items: impl Iterator<Item = &'a str>) -> impl Iterator<Item = (String, String)> {
    items.filter_map(|item| item.split_once('=')).map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()))
}
