// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What a provider takes from its process in each step, and the list of what ours may take beyond C's.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use testbed::{CommandExt, debian, root};

/// The heading of the table in `docs/conformance.md`.
const HEADING: &str = "### What libefa-rs takes and C does not";

/// Differences of up to this many bytes are not counted.
const SLACK: [(&str, u64); 2] = [("stack", 1024), ("memory", 32 * 1024)];

/// The amount of each thing that each step took: a system call by its name, or what `c/note.h` reports.
#[derive(Debug, Default)]
pub struct Footprint(BTreeMap<(String, String), u64>);

/// A thing of which ours took more than C in a step.
#[derive(Debug)]
pub struct Excess {
    pub step: String,
    pub thing: String,
    amounts: (u64, u64),
}

impl Footprint {
    /// Runs the command that `launch` makes of the words that start `strace`, and returns what it printed too.
    /// All that precedes the program's first note belongs to `first_step`.
    pub fn trace(first_step: &str, launch: impl FnOnce(&[OsString]) -> Result<Command>) -> Result<(Self, String)> {
        debian::ensure_program("strace", "strace")?;
        let file = NamedTempFile::new()?;
        let strace = ["strace".into(), "-qq".into(), "-s128".into(), "-o".into(), file.path().into()];
        let printed = launch(&strace)?.stdout_text()?;

        let (mut footprint, mut step) = (Self::default(), first_step);
        let mut visits = Vec::new();
        let trace = fs::read_to_string(file.path())?;
        for line in trace.lines() {
            let note = line.strip_prefix("write(-1, \"").and_then(|rest| rest.split('"').next());
            match note.map(|note| note.split_once('=').ok_or(note)) {
                Some(Err(next_step)) => {
                    visits.push(std::mem::take(&mut footprint));
                    step = next_step;
                }
                Some(Ok((thing, amount))) => footprint.add(step, thing, amount.parse()?),
                None => footprint.add(step, line.split('(').next().unwrap_or(line), 1),
            }
        }
        // A step that is taken several times counts at its worst.
        for (key, amount) in visits.into_iter().flat_map(|visit| visit.0) {
            let worst = footprint.0.entry(key).or_default();
            *worst = amount.max(*worst);
        }
        footprint.0.retain(|(step, _), _| !step.is_empty());
        Ok((footprint, printed))
    }

    /// Adds to what a step took.
    pub fn add(&mut self, step: &str, thing: &str, amount: u64) {
        *self.0.entry((step.to_owned(), thing.to_owned())).or_default() += amount;
    }

    /// Returns how much of a thing a step took.
    pub fn amount(&self, step: &str, thing: &str) -> u64 {
        self.0.get(&(step.to_owned(), thing.to_owned())).copied().unwrap_or(0)
    }

    /// Lists all that this has beyond `stock`.
    pub fn beyond(&self, stock: &Self) -> Vec<Excess> {
        let excess = |((step, thing), &ours): (&(String, String), &u64)| {
            let stock = stock.amount(step, thing);
            let slack = SLACK.iter().find(|(name, _)| name == thing).map_or(0, |&(_, slack)| slack);
            (ours > stock + slack).then(|| Excess { step: step.clone(), thing: thing.clone(), amounts: (ours, stock) })
        };
        self.0.iter().filter_map(excess).collect()
    }
}

/// Fails unless `docs/conformance.md` lists each excess, with its step in a row's first cell and its thing in the next.
pub fn check_listed(excesses: &[Excess]) -> Result<()> {
    let page = fs::read_to_string(root().join("docs/conformance.md"))?;
    let table = page.split_once(HEADING).and_then(|(_, rest)| rest.split("\n#").next()).context(HEADING)?;
    let is_listed = |excess: &&Excess| {
        table.lines().any(|row| {
            let mut cells = row.split('|').skip(1);
            [&excess.step, &excess.thing]
                .iter()
                .all(|name| cells.next().is_some_and(|cell| cell.contains(&format!("`{name}`"))))
        })
    };
    let describe =
        |Excess { step, thing, amounts: (ours, stock) }: &Excess| format!("{step}: {thing}: {ours}, and {stock} on C");
    let unlisted: Vec<_> = excesses.iter().filter(|excess| !is_listed(excess)).map(describe).collect();
    ensure!(unlisted.is_empty(), "remove these, or give the reason in docs/conformance.md:\n{}", unlisted.join("\n"));
    Ok(())
}
