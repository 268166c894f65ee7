// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A C program under `efa-sim` that answers requests.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use testbed::Profile;

use crate::bench::{Bench, Contender};

/// The properties of a device that choose a provider's code path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    /// The number of rings in a CQ.
    pub sub_cqs: u32,
    /// The width of a send request id.
    pub id_bits: u32,
}

impl Device {
    /// One device for each width of request id.
    pub fn both_widths(sub_cqs: u32) -> [Self; 2] {
        [16, 64].map(|id_bits| Self { sub_cqs, id_bits })
    }

    pub(super) fn profile(self) -> Profile {
        Profile::default().with(&format!("sub_cqs={} request_id_64={}", self.sub_cqs, self.id_bits == 64))
    }
}

impl Bench {
    /// The command for the verbs program, after the words of `wrapper`.
    pub(super) fn verbs_command(&self, contender: Contender, device: Device, wrapper: &[&OsStr]) -> Result<Command> {
        let sim = contender.passive_sim(&self.rdma).device(&device.profile())?;
        self.command(contender, &sim, &[wrapper, &[self.verbs_program.as_os_str()]].concat())
    }
}

/// What a program says when it has carried out a request.
#[derive(Clone, Copy)]
pub struct Answer {
    /// The result, in the unit that the request implies.
    pub figure: f64,
    /// How many operations ran inside the measured region.
    pub operations: f64,
}

/// A running program. It ends when its input is closed, so dropping a worker leaves no process behind.
pub struct Worker {
    child: Child,
    answers: BufReader<ChildStdout>,
    description: String,
}

impl Worker {
    /// Starts `command`, with pipes for its requests and answers.
    pub fn start(mut command: Command) -> Result<Self> {
        let description = format!("{command:?}");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot run {description}"))?;
        let answers = BufReader::new(child.stdout.take().expect("the output is piped"));
        Ok(Self { child, answers, description })
    }

    /// Sends one request and waits for its answer.
    pub fn ask(&mut self, request: &str) -> Result<Answer> {
        self.exchange(request).with_context(|| format!("`{request}` failed in {}", self.description))
    }

    fn exchange(&mut self, request: &str) -> Result<Answer> {
        let requests = self.child.stdin.as_mut().expect("the input is piped");
        requests.write_all(format!("{request}\n").as_bytes())?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let (figure, operations) = line.trim().split_once(' ').context("no answer")?;
        Ok(Answer { figure: figure.parse()?, operations: operations.parse()? })
    }

    /// Closes the program's input, and checks that it ends well.
    pub fn finish(mut self) -> Result<()> {
        let status = self.child.wait()?;
        ensure!(status.success(), "{}: {status}", self.description);
        Ok(())
    }
}
