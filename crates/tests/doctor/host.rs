// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! A simulated host to examine, and the report on it.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;
use testbed::{CProgram, Provider, RdmaCore, artefacts, describe, time_limited};

const MANUAL: &str = include_str!("../../../docs/troubleshooting.md");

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

    /// Runs shell commands on the host before the doctor.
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
            command.arg("--provider").arg(provider);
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
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("VERBS_LOG_LEVEL")
            .env_remove("VERBS_LOG_FILE")
            .envs(self.environment.iter().cloned());
        Ok(command.output()?)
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
        let json: Value = serde_json::from_slice(&output.stdout).with_context(|| describe(&output))?;
        let stats: Value = serde_json::from_slice(&fs::read(self.folder().join("stats.json"))?)?;

        let findings = list(&json["findings"]);
        let healthy = findings.iter().all(|finding| finding["severity"] == "warning");
        assert_eq!(json["healthy"], healthy, "{json:#}");
        assert_eq!(output.status.code(), Some(i32::from(!healthy)), "{}", describe(&output));
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        for finding in findings {
            assert!(text(&finding["fix"]).ends_with('.'), "no fix: {finding:#}");
            assert!(MANUAL.contains(&format!("`{}`", text(&finding["id"]))), "undocumented: {finding:#}");
        }
        // The simulator's own view of which provider opened a device.
        for mapped in list(&stats["processes"]).iter().flat_map(|process| list(&process["providers"])) {
            assert!(list(&json["providers"]).iter().any(|found| found["path"] == *mapped), "{mapped}: {json:#}");
            assert!(self.provider.as_ref().is_none_or(|forced| forced == Path::new(text(mapped))));
        }
        Ok(Report { json, stats })
    }
}

/// What the doctor printed as JSON.
pub struct Report {
    pub json: Value,
    /// What `efa-sim` saw.
    pub stats: Value,
}

impl Report {
    /// All findings but those on locked memory, which depend on who runs the tests.
    pub fn findings(&self) -> Vec<&Value> {
        let is_wanted = |finding: &&Value| !text(&finding["id"]).starts_with("memlock-");
        list(&self.json["findings"]).iter().filter(is_wanted).collect()
    }

    #[track_caller]
    pub fn assert_healthy(&self) {
        assert!(self.findings().is_empty(), "{:#}", self.json);
    }

    /// There are problems, all of this kind, and the first says these things.
    #[track_caller]
    pub fn assert_finds(&self, id: &str, in_summary: &str, in_fix: &str) -> &Value {
        let problems = self.findings();
        let is_of_kind = |finding: &&Value| finding["id"] == id && finding["severity"] == "problem";
        assert!(!problems.is_empty() && problems.iter().all(is_of_kind), "not just {id}: {:#}", self.json);
        assert_says(problems[0], in_summary, in_fix);
        problems[0]
    }

    /// There is just this one finding, which is a warning and says these things.
    #[track_caller]
    pub fn assert_warns(&self, id: &str, in_summary: &str, in_fix: &str) -> &Value {
        let [finding] = self.findings()[..] else { panic!("not just {id}: {:#}", self.json) };
        assert_eq!([&finding["id"], &finding["severity"]], [id, "warning"], "{finding:#}");
        assert_says(finding, in_summary, in_fix);
        finding
    }

    /// The names of a device's tests with this result, separated by spaces.
    pub fn tests(&self, device: usize, result: &str) -> String {
        let tests = list(&self.json["devices"][device]["tests"]).iter();
        let names = tests.filter(|test| test["result"] == result).map(|test| text(&test["name"]));
        names.collect::<Vec<_>>().join(" ")
    }
}

#[track_caller]
fn assert_says(finding: &Value, in_summary: &str, in_fix: &str) {
    assert!(text(&finding["summary"]).contains(in_summary), "no {in_summary:?} in {finding:#}");
    assert!(text(&finding["fix"]).contains(in_fix), "no {in_fix:?} in {finding:#}");
}

/// Asserts that a text has each of these phrases, however its lines are broken and padded.
#[track_caller]
pub fn assert_reads(text: &str, phrases: &[&str]) {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(words.contains(phrase), "no {phrase:?} in\n{text}");
    }
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("not a list: {value}"))
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("not a string: {value}"))
}
