//! Runs one job in a fresh copy of this program, and outlives whatever happens to it.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::finding::{Finding, Id, REPORT_IT};
use crate::libraries::{self, Style};
use crate::selftest::{self, Test};
use crate::{device, verbs};

/// Starts the line of the answer, among whatever the libraries print.
const ANSWER: &str = "efa-doctor answer: ";
const MAX_LOG_LINES: usize = 20;

#[derive(Serialize, Deserialize)]
pub enum Job {
    Survey(Style),
    Describe { device: String },
    Test { device: String, test: Test, patience: Duration },
}

impl Job {
    fn activity(&self) -> String {
        match self {
            Self::Survey(_) => "loading the libraries".to_owned(),
            Self::Describe { .. } => "querying the device".to_owned(),
            Self::Test { test, .. } => format!("the self-test {test}"),
        }
    }
}

/// The worker's side.
pub fn serve(job: &str) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let answer = match serde_json::from_str(job).context("not a job")? {
        Job::Survey(style) => serde_json::to_string(&libraries::survey(style)),
        Job::Describe { device } => serde_json::to_string(&on_device(&device, device::describe)),
        Job::Test { device, test, patience } => {
            serde_json::to_string(&on_device(&device, |open| selftest::run(open, test, patience)))
        }
    };
    println!("\n{ANSWER}{}", answer?);
    Ok(())
}

fn on_device<T>(name: &str, work: impl FnOnce(&verbs::Device) -> crate::failure::Result<T>) -> Result<T, Finding> {
    let device = verbs::Device::open(name)?;
    let value = work(&device)?;
    device.close()?;
    Ok(value)
}

/// The supervisor's side.
pub struct Supervisor {
    time_limit: Duration,
}

/// A job's result, and what the libraries said meanwhile.
pub type Outcome<T> = Result<(T, Vec<String>), Finding>;

impl Supervisor {
    /// Leaves a job that waits `patience` for the device the time to say so itself.
    pub fn new(patience: Duration) -> Self {
        Self { time_limit: 2 * patience + Duration::from_secs(5) }
    }

    pub fn run<T: DeserializeOwned>(&self, job: &Job) -> Result<Outcome<T>> {
        let mut transcript = File::from(memfd_create("efa-doctor", MemfdFlags::CLOEXEC)?);
        // The provider's log opens the same file again.
        fcntl_setfl(&transcript, OFlags::APPEND)?;
        let mut command = Command::new(env::current_exe().context("is /proc mounted?")?);
        command.arg("worker").arg(serde_json::to_string(job)?);
        command.stdin(Stdio::null()).stdout(transcript.try_clone()?).stderr(transcript.try_clone()?);
        for (name, value) in [("VERBS_LOG_LEVEL", "1"), ("VERBS_LOG_FILE", "/proc/self/fd/2")] {
            if env::var_os(name).is_none() {
                command.env(name, value);
            }
        }
        let mut child = command.spawn().context("cannot start a worker process")?;
        let ending = wait(&mut child, self.time_limit)?;
        if ending.is_none() {
            child.kill()?;
            // A process that is stuck in the kernel cannot be killed.
            wait(&mut child, Duration::from_secs(1))?;
        }

        let (answer, log) = read_transcript(&mut transcript)?;
        let activity = job.activity();
        let result = match (ending, answer) {
            (Some(status), Some(answer)) if status.success() => serde_json::from_str(&answer)?,
            (Some(status), _) => {
                let how = match status.signal() {
                    Some(_) => "crashed",
                    None => "ended early",
                };
                Err(Finding::new(Id::Crash, format!("{activity} {how} ({status})"), REPORT_IT))
            }
            (None, _) => {
                let summary = format!("{activity} hung, and was ended after {:?}", self.time_limit);
                Err(Finding::new(Id::Hang, summary, REPORT_IT))
            }
        };
        Ok(match result {
            Ok(value) => Ok((value, log)),
            Err(finding) => Err(finding.with_log(&log)),
        })
    }
}

fn wait(child: &mut Child, limit: Duration) -> Result<Option<ExitStatus>> {
    let start = Instant::now();
    loop {
        match child.try_wait()? {
            None if start.elapsed() < limit => thread::sleep(Duration::from_millis(2)),
            ending => return Ok(ending),
        }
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
