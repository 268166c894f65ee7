// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Parser, Subcommand};

use crate::gather::fleet::hosts::{self, Target};
use crate::gather::library_file::Implementation;
use crate::judge::status;

/// Checks the EFA libraries, devices and limits, and runs a loopback self-test on each device.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 if all is well, 1 on a problem, 2 if it cannot tell.")]
pub struct Arguments {
    /// Print one JSON document instead of text
    #[arg(long, global = true)]
    pub json: bool,

    /// Examine only this device; may be repeated [default: all]
    #[arg(short, long = "device", global = true, value_name = "NAME")]
    pub devices: Vec<String>,

    /// How long a completion may take, or wait to be polled, before that is a problem
    #[arg(long, global = true, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub timeout: Duration,

    /// Show everything, where the text would be cut down to about a screen
    #[arg(short, long, global = true)]
    pub verbose: bool,

    /// Create no QP: check the host without its self-test
    #[arg(long)]
    pub passive: bool,

    /// Report a problem unless exactly N devices can be used
    #[arg(long, value_name = "N")]
    pub expect_devices: Option<usize>,

    /// Report a problem unless this provider serves the devices
    #[arg(long, value_name = "NAME")]
    pub expect_provider: Option<Implementation>,

    #[command(subcommand)]
    pub command: Option<Command>,
}

/// The hosts to work on, and the way to them.
#[derive(Args)]
pub struct Hosts {
    /// The hosts, each of which takes the place of {} in the command
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', conflicts_with = "hostfile")]
    hosts: Option<Vec<String>>,

    /// A file with one host on each line, as for mpirun
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,

    /// How long the whole run may take
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    pub time_limit: Duration,

    /// Runs its last arguments on a host, with standard input and output connected [default with hosts: ssh {}]
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Hosts {
    /// The hosts that were named, each with its command.
    pub fn targets(&self) -> Result<Option<Vec<Target>>> {
        let from_file = self.hostfile.as_deref().map(hosts::read_file).transpose()?;
        let names = from_file.as_ref().or(self.hosts.as_ref());
        ensure!(
            names.is_some() || !self.command.iter().any(|word| word == "{}"),
            "the command has {{}}, so name the hosts with --hosts or --hostfile"
        );
        names.map(|names| hosts::targets(names, &self.command)).transpose()
    }
}

/// What to do in place of examining this host.
#[derive(Subcommand)]
pub enum Command {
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

        /// Report again and again, until the process ends
        #[arg(long)]
        watch: bool,

        /// The time between two looks at the process
        #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
        interval: Duration,
    },
    /// Find the rank, NIC or link that holds up a job
    #[command(after_help = "Example: efa-doctor job --hosts a,b,c -- ssh {}")]
    Job {
        /// The time between two looks at the processes
        #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
        interval: Duration,

        #[command(flatten)]
        way: Hosts,
    },
    /// Test the traffic between this host and another, or between many hosts
    #[command(after_help = "Examples:\n  efa-doctor peer -- ssh node2\n  efa-doctor peer --hosts a,b,c -- ssh {}")]
    Peer {
        /// Test only this NIC of the other host; may be repeated [default: all]
        #[arg(long = "remote-device", value_name = "NAME", conflicts_with_all = ["hosts", "hostfile"])]
        remote_devices: Vec<String>,

        #[command(flatten)]
        way: Hosts,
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
