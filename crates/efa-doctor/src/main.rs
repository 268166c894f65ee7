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

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};
use serde::Serialize;

use crate::judge::status::{self, Glossary};
use crate::render::host::HostText;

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
    #[arg(short, long = "device", value_name = "NAME")]
    devices: Vec<String>,

    /// How long to wait for each completion, event or counter update
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    timeout: Duration,

    /// Show each device, also when several are identical and healthy
    #[arg(short, long)]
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
    match command {
        None => {
            let report = judge::host::judge(gather::host::examine(&devices, timeout)?);
            print(json, &report, HostText { report: &report, verbose }).map(|()| report.healthy)
        }
        Some(Command::Explain { status }) => {
            let glossary = Glossary::of(status)?;
            print(json, &glossary, &glossary).map(|()| true)
        }
        Some(Command::Worker { job }) => gather::worker::serve(&job).map(|()| true),
    }
}

/// A JSON document: its version, and the members of its content.
#[derive(Serialize)]
struct Document<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

fn print(json: bool, content: impl Serialize, text: impl Display) -> Result<()> {
    let text = match json {
        true => serde_json::to_string_pretty(&Document { version: JSON_VERSION, content })? + "\n",
        false => text.to_string(),
    };
    match io::stdout().write_all(text.as_bytes()) {
        // `efa-doctor | head` is no error.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}
