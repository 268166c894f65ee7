// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The hosts that the user names, and the command that leads to each.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

/// Stands for the host's name in the command.
const PLACEHOLDER: &str = "{}";
/// Each host costs four threads, and gets a message from every other.
const MOST_HOSTS: usize = 1024;
const LARGEST_FILE: u64 = 16 << 20;

/// A host to work on.
#[derive(Clone)]
pub struct Target {
    pub name: String,
    /// Runs its last arguments on the host. It is empty for this one.
    pub command: Vec<OsString>,
}

/// Pairs each of the hosts with `command`, or with ssh if that is empty. A host that is named twice counts once.
pub fn targets(names: &[String], command: &[OsString]) -> Result<Vec<Target>> {
    let ssh = ["ssh", PLACEHOLDER].map(OsString::from);
    let command = if command.is_empty() { &ssh } else { command };
    let has_placeholder = command.iter().any(|word| word.to_str().is_some_and(|word| word.contains(PLACEHOLDER)));
    ensure!(has_placeholder, "the command needs {{}} for the host's name, as in `-- ssh {{}}`");
    let mut seen = HashSet::new();
    let names: Vec<_> =
        names.iter().map(|name| name.trim()).filter(|&name| !name.is_empty() && seen.insert(name)).collect();
    ensure!(!names.is_empty(), "no host is named");
    ensure!(names.len() <= MOST_HOSTS, "{} hosts are named, and the limit is {MOST_HOSTS}", names.len());
    let target = |name: &str| {
        check_name(name)?;
        let fill = |word: &OsString| word.to_str().map_or(word.clone(), |word| word.replace(PLACEHOLDER, name).into());
        Ok(Target { name: name.to_owned(), command: command.iter().map(fill).collect() })
    };
    names.into_iter().map(target).collect()
}

fn check_name(name: &str) -> Result<()> {
    ensure!(!name.starts_with('-'), "the host {name:?} would be taken for an option");
    ensure!(!name.contains(['[', ']']), "{name:?} is a range of hosts: expand it with `scontrol show hostnames`");
    Ok(())
}

/// Reads the names in a host file of Open MPI, MPICH, PBS or Slurm.
pub fn read_file(path: &Path) -> Result<Vec<String>> {
    let read = || {
        let text = io::read_to_string(File::open(path)?.take(LARGEST_FILE + 1))?;
        ensure!(text.len() as u64 <= LARGEST_FILE, "it is larger than the limit of 16 MiB");
        parse(&text)
    };
    read().with_context(|| format!("the host file {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").split(['\n', '\r'])) {
        let line = line.split('#').next().unwrap_or_default();
        for entry in line.split(',') {
            names.extend(name_in(entry).with_context(|| format!("line {number}"))?);
        }
    }
    Ok(names)
}

/// An entry is a name, with perhaps a count or settings after it: `node1`, `node1:8`, `node1 8` or `node1 slots=8`.
fn name_in(entry: &str) -> Result<Option<String>> {
    let is_count = |word: &str| word.parse::<u32>().is_ok();
    let mut words = entry.split_whitespace();
    let Some(first) = words.next() else { return Ok(None) };
    let name = first.split_once(':').filter(|(_, rest)| is_count(rest)).map_or(first, |(name, _)| name);
    check_name(name)?;
    if !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-@:%/".contains(letter)) {
        bail!("{name:?} is not the name of a host");
    }
    if let Some(word) = words.find(|word| !word.contains('=') && !is_count(word)) {
        bail!("{word:?} follows the host {name:?}; give each host a line of its own");
    }
    Ok(Some(name.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_launcher_s_file_gives_its_hosts() {
        for text in [
            "a\nb\n",
            "\u{feff}# Two hosts\r\n\r\n a slots=8 max_slots=8 # the head\r\nb\tslots=8",
            "a:8\rb:8",
            "a 8\nb 8",
            "a, b,",
        ] {
            assert_eq!(parse(text).unwrap(), ["a", "b"], "{text:?}");
        }
        assert_eq!(parse("fd00::1\nme@10.0.0.1").unwrap(), ["fd00::1", "me@10.0.0.1"]);
    }

    #[test]
    fn a_line_that_could_be_misread_is_named() {
        for (text, expected) in [
            ("a\nb c", r#"line 2: "c" follows the host "b""#),
            ("node[1-4]", "scontrol show hostnames"),
            ("-oProxyCommand=x", "taken for an option"),
            ("a;b", "not the name of a host"),
            ("a\0\n\0", "not the name of a host"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_name_stays_one_argument_and_counts_once() {
        let names = ["a b;c", " d", "d", ""].map(String::from);
        let targets = targets(&names, &["run".into(), "--on={}".into(), "{}".into()]).unwrap();
        let commands: Vec<_> = targets.iter().map(|target| &target.command[1..]).collect();
        assert_eq!(commands, [["--on=a b;c", "a b;c"], ["--on=d", "d"]]);
    }
}
