// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Starting copies of this program, and waiting for child processes with a time limit.

use std::path::PathBuf;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result};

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
