// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Starting copies of this program, waiting for child processes with a time limit, and ending them.

use std::path::PathBuf;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

/// The file of the running program.
pub fn own_program() -> Result<PathBuf> {
    env::current_exe().context("is /proc mounted?")
}

/// How long to wait for a process that itself waits up to `timeout` for a device, so that it has the time to say so.
pub fn time_to_answer(timeout: Duration) -> Duration {
    2 * timeout + Duration::from_secs(5)
}

/// Waits for a child to end, and returns `None` if it has not within the limit.
pub fn wait(child: &mut Child, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    loop {
        match child.try_wait()? {
            None if start.elapsed() < limit => thread::sleep(Duration::from_millis(2)),
            ending => return Ok(ending),
        }
    }
}

/// Ends a child that has not been waited for, and all that it started.
///
/// A process group would be simpler, but ssh could not ask for a password from one that is not the terminal's.
pub fn end_with_descendants(child: &mut Child) {
    let family = with_descendants(Pid::from_child(child));
    for signal in [Signal::TERM, Signal::KILL] {
        for &pid in &family {
            // An error means that the process has ended already.
            let _ = kill_process(pid, signal);
        }
        let _ = wait(child, Duration::from_secs(1));
    }
}

fn with_descendants(ancestor: Pid) -> Vec<Pid> {
    let with_parent = |entry: fs::DirEntry| {
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The state and the parent follow the program's name, which is in brackets and may hold anything.
        let parent = String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        Some((Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?, Pid::from_raw(parent)?))
    };
    let mut others: Vec<_> = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(with_parent).collect();
    let mut family = vec![ancestor];
    while let Some(index) = others.iter().position(|(_, parent)| family.contains(parent)) {
        family.push(others.swap_remove(index).0);
    }
    family
}
