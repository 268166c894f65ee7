//! `efa-doctor`: finds out why EFA does not work.
//!
//! This process only reads sysfs and gathers results ([`examine`]). Whatever touches libibverbs
//! runs in a [`worker`] process, so that a missing library, a crash or a hang is one more finding.

mod device;
mod examine;
mod explain;
mod failure;
mod finding;
mod host;
mod libraries;
mod memlock;
mod render;
mod selftest;
mod verbs;
mod worker;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};
use serde::Serialize;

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

    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Decode a completion's status, which is its vendor_err
    Explain {
        /// A number such as 14 or 0xe, or a name [default: list all]
        #[arg(value_parser = explain::parse)]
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
    match arguments.command {
        None => {
            let report = examine::run(&arguments.devices, arguments.timeout)?;
            print(&report, arguments.json).map(|()| report.healthy)
        }
        Some(Command::Explain { status }) => print(&explain::Glossary::of(status)?, arguments.json).map(|()| true),
        Some(Command::Worker { job }) => worker::serve(&job).map(|()| true),
    }
}

fn print(document: &(impl Serialize + std::fmt::Display), json: bool) -> Result<()> {
    let text = match json {
        true => serde_json::to_string_pretty(document)? + "\n",
        false => document.to_string(),
    };
    match io::stdout().write_all(text.as_bytes()) {
        // `efa-doctor | head` is no error.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}
