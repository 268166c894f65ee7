//! Which libibverbs and which EFA provider a program gets.
//!
//! There are two ways to the provider, and they can lead to different files: see [`Style`].

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::finding::{Finding, Id};
use crate::verbs::{self, Ibverbs};

const ONE_INSTALLATION: &str = "Take libibverbs and libefa from one installation: remove the other \
    from the image, or from LD_LIBRARY_PATH and LD_PRELOAD, then run `ldconfig`.";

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
    pub devices: Vec<String>,
    providers: Vec<PathBuf>,
    /// Why `libefa.so.1` did not load.
    link_error: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Libibverbs {
    pub path: PathBuf,
    /// Of rdma-core, such as `65.0`.
    pub release: Option<String>,
}

#[derive(Serialize)]
pub struct Provider {
    pub path: PathBuf,
    /// `libefa-rs` or `rdma-core`.
    pub implementation: &'static str,
    pub version: Option<String>,
    /// Whether a program that links libefa maps it.
    pub linked: bool,
    /// Whether a program that links only libibverbs maps it.
    pub plugin: bool,
}

/// Runs in a worker.
pub fn survey(style: Style) -> Result<Survey, Finding> {
    let ibverbs = Ibverbs::load()?;
    let link_error = match style {
        Style::Linked => verbs::load_libefa().err(),
        Style::Plugin => None,
    };
    // On a host without RDMA the call fails, and sysfs tells more about why.
    let devices = ibverbs.devices().unwrap_or_default();
    let mut providers = mapped_files();
    providers.retain(|path| is_named_like_a_provider(&file_name(path)));
    providers.extend(verbs::libefa_file());
    providers.sort();
    providers.dedup();
    Ok(Survey {
        libibverbs: verbs::libibverbs_file().map(|path| Libibverbs { release: release(&path), path }),
        devices: devices.into_iter().map(|(name, _)| name).collect(),
        providers,
        link_error,
    })
}

/// Also matches `libefa-rdmav34.so`, and the `libefa-1a2b3c4d.so.1` of a Python wheel.
fn is_named_like_a_provider(file_name: &str) -> bool {
    file_name.strip_prefix("libefa").is_some_and(|rest| rest.starts_with(['.', '-']) && rest.contains(".so"))
}

fn mapped_files() -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect()
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// rdma-core names its libraries `NAME.so.1.INTERFACE.RELEASE.POINT`.
fn release(path: &Path) -> Option<String> {
    let name = file_name(path);
    let (_interface, release) = name.split_once(".so.1.")?.1.split_once('.')?;
    release.contains('.').then(|| release.to_owned())
}

/// libefa-rs says what it is in a string for what(1).
fn identify(path: &Path) -> (&'static str, Option<String>) {
    let contents = fs::read(path).unwrap_or_default();
    let contents = String::from_utf8_lossy(&contents);
    match contents.split_once("@(#)libefa-rs ") {
        Some((_, rest)) => ("libefa-rs", rest.split('\0').next().map(str::to_owned)),
        None => ("rdma-core", release(path)),
    }
}

/// Every provider that either style of program maps.
pub fn providers(linked: &Survey, plugin: &Survey) -> Vec<Provider> {
    let others = plugin.providers.iter().filter(|path| !linked.providers.contains(path));
    let provider = |path: &PathBuf| {
        let (implementation, version) = identify(path);
        Provider {
            path: path.clone(),
            implementation,
            version,
            linked: linked.link_error.is_none() && linked.providers.contains(path),
            plugin: plugin.providers.contains(path),
        }
    };
    linked.providers.iter().chain(others).map(provider).collect()
}

/// `plugin_log` is what libibverbs said as it looked for its plugins.
pub fn diagnose(linked: &Survey, plugin: &Survey, plugin_log: &[String]) -> Vec<Finding> {
    let mut findings: Vec<_> = linked.link_error.as_deref().map(unlinkable).into_iter().collect();

    let providers = providers(linked, plugin);
    if providers.len() > 1 {
        let paths: Vec<_> = providers.iter().map(|found| found.path.display().to_string()).collect();
        findings.push(Finding::new(
            Id::SecondProvider,
            format!(
                "there is more than one EFA provider: {}. Programs differ in which they use, and \
                 efadv calls into one fail on a device that the other drives",
                paths.join(" and ")
            ),
            format!("libefa.so.1 and libefa-rdmavN.so must be links to one file. {ONE_INSTALLATION}"),
        ));
    }

    let only_when_linked = linked.devices.iter().any(|device| !plugin.devices.contains(device));
    if only_when_linked && plugin.providers.is_empty() {
        let finding = Finding::new(
            Id::ProviderNotConfigured,
            "libibverbs does not load the provider itself, so only programs that link libefa see \
             the devices",
            "Restore efa.driver in libibverbs.d, and the link libefa-rdmavN.so in the libibverbs \
             folder, by reinstalling the provider's package.",
        );
        findings.push(finding.with_log(plugin_log));
    }
    findings
}

fn unlinkable(error: &str) -> Finding {
    let summary = format!("libefa.so.1 does not load: {error}");
    if error.contains("IBVERBS_") {
        let fix = format!("It was built for another release of libibverbs. {ONE_INSTALLATION}");
        Finding::new(Id::ProviderMismatch, summary, fix)
    } else if verbs::is_absence(error, verbs::LIBEFA) {
        let fix = "Install libefa-rs, or rdma-core's providers (ibverbs-providers on Debian and \
                   Ubuntu, libibverbs on Amazon Linux), then run `ldconfig`.";
        Finding::new(Id::ProviderMissing, summary, fix)
    } else {
        Finding::new(Id::ProviderBroken, summary, verbs::REINSTALL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_comes_only_from_a_full_name() {
        let of = |name: &str| release(Path::new(name));
        assert_eq!(of("/lib/libibverbs.so.1.14.44.0").as_deref(), Some("44.0"));
        assert_eq!(of("/wheel/libibverbs-0a1b2c3d.so.1.14.48.1").as_deref(), Some("48.1"));
        assert_eq!(of("/lib/libibverbs.so.1.0.0"), None);
        assert_eq!(of("/lib/libibverbs.so.1"), None);
    }

    #[test]
    fn the_simulator_is_not_a_provider() {
        for name in ["libefa.so", "libefa.so.1.7.65.0", "libefa-rdmav34.so", "libefa-0a1b.so.1"] {
            assert!(is_named_like_a_provider(name), "{name}");
        }
        assert!(!is_named_like_a_provider("libefa_sim.so"));
    }
}
