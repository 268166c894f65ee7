// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim run`: runs a command on a cluster of its own, or on one that it joins.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use efa_sim_kernel::protocol::PROVIDER_VARIABLE;
use efa_sim_model::Cluster;

use crate::child::Grace;
use crate::folder::{Folder, host_folder};
use crate::join::{self, Manner};
use crate::launch::{Launch, Placement};
use crate::namespaces::programs_folder;
use crate::options::{ClusterOptions, FAULT_HELP};
use crate::output::say;
use crate::server::{STOPPED, Server, tune_this_process};
use crate::signals::Signals;
use crate::status::{Ending, STATUS_HELP};

/// The arguments of `efa-sim run`.
#[derive(clap::Args)]
#[command(after_help = format!("{FAULT_HELP}\n\n{STATUS_HELP}"))]
pub struct Options {
    /// Use this libefa, or with `bundled` the one installed with efa-sim, and fail if another gets used
    #[arg(long, value_name = "FILE|bundled")]
    provider: Option<PathBuf>,
    #[command(flatten)]
    cluster: ClusterOptions,
    /// Run on a host of the cluster that is served in this folder
    #[arg(long, value_name = "FOLDER", requires = "host", conflicts_with_all = ["device_options", "hosts", "instance", "passive"])]
    join: Option<PathBuf>,
    /// The host to run on [default without --join: the first]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Let the command run on after it has broken a rule
    #[arg(long)]
    keep_going: bool,
    /// Run the kernel side alone: nothing reads a doorbell or writes a ring
    #[arg(long, conflicts_with_all = ["reorder", "strict_cq", "hosts"])]
    passive: bool,
    /// The library to preload, such as one built for an emulated architecture
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Runs the command, and ends as it did.
pub fn run(options: Options) -> Result<ExitCode> {
    // A command that one host starts on another, as `mpirun` does, stays on the same provider.
    let inherited = options.join.as_ref().and_then(|_| std::env::var_os(PROVIDER_VARIABLE)).map(PathBuf::from);
    let provider = options.provider.as_deref().or(inherited.as_deref());
    let launch = Launch::new(options.command.clone(), options.library.as_deref(), provider)?;
    let ending = match (&options.join, &options.host) {
        (Some(folder), Some(host)) => join::run(folder, host, launch, Manner::Run { keep_going: options.keep_going })?,
        _ => on_own_cluster(&options, launch)?,
    };
    Ok(ending.exit())
}

/// Serves a cluster for as long as the command runs on one of its hosts.
fn on_own_cluster(options: &Options, mut launch: Launch) -> Result<Ending> {
    let config = options.cluster.config(options.passive)?;
    // Where nothing needs a view of all processes, each can run a kernel of its own, which knows no instance type.
    let is_plain = config.identities.is_empty() && !options.cluster.device.observes();
    let in_process = (options.passive && is_plain).then_some(config.devices);
    let host = options.host.clone().unwrap_or_else(|| config.hosts[0].name.clone());
    let (reports, trace) = options.cluster.device.open_reports()?;

    // From here on a signal must not end us before the folder is removed.
    let signals = Signals::catch()?;
    let root = Folder::temporary()?;
    let folder = host_folder(root.path(), &host);
    launch.is_passive = options.passive;
    launch.programs = options.cluster.has_namespaces().then(|| programs_folder(root.path()));
    let mut server = Server::new(Cluster::new(config, trace), &options.cluster, root, reports, &signals)?;
    let (id, job) = server.start_own_job(&host, launch.provider.clone(), in_process.is_some())?;
    let placement = Placement { folder: &folder, host: &host, job, in_process };
    let child = match server.visit(id, || launch.spawn(&placement, signals))? {
        Ok(child) => child,
        Err(ending) => return Ok(ending),
    };
    // The command has started, and inherits none of this.
    tune_this_process();

    let mut grace = Grace::default();
    let status = loop {
        if server.is_stopping() {
            let status = child.kill_all();
            say(format_args!("{STOPPED}"));
            break status;
        }
        let left = grace.left(server.has_violations() && !options.keep_going, &child);
        if let Some(status) = server.turn(left)?.then(|| child.handle_signals()).flatten() {
            break status;
        }
    };
    server.end_job(job, !status.success()).lines().for_each(|hint| say(format_args!("{hint}")));
    Ok(if server.finish(child.signals())? { Ending::RuleBroken } else { Ending::Command(status) })
}
