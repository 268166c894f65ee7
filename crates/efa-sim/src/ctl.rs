// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim ctl`: breaks, mends or inspects a running cluster.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use efa_sim_kernel::protocol::FOLDER_VARIABLE;

use crate::control::{Action, Client, Notice, Order};
use crate::options::FAULT_HELP;
use crate::output;

/// The arguments of `efa-sim ctl`.
#[derive(clap::Args)]
#[command(after_help = FAULT_HELP, subcommand_value_name = "ACTION", subcommand_help_heading = "Actions")]
pub struct Options {
    /// The cluster's folder [default: that of the run which this command is part of]
    folder: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

/// Returns once the action has taken effect.
pub fn run(Options { folder, action }: Options) -> Result<ExitCode> {
    let folder = folder.or_else(|| std::env::var_os(FOLDER_VARIABLE).map(PathBuf::from));
    let mut client = Client::connect(&folder.context("outside `efa-sim run`, name the cluster's folder")?)?;
    let stops = matches!(action, Action::Stop);
    client.send(&Order::Act(action));
    let Notice::Done(text) = client.receive()? else { bail!("the cluster's answer makes no sense") };
    if stops {
        // The connection lasts until the server has cleaned up and exited.
        let _ = client.receive();
    }
    output::print(&text)?;
    Ok(ExitCode::SUCCESS)
}
