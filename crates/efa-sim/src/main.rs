// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim`: runs a command as if the host had an Elastic Fabric Adapter.

mod child;
mod control;
mod ctl;
mod folder;
mod instance;
mod join;
mod launch;
mod namespaces;
mod options;
mod output;
mod pci;
mod profiles;
mod provider;
mod reports;
mod run;
mod serve;
mod server;
mod signals;
mod ssh;
mod status;
mod sysfs;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output::say;
use crate::status::OWN_FAILURE;

/// A software Elastic Fabric Adapter, underneath the real libibverbs.
#[derive(Parser)]
#[command(name = "efa-sim", version)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command as if the host had an EFA device
    Run(Box<run::Options>),
    /// Serve EFA devices to virtual machines, over vfio-user
    Pci(Box<pci::Options>),
    /// Serve a cluster of hosts, for `run --join`, until it is stopped
    Serve(Box<serve::Options>),
    /// Break, mend or inspect a running cluster
    Ctl(ctl::Options),
    /// Run a command on another host, as ssh would
    Ssh(ssh::Options),
    /// List the built-in profiles and instance types, or print one profile in full
    Profiles {
        #[arg(value_name = "NAME|TYPE|FILE")]
        profile: Option<PathBuf>,
    },
}

fn main() -> ExitCode {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    // Hosts with namespaces have a link to this program on their `PATH`, by the name `ssh`.
    if words.first().is_some_and(|program| Path::new(program).ends_with("ssh")) {
        words.insert(0, "efa-sim".into());
        words[1] = "ssh".into();
    }
    let result = match Arguments::try_parse_from(words) {
        Ok(Arguments { action: Action::Run(options) }) => run::run(*options),
        Ok(Arguments { action: Action::Pci(options) }) => pci::run(*options),
        Ok(Arguments { action: Action::Serve(options) }) => serve::run(*options),
        Ok(Arguments { action: Action::Ctl(options) }) => ctl::run(options),
        Ok(Arguments { action: Action::Ssh(options) }) => Ok(ssh::run(options)),
        Ok(Arguments { action: Action::Profiles { profile } }) => profiles::print(profile.as_deref()),
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { OWN_FAILURE } else { 0 });
        }
    };
    result.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::from(OWN_FAILURE)
    })
}
