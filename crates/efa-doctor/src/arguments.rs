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

/// The options of `compare`.
#[derive(Args)]
pub struct Compare {
    /// Write report.json and profile.toml, which name no host or user, to this folder
    #[arg(long, value_name = "FOLDER")]
    pub report: Option<PathBuf>,

    /// How long to repeat the checks, such as 90s, 10m or 8h
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = duration)]
    pub duration: Duration,

    /// Run only the checks with this text in their names, such as rdma-write or threads
    #[arg(long, value_name = "TEXT")]
    pub only: Option<String>,

    /// Time nothing, as on a busy host
    #[arg(long)]
    pub no_speed: bool,

    /// Run the stock provider in the place of libefa-rs too, to see what noise alone does
    #[arg(long)]
    pub control: bool,

    /// The NIC of the other end [default: the first]
    #[arg(long, value_name = "NAME")]
    pub remote_device: Option<String>,

    /// Runs its last arguments on another host, as for peer [default: both ends are on this host]
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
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
    /// Run the same work on the stock provider and on libefa-rs, and say whether to switch
    #[command(
        after_help = "Examples:\n  efa-doctor compare --report efa\n  efa-doctor compare --report efa -- ssh node2"
    )]
    Compare(Compare),
    #[command(hide = true)]
    CompareAgent,
    #[command(hide = true)]
    CompareWorker,
    #[command(hide = true)]
    Agent,
    #[command(hide = true)]
    Worker { job: String },
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let units = [("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0), ("", 1.0)];
    let seconds =
        units.into_iter().find_map(|(unit, size)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * size));
    let seconds = seconds.filter(|seconds| (0.0..=168.0 * 3600.0).contains(seconds));
    seconds
        .map(|seconds| Duration::from_secs_f64(seconds.abs()))
        .ok_or("expected a time such as 90s, 10m or 8h, up to 168h")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .filter(|&seconds| seconds > 0.0 && seconds <= 3600.0)
        .map(Duration::from_secs_f64)
        .ok_or("expected a number of seconds above 0, up to 3600")
}
