// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The copies of libibverbs, libefa and libfabric that a process has mapped.

use std::collections::BTreeMap;
use std::path::Path;

use super::facts::Library;
use super::memory::{Memory, words};
use super::records::{LARGEST_DATA, Provider};
use crate::gather::library_file::{self, Implementation, Kind};
use crate::gather::maps::Mapping;

/// No honest process has as many, and each costs the reading of a file.
const MOST_LIBRARIES: usize = 64;

/// Lists the libraries. `process` is its folder in `/proc`, and `ours` are the copies of libefa-rs found in it.
pub fn list(process: &Path, memory: &Memory, mappings: &[Mapping], ours: &[Provider]) -> Vec<Library> {
    let release_of_ours = |mapping: &Mapping| {
        let is_same_file = |other: &Mapping| (&other.path, other.deleted) == (&mapping.path, mapping.deleted);
        ours.iter().find(|provider| is_same_file(provider.mapping)).map(|provider| provider.release.clone())
    };
    let mut files = BTreeMap::new();
    for mapping in mappings.iter().filter(|mapping| mapping.permissions.contains('x')) {
        let kind = release_of_ours(mapping).map(|_| Kind::Libefa).or_else(|| library_file::kind(&mapping.path));
        files.extend(kind.map(|kind| ((kind, &mapping.path, mapping.deleted), mapping)));
    }

    let is_our_code = |address: u64| {
        let mut holders =
            mappings.iter().filter(|mapping| (mapping.start..mapping.start + mapping.length).contains(&address));
        holders.any(|mapping| mapping.permissions.contains('x') && release_of_ours(mapping).is_some())
    };
    let is_served = |path: &Path| {
        let mut data = mappings.iter().filter(|mapping| mapping.path == path && mapping.permissions == "rw-p");
        data.any(|data| registered_functions(memory, data).into_iter().any(is_our_code))
    };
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
            is_served_by_ours: kind == Kind::Libibverbs && is_served(path),
        }
    };
    files.into_iter().take(MOST_LIBRARIES).map(describe).collect()
}

/// The words in the `verbs_device_ops` of each provider that has registered with the libibverbs whose `data` this is.
///
/// Every release keeps them on `driver_list`, a circular list whose nodes are `{ next, prev, ops }`. The list has no
/// symbol, so each word that could be the head of such a list is tried.
fn registered_functions(memory: &Memory, data: &Mapping) -> Vec<u64> {
    const MOST_DRIVERS: usize = 64;
    const OPS_BYTES: u64 = 64;
    let copy = memory.bytes(data.start, data.length.min(LARGEST_DATA)).unwrap_or_default();
    let mut found = Vec::new();
    for (head, first) in (data.start..).step_by(8).zip(words(&copy)).filter(|&(_, first)| first != 0) {
        let (mut previous, mut node) = (head, first);
        for _ in 0..MOST_DRIVERS {
            let Some([next, _, ops]) =
                memory.value::<[u64; 3]>(node).filter(|links| node != head && links[1] == previous)
            else {
                break;
            };
            found.extend(words(&memory.bytes(ops, OPS_BYTES).unwrap_or_default()));
            (previous, node) = (node, next);
        }
    }
    found
}
