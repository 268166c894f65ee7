// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! What a library's name and contents say about it.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use efa_abi::private_abi::PrivateAbi;
use serde::{Deserialize, Serialize};

/// Far more than any libibverbs or provider, even with debug information.
const MOST_BYTES: u64 = 64 << 20;

/// The libraries through which programs use EFA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Libibverbs,
    Libefa,
    Libfabric,
}

/// Whose EFA provider a library is.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Implementation {
    LibefaRs,
    RdmaCore,
}

/// Tells which library a file is from its name, which may be that of a plugin or of a Python wheel's copy.
pub fn kind(path: &Path) -> Option<Kind> {
    let name = file_name(path);
    let (stem, _) = name.split_once(".so")?;
    let stem = stem
        .split_once('-')
        .filter(|(_, rest)| rest.starts_with("rdmav") || is_hash(rest))
        .map_or(stem, |(start, _)| start);
    match stem {
        "libibverbs" => Some(Kind::Libibverbs),
        "libefa" => Some(Kind::Libefa),
        "libfabric" => Some(Kind::Libfabric),
        _ => None,
    }
}

/// Whether the file is named as the copy of a library in a Python wheel is.
pub fn is_bundled(path: &Path) -> bool {
    let name = file_name(path);
    name.split_once(".so").and_then(|(stem, _)| stem.split_once('-')).is_some_and(|(_, rest)| is_hash(rest))
}

/// A wheel's copy of a library has a hash in its name, or two if it was copied from another wheel.
fn is_hash(text: &str) -> bool {
    text.split('-').all(|part| part.len() >= 4 && part.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// The release of rdma-core, which names its libraries `NAME.so.1.INTERFACE.RELEASE.POINT`.
pub fn release(path: &Path) -> Option<String> {
    let name = file_name(path);
    let (_interface, release) = name.split_once(".so.1.")?.1.split_once('.')?;
    release.contains('.').then(|| release.to_owned())
}

/// Tells whose provider a file is, and its version. libefa-rs says so in a string for what(1).
pub fn identify_provider(path: &Path) -> (Implementation, Option<String>) {
    let contents = contents(path).unwrap_or_default();
    match String::from_utf8_lossy(&contents).split_once("@(#)libefa-rs ") {
        Some((_, rest)) => (Implementation::LibefaRs, rest.split('\0').next().map(str::to_owned)),
        None => (Implementation::RdmaCore, release(path)),
    }
}

/// The name of a libibverbs' private ABI, such as `34` or a vendor's `64amzn0`, from its symbol versions.
pub fn private_abi(path: &Path) -> Option<String> {
    PrivateAbi::all_in(&contents(path)?).next().map(|abi| abi.name().to_owned())
}

/// Reads a regular file. The path may come from another process, and name anything by now.
fn contents(path: &Path) -> Option<Vec<u8>> {
    path.is_file().then_some(())?;
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut contents = Vec::new();
    file.take(MOST_BYTES).read_to_end(&mut contents).ok().map(|_| contents)
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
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
    fn the_simulator_and_libfabric_s_plugin_are_not_providers() {
        for name in
            ["libefa.so", "libefa.so.1.7.65.0", "libefa-rdmav34.so", "libefa-rdmav64amzn0.so", "libefa-0a1b.so.1"]
        {
            assert_eq!(kind(Path::new(name)), Some(Kind::Libefa), "{name}");
        }
        for name in ["libefa_sim.so", "libefa-fi.so", "libfabric_rxm.so"] {
            assert_eq!(kind(Path::new(name)), None, "{name}");
        }
    }
}
