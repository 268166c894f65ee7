// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim ssh`: stands in for ssh between the hosts of a cluster.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result};
use efa_sim_kernel::protocol::{FOLDER_VARIABLE, JOB_VARIABLE, PROVIDER_VARIABLE};

use crate::join::{self, Manner};
use crate::launch::{HOST_VARIABLE, Launch};
use crate::output::say;
use crate::status::Ending;

/// ssh's status when it cannot reach the host, or the command dies of a signal.
const CONNECTION_LOST: u8 = 255;

/// The arguments of `efa-sim ssh`.
#[derive(clap::Args)]
#[command(after_help = "ssh's options -46AaCqTtvXxY, and -F, -i, -l, -o and -p with their values, are ignored.")]
pub struct Options {
    /// The cluster's folder [default: that of the run which this command is part of]
    #[arg(long, value_name = "FOLDER")]
    join: Option<PathBuf>,
    /// Use this libefa [default: that of the run which this command is part of]
    #[arg(long, value_name = "FILE|bundled")]
    provider: Option<PathBuf>,
    /// Give the command no standard input
    #[arg(short = 'n')]
    no_input: bool,
    #[arg(short = 'x', short_aliases = ['4', '6', 'A', 'a', 'C', 'q', 'T', 't', 'v', 'X', 'Y'])]
    #[arg(action = clap::ArgAction::Count, hide = true)]
    ignored_flags: u8,
    #[arg(short = 'o', short_aliases = ['F', 'i', 'l', 'p'], hide = true)]
    ignored_options: Vec<OsString>,
    /// The host's name or IP address
    #[arg(value_name = "[USER@]HOST")]
    destination: String,
    /// Words to join with spaces, as a line for $SHELL [default: an interactive shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Runs the command on the host, and ends as ssh would.
pub fn run(options: Options) -> ExitCode {
    match log_in(options) {
        Ok(Ending::Command(status)) if status.signal().is_some() => CONNECTION_LOST.into(),
        Ok(ending) => ending.exit(),
        Err(error) => {
            say(format_args!("ssh: {error:#}"));
            CONNECTION_LOST.into()
        }
    }
}

fn log_in(options: Options) -> Result<Ending> {
    let inherited = |variable| std::env::var_os(variable).filter(|value| !value.is_empty());
    // With `--join`, the job's number may be that of another cluster.
    let caller = inherited(JOB_VARIABLE).filter(|_| options.join.is_none()).and_then(|job| job.to_str()?.parse().ok());
    let folder = options.join.or_else(|| inherited(FOLDER_VARIABLE).map(PathBuf::from));
    let folder = folder.context("outside `efa-sim run`, name the cluster's folder with --join")?;
    let host = options.destination.rsplit('@').next().unwrap_or_default();
    let own_host = std::env::var(HOST_VARIABLE).ok().filter(|_| matches!(host, "localhost" | "127.0.0.1"));

    let mut words = vec![inherited("SHELL").unwrap_or("/bin/sh".into())];
    if !options.command.is_empty() {
        words.extend(["-c".into(), options.command.join(OsStr::new(" "))]);
    }
    let provider = options.provider.or_else(|| inherited(PROVIDER_VARIABLE).map(PathBuf::from));
    let mut launch = Launch::new(words, None, provider.as_deref())?;
    launch.input = options.no_input.then(Stdio::null);
    join::run(&folder, own_host.as_deref().unwrap_or(host), launch, Manner::Login { caller })
}
