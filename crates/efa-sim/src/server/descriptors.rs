// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Staying able to answer when the server's descriptors run out.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{self, SocketFlags};
use rustix::process::{Resource, getrlimit};

use crate::output::say;

/// How many descriptors are kept for an emergency, and how many more must be free for a newcomer.
const MARGIN: usize = 16;

/// Descriptors that are given up when there are no others.
#[derive(Default)]
pub struct Reserve {
    spares: Vec<OwnedFd>,
    has_complained: bool,
}

impl Reserve {
    /// Accepts a connection, with the spares if need be.
    pub fn accept(&mut self, listener: &OwnedFd) -> Option<OwnedFd> {
        let accept = || net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        if !self.spares.is_empty() || self.refill(listener, MARGIN) {
            match accept() {
                Err(Errno::MFILE) => self.spares.clear(),
                result => return result.ok(),
            }
        }
        // A connection that cannot be taken keeps the listener readable, and must not make us spin.
        accept().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok()
    }

    /// Makes `count` spares, or leaves none.
    fn refill(&mut self, any: &OwnedFd, count: usize) -> bool {
        let more = (self.spares.len()..count).map_while(|_| fcntl_dupfd_cloexec(any, 0).ok());
        self.spares.extend(more);
        let is_full = self.spares.len() == count;
        self.spares.truncate(if is_full { MARGIN } else { 0 });
        is_full
    }

    /// Fails unless there is room for another job, process or open device. `any` is an open descriptor.
    pub fn check_room(&mut self, any: &OwnedFd) -> Result<(), String> {
        if self.refill(any, 2 * MARGIN) { Ok(()) } else { Err(self.complain()) }
    }

    /// Says once that the descriptors have run out, and returns the words.
    pub fn complain(&mut self) -> String {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let words =
            format!("the cluster has used its {limit} descriptors, about 8 for each process: raise `ulimit -Hn`");
        if !std::mem::replace(&mut self.has_complained, true) {
            say(format_args!("{words}"));
        }
        words
    }
}
