// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What an ELF file tells the dynamic loader.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use object::read::elf::{ElfFile64, Sym};
use object::{Architecture, Endianness, Object, elf};

/// A symbol that a library defines.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Export {
    /// Its name.
    pub name: String,
    /// Its version, or nothing.
    pub version: String,
    /// Whether the linker gives this version to new programs.
    pub is_default: bool,
    /// Whether it is a function.
    pub is_function: bool,
    /// Its type, binding and visibility.
    attributes: String,
}

/// The dynamic tables of a program or a library.
pub struct Elf {
    /// What it runs on.
    pub architecture: Architecture,
    /// Its `DT_SONAME`.
    pub soname: Option<String>,
    /// Each `DT_NEEDED`.
    pub needed: BTreeSet<String>,
    /// Each `DT_RPATH` and `DT_RUNPATH`.
    pub search_paths: Vec<String>,
    /// Each symbol version that it defines, followed by its parents.
    pub versions: Vec<Vec<String>>,
    /// The symbol versions that it needs of other libraries.
    pub needed_versions: BTreeSet<String>,
    /// The symbols that it defines.
    pub exports: BTreeSet<Export>,
}

impl Elf {
    /// Reads the file.
    pub fn read(path: &Path) -> Result<Self> {
        let data = &*fs::read(path)?;
        let file = ElfFile64::<Endianness>::parse(data)?;
        let (endian, sections) = (file.endian(), file.elf_section_table());
        let (dynamic, symbols) = (file.elf_dynamic_table()?, file.elf_dynamic_symbol_table());
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let values = |tags: &[_]| -> Result<Vec<String>> {
            let entries = dynamic.iter().filter(|entry| tags.contains(&entry.tag));
            entries.map(|entry| Ok(text(dynamic.string(entry)?))).collect()
        };

        let mut versions = Vec::new();
        for definition in sections.gnu_verdef(endian, data)?.into_iter().flat_map(|(list, _)| list) {
            let names = definition?.1.map(|name| Ok(text(name?.name(endian, symbols.strings())?)));
            versions.push(names.collect::<Result<_>>()?);
        }
        let mut needed_versions = BTreeSet::new();
        for library in sections.gnu_verneed(endian, data)?.into_iter().flat_map(|(list, _)| list) {
            for version in library?.1 {
                needed_versions.insert(text(version?.name(endian, symbols.strings())?));
            }
        }
        let (table, mut exports) = (sections.versions(endian, data)?.unwrap_or_default(), BTreeSet::new());
        for (index, symbol) in symbols.enumerate().filter(|(_, it)| !it.is_undefined(endian) && !it.is_local()) {
            let version = table.version_index(endian, index);
            exports.insert(Export {
                name: text(symbols.symbol_name(endian, symbol)?),
                version: table.version(version.index())?.map_or(String::new(), |version| text(version.name())),
                is_default: !version.is_hidden(),
                is_function: symbol.st_type() == elf::STT_FUNC,
                attributes: format!("{:?} {:?}", symbol.st_info(), symbol.st_other()),
            });
        }
        Ok(Self {
            architecture: file.architecture(),
            soname: values(&[elf::DT_SONAME])?.pop(),
            needed: values(&[elf::DT_NEEDED])?.into_iter().collect(),
            search_paths: values(&[elf::DT_RPATH, elf::DT_RUNPATH])?,
            versions,
            needed_versions,
            exports,
        })
    }
}
