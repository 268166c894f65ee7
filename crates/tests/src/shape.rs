//! The devices that cases run on.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result};
use testbed::{CommandExt, artefacts};

/// Every case starts from `efa-sim`'s `full` profile with these changes.
const PLAIN: &str = "min_sq_wr=0 max_tx_batch=0 llq_offset=0 \
                     sq_doorbell_offset=0 rq_doorbell_offset=0 cq_doorbell_offset=0";

/// Each request-id width with one sub-CQ and with several, since a provider may have code for each.
/// The batch limits and offsets are spread among them.
const NAMED: [(&str, &str); 4] = [
    ("wide", ""),
    (
        "narrow",
        "request_id_64=false max_tx_batch=4 llq_offset=0x100 sq_doorbell_offset=0x40 \
                rq_doorbell_offset=0x80 cq_doorbell_offset=0xc0",
    ),
    ("split-wide", "sub_cqs=3 max_tx_batch=16 min_sq_wr=8 qp_number_reuse=false"),
    (
        "split-narrow",
        "sub_cqs=2 request_id_64=false min_sq_wr=8 llq_offset=0xfc0 \
                      sq_doorbell_offset=0xffc rq_doorbell_offset=0xffc cq_doorbell_offset=0xffc",
    ),
];

/// Keys with this prefix are for the case itself, not for the device.
const CASE_KEY: &str = "with_";

/// The settings that differ from the `full` profile.
#[derive(Clone)]
pub struct Shape(BTreeMap<String, String>);

impl Default for Shape {
    fn default() -> Self {
        Self(pairs(PLAIN.split_whitespace()).collect())
    }
}

impl Shape {
    pub fn set(&mut self, key: &str, value: &str) {
        self.0.insert(key.to_owned(), value.to_owned());
    }

    pub fn apply(&mut self, name: &str) -> Result<()> {
        let (_, changes) = NAMED.iter().find(|(known, _)| *known == name).context("unknown shape")?;
        self.0.extend(pairs(changes.split_whitespace()));
        Ok(())
    }

    /// Every setting, changed or not.
    pub fn settings(&self) -> Result<BTreeMap<String, String>> {
        static FULL: OnceLock<String> = OnceLock::new();
        let full = match FULL.get() {
            Some(full) => full,
            None => {
                let mut print = Command::new(artefacts::efa_sim()?);
                let text = print.args(["profiles", "full"]).stdout_text()?;
                FULL.get_or_init(|| text)
            }
        };
        Ok(pairs(full.lines()).chain(self.0.clone()).collect())
    }

    /// A profile file for `efa-sim`, kept under `target` so that a failure can be repeated by hand.
    pub fn profile_file(&self) -> Result<PathBuf> {
        static WRITING: Mutex<()> = Mutex::new(());
        let mut text = String::from("version = 1\n");
        for (key, value) in self.0.iter().filter(|(key, _)| !key.starts_with(CASE_KEY)) {
            writeln!(text, "{key} = {value}")?;
        }
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&text);
        let dir = artefacts::target_dir().join("profiles");
        let path = dir.join(format!("{hash:016x}.toml"));
        let _one_thread = WRITING.lock();
        if !path.exists() {
            // Renamed into place, since another process may be about to read it.
            let partial = dir.join(std::process::id().to_string());
            fs::create_dir_all(&dir)?;
            fs::write(&partial, text)?;
            fs::rename(partial, &path)?;
        }
        Ok(path)
    }
}

fn pairs<'a>(items: impl Iterator<Item = &'a str>) -> impl Iterator<Item = (String, String)> {
    items.filter_map(|item| item.split_once('=')).map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()))
}
