// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `cargo xtask vm`: runs a command in a virtual machine, on Linux's own EFA driver and `efa-sim pci`.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use testbed::vm::{self, Accelerator, Guest, Kernel, PciSim, Settings};
use testbed::{CommandExt, Provider, RdmaCore, artefacts};

use crate::subject;

/// The exit status for a failure of our own, as `efa-sim` has it.
const OWN_FAILURE: u8 = 125;

/// The command line of `cargo xtask vm`.
#[derive(clap::Args)]
#[command(after_help = "The exit status is the command's, or 128 plus the signal that ended it. It is 123 if the \
                        guest broke a rule of the device, 125 if the machine failed, and 126 or 127 if the \
                        command could not be started.")]
pub struct Args {
    /// Debian 12's kernel, or the newest backport to Debian 13
    #[arg(long, default_value = "new", value_parser = kernel_names())]
    kernel: Kernel,
    /// rdma-core's provider, or the one in FILE [default: this project's]
    #[arg(long, value_name = "stock|FILE")]
    provider: Option<PathBuf>,
    /// The device's shape: efa0, efa1, full, or a TOML file
    #[arg(long, value_name = "NAME|FILE", default_value = "full")]
    profile: OsString,
    /// Another option for `efa-sim pci`, such as --sim=--trace or --sim=--devices=2; may be repeated
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true)]
    sim: Vec<OsString>,
    /// The guest's memory
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(256..))]
    memory: u32,
    /// Emulate the processor, even where KVM is available
    #[arg(long)]
    no_kvm: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn kernel_names() -> impl TypedValueParser<Value = Kernel> {
    PossibleValuesParser::new(["old", "new"]).map(|name| if name == "old" { Kernel::Old } else { Kernel::New })
}

/// Boots the machine, runs the command, and returns the status to exit with.
pub fn run(args: &Args) -> ExitCode {
    match run_in_guest(args) {
        Ok(status) => (status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8).into(),
        Err(error) => {
            eprintln!("error: {error:#}");
            OWN_FAILURE.into()
        }
    }
}

/// Runs the tests of the subject `vm`, the long ones included.
pub fn test(filter: Option<&str>) -> Result<()> {
    artefacts::build()?;
    subject::command("vm").arg("--include-ignored").args(filter).run()
}

fn run_in_guest(args: &Args) -> Result<ExitStatus> {
    let rdma = RdmaCore::latest()?;
    if ["LIBEFA_SIM", "LIBEFA_PROVIDER"].iter().any(|variable| env::var_os(variable).is_none()) {
        artefacts::build()?;
    }
    let provider = match &args.provider {
        None => Provider::Ours.path(&rdma)?,
        Some(name) if name.as_os_str() == "stock" => Provider::Stock.path(&rdma)?,
        Some(file) => file.canonicalize().with_context(|| format!("cannot find the provider {}", file.display()))?,
    };
    ensure!(provider.is_file(), "the provider {} is not a file", provider.display());
    let mut command = vm::command_on_file(&rdma, &provider, &args.command[0])?;
    command.args(&args.command[1..]);

    let sim = PciSim::start([&"--profile".into(), &args.profile].into_iter().chain(&args.sim))?;
    let accelerator = if args.no_kvm { Accelerator::Software } else { Accelerator::best() };
    let settings = Settings { kernel: args.kernel, accelerator, memory_mib: args.memory };
    let status = Guest::boot(settings, sim.sockets())?.run_attached(&command)?;
    let verdict = sim.stop()?;
    Ok(if verdict.success() { status } else { verdict })
}
