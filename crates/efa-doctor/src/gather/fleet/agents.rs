// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The agents of many hosts, each of which is asked from a thread of its own.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::hosts::Target;
use crate::gather::peer::connection::{Connection, NoReply};
use crate::gather::peer::coordinator::{Clock, PROGRESS_INTERVAL, progress};
use crate::gather::peer::facts::PeerHost;
use crate::gather::peer::protocol::Request;

/// A host, and the way to its agent.
pub struct Agent {
    pub name: String,
    /// The error says how the host was lost.
    pub connection: Result<Connection, String>,
    target: Target,
}

impl Agent {
    /// Starts the agent of a host. A silent host gets at most a third of the time limit, which leaves the rest for the
    /// others.
    pub fn start(target @ Target { name, command }: &Target, clock: Clock) -> Self {
        let limit = clock.time_to_answer().min(clock.time_limit / 3);
        let connection = if command.is_empty() { Connection::local(limit) } else { Connection::remote(command, limit) };
        Self {
            name: name.clone(),
            connection: connection.map_err(|error| format!("{error:#}")),
            target: target.clone(),
        }
    }

    /// Replaces an agent that its partner left in the middle of a test.
    pub fn recover(&mut self, clock: Clock) {
        *self = Self::start(&self.target, clock);
        self.describe(&[], clock);
    }

    /// Has the agent describe the NICs that `only` names, or all, and tells it the time limit.
    pub fn describe(&mut self, only: &[String], clock: Clock) -> Option<PeerHost> {
        let request = Request::Describe { only: only.to_vec(), time_limit: clock.time_limit };
        let host: Result<_, String> = self.ask(&request, clock.time_to_answer().min(clock.time_limit / 3))?;
        host.map_err(|error| self.connection = Err(error)).ok()
    }

    /// Asks, and waits up to `limit` for the reply. Without one, the host is lost.
    pub fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize, limit: Duration) -> Option<T> {
        let connection = self.connection.as_mut().ok().filter(|_| !limit.is_zero())?;
        connection.send(request);
        let reason: NoReply = match connection.receive(limit) {
            Ok(reply) => return Some(reply),
            Err(reason) => reason,
        };
        self.connection = Err(format!("efa-doctor {}", connection.explain(&reason)));
        None
    }

    /// Ends the agent, and says how the host was lost if it was.
    pub fn end(self) -> (String, Option<String>) {
        (self.name, self.connection.err())
    }
}

/// Each connection takes three descriptors, so the usual soft limit of 1,024 would allow only 340 hosts.
pub fn allow_many() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, each host that it costs says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Does `work` for all the items at once, and gives the results in their order. A long wait shows progress.
pub fn at_once<I: Send, T: Send>(items: impl IntoIterator<Item = I>, work: impl Fn(I) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let (work, (running, all_ended)) = (&work, mpsc::channel::<()>());
        let start_one = |item| {
            let running = running.clone();
            scope.spawn(move || (work(item), drop(running)).0)
        };
        let threads: Vec<_> = items.into_iter().map(start_one).collect();
        drop(running);
        let (start, mut pause) = (Instant::now(), PROGRESS_INTERVAL);
        while all_ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let done = threads.iter().filter(|thread| thread.is_finished()).count();
            progress(format_args!("  {done} of {} done after {} s", threads.len(), start.elapsed().as_secs()));
            pause *= 2;
        }
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
    })
}
