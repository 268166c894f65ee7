// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor`: finds out why EFA does not work.
//!
//! Each command takes three steps, and a module uses only those above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | [`words`], [`failure`] | The vocabulary that all steps share |
//! | [`gather`] | Step 1: collect facts |
//! | [`judge`] | Step 2: turn the facts into findings, each with its fix |
//! | [`render`] | Step 3: write both as text |
//! | [`report_folder`] | Step 3 too: write the files of `compare --report` |
//! | [`arguments`] | The command line |

mod arguments;
mod failure;
mod gather;
#[forbid(unsafe_code)]
mod judge;
#[forbid(unsafe_code)]
mod render;
mod report_folder;
mod words;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, mem};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;
use serde::Serialize;
use serde_json::json;

use crate::arguments::{Arguments, Command, Compare, Hosts};
use crate::gather::fleet::hosts::Target;
use crate::gather::fleet::{job, survey};
use crate::gather::peer::coordinator::{self, Clock, progress};
use crate::gather::peer::facts::Both;
use crate::gather::process::watch::{self, Watch};
use crate::judge::finding::Report;
use crate::judge::host::Expected;
use crate::judge::status::Glossary;
use crate::render::text::{Text, printable};
use crate::report_folder::ReportFolder;

/// The `version` of every JSON document. Adding a member does not change it.
const JSON_VERSION: u32 = 1;

const EXIT_PROBLEM: u8 = 1;
/// The check could not be made, or its evidence does not decide.
const EXIT_UNKNOWN: u8 = 2;

fn main() -> ExitCode {
    let (json, outcome) = match Arguments::try_parse() {
        Ok(arguments) => (arguments.json, run(arguments)),
        Err(mistake) if !mistake.use_stderr() => mistake.exit(),
        Err(mistake) => {
            let json = env::args_os().take_while(|word| word != "--").any(|word| word == "--json");
            (json, Err(anyhow!("{}", mistake.to_string().trim_start_matches("error: ").trim_end())))
        }
    };
    match outcome {
        Ok(Some(true)) => ExitCode::SUCCESS,
        Ok(Some(false)) => ExitCode::from(EXIT_PROBLEM),
        Ok(None) => ExitCode::from(EXIT_UNKNOWN),
        Err(error) => {
            let error = format!("{error:#}");
            progress(format_args!("efa-doctor: {}", error.lines().map(printable).collect::<Vec<_>>().join("\n")));
            if json {
                let output = Output { json, verbose: false, is_stream: true };
                let _ = output.print(json!({ "healthy": null, "error": error, "findings": [] }), "");
            }
            ExitCode::from(EXIT_UNKNOWN)
        }
    }
}

/// Returns whether all is well, if that is known.
fn run(arguments: Arguments) -> Result<Option<bool>> {
    let Arguments { json, devices, timeout, verbose, passive, expect_devices, expect_provider, command } = arguments;
    let output = Output { json, verbose, is_stream: false };
    let Some(command) = command else {
        let expected = Expected { devices: expect_devices, provider: expect_provider };
        return output.conclude(&judge::host::judge(gather::host::examine(&devices, timeout, passive)?, &expected));
    };
    ensure!(
        !passive && expect_devices.is_none() && expect_provider.is_none(),
        "--passive, --expect-devices and --expect-provider are for the check of a host, which takes no command"
    );
    let clock = |way: &Hosts| Clock { timeout, time_limit: way.time_limit, start: Instant::now() };
    match command {
        Command::Inspect { pid, watch: is_stream, interval } => {
            inspect(pid, watch::Options { only: devices, interval, timeout }, &Output { is_stream, ..output })
        }
        Command::Job { interval, way } => {
            let this_host = || vec![Target { name: String::new(), command: way.command.clone() }];
            let options = watch::Options { only: devices, interval, timeout };
            output.conclude(&judge::job::judge(&job::run(
                &way.targets()?.unwrap_or_else(this_host),
                &options,
                clock(&way),
            )?))
        }
        Command::Peer { remote_devices, way } => match way.targets()? {
            Some(targets) => {
                ensure!(
                    targets.len() > 1,
                    "name at least two hosts, or test this one against another with `peer -- ssh HOST`"
                );
                output.conclude(&judge::fleet::judge(survey::run(&targets, &devices, clock(&way))?))
            }
            None => {
                ensure!(
                    !way.command.is_empty(),
                    "give a command that leads to the other host, as in `peer -- ssh node2`"
                );
                let only = Both { local: devices, remote: remote_devices };
                let options = coordinator::Options { clock: clock(&way), command: way.command, only };
                output.conclude(&judge::peer::judge(coordinator::run(&options)?))
            }
        },
        Command::Compare(options) => compare(options, devices, timeout, &output),
        Command::CompareAgent => gather::compare::agent::serve().map(|()| Some(true)),
        Command::CompareWorker => gather::compare::worker::serve().map(|()| Some(true)),
        Command::Explain { status } => {
            let glossary = Glossary::of(status)?;
            output.print(&glossary, &glossary).map(|_| Some(true))
        }
        Command::Agent => gather::peer::agent::serve().map(|()| Some(true)),
        Command::Worker { job } => gather::worker::serve(&job).map(|()| Some(true)),
    }
}

/// Returns whether libefa-rs did all that the stock provider did.
fn compare(options: Compare, mut devices: Vec<String>, timeout: Duration, output: &Output) -> Result<Option<bool>> {
    let Compare { report, duration, only, no_speed, control, remote_device, command } = options;
    ensure!(devices.len() <= 1, "compare uses one device at each end, so name at most one with --device");
    let folder = report.as_deref().map(ReportFolder::prepare).transpose()?;
    let local = devices.pop();
    let devices = Both { remote: remote_device.or(local.clone().filter(|_| command.is_empty())), local };
    let options = gather::compare::coordinator::Options {
        command,
        devices,
        only,
        duration,
        timeout,
        control,
        with_speed: !no_speed,
    };
    let report = judge::compare::judge(gather::compare::coordinator::run(&options)?);
    let document = Document { version: JSON_VERSION, content: &report };
    // Each of the two is worth having if the other fails.
    let written = folder.map_or(Ok(()), |folder| folder.write(document, report.facts.profile.as_ref()));
    let healthy = output.conclude(&report)?;
    written.map(|()| healthy)
}

/// Returns whether the last report was healthy.
fn inspect(pid: i32, options: watch::Options, output: &Output) -> Result<Option<bool>> {
    let (mut watch, mut healthy) = (Watch::new(options.clone(), Some(pid)), None);
    let devices = &watch.latest(pid).with_context(|| format!("no running process has the id {pid}"))??.devices;
    if let Some(unknown) = options.only.iter().find(|&name| !devices.iter().any(|device| device.name == *name)) {
        bail!("process {pid} has no EFA device named {unknown} open");
    }
    let mut should_explain = io::stderr().is_terminal();
    let mut explain = || {
        if mem::take(&mut should_explain) {
            progress(format_args!(
                "Something waits. Looking for up to {:?} to see whether it lasts...",
                options.longest()
            ));
        }
    };
    while let (Some(observation), Some(look)) =
        (watch.observe(options.longest(), &mut explain).pop(), watch.latest(pid))
    {
        let report = judge::inspect::judge(look?.clone(), &observation);
        healthy = Some(report.healthy);
        let is_read = output.print(&report, Text { report: &report, verbose: output.verbose })?;
        if !(output.is_stream && is_read) {
            break;
        }
    }
    healthy.with_context(|| format!("process {pid} ended while it was being looked at"))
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
    fn conclude<Facts: Serialize>(&self, report: &Report<Facts>) -> Result<Option<bool>>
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
