// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The coordinator's connection to an agent: starting it, talking to it, and making sure that it ends.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::SigSet;
use rustix::process::{Pid, Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{Greeting, PROTOCOL, REPLY, REQUEST};
use crate::gather::child;
use crate::words::{Seconds, quoted};

const PROGRAM: &str = "efa-doctor";
const AGENT: &str = "agent";
/// Far longer than any reply. A longer line is read in pieces, so that it cannot fill the memory.
const LONGEST_LINE: u64 = 4 << 20;
/// How much of the other output is kept, to explain a failure.
const CHATTER_LINES: usize = 6;
const CHATTER_WIDTH: usize = 200;
/// How long an agent gets to end by itself, once its input has ended.
const TIME_TO_END: Duration = Duration::from_secs(2);

/// A running agent. Dropping this ends it.
pub struct Connection {
    process: Child,
    /// Leads to the thread that writes to the agent, which may block. Dropping it ends the agent's input.
    requests: Option<Sender<String>>,
    replies: Receiver<String>,
    chatter: Chatter,
}

/// Why no reply came.
pub enum NoReply {
    /// The command ended with this status, or closed its output.
    Ended(Option<ExitStatus>),
    /// The command is still running after this time.
    Silent(Duration),
    /// The reply is not what the protocol calls for.
    Garbled,
}

impl fmt::Display for NoReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ended(Some(status)) => write!(f, "ended ({status})"),
            Self::Ended(None) => f.write_str("closed its output"),
            Self::Silent(waited) => write!(f, "did not answer within {}", Seconds(*waited)),
            Self::Garbled => f.write_str("gave an answer that makes no sense"),
        }
    }
}

impl Connection {
    /// Starts the agent of this host.
    pub fn local(limit: Duration) -> Result<Self> {
        Self::local_as(&[child::own_program()?.into()], AGENT, limit)
    }

    /// Starts this program through `words`, with `role` as its hidden command.
    pub fn local_as(words: &[OsString], role: &str, limit: Duration) -> Result<Self> {
        let mut connection = Self::spawn(words, role)?;
        match connection.receive::<Greeting>(limit) {
            Ok(_) => Ok(connection),
            Err(reason) => bail!("the local efa-doctor {}", connection.explain(&reason)),
        }
    }

    /// Starts an agent through the user's command, and waits up to `limit` for its greeting.
    pub fn remote(command: &[OsString], limit: Duration) -> Result<Self> {
        Self::remote_as(command, AGENT, limit)
    }

    /// The same, with `role` as the hidden command.
    pub fn remote_as(command: &[OsString], role: &str, limit: Duration) -> Result<Self> {
        let start = Instant::now();
        let names_program = command.last().is_some_and(|word| Path::new(word).ends_with(PROGRAM));
        let programs: Vec<Option<OsString>> = match names_program {
            true => vec![None],
            // The hosts of a cluster often share a file system, but not this shell's PATH.
            false => vec![Some(PROGRAM.into()), Some(child::own_program()?.into())],
        };
        let mut first_error = None;
        for program in programs {
            let words: Vec<_> = command.iter().cloned().chain(program).collect();
            let mut connection = Self::spawn(&words, role)?;
            let reason = match connection.receive(limit.saturating_sub(start.elapsed())) {
                Ok(Greeting { protocol: PROTOCOL, .. }) => return Ok(connection),
                Ok(Greeting { protocol, version }) => bail!(
                    "the other host has efa-doctor {version:?}, which speaks protocol {protocol}, and this is {}, \
                     which speaks {PROTOCOL}. Install the same version on both",
                    env!("CARGO_PKG_VERSION")
                ),
                Err(reason) => reason,
            };
            first_error.get_or_insert(connection.failure_to_start(&words, role, &reason));
            if !may_be_missing(&reason) {
                break;
            }
        }
        Err(first_error.expect("there is at least one program to try"))
    }

    fn spawn(words: &[OsString], role: &str) -> Result<Self> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).arg(role).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let prepare = || {
            // The command would otherwise inherit the signals that `interrupt::guarded` has blocked.
            SigSet::empty().thread_set_mask()?;
            Ok(set_parent_process_death_signal(Some(Signal::TERM))?)
        };
        // SAFETY: `prepare` makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(prepare) };
        let mut process = spawn_for_good(command)?.map_err(|error| {
            let hint = match error.kind() {
                io::ErrorKind::NotFound if words.len() == 2 && !words[0].as_encoded_bytes().contains(&b'/') => {
                    format!(". If that is a host, give a command that leads there: `-- ssh {}`", quoted(&words[0]))
                }
                _ => String::new(),
            };
            anyhow!("cannot run {}: {error}{hint}", quoted(&words[0]))
        })?;

        let (mut stdin, (requests, unwritten)) = (process.stdin.take().context("no pipes")?, mpsc::channel::<String>());
        thread::spawn(move || unwritten.iter().try_for_each(|line| stdin.write_all(line.as_bytes())));
        let (chatter, (sender, replies)) = (Chatter::default(), mpsc::sync_channel(1));
        let (stdout, stderr) = process.stdout.take().zip(process.stderr.take()).context("no pipes")?;
        let (from_stdout, from_stderr) = (chatter.clone(), chatter.clone());
        thread::spawn(move || {
            for line in lines(stdout) {
                match line.split_once(REPLY) {
                    Some((_, reply)) if sender.send(reply.to_owned()).is_err() => break,
                    Some(_) => {}
                    None => from_stdout.add(&line),
                }
            }
        });
        thread::spawn(move || lines(stderr).for_each(|line| from_stderr.add(&line)));
        Ok(Self { process, requests: Some(requests), replies, chatter })
    }

    /// Sends a request. If the agent is gone, the next [`Self::receive`] says how it ended.
    pub fn send(&mut self, request: &impl Serialize) {
        if let (Some(requests), Ok(request)) = (&self.requests, serde_json::to_string(request)) {
            let _ = requests.send(format!("{REQUEST}{request}\n"));
        }
    }

    /// Waits up to `limit` for the next reply.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T, NoReply> {
        match self.replies.recv_timeout(limit) {
            Ok(reply) => serde_json::from_str(&reply).map_err(|_| NoReply::Garbled),
            Err(RecvTimeoutError::Timeout) => Err(NoReply::Silent(limit)),
            Err(RecvTimeoutError::Disconnected) => {
                Err(NoReply::Ended(child::wait(&mut self.process, TIME_TO_END).ok().flatten()))
            }
        }
    }

    /// Says why no reply came, with the last of whatever else the command printed.
    pub fn explain(&self, reason: &NoReply) -> String {
        match self.chatter.settled() {
            said if said.is_empty() => reason.to_string(),
            said => format!("{reason}, after printing {said:?}"),
        }
    }

    fn failure_to_start(&self, words: &[OsString], role: &str, reason: &NoReply) -> anyhow::Error {
        let what = self.explain(reason);
        let advice = match reason {
            _ if may_be_missing(reason) => {
                "Install efa-doctor on the other host. If it is not on the PATH there, end the command with its path"
            }
            NoReply::Silent(_) => {
                "The command must run its last arguments without asking anything on standard \
                input. If it only takes long, raise --timeout"
            }
            _ => "The command must run its last arguments on the other host, as `ssh HOST` does",
        };
        let words: Vec<_> = words.iter().map(quoted).collect();
        anyhow!("`{} {role}` {what}. {advice}", words.join(" "))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.requests = None;
        if !matches!(child::wait(&mut self.process, TIME_TO_END), Ok(Some(_))) {
            child::end_with_descendants(vec![Pid::from_child(&self.process)]);
        }
    }
}

/// Starts a command from a thread that never ends, because a child's parent-death signal comes when that thread does.
fn spawn_for_good(command: Command) -> Result<io::Result<Child>> {
    type Order = (Command, Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<Sender<Order>> = LazyLock::new(|| {
        let (spawner, orders) = mpsc::channel::<Order>();
        thread::spawn(move || orders.iter().for_each(|(mut command, result)| _ = result.send(command.spawn())));
        spawner
    });
    let (sender, result) = mpsc::channel();
    SPAWNER.send((command, sender)).ok().context("no thread can start commands")?;
    Ok(result.recv()?)
}

/// Shells give 126 or 127 for a program that they cannot run. srun gives 2.
fn may_be_missing(reason: &NoReply) -> bool {
    matches!(reason, NoReply::Ended(Some(status)) if matches!(status.code(), Some(2 | 126 | 127)))
}

/// The lines of a stream, whatever bytes they hold.
fn lines(stream: impl Read) -> impl Iterator<Item = String> {
    let mut stream = BufReader::new(stream);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let read: io::Result<_> = stream.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line);
        (read.ok()? != 0).then(|| String::from_utf8_lossy(&line).trim().to_owned())
    })
}

/// The last lines that were no reply, shared with the two threads that read them.
#[derive(Clone, Default)]
struct Chatter(Arc<Mutex<VecDeque<String>>>);

impl Chatter {
    fn add(&self, line: &str) {
        // A terminal on the way echoes the requests.
        if line.is_empty() || line.contains(REQUEST) {
            return;
        }
        let mut lines = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if lines.len() == CHATTER_LINES {
            lines.pop_front();
        }
        lines.push_back(line.chars().take(CHATTER_WIDTH).collect());
    }

    /// The lines as one text, after a moment for the readers to reach the end of their streams.
    fn settled(&self) -> String {
        let start = Instant::now();
        while Arc::strong_count(&self.0) > 1 && start.elapsed() < Duration::from_millis(500) {
            thread::sleep(Duration::from_millis(2));
        }
        self.0.lock().unwrap_or_else(PoisonError::into_inner).make_contiguous().join(" / ")
    }
}
