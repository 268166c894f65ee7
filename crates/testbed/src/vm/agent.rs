// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The host's end of the conversation with a guest's process 1, which is `vm/agent.c`.
//!
//! A message is its kind and its length, as 32-bit numbers, and then its content.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, iter, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};

const ARGUMENT: u8 = b'a';
const VARIABLE: u8 = b'v';
const RUN_IN_FOLDER: u8 = b'r';
const INPUT: u8 = b'0';
const READY: u8 = b'h';
const OUTPUT: u8 = b'1';
const ERRORS: u8 = b'2';
const STATUS: u8 = b's';

pub(super) struct Agent(UnixStream);

impl Agent {
    /// Waits until the guest at the other end of `stream` has booted.
    pub fn meet(stream: UnixStream, limit: Duration) -> Result<Self> {
        let mut agent = Self(stream);
        let (kind, _) = agent.receive(Some(Instant::now() + limit))?;
        ensure!(kind == READY, "the guest's first message is of kind {kind}");
        Ok(agent)
    }

    /// Starts `command`, with our own environment and working folder where it has none of its own.
    pub fn start(&mut self, command: &Command) -> Result<()> {
        let mut variables: BTreeMap<OsString, OsString> = env::vars_os().collect();
        // The host's folder for temporary files is read-only in the guest.
        variables.insert("TMPDIR".into(), "/run/tmp".into());
        // An emulated guest's clock runs on while it waits for the host's processors.
        variables.entry("EFA_TEST_PATIENCE".into()).or_insert_with(|| "120".into());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => variables.insert(name.into(), value.into()),
                None => variables.remove(name),
            };
        }
        let mut bytes = Vec::new();
        for word in iter::once(command.get_program()).chain(command.get_args()) {
            bytes.extend(message(ARGUMENT, word.as_bytes()));
        }
        for (name, value) in variables {
            bytes.extend(message(VARIABLE, &[name.as_bytes(), b"=", value.as_bytes()].concat()));
        }
        let folder = std::path::absolute(command.get_current_dir().unwrap_or(".".as_ref()))?;
        bytes.extend(message(RUN_IN_FOLDER, folder.as_os_str().as_bytes()));
        self.0.write_all(&bytes).context("the guest has stopped")
    }

    /// Gives the command an empty standard input.
    pub fn close_input(&mut self) -> Result<()> {
        self.0.write_all(&message(INPUT, &[])).context("the guest has stopped")
    }

    /// Copies our standard input to the command's, on a thread that lasts until that input ends.
    pub fn forward_input(&mut self) -> Result<()> {
        let mut stream = self.0.try_clone()?;
        thread::spawn(move || {
            let mut bytes = [0; 16384];
            loop {
                let length = io::stdin().read(&mut bytes).unwrap_or(0);
                if stream.write_all(&message(INPUT, &bytes[..length])).is_err() || length == 0 {
                    return;
                }
            }
        });
        Ok(())
    }

    /// Copies what the command prints to `output` and `errors`, until it ends.
    pub fn wait(
        &mut self,
        output: &mut impl Write,
        errors: &mut impl Write,
        limit: Option<Duration>,
    ) -> Result<ExitStatus> {
        let deadline = limit.map(|limit| Instant::now() + limit);
        loop {
            match self.receive(deadline)? {
                (OUTPUT, bytes) => output.write_all(&bytes).and_then(|()| output.flush())?,
                (ERRORS, bytes) => errors.write_all(&bytes)?,
                (STATUS, bytes) => return Ok(ExitStatus::from_raw(i32::from_ne_bytes(bytes[..].try_into()?))),
                (kind, _) => bail!("the guest sent a message of kind {kind}"),
            }
        }
    }

    fn receive(&mut self, deadline: Option<Instant>) -> Result<(u8, Vec<u8>)> {
        // A socket takes no timeout of zero.
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
        self.0.set_read_timeout(deadline.map(left))?;
        let read = |bytes: &mut [u8]| {
            (&self.0).read_exact(bytes).map_err(|error| {
                // The conversation cannot be resumed, so later commands must fail at once.
                let _ = self.0.shutdown(Shutdown::Both);
                anyhow!(if error.kind() == ErrorKind::WouldBlock {
                    "time limit reached"
                } else {
                    "the guest has stopped"
                })
            })
        };
        let (mut kind, mut length) = ([0; 4], [0; 4]);
        read(&mut kind)?;
        read(&mut length)?;
        let mut content = vec![0; u32::from_ne_bytes(length) as usize];
        read(&mut content)?;
        Ok((u32::from_ne_bytes(kind) as u8, content))
    }
}

fn message(kind: u8, content: &[u8]) -> Vec<u8> {
    [&u32::from(kind).to_ne_bytes(), &(content.len() as u32).to_ne_bytes(), content].concat()
}
