// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim run --join` and `efa-sim ssh`: running a command on one host of a cluster that another process serves.

use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Result, bail};
use efa_sim_model::MAX_VIOLATIONS;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::child::{Child, Grace};
use crate::control::{Client, Notice, Order};
use crate::folder::host_folder;
use crate::launch::{Launch, Placement};
use crate::namespaces::{Namespaces, programs_folder};
use crate::output::say;
use crate::signals::Signals;
use crate::status::Ending;

/// A job, as its command's parent sees it.
struct Job {
    client: Client,
    violations: usize,
}

/// How a command comes to its host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// By `run --join`, which boots a host that is down. What the command leaves running loses its devices.
    Run { keep_going: bool },
    /// By `ssh`, which needs the host to be up. What the command leaves running keeps its devices.
    Login,
}

/// Runs the command, and tells how it ended.
pub fn run(folder: &Path, host: &str, mut launch: Launch, manner: Manner) -> Result<Ending> {
    let mut client = Client::connect(folder)?;
    client.send(&Order::Join {
        host: host.into(),
        provider: launch.provider.clone(),
        is_login: manner == Manner::Login,
    });
    let Notice::Joined { number, host } = client.receive()? else { bail!("the cluster's answer makes no sense") };
    let signals = Signals::catch()?;
    let namespaces = Namespaces::from_descriptors(client.take_descriptors());
    if let Some(namespaces) = &namespaces {
        namespaces.enter()?;
        launch.programs = Some(programs_folder(&client.root));
    }
    let folder = host_folder(&client.root, &host);
    let child =
        match launch.spawn(&Placement { folder: &folder, host: &host, job: number, in_process: None }, signals)? {
            Ok(child) => child,
            Err(ending) => return Ok(ending),
        };
    if namespaces.is_some() {
        Namespaces::step_aside();
    }
    let keep_going = manner == Manner::Run { keep_going: true };
    let mut job = Job { client, violations: 0 };
    let status = job.watch(&child, keep_going).inspect_err(|_| _ = child.kill_all())?;
    job.leave(status);
    Ok(if job.violations == 0 { Ending::Command(status) } else { Ending::RuleBroken })
}

impl Job {
    /// Waits for the command to end, or ends it when the cluster says so.
    fn watch(&mut self, child: &Child, keep_going: bool) -> Result<ExitStatus> {
        let mut grace = Grace::default();
        loop {
            let left = grace.left(self.violations != 0 && !keep_going, child);
            let files = [self.client.as_fd(), child.signals().as_fd()];
            let mut watched = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
            if !self.client.has_buffered() {
                let timeout = left.map(Timespec::try_from).transpose()?;
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout.as_ref()))?;
            }
            // The cluster's word comes first, since it explains why the command may have died.
            if self.client.has_buffered() || !watched[0].revents().is_empty() {
                match self.client.receive()? {
                    Notice::Kill(reason) => {
                        // The killing comes first, since the command may have filled a pipe that we share.
                        let status = child.kill_all();
                        say(format_args!("{reason}"));
                        return Ok(status);
                    }
                    notice => self.note(&notice),
                }
            } else if let Some(status) = child.handle_signals() {
                return Ok(status);
            }
        }
    }

    fn note(&mut self, notice: &Notice) {
        match notice {
            Notice::Violation(message) => {
                self.violations += 1;
                if self.violations <= MAX_VIOLATIONS {
                    say(format_args!("violation: {message}"));
                }
            }
            Notice::Done(hint) if !hint.is_empty() => say(format_args!("{hint}")),
            _ => {}
        }
    }

    /// Ends the job, and hears of any rule that its last doorbells broke.
    fn leave(&mut self, status: ExitStatus) {
        self.client.send(&Order::Leave { failed: !status.success() });
        while let Ok(notice) = self.client.receive() {
            self.note(&notice);
            if matches!(notice, Notice::Done(_)) {
                break;
            }
        }
    }
}
