// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Runs a real program under `efa-sim`, and gives back the device's own account of the run.

use std::ffi::{OsStr, OsString};
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::{CommandExt, Missing, Provider, RdmaCore, Sim, artefacts, conda, debian, describe, isolated_pair, or_skip};
use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The name of `efa-sim`'s first device.
pub const DEVICE: &str = "rdmap79s0";

/// Brings loopback up in a new network namespace, and runs its arguments there.
const ON_LOOPBACK: &str = r#"PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@""#;

/// Gets the distribution's libibverbs, and Debian packages that use it.
pub fn debian_stack(packages: &[&str]) -> Result<RdmaCore> {
    debian::ensure(packages)?;
    RdmaCore::system()
}

/// Gets libfabric, UCX and Open MPI from conda-forge, over release 65.
pub fn conda_stack() -> Result<RdmaCore> {
    RdmaCore::at(&conda::environment(&["rdma-core=65", "libfabric1=2.6", "ucx=1.22", "openmpi=5"])?)
}

/// Returns a command that has no network but loopback. These programs listen on every address that they
/// find, on fixed ports.
pub fn isolated(inner: &Command) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "sh", "-c", ON_LOOPBACK, "sh"]);
    command.arg(inner.get_program()).args(inner.get_args());
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// Fails with [`Missing`] where user and network namespaces are forbidden.
pub fn ensure_isolation() -> Result<()> {
    debian::ensure(&["iproute2"])?;
    let probe = isolated(&Command::new("true")).stdout_text();
    probe
        .map(drop)
        .map_err(|error| Missing(format!("allow unprivileged user and network namespaces ({error:#})")).into())
}

/// Runs `test`, unless what it needs cannot be had outside CI.
pub fn with(stack: Result<RdmaCore>, test: impl FnOnce(&RdmaCore) -> Result<()>) -> Result<()> {
    let stack = stack.and_then(|rdma| ensure_isolation().map(|()| rdma));
    let name = std::thread::current().name().unwrap_or("a real program").to_owned();
    or_skip(&name, stack)?.map_or(Ok(()), |rdma| test(&rdma))
}

/// A command line to run on each provider.
#[derive(Clone, Default)]
pub struct Job {
    words: Vec<OsString>,
    paired: bool,
    /// The place of `libefa-run` among the words.
    launcher_at: Option<usize>,
    environment: Vec<(String, OsString)>,
    options: Vec<String>,
    /// The kinds of hazard that the program is known to have.
    known_hazards: &'static [&'static str],
}

impl Job {
    /// Describes one run of `program`. The `arguments` are split at spaces.
    pub fn new(program: impl AsRef<OsStr>, arguments: &str) -> Self {
        arguments.split_whitespace().fold(Self::default().arg(program), Self::arg)
    }

    /// Describes a tool that runs as a server, and again as its client.
    pub fn pair(program: impl AsRef<OsStr>, arguments: &str) -> Self {
        Self { paired: true, ..Self::new(program, arguments) }
    }

    /// Adds one argument, which may contain spaces.
    pub fn arg(mut self, word: impl AsRef<OsStr>) -> Self {
        self.words.push(word.as_ref().to_owned());
        self
    }

    /// Adds `libefa-run` as the next word. It then chooses the provider, in place of `efa-sim --provider`.
    pub fn launcher(mut self) -> Self {
        self.launcher_at = Some(self.words.len());
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Adds an option of `efa-sim run`.
    pub fn option(mut self, option: &str) -> Self {
        self.options.push(option.to_owned());
        self
    }

    /// Allows these kinds of hazard, for a reason that docs/efa-sim.md gives.
    pub fn known_hazards(self, kinds: &'static [&'static str]) -> Self {
        Self { known_hazards: kinds, ..self }
    }

    /// Runs on one provider. The command must succeed, and no other provider may have opened a device.
    pub fn run(&self, rdma: &RdmaCore, provider: Provider) -> Result<Outcome> {
        // These programs spin, so running several at once only makes each one slower.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);

        let scratch = tempfile::tempdir()?;
        let stats_path = scratch.path().join("stats.json");
        let sim = self.options.iter().fold(Sim::new(rdma, provider), Sim::option);
        let mut sim = sim.option(format!("--stats={}", stats_path.display())).time_limit(Duration::from_secs(180));
        let (mut words, mut expected) = (self.words.clone(), vec![provider.path(rdma)?]);
        if let Some(place) = self.launcher_at {
            let (launcher, is_ours) = (artefacts::libefa_run()?, provider == Provider::Ours);
            if is_ours {
                // libibverbs loads the stock plugin too, but `--require` ends a process in which that opens a device.
                expected = vec![launcher.with_file_name("libefa.so"), rdma.stock_provider()?];
                expected.sort();
            }
            words.splice(place..place, [launcher.into(), if is_ours { "--require" } else { "--stock" }.into()]);
            sim = sim.unforced();
        }
        let words = if self.paired { isolated_pair(&words) } else { words };
        let mut command = isolated(sim.command(&words[0])?.args(&words[1..]));
        // conda's activation script would pin libfabric to TCP.
        command.env_remove("FI_PROVIDER").envs(self.environment.iter().cloned());
        let output = command.current_dir(scratch.path()).output()?;
        ensure!(output.status.success(), "{}", describe(&output));

        let stats: Value = serde_json::from_slice(&std::fs::read(stats_path)?)?;
        let outcome =
            Outcome { text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(), stats };
        let is_known = |hazard: &Value| self.known_hazards.iter().any(|&kind| hazard["kind"] == kind);
        ensure!(outcome.list("hazards").iter().all(is_known), "efa-sim names a hazard:\n{}", outcome.text);
        let expected = serde_json::json!(expected);
        let processes = outcome.list("processes");
        ensure!(!processes.is_empty(), "nothing opened the device:\n{}", outcome.text);
        ensure!(
            processes.iter().all(|process| process["providers"] == expected),
            "expected only {expected} in {processes:?}"
        );
        Ok(outcome)
    }

    /// Runs on both providers, and checks each outcome.
    pub fn check(&self, rdma: &RdmaCore, check: impl Fn(&Outcome) -> Result<()>) -> Result<()> {
        Provider::BOTH.into_iter().try_for_each(|provider| {
            let checked =
                self.run(rdma, provider).and_then(|outcome| check(&outcome).with_context(|| outcome.text.clone()));
            checked.with_context(|| format!("{:?} with {:?} on the {provider} provider", self.words, self.environment))
        })
    }
}

/// What a job printed, and what the device counted.
pub struct Outcome {
    /// Standard output, then standard error.
    pub text: String,
    stats: Value,
}

impl Outcome {
    fn list(&self, name: &str) -> &[Value] {
        self.stats[name].as_array().map_or(&[], Vec::as_slice)
    }

    /// Checks that the device carried at least `least` bytes in `operations` over `transport`.
    pub fn carried(&self, transport: &str, operations: &[&str], least: u64) -> Result<()> {
        let qps = self.list("qps").iter().filter(|qp| qp["transport"] == transport);
        let bytes: u64 = qps.flat_map(|qp| operations.iter().filter_map(|kind| qp[kind]["bytes"].as_u64())).sum();
        ensure!(bytes >= least, "the device carried {bytes} bytes of {transport} {operations:?}, expected {least}");
        Ok(())
    }

    /// Checks that at least `least` bytes reached the NICs of one host.
    pub fn host_received(&self, host: &str, least: u64) -> Result<()> {
        let nics = self.list("nics").iter().filter(|nic| nic["host"] == host);
        let bytes: u64 = nics.filter_map(|nic| nic["counters"]["rx_bytes"].as_u64()).sum();
        ensure!(bytes >= least, "host {host} received {bytes} bytes, expected {least}");
        Ok(())
    }

    /// Checks that a request timed out, as one does that meets a partition.
    pub fn met_silence(&self) -> Result<()> {
        let timed_out = |qp: &Value| ["unresponsive", "unreachable"].iter().any(|name| qp["errors"][name].is_u64());
        ensure!(self.list("qps").iter().any(timed_out), "no request timed out");
        Ok(())
    }

    /// Checks that the job printed `expected`.
    pub fn printed(&self, expected: &str) -> Result<()> {
        ensure!(self.text.contains(expected), "`{expected}` was not printed");
        Ok(())
    }
}
