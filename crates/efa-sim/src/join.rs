// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim run --join` and `efa-sim ssh`: running a command on one host of a cluster that another process serves.

use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::child::{Child, Grace};
use crate::control::{Client, Notice, Order};
use crate::folder::host_folder;
use crate::launch::{Launch, Placement};
use crate::namespaces::{Namespaces, programs_folder};
use crate::output::say;
use crate::reports::Findings;
use crate::signals::{self, Signals};
use crate::status::Ending;

/// A job, as its command's parent sees it.
struct Job {
    client: Client,
    findings: Findings,
}

/// How a command comes to its host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// By `run --join`, which boots a host that is down. What the command leaves running loses its devices.
    Run { keep_going: bool },
    /// By `ssh`, which needs the host to be up. What the command leaves running keeps its devices.
    /// The job that called `ssh`, if one did, is told of its violations and hazards.
    Login { caller: Option<u64> },
}

/// Runs the command, and tells how it ended.
pub fn run(folder: &Path, host: &str, mut launch: Launch, manner: Manner) -> Result<Ending> {
    let mut client = Client::connect(folder)?;
    let (is_login, caller) = if let Manner::Login { caller } = manner { (true, caller) } else { (false, None) };
    client.send(&Order::Join { host: host.into(), provider: launch.provider.clone(), is_login, caller });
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
    let mut job = Job { client, findings: Findings::default() };
    let status = job.watch(&child, keep_going).inspect_err(|_| _ = child.kill_all())?;
    let has_left = job.leave(status)?;
    ensure!(has_left || !status.success(), "the cluster has not said whether the command broke a rule");
    Ok(if job.findings.has_violations() { Ending::RuleBroken } else { Ending::Command(status) })
}

impl Job {
    /// Waits for the command to end, or ends it when the cluster says so.
    fn watch(&mut self, child: &Child, keep_going: bool) -> Result<ExitStatus> {
        let mut grace = Grace::default();
        loop {
            let left = grace.left(self.findings.has_violations() && !keep_going, child);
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
            Notice::Violation(message) => self.findings.violation(message),
            Notice::Hazard(message) => self.findings.hazard(message),
            Notice::Done(hints) => hints.lines().for_each(|hint| say(format_args!("{hint}"))),
            _ => {}
        }
    }

    /// Ends the job, and hears of any rule that its last doorbells broke. Returns false if a signal has
    /// told us to end, and the cluster does not answer.
    fn leave(&mut self, status: ExitStatus) -> Result<bool> {
        const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };
        self.client.send(&Order::Leave { failed: !status.success() });
        loop {
            let mut watched = [PollFd::new(&self.client, PollFlags::IN)];
            let wait = || rustix::event::poll(&mut watched, Some(&PATIENCE));
            if self.client.has_buffered() || rustix::io::retry_on_intr(wait)? != 0 {
                match self.client.receive().inspect(|notice| self.note(notice)) {
                    Ok(Notice::Done(_)) | Err(_) => return Ok(true),
                    Ok(_) => {}
                }
            } else if signals::told_to_end() {
                return Ok(false);
            }
        }
    }
}
