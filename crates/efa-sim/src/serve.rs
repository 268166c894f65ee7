// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim serve`: a cluster that lasts until it is stopped.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use efa_sim_model::Cluster;

use crate::folder::Folder;
use crate::options::{ClusterOptions, FAULT_HELP};
use crate::output;
use crate::server::{Server, tune_this_process};
use crate::signals::Signals;
use crate::status;

/// The arguments of `efa-sim serve`.
#[derive(clap::Args)]
#[command(after_help = FAULT_HELP)]
pub struct Options {
    /// The cluster's private folder, which is made if it does not exist
    folder: PathBuf,
    #[command(flatten)]
    cluster: ClusterOptions,
}

/// Serves until `ctl stop` or a signal.
pub fn run(options: Options) -> Result<ExitCode> {
    let config = options.cluster.config(false)?;
    // From here on a signal must not end us before the folder is cleaned up.
    let signals = Signals::catch()?;
    // The folder comes first, since the reports' files may be in it, or be those of its present owner.
    let folder = Folder::claim(&options.folder)?;
    let (reports, trace) = options.cluster.device.open_reports()?;
    tune_this_process();
    let mut server = Server::new(Cluster::new(config, trace), &options.cluster, folder, reports, &signals)?;
    output::print("ready\n")?;
    while !server.is_stopping() {
        if server.turn(None)? && std::iter::from_fn(|| signals.next()).any(|caught| caught.is_ending) {
            break;
        }
    }
    Ok(if server.finish(&signals)? { status::rule_broken() } else { ExitCode::SUCCESS })
}
