// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! A simulated host on which to run the doctor.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use anyhow::Result;
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet};
use serde_json::Value;
use tempfile::TempDir;
use testbed::{CProgram, Provider, RdmaCore, artefacts, describe, time_limited};

use crate::report::{Report, list, text};

/// A run of `efa-sim` in which to start `efa-doctor`.
pub struct Host {
    pub rdma: RdmaCore,
    provider: Option<PathBuf>,
    /// Comes first in `LD_LIBRARY_PATH`.
    folder: TempDir,
    sim_options: Vec<OsString>,
    environment: Vec<(&'static str, OsString)>,
    /// Shell commands to run under the simulator, before the doctor.
    preparation: String,
    arguments: Vec<&'static str>,
}

impl Host {
    /// Our provider, on the newest libibverbs.
    pub fn new() -> Result<Self> {
        Self::on(&RdmaCore::latest_or_system()?, Some(Provider::Ours))
    }

    /// With no provider given, the dynamic linker chooses as it would on a real host.
    pub fn on(rdma: &RdmaCore, provider: Option<Provider>) -> Result<Self> {
        Ok(Self {
            rdma: rdma.clone(),
            provider: provider.map(|provider| provider.path(rdma)).transpose()?,
            folder: TempDir::new()?,
            sim_options: Vec::new(),
            environment: Vec::new(),
            preparation: String::new(),
            arguments: Vec::new(),
        })
    }

    /// The newest libibverbs, with whichever provider the dynamic linker finds.
    pub fn unforced() -> Result<Self> {
        Self::on(&RdmaCore::latest_or_system()?, None)
    }

    /// The doctor's working folder, which is also searched first for libraries.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Adds an argument of `efa-sim run`.
    pub fn sim(mut self, option: impl AsRef<OsStr>) -> Self {
        self.sim_options.push(option.as_ref().to_owned());
        self
    }

    /// Injects one of `efa-sim`'s faults.
    pub fn fault(self, fault: &str) -> Self {
        self.sim("--fault").sim(fault)
    }

    /// Overrides keys of the profile `full`.
    pub fn profile(self, keys: &str) -> Result<Self> {
        let path = self.folder().join("profile.toml");
        fs::write(&path, format!("version = 1\nbase = \"full\"\n{keys}\n"))?;
        Ok(self.sim("--profile").sim(path))
    }

    /// Runs shell commands on the host before the doctor. They have `$SIM`, `$DOCTOR` and rdma-core's `$LIBRARIES`.
    pub fn after(mut self, commands: &str) -> Self {
        self.preparation += &format!("{commands}\n");
        self
    }

    /// Runs `commands` in a copy of the simulated sysfs, and has the doctor examine that.
    pub fn with_sysfs_changed(self, commands: &str) -> Self {
        self.after(r#"cp -a "$EFA_SIM_FOLDER/sys" sys; export SYSFS_PATH="$PWD/sys"; cd sys"#).after(commands)
    }

    /// Causes one of the faults of `fault_preload.c`.
    pub fn preload_fault(self, fault: &str) -> Result<Self> {
        self.with_library("fault_preload", "LD_PRELOAD", ("PRELOAD_FAULT", fault))
    }

    /// Preloads `fault_preload.c` with no fault, so that a command can set `$PRELOAD_FAULT` for itself alone.
    pub fn with_preload_library(self) -> Result<Self> {
        self.preload_fault("")
    }

    /// Plants one of the faults of `planted.c` in our provider.
    pub fn with_planted(self, fault: &str) -> Result<Self> {
        self.with_library("planted", "LD_PRELOAD", ("PLANTED", fault))
    }

    /// The libraries whose names start with one of these words are not installed.
    pub fn without(self, libraries: &str) -> Result<Self> {
        self.with_library("hide_libraries", "LD_AUDIT", ("HIDE", libraries))
    }

    fn with_library(mut self, name: &str, hook: &'static str, setting: (&'static str, &str)) -> Result<Self> {
        let library = CProgram::new(&format!("{name}.so"))
            .source(format!("crates/tests/doctor/c/{name}.c"))
            .flag("-shared")
            .flag("-fPIC")
            .standalone()
            .build(&self.rdma)?;
        // The dynamic linker would split the checkout's path at a space.
        let copy = self.folder().join(format!("{name}.so"));
        fs::copy(library, &copy)?;
        self.environment.extend([(hook, copy.into()), (setting.0, setting.1.into())]);
        Ok(self)
    }

    /// Preloads a library that is in [`Self::folder`].
    pub fn preloading(self, name: &str) -> Self {
        let directory = self.rdma.lib_dir.display().to_string();
        self.after(&format!(r#"export LD_LIBRARY_PATH="{directory}" LD_PRELOAD="$LD_PRELOAD:$PWD/{name}""#))
    }

    /// Has `efa-sim` keep its files in a new folder of this name.
    pub fn temporary_folder(mut self, name: &str) -> Result<Self> {
        fs::create_dir(self.folder().join(name))?;
        self.environment.push(("TMPDIR", self.folder().join(name).into()));
        Ok(self)
    }

    /// Adds an argument of the doctor.
    pub fn argument(mut self, argument: &'static str) -> Self {
        self.arguments.push(argument);
        self
    }

    /// Runs the doctor, with these last arguments.
    pub fn output(&self, arguments: &[&str]) -> Result<Output> {
        let mut command = time_limited(artefacts::efa_sim()?, Duration::from_secs(120));
        command.args(["run", "--stats=stats.json"]).args(&self.sim_options);
        if let Some(provider) = &self.provider {
            command.arg("--provider").arg(provider).env("PROVIDER", provider);
        }
        let script = format!("{}exec \"$@\"", self.preparation);
        let mut library_path = OsString::from("LD_LIBRARY_PATH=");
        library_path.push(std::env::join_paths([self.folder(), &self.rdma.lib_dir])?);
        command
            .args(["--", "sh", "-ec", &script, "sh", "env"])
            .arg(library_path)
            .arg(testbed::artefacts::efa_doctor()?)
            .args(&self.arguments)
            .args(arguments)
            .current_dir(self.folder())
            .env("DOCTOR", artefacts::efa_doctor()?)
            .env("LIBRARIES", &self.rdma.lib_dir)
            .env("SIM", artefacts::efa_sim()?)
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("VERBS_LOG_LEVEL")
            .env_remove("VERBS_LOG_FILE")
            .envs(self.environment.iter().cloned());
        Ok(command.output()?)
    }

    /// What `efa-sim` saw in the latest run.
    pub fn stats(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(self.folder().join("stats.json"))?)?)
    }

    /// Runs the doctor for its text, which must come with this exit status.
    pub fn text(&self, arguments: &[&str], status: i32) -> Result<String> {
        let output = self.output(arguments)?;
        assert_eq!(output.status.code(), Some(status), "{}", describe(&output));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Runs the doctor for its JSON, and checks what must hold of every report.
    pub fn examine(&self) -> Result<Report> {
        let output = self.output(&["--json"])?;
        let (Report { json, .. }, stats) = (Report::of(&output)?, self.stats()?);
        // A preloaded provider speaks in every process, the doctor's own too. efa-sim gives a failed run's seed.
        let stderr = String::from_utf8_lossy(&output.stderr);
        let expected = ["libefa: standing aside", "efa-sim: note: --seed"];
        assert!(stderr.lines().all(|line| expected.iter().any(|start| line.starts_with(start))), "{stderr}");
        // The simulator's own view of which provider opened a device.
        for mapped in list(&stats["processes"]).iter().flat_map(|process| list(&process["providers"])) {
            assert!(list(&json["providers"]).iter().any(|found| found["path"] == *mapped), "{mapped}: {json:#}");
            assert!(self.provider.as_ref().is_none_or(|forced| forced == Path::new(text(mapped))));
        }
        Ok(Report { json, stats })
    }
}

/// Takes one of root's capabilities from the calling thread's children. Other users have none to lose.
pub fn give_up(capability: CapabilitySet) -> Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.inheritable.remove(capability);
    thread::set_capabilities(None, sets)?;
    match thread::remove_capability_from_bounding_set(capability) {
        Ok(()) | Err(Errno::PERM) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
