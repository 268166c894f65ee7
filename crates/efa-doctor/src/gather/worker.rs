// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Runs each job that uses libibverbs in a worker, which is a fresh copy of this program. A library that is missing,
//! crashes or hangs is then one more thing to report.

use std::env;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::libraries::{self, Style};
use super::selftest::{self, Test};
use super::{child, device};
use crate::failure::{self, Failure, Incident};
use crate::words;

/// Starts the line of the answer, among whatever the libraries print.
const ANSWER: &str = "efa-doctor answer: ";
const MAX_LOG_LINES: usize = 20;

/// What a worker is asked to do.
#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Load the libraries, and see who serves the EFA devices with these names.
    Survey { style: Style, devices: Vec<String> },
    /// Query a device.
    Describe { device: String },
    /// Run one self-test.
    Test { device: String, test: Test, timeout: Duration },
}

impl Job {
    fn activity(&self) -> String {
        match self {
            Self::Survey { .. } => "loading the libraries".to_owned(),
            Self::Describe { .. } => "querying the device".to_owned(),
            Self::Test { test, .. } => format!("the self-test {}", words::name(test)),
        }
    }
}

/// Does a job in this process, and prints the answer for the [`Supervisor`].
pub fn serve(job: &str) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let answer = match serde_json::from_str(job).context("not a job")? {
        Job::Survey { style, devices } => serde_json::to_string(&libraries::survey(style, &devices)),
        Job::Describe { device } => serde_json::to_string(&device::with(&device, device::describe)),
        Job::Test { device, test, timeout } => {
            serde_json::to_string(&device::with(&device, |open| selftest::run(open, test, timeout)))
        }
    };
    println!("\n{ANSWER}{}", answer?);
    Ok(())
}

/// Starts workers, and ends those that take too long.
pub struct Supervisor {
    time_limit: Duration,
}

/// A job's result, and what the libraries said meanwhile.
pub type Outcome<T> = Result<(T, Vec<String>), Incident>;

impl Supervisor {
    /// `timeout` is how long each job waits for the device.
    pub fn new(timeout: Duration) -> Self {
        Self { time_limit: child::time_to_answer(timeout) }
    }

    /// Runs a job in a new worker. The outer error means that no worker could be run.
    pub fn run<T: DeserializeOwned>(&self, job: &Job) -> Result<Outcome<T>> {
        let mut transcript = File::from(memfd_create("efa-doctor", MemfdFlags::CLOEXEC)?);
        // The provider's log opens the same file again.
        fcntl_setfl(&transcript, OFlags::APPEND)?;
        let mut command = Command::new(child::own_program()?);
        command.arg("worker").arg(serde_json::to_string(job)?);
        command.stdin(Stdio::null()).stdout(transcript.try_clone()?).stderr(transcript.try_clone()?);
        for (name, value) in [("VERBS_LOG_LEVEL", "1"), ("VERBS_LOG_FILE", "/proc/self/fd/2")] {
            if env::var_os(name).is_none() {
                command.env(name, value);
            }
        }
        let mut worker = command.spawn().context("cannot start a worker process")?;
        let ending = child::wait(&mut worker, self.time_limit)?;
        if ending.is_none() {
            worker.kill()?;
            // A process that is stuck in the kernel cannot be killed.
            child::wait(&mut worker, Duration::from_secs(1))?;
        }

        let (answer, log) = read_transcript(&mut transcript)?;
        let activity = job.activity();
        let result: failure::Result<T> = match (ending, answer) {
            (Some(status), Some(answer)) if status.success() => serde_json::from_str(&answer)?,
            (Some(status), _) => {
                let how = match status.signal() {
                    Some(_) => "crashed",
                    None => "ended early",
                };
                Err(Failure::Crash { activity, ending: format!("{how} ({status})") })
            }
            (None, _) => Err(Failure::Hang { activity, waited: self.time_limit }),
        };
        Ok(match result {
            Ok(value) => Ok((value, log)),
            Err(failure) => Err(Incident { failure, log }),
        })
    }
}

/// Separates the answer from the other lines.
fn read_transcript(transcript: &mut File) -> Result<(Option<String>, Vec<String>)> {
    let mut bytes = Vec::new();
    transcript.rewind()?;
    transcript.read_to_end(&mut bytes)?;
    let (mut answer, mut log) = (None, Vec::new());
    for line in String::from_utf8_lossy(&bytes).lines().filter(|line| !line.is_empty()) {
        match line.strip_prefix(ANSWER) {
            Some(text) => answer = Some(text.to_owned()),
            None if log.len() < MAX_LOG_LINES => log.push(line.to_owned()),
            None => {}
        }
    }
    Ok((answer, log))
}
