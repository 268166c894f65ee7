// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Tells a process that polls in vain from one that computes or sleeps.
//!
//! A poll of an empty CQ changes no count. But each call leaves its return address on the stack, so if a word of a
//! stack changes to an address in libfabric, UCX or the verbs, then that code has run. A loop that calls nothing inside
//! those libraries leaves no such trace, and passes for computing.
//!
//! Open MPI yields the processor in each round of polling when a host is oversubscribed, so its stack looks the same
//! whenever it is not running. Its `opal_progress` counts the rounds in a static variable, which shows them instead.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use libc::{Elf64_Ehdr, Elf64_Phdr, PF_W, PT_LOAD};
use serde::{Deserialize, Serialize};

use super::memory::{Memory, words};
use crate::gather::library_file;
use crate::gather::maps;
use crate::gather::stat::{self, Stat};

/// How many samples are taken between two looks.
const SAMPLES: u32 = 8;
/// How much of each stack is read, from its top, and of how many.
const STACK_BYTES: u64 = 128 << 10;
const MOST_STACKS: usize = 128;
/// A process that reads or writes so much between two looks is at work, as one that saves a checkpoint is.
const BUSY_FILE_BYTES: u64 = 1 << 20;

/// What a process does while nothing moves. Where it does several of these, the first counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    Polling,
    /// It uses a processor, or is busy with files.
    Computing,
    Sleeping,
}

/// The traces that polling has left, by their addresses.
#[derive(Default)]
pub struct Trace(Option<HashMap<u64, u64>>);

/// Samples a process for the length of `interval`. With a `trace`, which this brings up to date, it can see polling.
pub fn sample(pid: i32, interval: Duration, mut trace: Option<&mut Trace>) -> Activity {
    let places = trace.as_ref().and_then(|_| Places::of(pid));
    let (mut runnable, mut is_polling, file_bytes) = (0, false, stat::file_bytes(pid));
    for _ in 0..SAMPLES {
        thread::sleep(interval / SAMPLES);
        runnable += u32::from(stat::threads(pid).filter_map(Stat::read).any(|thread| thread.is_runnable()));
        if let (Some(places), Some(Trace(earlier)), false) = (&places, &mut trace, is_polling) {
            let now = places.traces();
            is_polling =
                earlier.as_ref().is_some_and(|earlier| now.iter().any(|(at, word)| earlier.get(at) != Some(word)));
            *earlier = Some(now);
        }
    }
    let is_busy = runnable > SAMPLES / 2 || stat::file_bytes(pid).saturating_sub(file_bytes) >= BUSY_FILE_BYTES;
    match (is_polling, is_busy) {
        (true, _) => Activity::Polling,
        (false, true) => Activity::Computing,
        (false, false) => Activity::Sleeping,
    }
}

/// Where polling leaves traces in a process.
struct Places {
    thread: i32,
    stacks: Vec<Range<u64>>,
    /// The code of the libraries that poll.
    code: Vec<Range<u64>>,
    /// The static variables of Open MPI's `libopen-pal`.
    variables: Vec<Range<u64>>,
}

impl Places {
    fn of(pid: i32) -> Option<Self> {
        stat::threads(pid).find_map(|thread| {
            let folder = PathBuf::from(format!("/proc/{thread}"));
            let mappings = maps::read(&folder).ok().filter(|mappings| !mappings.is_empty())?;
            let code = mappings.iter().filter(|mapping| mapping.permissions.contains('x') && polls(&mapping.path));
            let top = |stack: Range<u64>| stack.start.max(stack.end.saturating_sub(STACK_BYTES))..stack.end;
            let open_mpi = mappings.iter().find(|mapping| is_named(&mapping.path, "libopen-pal"));
            Some(Self {
                thread,
                stacks: maps::stacks(&folder).into_iter().map(top).take(MOST_STACKS).collect(),
                code: code.map(|mapping| mapping.start..mapping.start + mapping.length).collect(),
                variables: open_mpi
                    .and_then(|first| writable_segments(&Memory::new(thread), first.start))
                    .unwrap_or_default(),
            })
        })
    }

    fn traces(&self) -> HashMap<u64, u64> {
        let (memory, mut found) = (Memory::new(self.thread), HashMap::new());
        let copy = |range: &Range<u64>| memory.up_to(range.start, range.end - range.start).unwrap_or_default();
        for stack in &self.stacks {
            let is_in_code = |(_, word): &(u64, u64)| *word != 0 && self.code.iter().any(|code| code.contains(word));
            found.extend((stack.start..).step_by(8).zip(words(&copy(stack))).filter(is_in_code));
        }
        found.extend(self.variables.iter().map(|range| (range.start, words(&copy(range)).fold(0, u64::wrapping_add))));
        found
    }
}

/// The data and the bss of the library that is mapped at `base`, from its ELF program headers.
fn writable_segments(memory: &Memory, base: u64) -> Option<Vec<Range<u64>>> {
    const MOST_HEADERS: u16 = 32;
    const LARGEST_SEGMENT: u64 = 4 << 20;
    let file: Elf64_Ehdr = memory.value(base)?;
    let header = |index| {
        memory.value(base.checked_add(file.e_phoff)?.checked_add(u64::from(index) * size_of::<Elf64_Phdr>() as u64)?)
    };
    let range = |segment: Elf64_Phdr| {
        let start = base.checked_add(segment.p_vaddr)?;
        (segment.p_type == PT_LOAD && segment.p_flags & PF_W != 0)
            .then_some(start..start.checked_add(segment.p_memsz.min(LARGEST_SEGMENT))?)
    };
    Some((0..file.e_phnum.min(MOST_HEADERS)).filter_map(header).filter_map(range).collect())
}

fn polls(library: &Path) -> bool {
    library_file::kind(library).is_some() || is_named(library, "libuct") || is_named(library, "libucp")
}

fn is_named(library: &Path, start: &str) -> bool {
    library.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}
