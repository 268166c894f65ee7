// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The options that describe the devices, which every front end takes.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use efa_sim_kernel::command_names;
use efa_sim_model::Config;
use efa_sim_model::fabric::{Host, MAX_DEVICES, MAX_HOSTS};
use efa_sim_model::fault::{Fault, MAX_FAULTS, TIME_SYNTAX, parse_time};

use crate::instance::Instance;
use crate::reports::Reports;
use crate::{namespaces, output, profiles};

/// Without `--stats`, how many ended QPs and processes are remembered for `efa-sim ctl stats`.
const SHORT_HISTORY: usize = 10_000;

/// Long enough for a program's next post, and short enough to keep its round trips under a millisecond.
const DEFAULT_REORDER: &str = "200us";

/// The syntax of faults, for the end of `--help`.
pub const FAULT_HELP: &str = "\
Faults (without nth or share, a fault hits every time):
  status:code=CODE[,nth=N|share=P]        a work request fails with this status
  ud-loss[:nth=N|share=P]                 a datagram never arrives
  ack-loss[:nth=N|share=P]                an SRD request arrives, and times out all the same
  delay:time=T[,nth=N|share=P]            a work request is held back
  counter-lag:time=T                      completion counters reach memory late
  command[:nth=N|share=P][,errno=E][,name=COMMAND]
                                          a command fails
  firmware-hang[:request=N|command=N|after=T][,device=INDEX]
                                          the device stops answering, and nobody is told";

/// The shape and behaviour of the devices, and what to report about them.
#[derive(clap::Args)]
#[group(id = "device_options")]
pub struct DeviceOptions {
    /// The device's shape: efa0, efa1, full, or a TOML file [default: the instance type's, or full]
    #[arg(long, value_name = "NAME|FILE")]
    profile: Option<PathBuf>,
    /// How many NICs each host has [default: as many as the instance type, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_DEVICES as i64))]
    pub devices: Option<u8>,
    /// Shuffle the SRD requests that are posted less than TIME apart; 0 keeps requests and their bytes in order
    #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, value_parser = time)]
    #[arg(default_value = DEFAULT_REORDER, default_missing_value = DEFAULT_REORDER)]
    reorder: Duration,
    /// Fail the run for a hazard, as for a broken rule
    #[arg(long)]
    strict: bool,
    /// Inject a fault; may be repeated
    #[arg(long = "fault", value_name = "KIND:KEY=VALUE,...")]
    faults: Vec<Fault>,
    /// Seed for --reorder and for faults with a share [default: a new one each time]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Print each QP's traffic and each process's leaks at the end, or write them to FILE as JSON
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    stats: Option<Option<PathBuf>>,
    /// Print every command, WQE and CQE, or write them to FILE
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    trace: Option<Option<PathBuf>>,
    /// Believe a CQ's doorbell where polls cannot be counted, as in a guest that uses ibv_poll_cq alone
    #[arg(long)]
    strict_cq: bool,
}

fn time(text: &str) -> Result<Duration> {
    parse_time(text).ok_or_else(|| anyhow!("it must be 0 or {TIME_SYNTAX}"))
}

impl DeviceOptions {
    /// The settings of a cluster of one host. `commands` are the names that a `command` fault may use.
    pub fn config(&self, instance: Option<&Instance>, commands: &[&str]) -> Result<Config> {
        let profile = match (&self.profile, instance) {
            (None, Some(instance)) => instance.profile(),
            (source, _) => profiles::load(source.as_deref().unwrap_or("full".as_ref()))?,
        };
        let identities = instance.map(Instance::identities).unwrap_or_default();
        let devices = self.devices.map_or(identities.len().max(1), usize::from);
        let config = Config {
            reorder: self.reorder,
            strict: self.strict,
            strict_cq: self.strict_cq,
            fabric_id: fastrand::u32(..),
            seed: self.seed.unwrap_or_else(|| fastrand::u32(..).into()),
            faults: self.faults.clone(),
            history: if self.stats.is_some() { usize::MAX } else { SHORT_HISTORY },
            identities,
            ..Config::new(profile, devices)
        };
        check_faults(&config, commands)?;
        Ok(config)
    }

    /// Whether a fault, the statistics or the trace need a view of all that happens.
    pub fn observes(&self) -> bool {
        !self.faults.is_empty() || self.stats.is_some() || self.trace.is_some()
    }

    /// Creates the files of `--stats` and `--trace`. Also returns where the cluster is to write its trace.
    pub fn open_reports(&self) -> Result<(Reports, Option<Box<dyn Write>>)> {
        let [stats, trace] = [&self.stats, &self.trace].map(|report| report.as_ref().map(Option::as_deref));
        let profile = self.profile.as_deref().filter(|path| path.is_file());
        let files = [("--profile", profile), ("--stats", stats.flatten()), ("--trace", trace.flatten())];
        for [(one, first), (other, second)] in [[files[0], files[1]], [files[0], files[2]], [files[1], files[2]]] {
            let is_shared = first.zip(second).is_some_and(|(first, second)| output::is_one_file(first, second));
            ensure!(!is_shared, "{one} and {other} name the same file");
        }
        Reports::open(stats, trace)
    }
}

/// Refuses a fault that could hit nothing in a cluster of these settings.
fn check_faults(config: &Config, commands: &[&str]) -> Result<()> {
    ensure!(config.faults.len() <= MAX_FAULTS, "--fault: there can be {MAX_FAULTS} at most");
    let check = |fault: &Fault| fault.check(config.devices, commands, config.passive);
    config.faults.iter().try_for_each(check).map_err(|reason| anyhow!("--fault: {reason}"))
}

/// The hosts of a cluster whose kernels `efa-sim` stands in for, and their devices.
#[derive(clap::Args)]
pub struct ClusterOptions {
    /// The hosts; those in different zones cannot address each other [default: local]
    #[arg(long, value_name = "NAME[@ZONE],...", value_delimiter = ',')]
    hosts: Vec<Host>,
    /// Make each host an EC2 instance of this type, with a name, IP address and shared memory of its own
    #[arg(long, value_name = "TYPE")]
    instance: Option<Instance>,
    /// With --instance, let the hosts share this machine's name, network and shared memory
    #[arg(long, requires = "instance")]
    no_namespaces: bool,
    #[command(flatten)]
    pub device: DeviceOptions,
}

impl ClusterOptions {
    /// The hosts' instance type, with as many NICs as `--devices` asks for.
    pub fn instance(&self) -> Option<Instance> {
        let instance = self.instance.clone()?;
        let count = self.device.devices.map_or(instance.buses().len(), usize::from);
        Some(instance.with_nics(count))
    }

    /// Whether each host is to have namespaces of its own.
    pub fn has_namespaces(&self) -> bool {
        self.instance.is_some() && !self.no_namespaces
    }

    /// The cluster's settings.
    pub fn config(&self, passive: bool) -> Result<Config> {
        let mut config = Config { passive, ..self.device.config(self.instance().as_ref(), &command_names())? };
        check_faults(&config, &command_names())?;
        ensure!(self.hosts.len() <= MAX_HOSTS, "--hosts: there can be {MAX_HOSTS} at most");
        for (place, host) in self.hosts.iter().enumerate() {
            if self.hosts[..place].iter().any(|earlier| earlier.name == host.name) {
                bail!("--hosts: `{}` is given twice", host.name);
            }
        }
        if self.has_namespaces() {
            namespaces::check_hosts(&self.hosts)?;
        }
        if !self.hosts.is_empty() {
            config.hosts.clone_from(&self.hosts);
        }
        if passive {
            // Nothing travels, so the addresses can be the same in every run and in every process's kernel.
            config.fabric_id = 0;
        }
        Ok(config)
    }
}
