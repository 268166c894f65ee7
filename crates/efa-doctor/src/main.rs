// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor`: finds out why EFA does not work.
//!
//! Each command takes three steps, and a module uses only those above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | [`words`], [`failure`] | The vocabulary that all steps share |
//! | [`verbs`] | A safe interface to whichever libibverbs and provider the host has |
//! | [`gather`] | Step 1: collect facts |
//! | [`judge`] | Step 2: turn the facts into findings, each with its fix |
//! | [`render`] | Step 3: write both as text |

mod failure;
mod gather;
#[forbid(unsafe_code)]
mod judge;
#[forbid(unsafe_code)]
mod render;
mod verbs;
mod words;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use serde::Serialize;

use crate::gather::peer::coordinator;
use crate::gather::peer::facts::Both;
use crate::gather::process::look::{self, Watcher};
use crate::judge::finding::Report;
use crate::judge::status::{self, Glossary};
use crate::render::text::Text;

/// The `version` of every JSON document. Adding a member does not change it.
const JSON_VERSION: u32 = 1;

const EXIT_PROBLEM: u8 = 1;
/// Also what clap gives for a bad command line.
const EXIT_ERROR: u8 = 2;

/// Checks the EFA libraries, devices and limits, and runs a loopback self-test on each device.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 if all is well, 1 on a problem, 2 if the check could not be made.")]
struct Arguments {
    /// Print one JSON document instead of text
    #[arg(long, global = true)]
    json: bool,

    /// Examine only this device; may be repeated [default: all]
    #[arg(short, long = "device", global = true, value_name = "NAME")]
    devices: Vec<String>,

    /// How long to wait for each completion, event or counter update
    #[arg(long, global = true, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    timeout: Duration,

    /// Show everything, where the text would be cut down to about a screen
    #[arg(short, long, global = true)]
    verbose: bool,

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Decode a completion's status, which is its vendor_err
    Explain {
        /// A number such as 14 or 0xe, or a name [default: list all]
        #[arg(value_parser = status::parse)]
        status: Option<u8>,
    },
    /// Show what a running process is waiting for, without stopping it
    Inspect {
        /// The process's id
        #[arg(value_parser = clap::value_parser!(i32).range(1..))]
        pid: i32,

        /// Report again after each interval, until the process ends
        #[arg(long)]
        watch: bool,

        /// The time between two looks at the process
        #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
        interval: Duration,
    },
    /// Test the traffic between each NIC of this host and each NIC of another
    #[command(after_help = "Example: efa-doctor peer -- ssh node2")]
    Peer {
        /// Test only this NIC of the other host; may be repeated [default: all]
        #[arg(long = "remote-device", value_name = "NAME")]
        remote_devices: Vec<String>,

        /// How long the whole run may take
        #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
        time_limit: Duration,

        /// A command that runs its last arguments on the other host, with standard input and output connected
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    #[command(hide = true)]
    Agent,
    #[command(hide = true)]
    Worker { job: String },
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .filter(|&seconds| seconds > 0.0 && seconds <= 3600.0)
        .map(Duration::from_secs_f64)
        .ok_or("expected a number of seconds above 0, up to 3600")
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(EXIT_PROBLEM),
        Err(error) => {
            eprintln!("efa-doctor: {error:#}");
            ExitCode::from(EXIT_ERROR)
        }
    }
}

/// Returns whether all is well.
fn run(arguments: Arguments) -> Result<bool> {
    let Arguments { json, devices, timeout, verbose, command } = arguments;
    let output = Output { json, verbose, is_stream: false };
    match command {
        None => output.conclude(&judge::host::judge(gather::host::examine(&devices, timeout)?)),
        Some(Command::Inspect { pid, watch: is_stream, interval }) => {
            inspect(look::Options { pid, only: devices, interval, timeout }, &Output { is_stream, ..output })
        }
        Some(Command::Peer { remote_devices, time_limit, command }) => {
            let only = Both { local: devices, remote: remote_devices };
            let peers = coordinator::run(&coordinator::Options { command, only, timeout, time_limit })?;
            output.conclude(&judge::peer::judge(peers))
        }
        Some(Command::Explain { status }) => {
            let glossary = Glossary::of(status)?;
            output.print(&glossary, &glossary).map(|_| true)
        }
        Some(Command::Agent) => gather::peer::agent::serve().map(|()| true),
        Some(Command::Worker { job }) => gather::worker::serve(&job).map(|()| true),
    }
}

/// Returns whether the last report was healthy.
fn inspect(options: look::Options, output: &Output) -> Result<bool> {
    let (pid, mut watcher, mut healthy) = (options.pid, Watcher::new(options)?, None);
    while let Some(process) = watcher.look_again()? {
        let report = judge::process::judge(process);
        healthy = Some(report.healthy);
        let is_read = output.print(&report, Text { report: &report, verbose: output.verbose })?;
        if !(output.is_stream && is_read) {
            break;
        }
    }
    healthy.with_context(|| format!("process {pid} ended before the second look"))
}

/// How reports are written to standard output.
struct Output {
    json: bool,
    verbose: bool,
    /// Whether more reports follow. Each JSON document is then one line.
    is_stream: bool,
}

/// A JSON document: its version, and the members of its content.
#[derive(Serialize)]
struct Document<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

impl Output {
    /// Prints a command's one report, and returns whether it is healthy.
    fn conclude<Facts: Serialize>(&self, report: &Report<Facts>) -> Result<bool>
    where
        for<'a> Text<'a, Facts>: Display,
    {
        self.print(report, Text { report, verbose: self.verbose }).map(|_| report.healthy)
    }

    /// Returns whether anyone is still reading. `efa-doctor | head` is no error.
    fn print(&self, content: impl Serialize, text: impl Display) -> Result<bool> {
        let document = Document { version: JSON_VERSION, content };
        let text = match (self.json, self.is_stream) {
            (true, true) => serde_json::to_string(&document)? + "\n",
            (true, false) => serde_json::to_string_pretty(&document)? + "\n",
            (false, true) => format!("{text}\n"),
            (false, false) => text.to_string(),
        };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }
}
