// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The copies of libibverbs, libefa and libfabric that a process has mapped.

use std::collections::BTreeMap;
use std::path::Path;

use super::facts::Library;
use super::records::Provider;
use crate::gather::library_file::{self, Implementation, Kind};
use crate::gather::maps::Mapping;

/// No honest process has as many, and each costs the reading of a file.
const MOST_LIBRARIES: usize = 64;

/// Lists the libraries. `process` is its folder in `/proc`, and `ours` are the copies of libefa-rs found in it.
pub fn list(process: &Path, mappings: &[Mapping], ours: &[Provider]) -> Vec<Library> {
    let release_of_ours = |mapping: &Mapping| {
        let is_same_file = |other: &Mapping| (&other.path, other.deleted) == (&mapping.path, mapping.deleted);
        ours.iter().find(|provider| is_same_file(provider.mapping)).map(|provider| provider.release.clone())
    };
    let mut files = BTreeMap::new();
    for mapping in mappings.iter().filter(|mapping| mapping.permissions.contains('x')) {
        let kind = release_of_ours(mapping).map(|_| Kind::Libefa).or_else(|| library_file::kind(&mapping.path));
        files.extend(kind.map(|kind| ((kind, &mapping.path, mapping.deleted), mapping)));
    }

    let describe = |((kind, ..), mapping): ((Kind, _, _), &Mapping)| {
        let Mapping { path, deleted, .. } = mapping;
        // The process may be in a container. What is at the path of a deleted file is another file.
        let inside = process.join("root").join(path.strip_prefix("/").unwrap_or(path));
        let file = Some(if inside.exists() { inside } else { path.clone() }).filter(|_| !deleted);
        let (implementation, version) = match (kind, release_of_ours(mapping), &file) {
            (_, Some(release), _) => (Some(Implementation::LibefaRs), Some(release)),
            (Kind::Libefa, _, Some(file)) => {
                let (implementation, version) = library_file::identify_provider(file);
                (Some(implementation), version)
            }
            (Kind::Libfabric, ..) => (None, None),
            _ => (None, library_file::release(path)),
        };
        Library {
            kind,
            path: path.display().to_string(),
            version,
            implementation,
            private_abi: file.filter(|_| kind == Kind::Libibverbs).and_then(|file| library_file::private_abi(&file)),
            bundled: library_file::is_bundled(path),
            deleted: *deleted,
        }
    };
    files.into_iter().take(MOST_LIBRARIES).map(describe).collect()
}
