// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The names that an `efadv.h` declares.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use testbed::{CommandExt, root};

/// The folder to search for our `infiniband/efadv.h`.
pub fn our_include_dir() -> PathBuf {
    root().join("include")
}

/// The names in one header.
#[derive(Debug, Default)]
pub struct Names {
    /// Enumerators and macros.
    pub constants: BTreeSet<String>,
    /// Exported and inline.
    pub functions: BTreeSet<String>,
    /// Each struct's tag with the path of a member, such as `ext_mem_dmabuf.fd`.
    pub members: BTreeSet<(String, String)>,
}

impl Names {
    /// Reads `infiniband/efadv.h` under `include_dir`.
    pub fn read(include_dir: &Path) -> Result<Self> {
        // This drops the comments, and includes nothing.
        let code = Command::new("gcc")
            .args(["-E", "-P", "-dD", "-fpreprocessed"])
            .arg(include_dir.join("infiniband/efadv.h"))
            .stdout_text()?;
        let tokens = tokens(&code);
        let mut names = Self::default();
        for (at, window) in tokens.windows(3).enumerate() {
            match *window {
                [name, ..] if name.starts_with("EFADV_") => {
                    names.constants.insert(name.into());
                }
                [name, "(", _] if name.starts_with("efadv_") => {
                    names.functions.insert(name.into());
                }
                ["struct", tag, "{"] => {
                    let paths = members(&mut tokens[at + 3..].iter().copied());
                    let tagged = paths.into_iter().map(|path| (tag.into(), path));
                    names.members.extend(tagged);
                }
                _ => {}
            }
        }
        Ok(names)
    }
}

/// Words, and single punctuation marks.
pub fn tokens(text: &str) -> Vec<&str> {
    let in_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut tokens = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c| !in_word(c)).unwrap_or(rest.len());
        let (token, after) = rest.split_at(word.max(first.len_utf8()));
        tokens.push(token);
        rest = after.trim_start();
    }
    tokens
}

/// Consumes a struct's body, up to its closing brace.
fn members<'a>(tokens: &mut impl Iterator<Item = &'a str>) -> Vec<String> {
    let (mut paths, mut declaration, mut nested) = (Vec::new(), Vec::new(), Vec::new());
    while let Some(token) = tokens.next() {
        match token {
            "}" => break,
            "{" => nested = members(tokens),
            ";" => {
                let name = match declaration[..] {
                    [_, "(", "*", function, ..] => function,
                    [.., array, "[", _, "]"] => array,
                    [.., plain] => plain,
                    [] => continue,
                };
                paths.push(name.to_owned());
                paths.extend(nested.drain(..).map(|inner| format!("{name}.{inner}")));
                declaration.clear();
            }
            _ => declaration.push(token),
        }
    }
    paths
}
