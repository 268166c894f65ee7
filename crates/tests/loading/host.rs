// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A host's library folder, in which the provider is launched, preloaded or installed, and runs of programs there.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;
use testbed::rebuilt::replace_string;
use testbed::{CProgram, RdmaCore, artefacts, cache, describe, time_limited};

/// The SONAMEs of a bundle, which are as long as the real ones so that they can be patched in place.
const BUNDLED_NAMES: [(&str, &str); 2] = [("libibverbs.so.1", "libibverbs-x.so"), ("libefa.so.1", "libefa-x.so")];

/// How a program comes to have our provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// It does not: the host is as rdma-core left it.
    Stock,
    /// `libefa-run` starts it.
    Launched,
    /// `LD_PRELOAD` names it.
    Preloaded,
    /// `libefa.so.1` and the plugin are links to it, as the packages make them.
    Installed,
    /// `libefa.so.1` is a link to it, and an upgrade of rdma-core has brought a new plugin of its own.
    Upgraded,
}

/// A private copy of rdma-core's libraries.
pub struct Host {
    pub rdma: RdmaCore,
    pub setup: Setup,
    /// The file of rdma-core's provider.
    pub stock: PathBuf,
    /// The file of ours.
    pub ours: PathBuf,
    /// The words between `efa-sim` and a program.
    launcher: Vec<OsString>,
    /// The options of `efa-sim run`.
    pub sim_options: Vec<OsString>,
    preloads: Vec<PathBuf>,
    variables: Vec<(&'static str, &'static str)>,
    folder: TempDir,
}

impl Host {
    /// A host with conda-forge's build of `release`, whose private ABI is called `abi`.
    pub fn new(release: u32, abi: &str, setup: Setup) -> Result<Self> {
        let folder = cache::scratch_dir()?;
        let rdma = RdmaCore::conda(release)?.with_abi(abi)?.copy_to(&folder.path().canonicalize()?)?;
        let (stock, mut ours) = (rdma.stock_provider()?, artefacts::provider()?);
        symlink("libefa.so.1", rdma.lib_dir.join("libefa.so"))?;
        let mut launcher = Vec::new();
        if setup == Setup::Launched {
            (ours, launcher) = (beside_launcher("libefa.so")?, vec![artefacts::libefa_run()?.into()]);
        } else if matches!(setup, Setup::Installed | Setup::Upgraded) {
            let (file, displaced) = (rdma.lib_dir.join("libefa.so.1.999.0"), rdma.lib_dir.join("libefa-rs-stock"));
            fs::copy(&ours, &file)?;
            fs::create_dir(&displaced)?;
            let links = [rdma.lib_dir.join("libefa.so.1"), rdma.plugin(abi)];
            for link in &links[..if setup == Setup::Installed { 2 } else { 1 }] {
                fs::rename(link, displaced.join(link.file_name().unwrap()))?;
                symlink(&file, link)?;
            }
            ours = file;
        }
        let preloads = Vec::from_iter((setup == Setup::Preloaded).then(|| ours.clone()));
        Ok(Self {
            rdma,
            setup,
            stock,
            ours,
            launcher,
            sim_options: Vec::new(),
            preloads,
            variables: Vec::new(),
            folder,
        })
    }

    /// Starts its programs through one more `libefa-run`, with this option.
    pub fn launch(mut self, option: &str) -> Result<Self> {
        self.launcher.extend([artefacts::libefa_run()?.into(), option.into()]);
        Ok(self)
    }

    /// Preloads a library into its programs.
    pub fn preload(mut self, library: PathBuf) -> Self {
        self.preloads.push(library);
        self
    }

    /// Sets an environment variable for its programs.
    pub fn env(mut self, name: &'static str, value: &'static str) -> Self {
        self.variables.push((name, value));
        self
    }

    /// The provider that should drive the device, if nothing is in its way.
    pub fn provider(&self) -> &Path {
        if self.setup == Setup::Stock { &self.stock } else { &self.ours }
    }

    /// Adds a copy of `release` under other SONAMEs, as a wheel has it.
    pub fn bundle(&self, release: u32) -> Result<Bundle> {
        let original = RdmaCore::conda(release)?;
        let rdma = original.with_abi(&original.abi()?)?.copy_to(&self.folder.path().canonicalize()?.join("wheel"))?;
        let (libibverbs, stock, client) = (rdma.libibverbs()?, rdma.stock_provider()?, rdma.lib_dir.join("client.so"));
        fs::copy(self::client()?, &client)?;
        let [verbs_names, efa_names] = BUNDLED_NAMES;
        for file in [&libibverbs, &stock, &client] {
            replace_string(file, verbs_names.0, verbs_names.1)?;
        }
        replace_string(&stock, efa_names.0, efa_names.1)?;
        let own_client = rdma.lib_dir.join("own_client.so");
        fs::copy(&client, &own_client)?;
        replace_string(&own_client, efa_names.0, efa_names.1)?;
        symlink(&libibverbs, rdma.lib_dir.join(verbs_names.1))?;
        Ok(Bundle { plugin: rdma.plugin(&rdma.abi()?), libibverbs, stock, client, own_client })
    }

    /// The command that runs `program` here, under `efa-sim`.
    pub fn command(&self, program: &Path) -> Result<Command> {
        const WITH_PRELOAD: &str = r#"export LD_PRELOAD="$LD_PRELOAD $1" LD_LIBRARY_PATH="$2"; shift 2; exec "$@""#;
        let preload = self.preloads.iter().map(|library| library.as_os_str()).collect::<Vec<_>>().join(OsStr::new(" "));
        let mut command = time_limited(artefacts::efa_sim()?, Duration::from_secs(90));
        command.arg("run").args(&self.sim_options).args(["--", "sh", "-c", WITH_PRELOAD, "sh"]);
        command.arg(preload).arg(&self.rdma.lib_dir).args(&self.launcher).arg(program);
        command.env_remove("LD_LIBRARY_PATH").env_remove("LIBEFA_DISABLE").envs(self.variables.iter().copied());
        Ok(command)
    }

    /// Runs `host.c` with these steps.
    pub fn load(&self, steps: &[(&str, &Path)]) -> Result<Printed> {
        self.run(&host_program().build(&RdmaCore::latest()?)?, steps)
    }

    /// The same, for a run that may fail.
    pub fn try_load(&self, steps: &[(&str, &Path)]) -> Result<Output> {
        self.output(&host_program().build(&RdmaCore::latest()?)?, steps)
    }

    /// Runs the client in a program that is linked with it, and so with libibverbs and libefa.
    pub fn run_linked(&self) -> Result<Printed> {
        self.run_linked_with(&[&client()?])
    }

    /// The same for a client that also runs from its constructor, which the loader calls before libefa's.
    pub fn run_early(&self) -> Result<Printed> {
        let rdma = RdmaCore::latest()?;
        self.run_linked_with(&[&rdma.stock_provider()?, &client_without_libefa(&rdma)?.flag("-DEARLY").build(&rdma)?])
    }

    /// The client is the last of `libraries`.
    pub fn run_linked_with(&self, libraries: &[&Path]) -> Result<Printed> {
        let program = host_program().library("-Wl,--no-as-needed,--allow-shlib-undefined");
        let program = libraries.iter().fold(program, CProgram::library).build(&RdmaCore::latest()?)?;
        self.run(&program, &[("exercise", libraries[libraries.len() - 1])])
    }

    fn output(&self, program: &Path, steps: &[(&str, &Path)]) -> Result<Output> {
        let steps = steps.iter().map(|(step, library)| format!("{step}={}", library.display()));
        Ok(self.command(program)?.args(steps).output()?)
    }

    fn run(&self, program: &Path, steps: &[(&str, &Path)]) -> Result<Printed> {
        let output = self.output(program, steps)?;
        ensure!(output.status.success(), "{:?}, {steps:?}: {}", self.setup, describe(&output));
        let lines = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().map(str::to_owned).collect();
        Ok(Printed { stdout: lines(&output.stdout), stderr: lines(&output.stderr) })
    }
}

/// The libraries of a wheel.
pub struct Bundle {
    pub libibverbs: PathBuf,
    /// Its own C provider.
    pub stock: PathBuf,
    /// Where its libibverbs looks for a provider. At first that is a link to `stock`.
    pub plugin: PathBuf,
    /// The client, linked with its libibverbs and the host's `libefa.so.1`.
    pub client: PathBuf,
    /// The client, linked with its libibverbs and `stock`.
    pub own_client: PathBuf,
}

/// The lines that a successful run printed.
#[derive(Debug, PartialEq, Eq)]
pub struct Printed {
    pub stdout: Vec<String>,
    pub stderr: Vec<String>,
}

impl Printed {
    /// These lines, and nothing on stderr.
    pub fn only(stdout: &[String]) -> Self {
        Self { stdout: stdout.to_vec(), stderr: Vec::new() }
    }
}

/// What the client prints when `provider` has served it.
pub fn served_by(provider: &Path) -> String {
    format!("served by {}", provider.display())
}

/// What the step `list` prints when `provider` has the device.
pub fn listed_by(provider: &Path) -> String {
    format!("listed by {}", provider.display())
}

/// One of the libraries that `libefa-run` uses.
pub fn beside_launcher(name: &str) -> Result<PathBuf> {
    Ok(artefacts::libefa_run()?.with_file_name(name))
}

/// `client.c`, which needs `libibverbs.so.1` and `libefa.so.1` and has no search path of its own.
pub fn client() -> Result<PathBuf> {
    let rdma = RdmaCore::latest()?;
    client_without_libefa(&rdma)?.library(rdma.stock_provider()?).build(&rdma)
}

fn client_without_libefa(rdma: &RdmaCore) -> Result<CProgram> {
    let client = CProgram::new("client.so").standalone().harness().source("crates/tests/loading/c/client.c");
    Ok(client.flag("-O0").flag("-fPIC").library("-shared").library("-ldl").library(rdma.libibverbs()?))
}

pub fn host_program() -> CProgram {
    CProgram::new("host").standalone().source("crates/tests/loading/c/host.c").library("-ldl")
}
