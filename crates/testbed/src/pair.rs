// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A server and its client on one software device, each with a provider of its own.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{CProgram, CommandExt, Port, Provider, RdmaCore, aarch64, artefacts, root, time_limited};

const SCRIPT: &str = "crates/testbed/pair.sh";

/// Returns the command line that runs `words` as a server, and again with the loopback address added as its client.
///
/// It waits for any listening socket, so it must run in a network namespace of its own.
pub fn isolated_pair(words: &[OsString]) -> Vec<OsString> {
    let arguments = ["any", "", "", &words.len().to_string()].map(OsString::from);
    [&[root().join(SCRIPT).into()], &arguments[..], words, words, &["127.0.0.1".into()]].concat()
}

/// Two programs that meet on a TCP port of the loopback interface.
pub struct Pair {
    rdma: RdmaCore,
    /// A free port, for the programs' arguments.
    pub port: String,
    _reserved: Port,
    /// The server's provider, then the client's.
    providers: [Provider; 2],
}

/// What a pair printed, and what the device counted.
pub struct Outcome {
    /// The standard output of both programs.
    pub stdout: String,
    stats: Value,
}

impl Pair {
    /// Reserves a port, and chooses the provider at each end.
    pub fn new(rdma: &RdmaCore, server: Provider, client: Provider) -> Result<Self> {
        let port = Port::reserve()?;
        Ok(Self { rdma: rdma.clone(), port: port.to_string(), _reserved: port, providers: [server, client] })
    }

    /// Runs `program` once with each list of arguments. Both must succeed, on their own provider.
    pub fn run(&self, program: &Path, server: &[&str], client: &[&str]) -> Result<Outcome> {
        let [server, client] = [server, client].map(|arguments| {
            let mut words = aarch64::command_line(&self.rdma, program.as_ref());
            words.extend(arguments.iter().map(OsString::from));
            words
        });
        let mut expected = [self.providers[0].path(&self.rdma)?, self.providers[1].path(&self.rdma)?];
        let loopback = CProgram::new("loopback.so")
            .standalone()
            .source("crates/testbed/c/loopback.c")
            .flag("-fPIC")
            .library("-shared")
            .build(&self.rdma)?;
        // The provider is preloaded into wrappers such as `env` too, which might find no libibverbs for it.
        let libibverbs = self.rdma.lib_dir.join("libibverbs.so.1");
        let links = tempfile::tempdir()?;
        let preloads = [preloadable(&expected[0], links.path())?, preloadable(&expected[1], links.path())?];
        let stats = tempfile::NamedTempFile::new()?;
        let stdout = time_limited(artefacts::efa_sim()?, Duration::from_secs(60))
            .env("LD_PRELOAD", loopback)
            .env_remove("LD_LIBRARY_PATH")
            .args(["run", &format!("--stats={}", stats.path().display())])
            .args(aarch64::sim_options(&self.rdma))
            .arg("--")
            .arg(root().join(SCRIPT))
            .arg(&self.port)
            .args(preloads.iter().map(|provider| format!("{}:{}", libibverbs.display(), provider.display())))
            .arg(server.len().to_string())
            .args(server)
            .args(client)
            .stdout_text()?;
        let outcome = Outcome { stdout, stats: serde_json::from_slice(&fs::read(stats)?)? };

        let mut mapped = outcome.providers()?;
        expected.sort();
        mapped.sort();
        ensure!(mapped == expected, "the providers were {mapped:?}, not {expected:?}");
        Ok(outcome)
    }

    /// Runs `ibv_ud_pingpong`, with the same `options` at both ends.
    pub fn ud_pingpong(&self, options: &[&str]) -> Result<Outcome> {
        let server = [&["-g", "0", "-p", &self.port], options].concat();
        let client = [&server[..], &["127.0.0.1"]].concat();
        self.run(&self.rdma.program("ibv_ud_pingpong"), &server, &client)
    }

    /// Runs `examples/counter.c`, with the server as the waiter.
    pub fn counter_example(&self) -> Result<Outcome> {
        let program = CProgram::new("counter").source("examples/counter.c").build(&self.rdma)?;
        self.run(&program, &["wait", "127.0.0.1", &self.port], &["write", "127.0.0.1", &self.port])
    }
}

/// `LD_PRELOAD` splits at spaces and colons and expands dollars, so a library whose path has one gets a link in `folder`.
fn preloadable(library: &Path, folder: &Path) -> Result<PathBuf> {
    if !library.to_string_lossy().contains([' ', ':', '$']) {
        return Ok(library.into());
    }
    let link = folder.join(library.file_name().context("a library without a name")?);
    if !link.exists() {
        std::os::unix::fs::symlink(library, &link)?;
    }
    Ok(link)
}

impl Outcome {
    /// Sums over all QPs one figure of `efa-sim --stats`, such as `("recv", "bytes")`.
    pub fn total(&self, operation: &str, unit: &str) -> u64 {
        let qps = self.stats["qps"].as_array().into_iter().flatten();
        qps.filter_map(|qp| qp[operation][unit].as_u64()).sum()
    }

    fn providers(&self) -> Result<Vec<PathBuf>> {
        let processes = self.stats["processes"].as_array().context("no processes in the stats")?;
        let lists = processes.iter().filter_map(|process| process["providers"].as_array());
        Ok(lists.flatten().filter_map(Value::as_str).map(PathBuf::from).collect())
    }
}
