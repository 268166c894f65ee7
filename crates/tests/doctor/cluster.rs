// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! A simulated cluster with a shell on its host `head`, in which a test starts a job, breaks it and runs the doctor.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, ExitStatus, Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use testbed::job::isolated;
use testbed::{Provider, RdmaCore, Sim, artefacts, describe};

use crate::fleet::ON_HOST;
use crate::report::{Report, list};

/// The shell has `$SIM` and `$DOCTOR`, `on HOST COMMAND...`, and `await FILE...` for files that are to get contents.
const FUNCTIONS: &str = r#"on() { sh -c "$ON_HOST" sh "$@"; }
    await() { for file; do until [ -s "$file" ]; do sleep 0.05; done; done; }"#;

/// It has namespaces of its own, so the doctor sees no other process of the machine, and none outlives it.
pub struct Cluster {
    shell: Child,
    statuses: BufReader<ChildStdout>,
    folder: TempDir,
}

impl Cluster {
    /// Starts the hosts `a` to `d`. `prepare` may add options for `efa-sim`.
    pub fn start(rdma: &RdmaCore, prepare: impl FnOnce(Sim) -> Result<Sim>) -> Result<Self> {
        let sim = Sim::new(rdma, Provider::Ours).option("--hosts=head,a,b,c,d").time_limit(Duration::from_secs(1200));
        let (inner, folder) = (prepare(sim)?.command("sh")?, TempDir::new()?);
        let mut command = Command::new("unshare");
        command
            .args(["--pid", "--fork", "--kill-child", "--mount-proc"])
            .arg(inner.get_program())
            .args(inner.get_args());
        let mut command = isolated(&command);
        command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env("SIM", artefacts::efa_sim()?).env("DOCTOR", artefacts::efa_doctor()?).env("ON_HOST", ON_HOST);
        command.env("LD_LIBRARY_PATH", &rdma.lib_dir).env("TMPDIR", folder.path()).env_remove("FI_PROVIDER");
        let mut shell = command.current_dir(folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut cluster = Self { statuses: BufReader::new(shell.stdout.take().context("no pipe")?), shell, folder };
        cluster.run(FUNCTIONS)?;
        Ok(cluster)
    }

    /// Runs commands in the shell.
    pub fn output(&mut self, commands: &str) -> Result<Output> {
        writeln!(
            self.shell.stdin.as_ref().context("no pipe")?,
            "{{ {commands}\n}} </dev/null >stdout 2>stderr; echo $?"
        )?;
        let mut status = String::new();
        self.statuses.read_line(&mut status)?;
        let read = |name| fs::read(self.folder.path().join(name));
        let log = || {
            format!("the shell ended in `{commands}`: {}", String::from_utf8_lossy(&read("log").unwrap_or_default()))
        };
        let status = ExitStatus::from_raw(status.trim().parse::<i32>().with_context(log)? << 8);
        Ok(Output { status, stdout: read("stdout")?, stderr: read("stderr")? })
    }

    /// Runs commands that must succeed, and gives what they print.
    pub fn run(&mut self, commands: &str) -> Result<String> {
        let output = self.output(commands)?;
        ensure!(output.status.success(), "`{commands}`: {}", describe(&output));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Runs `efa-doctor job` on the hosts `a` to `d`.
    pub fn job_output(&mut self, options: &str) -> Result<Output> {
        self.output(&format!(r#""$DOCTOR" job --hosts=a,b,c,d {options} -- sh -c "$ON_HOST" sh {{}}"#))
    }

    /// The same, for its JSON.
    pub fn job(&mut self, options: &str) -> Result<Report> {
        Report::of(&self.job_output(&format!("--json {options}"))?)
    }

    /// Checks that every process that has opened a device did so with our provider.
    pub fn assert_on_our_provider(&mut self) -> Result<()> {
        let stats: Value = serde_json::from_str(&self.run(r#""$SIM" ctl stats"#)?)?;
        let (processes, ours) = (list(&stats["processes"]), json!([artefacts::provider()?]));
        assert!(!processes.is_empty() && processes.iter().all(|process| process["providers"] == ours), "{stats:#}");
        Ok(())
    }
}

impl Drop for Cluster {
    /// The shell ends with its input, and the namespace with the shell.
    fn drop(&mut self) {
        let _ = self.shell.wait();
    }
}
