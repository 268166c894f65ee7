// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A running `efa-sim pci`.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::child::OwnedChild;
use crate::artefacts;

/// The devices of one fabric, each waiting at a socket for a guest.
pub struct PciSim {
    process: OwnedChild,
    sockets: Vec<PathBuf>,
    _folder: TempDir,
}

impl PciSim {
    /// Starts `efa-sim pci` with `options`, and waits until it listens. It shares our standard error.
    pub fn start(options: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<Self> {
        Self::start_with_stderr(options, Stdio::inherit())
    }

    /// As [`start`](Self::start), with another place for its messages.
    pub fn start_with_stderr(options: impl IntoIterator<Item = impl AsRef<OsStr>>, stderr: Stdio) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut command = Command::new(artefacts::efa_sim()?);
        command.args(["pci", "--socket"]).arg(folder.path().join("efa")).args(options).stderr(stderr);
        let mut process = OwnedChild(command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?);
        // It prints the path of each socket, and then an empty line.
        let lines = BufReader::new(process.0.stdout.take().context("no pipe from efa-sim")?).lines();
        let sockets: Vec<_> =
            lines.map_while(Result::ok).take_while(|line| !line.is_empty()).map(PathBuf::from).collect();
        ensure!(!sockets.is_empty(), "efa-sim pci did not start ({})", process.0.wait()?);
        Ok(Self { process, sockets, _folder: folder })
    }

    /// Where the devices are served, in the order of their addresses.
    pub fn sockets(&self) -> &[PathBuf] {
        &self.sockets
    }

    /// Ends it, so that it writes its statistics. The status is 123 if a guest broke a rule.
    pub fn stop(mut self) -> Result<ExitStatus> {
        kill_process(Pid::from_child(&self.process.0), Signal::TERM)?;
        Ok(self.process.0.wait()?)
    }

    /// As [`stop`](Self::stop), for a run in which no rule may have been broken.
    pub fn finish(self) -> Result<()> {
        let status = self.stop()?;
        ensure!(status.success(), "efa-sim pci failed, and has said why on standard error: {status}");
        Ok(())
    }
}
