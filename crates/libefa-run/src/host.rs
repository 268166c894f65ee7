// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The copies of rdma-core that a job may load. Their files are read, and none is loaded.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use efa_abi::private_abi::SUPPORTED;
use object::read::elf::ElfFile64;
use object::{Endianness, ReadCache, elf};

const LIBEFA: &str = "libefa.so.1";
const LIBIBVERBS: &str = "libibverbs.so.1";

/// The folders in which the job's processes may find rdma-core's libraries.
pub struct Host {
    folders: BTreeSet<PathBuf>,
}

impl Host {
    /// Takes the system's folders, the environment's, and those of `program`. All count, whichever `program` would
    /// search first, because its children may search otherwise.
    pub fn of(program: &OsStr) -> Self {
        let list = |variable| env::var_os(variable).map_or(Vec::new(), |list| env::split_paths(&list).collect());
        let mut folders = BTreeSet::from_iter(list("LD_LIBRARY_PATH"));
        folders.extend(env::var_os("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib")));
        folders.extend(["/usr/lib64".into(), format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into()]);

        // Whatever its format, the dynamic loader's cache holds each library's path as a C string.
        let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
        let cached = cache.split(|&byte| byte == 0).map(|path| Path::new(OsStr::from_bytes(path)));
        let cached = cached.filter(|path| path.is_absolute() && (path.ends_with(LIBEFA) || path.ends_with(LIBIBVERBS)));
        folders.extend(cached.map(|path| path.with_file_name("")));

        let places = if program.as_bytes().contains(&b'/') { vec![PathBuf::new()] } else { list("PATH") };
        let found =
            places.iter().filter_map(|place| place.join(program).canonicalize().ok()).find(|path| path.is_file());
        if let Some(program) = found {
            // A script in a conda environment that is not activated has no other sign of it.
            folders.insert(program.with_file_name("../lib"));
            folders.extend(search_path(&program).unwrap_or_default());
        }
        Self { folders }
    }

    /// A libefa, and a symbol version that it has and `ours` lacks. A program that needs it could not start on ours.
    pub fn libefa_newer_than(&self, ours: &Path) -> Result<Option<(PathBuf, String)>> {
        let known = versions(ours).with_context(|| format!("cannot read the provider {ours:?}"))?;
        let is_later = |(_, version): &(_, String)| version.starts_with("EFA_") && !known.contains(version);
        Ok(self.versions_of(LIBEFA).find(is_later))
    }

    /// The names of the private ABIs that the provider knows, and of those that the host has, such as `64amzn0`.
    pub fn abis(&self) -> Vec<String> {
        let found = self.versions_of(LIBIBVERBS).filter_map(|(_, version)| {
            version.strip_prefix("IBVERBS_PRIVATE_").filter(|name| !name.contains('/')).map(str::to_owned)
        });
        SUPPORTED.iter().map(u32::to_string).chain(found).collect()
    }

    /// The dynamic loader too passes over a file that is missing or is no library.
    fn versions_of(&self, name: &str) -> impl Iterator<Item = (PathBuf, String)> {
        self.folders.iter().map(move |folder| folder.join(name)).filter(|library| library.is_file()).flat_map(
            |library| versions(&library).unwrap_or_default().into_iter().map(move |version| (library.clone(), version)),
        )
    }
}

/// The symbol versions that a library defines.
fn versions(library: &Path) -> Result<Vec<String>> {
    let data = ReadCache::new(File::open(library)?);
    let file = ElfFile64::<Endianness, _>::parse(&data)?;
    let (endian, sections) = (file.endian(), file.elf_section_table());
    let (definitions, strings) = sections.gnu_verdef(endian, &data)?.context("it has no symbol versions")?;
    let strings = sections.strings(endian, &data, strings)?;
    let mut names = Vec::new();
    for definition in definitions {
        if let Some(name) = definition?.1.next()? {
            names.push(String::from_utf8_lossy(name.name(endian, strings)?).into_owned());
        }
    }
    Ok(names)
}

/// The folders of a program's `DT_RPATH` and `DT_RUNPATH`.
fn search_path(program: &Path) -> Result<Vec<PathBuf>> {
    let data = ReadCache::new(File::open(program)?);
    let file = ElfFile64::<Endianness, _>::parse(&data)?;
    let table = file.elf_dynamic_table()?;
    let mut folders = Vec::new();
    for entry in table.iter().filter(|entry| [elf::DT_RPATH, elf::DT_RUNPATH].contains(&entry.tag)) {
        folders.extend(env::split_paths(OsStr::from_bytes(table.string(entry)?)).map(|folder| {
            let relative = folder.strip_prefix("$ORIGIN").or_else(|_| folder.strip_prefix("${ORIGIN}"));
            relative.map_or_else(|_| folder.clone(), |relative| program.with_file_name("").join(relative))
        }));
    }
    Ok(folders)
}
