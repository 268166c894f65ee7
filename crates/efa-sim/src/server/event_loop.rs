// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The server's turns: a pass of the NICs, a nap, and whatever has arrived meanwhile.

use std::time::{Duration, Instant};

use anyhow::Result;
use efa_sim_model::{Activity, Hurry};

use super::connection::Connection;
use super::orders::DYING_TIME;
use super::poller::Source;
use super::state::Server;
use crate::signals::Signals;

/// What the user of each command is told when the end of the cluster kills it.
pub const STOPPED: &str = "the cluster was stopped";

/// Between looks at the doorbells the thread sleeps, because one that spins or yields would wait a
/// whole time slice behind busy-polling programs. The sleep grows with the silence.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);
const SILENCE_PER_NAP: u32 = 100;
/// How often to update watched counters, and to look for contexts that were closed without a word.
const CHORE_INTERVAL: Duration = Duration::from_millis(50);
/// How many contexts are checked each time.
const CONTEXTS_PER_CHORE: usize = 64;

impl Server {
    /// Does what is due, and waits for at most `limit` for more. Returns whether a signal has arrived.
    pub fn turn(&mut self, limit: Option<Duration>) -> Result<bool> {
        let activity = self.kernel.poll();
        self.handle_events();
        let now = Instant::now();
        if activity >= Activity::Worked {
            self.last_work = now;
        }
        if now - self.last_chores > CHORE_INTERVAL {
            self.last_chores = now;
            self.do_chores();
        }
        self.slow_clients.retain(|client| self.clients.get_mut(client).is_some_and(Connection::flush));
        let nap = match activity {
            Activity::Backlog => Duration::ZERO,
            Activity::Off if self.slow_clients.is_empty() => 2 * CHORE_INTERVAL,
            _ => ((now - self.last_work) / SILENCE_PER_NAP).clamp(SHORTEST_NAP, LONGEST_NAP),
        };

        let ready = self.poller.wait(Some(limit.map_or(nap, |limit| limit.min(nap))))?;
        for &source in &ready {
            match source {
                Source::Exit(pid) => self.forget_user(pid),
                Source::Host(host) => self.accept_request(host),
                Source::Request(number) => self.answer_late_request(number),
                Source::Control => self.accept_client(),
                Source::Client(client) => self.hear_client(client),
                Source::Signals => {}
            }
            self.last_work = Instant::now();
        }
        self.finish_killings();
        Ok(ready.contains(&Source::Signals))
    }

    fn forget_user(&mut self, pid: i32) {
        // Its last doorbells may have broken a rule, and its job must hear of that.
        let owner = self.users.get(&pid).map(|user| user.process.owner());
        self.kernel.poll_hurrying(owner.map_or(Hurry::Nobody, Hurry::Owner));
        self.handle_events();
        if let Some(user) = self.users.remove(&pid) {
            self.kernel.process_exited(&user.process);
        }
    }

    fn do_chores(&mut self) {
        self.kernel.sweep(CONTEXTS_PER_CHORE);
        for files in self.hosts.iter_mut().filter_map(|host| host.files.as_mut()).filter(|files| files.is_watched) {
            // A file that could not be written is tried again next time.
            let _ = files.update_counters(&mut self.kernel);
        }
    }

    /// Kills whatever still uses the cluster, writes the reports, and cleans up the folder.
    /// A further signal ends the wait for those that were killed. Returns whether a rule was broken.
    pub fn finish(mut self, signals: &Signals) -> Result<bool> {
        self.stopping = true;
        self.kill(None, STOPPED);
        let deadline = Instant::now() + DYING_TIME;
        while self.is_inhabited(None) && Instant::now() < deadline {
            if self.turn(None)? && std::iter::from_fn(|| signals.next()).any(|caught| caught.is_ending) {
                break;
            }
        }
        self.kernel.shut_down();
        self.handle_events();
        // `ctl stop` returns when its connection closes, which must not be before this process has ended.
        std::mem::forget(std::mem::take(&mut self.clients));
        let stats = self.kernel.stats();
        self.reports.finish(&stats)?;
        Ok(!stats.violations.is_empty())
    }
}
