// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! No files of `efa-sim` or of `efa-doctor` depend on each other in a circle.
//!
//! One file depends on another if it names an item that the other defines. Re-exports are followed
//! to the definition, and are no dependency themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use testbed::root;

const PACKAGES: [&str; 6] =
    ["efa-doctor", "efa-sim", "efa-sim/audit", "efa-sim/kernel", "efa-sim/model", "efa-sim/preload"];

/// The segments of a path, such as `crate::device::Qp`.
type Name = Vec<String>;

#[derive(Default)]
struct Module {
    file: PathBuf,
    /// What each name that a `use` brings in stands for.
    imports: BTreeMap<String, Name>,
    /// Every path in the module, but for those of its re-exports.
    mentions: Vec<Name>,
}

/// A package's modules, by their paths from its root.
#[derive(Default)]
struct Package(BTreeMap<Name, Module>);

impl Package {
    fn read(source: &Path) -> Result<Self> {
        let mut package = Self::default();
        package.add_folder(source, &[])?;
        Ok(package)
    }

    fn add_folder(&mut self, folder: &Path, parent: &[String]) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let is_parent = ["mod", "lib", "main"].contains(&stem.as_str());
            let name = if is_parent { parent.to_vec() } else { [parent, &[stem]].concat() };
            if path.is_dir() {
                self.add_folder(&path, &name)?;
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let tokens =
                    fs::read_to_string(&path)?.parse().map_err(|error| anyhow!("{}: {error}", path.display()))?;
                self.scan(&name, &path, tokens);
            }
        }
        Ok(())
    }

    fn scan(&mut self, name: &[String], file: &Path, tokens: TokenStream) {
        file.clone_into(&mut self.0.entry(name.to_vec()).or_default().file);
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut at = 0;
        while at < tokens.len() {
            let is_word = |back: usize, word: &str| at >= back && is(&tokens[at - back], word);
            match &tokens[at] {
                TokenTree::Group(body) if is_word(2, "mod") => {
                    self.scan(&[name, &[tokens[at - 1].to_string()]].concat(), file, body.stream());
                }
                TokenTree::Group(group) => self.scan(name, file, group.stream()),
                TokenTree::Ident(word) if word != "use" => {
                    let (is_use, is_public) = (is_word(1, "use"), is_word(2, "pub") || is_word(3, "pub"));
                    let (paths, length) = paths(&tokens[at..], &[]);
                    let module = self.0.entry(name.to_vec()).or_default();
                    for (path, alias) in paths {
                        if is_use {
                            module.imports.insert(alias, path.clone());
                        }
                        if path.len() > 1 && !(is_use && is_public) {
                            module.mentions.push(path);
                        }
                    }
                    at += length - 1;
                }
                _ => {}
            }
            at += 1;
        }
    }

    /// The module that defines what `path` names in the module `scope`, if it is an item of this package.
    fn definer(&self, scope: &[String], path: &[String], is_inside: bool) -> Option<&Module> {
        let (module, (first, rest)) = (self.0.get(scope)?, path.split_first()?);
        let child = [scope, &path[..1]].concat();
        match first.as_str() {
            "crate" => self.definer(&[], rest, true),
            "self" => self.definer(scope, rest, true),
            "super" => self.definer(scope.split_last()?.1, rest, true),
            _ if self.0.contains_key(&child) && !rest.is_empty() => self.definer(&child, rest, true),
            _ => match module.imports.get(first).filter(|import| import[0] != *first) {
                Some(import) => self.definer(scope, &[import, rest].concat(), false),
                None => (is_inside && !self.0.contains_key(&child)).then_some(module),
            },
        }
    }

    /// The files that lie on a circle, or between two.
    fn files_in_circles(&self) -> BTreeSet<&Path> {
        let mut edges = BTreeSet::new();
        for (name, module) in &self.0 {
            let definers = module.mentions.iter().filter_map(|path| self.definer(name, path, false));
            edges.extend(definers.map(|other| (&*module.file, &*other.file)).filter(|(from, to)| from != to));
        }
        loop {
            let (users, used): (BTreeSet<_>, BTreeSet<_>) = edges.iter().copied().unzip();
            if users == used {
                return users;
            }
            edges.retain(|(from, to)| used.contains(from) && users.contains(to));
        }
    }
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

/// The paths that start at the first token, each with the name that a `use` would give it, and how
/// many tokens they take.
fn paths(tokens: &[TokenTree], prefix: &[String]) -> (Vec<(Name, String)>, usize) {
    match tokens {
        [TokenTree::Group(list), ..] if list.delimiter() == Delimiter::Brace => {
            let items: Vec<_> = list.stream().into_iter().collect();
            (items.split(|token| is(token, ",")).flat_map(|item| paths(item, prefix).0).collect(), 1)
        }
        [] | [TokenTree::Group(_), ..] => (Vec::new(), 0),
        [first, rest @ ..] => {
            let path = if is(first, "self") && !prefix.is_empty() {
                prefix.to_vec()
            } else {
                [prefix, &[first.to_string()]].concat()
            };
            let alias = match rest {
                [one, two, rest @ ..] if is(one, ":") && is(two, ":") => {
                    let (paths, length) = paths(rest, &path);
                    return (paths, length + 3);
                }
                [word, alias, ..] if is(word, "as") => alias.to_string(),
                _ => path[path.len() - 1].clone(),
            };
            (vec![(path, alias)], 1)
        }
    }
}

#[test]
fn no_files_depend_on_each_other_in_a_circle() -> Result<()> {
    for name in PACKAGES {
        let package = Package::read(&root().join("crates").join(name).join("src"))?;
        assert_eq!(package.files_in_circles(), BTreeSet::new(), "in {name}");
    }
    Ok(())
}

#[test]
fn a_circle_is_found_through_re_exports_and_aliases() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::create_dir(folder.path().join("nic"))?;
    for (file, text) in [
        ("lib.rs", "mod kernel; mod nic; mod leaf; pub use kernel::Kernel;"),
        ("leaf.rs", "pub struct Leaf;"),
        ("kernel.rs", "use crate::{leaf::Leaf, nic::{self as device}}; pub struct Kernel(device::Qp, Leaf);"),
        ("nic/mod.rs", "mod qp; pub(crate) use self::qp::Qp;"),
        ("nic/qp.rs", "pub struct Qp; fn f(_: crate::Kernel) {} mod tests { use super::*; }"),
    ] {
        fs::write(folder.path().join(file), text)?;
    }
    let expected = ["kernel.rs", "nic/qp.rs"].map(|file| folder.path().join(file));
    assert!(Package::read(folder.path())?.files_in_circles().into_iter().eq(&expected));
    Ok(())
}
