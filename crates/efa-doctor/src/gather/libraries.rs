// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Which libibverbs and which EFA provider a program gets.
//!
//! There are two ways to the provider, and they can lead to different files: see [`Style`]. Paths are kept as text,
//! with any bytes that are not UTF-8 replaced, because JSON can carry nothing else.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use efa_rs::library;
use serde::{Deserialize, Serialize};

use super::library_file::{self, Implementation, Kind};
use super::maps;
use crate::failure::{Incident, Result};

/// The library that `libefa-run` preloads as `libefa.so.1`. It only passes calls on to the provider.
const FORWARDER: &str = "libefa_run.so";

/// How a program comes by its provider.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Style {
    /// The program links `libefa.so.1`, as libfabric and UCX do.
    Linked,
    /// The program leaves it to libibverbs to load `libefa-rdmavN.so`, as `ibv_devinfo` does.
    Plugin,
}

/// What a program of one style ends up with.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub libibverbs: Option<Libibverbs>,
    /// The devices that libibverbs lists.
    pub devices: Vec<String>,
    /// Every provider that is mapped.
    pub providers: Vec<Provider>,
    /// The file that is loaded as `libefa.so.1`.
    pub libefa: Option<String>,
    /// Why `libefa.so.1` did not load.
    pub link_error: Option<String>,
    /// Whether the `efadv_` functions are those of another provider than the one that serves the devices.
    pub refuses_efadv: bool,
    /// Whether `LIBEFA_DISABLE` asks libefa-rs to stand aside.
    pub disabled: bool,
    /// Whether a program may `fork` while it has memory registered.
    pub is_fork_safe: Option<bool>,
    /// What the libraries said meanwhile.
    #[serde(skip)]
    pub log: Vec<String>,
}

/// The libibverbs that was loaded.
#[derive(Clone, Serialize, Deserialize)]
pub struct Libibverbs {
    pub path: String,
    /// The release of rdma-core, such as `65.0`.
    pub release: Option<String>,
    /// The N of the `libefa-rdmavN.so` that it loads as its plugin.
    pub private_abi: Option<String>,
}

/// An EFA provider that was loaded.
#[derive(Clone, Serialize, Deserialize)]
pub struct Provider {
    pub path: String,
    pub implementation: Implementation,
    pub version: Option<String>,
    /// Whether a program that links libefa maps it.
    pub linked: bool,
    /// Whether a program that links only libibverbs maps it.
    pub plugin: bool,
    /// Whether libibverbs gives it the devices. It is `None` if no device could be opened to see.
    pub serves: Option<bool>,
}

/// The surveys of both styles.
pub struct Surveys {
    pub linked: Survey,
    pub plugin: Survey,
}

/// All that is known of a host's libraries.
#[derive(Serialize)]
pub struct Libraries {
    pub libibverbs: Option<Libibverbs>,
    /// Every provider that either style of program maps.
    pub providers: Vec<Provider>,
    #[serde(skip)]
    pub surveys: std::result::Result<Surveys, Incident>,
}

/// Loads the libraries into this process as a program of that style would. `efa_devices` are the names from sysfs.
pub fn survey(style: Style, efa_devices: &[String]) -> Result<Survey> {
    library::load_libibverbs()?;
    let link_error = match style {
        Style::Linked => library::load_libefa().err(),
        Style::Plugin => None,
    };
    // On a host without RDMA the call fails, and sysfs tells more about why.
    let devices = library::device_names().unwrap_or_default();
    let server = library::server(efa_devices);

    let mapped = maps::read(Path::new("/proc/self")).unwrap_or_default().into_iter().map(|mapping| mapping.path);
    let mut files: BTreeSet<_> = mapped.filter(|path| library_file::kind(path) == Some(Kind::Libefa)).collect();
    files.extend(library::libefa_file());
    files.extend(server.as_ref().map(|server| server.file.clone()));
    let provider = |file: &PathBuf| {
        let (implementation, version) = library_file::identify_provider(file);
        Provider {
            path: file.display().to_string(),
            implementation,
            version,
            linked: style == Style::Linked && link_error.is_none(),
            plugin: style == Style::Plugin,
            serves: server.as_ref().map(|server| server.file == *file),
        }
    };
    Ok(Survey {
        libibverbs: library::libibverbs_file().map(|file| Libibverbs {
            path: file.display().to_string(),
            release: library_file::release(&file),
            private_abi: library_file::private_abi(&file),
        }),
        devices,
        providers: files.iter().map(provider).collect(),
        libefa: library::libefa_file().map(|file| file.display().to_string()),
        link_error,
        refuses_efadv: server.is_some_and(|server| server.refuses_efadv),
        disabled: env::var_os("LIBEFA_DISABLE").is_some_and(|value| !value.is_empty() && value != "0"),
        is_fork_safe: library::is_fork_safe(),
        log: Vec::new(),
    })
}

impl From<Surveys> for Libraries {
    fn from(surveys: Surveys) -> Self {
        let mut providers = surveys.linked.providers.clone();
        for found in &surveys.plugin.providers {
            match providers.iter_mut().find(|known| known.path == found.path) {
                Some(known) => (known.plugin, known.serves) = (true, known.serves.max(found.serves)),
                None => providers.push(found.clone()),
            }
        }
        providers.retain(|provider| !Path::new(&provider.path).ends_with(FORWARDER));
        Self { libibverbs: surveys.linked.libibverbs.clone(), providers, surveys: Ok(surveys) }
    }
}
