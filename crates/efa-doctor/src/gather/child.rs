// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Starting copies of this program, waiting for child processes with a time limit, and ending them.

use std::path::PathBuf;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use super::stat::{self, Stat};

/// The file of the running program.
pub fn own_program() -> Result<PathBuf> {
    env::current_exe().context("is /proc mounted?")
}

/// How long to wait for a worker or an agent that waits up to `timeout` for a device, and must then report that.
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

/// Ends children that have not been waited for, and all that they started. They get a second to clean up.
///
/// A process group would be simpler, but ssh could not ask for a password from one that is not the terminal's.
pub fn end_with_descendants(mut family: Vec<Pid>) {
    let mut others = processes();
    while let Some(index) = others.iter().position(|(_, parent)| family.contains(parent)) {
        family.push(others.swap_remove(index).0);
    }
    for signal in [Signal::TERM, Signal::KILL] {
        for &pid in &family {
            // An error means that the process has ended already.
            let _ = kill_process(pid, signal);
        }
        let start = Instant::now();
        while !family.is_empty() && start.elapsed() < Duration::from_secs(1) {
            thread::sleep(Duration::from_millis(2));
            family.retain(|pid| Stat::read(pid.as_raw_nonzero().get()).is_some_and(|stat| !stat.has_ended()));
        }
    }
}

/// Ends every child but the `spared` ones, with all that it started.
pub fn end_all_but(spared: &[Pid]) {
    /// A process that is forked during one round is an orphan, and so our child, by the next. Some cannot be killed.
    const MOST_ROUNDS: usize = 5;
    for _ in 0..MOST_ROUNDS {
        let ours: Vec<_> = children().into_iter().filter(|pid| !spared.contains(pid)).collect();
        end_with_descendants(ours.clone());
        // A child that has ended stays listed until it is reaped.
        ours.into_iter().for_each(|pid| _ = waitpid(Some(pid), WaitOptions::NOHANG));
    }
}

/// The children of this process.
pub fn children() -> Vec<Pid> {
    processes().into_iter().filter(|&(_, parent)| parent == getpid()).map(|(pid, _)| pid).collect()
}

/// Every process, with its parent.
fn processes() -> Vec<(Pid, Pid)> {
    stat::ids("/proc").filter_map(|pid| Some((Pid::from_raw(pid)?, Pid::from_raw(Stat::read(pid)?.parent)?))).collect()
}
