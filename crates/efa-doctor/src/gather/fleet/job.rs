// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor job`: watches the processes of all hosts at once, and probes the links between them if any stands still.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::agents::{self, Agent, at_once};
use super::hosts::Target;
use super::links::{self, Links};
use crate::gather::child;
use crate::gather::peer::coordinator::{Clock, progress};
use crate::gather::peer::interrupt;
use crate::gather::peer::protocol::{HostWatch, Request};
use crate::gather::process::observation::Observation;
use crate::gather::process::signs::Symptom;
use crate::gather::process::watch::Options;
use crate::words::count;

/// What was found on the hosts of a job.
pub struct Job {
    pub hosts: Vec<JobHost>,
    /// Empty unless the links were suspect.
    pub links: Links,
    /// The time limit, if it was reached.
    pub out_of_time: Option<Duration>,
    /// Whether only the devices that the user named were looked at.
    pub is_selection: bool,
}

/// One host of a job.
pub struct JobHost {
    pub name: String,
    /// How it was lost.
    pub error: Option<String>,
    pub instance_type: Option<String>,
    pub processes: Vec<Observation>,
    /// The NICs that a probe uses, in the order in which [`Links`] counts them.
    pub nics: Vec<String>,
}

/// Examines the hosts. One whose target has no name goes by its own.
pub fn run(targets: &[Target], options: &Options, clock: Clock) -> Result<Job> {
    // The watch takes up to half of the time, and one interval more. A host that overran would pass for a silent one.
    ensure!(clock.time_limit >= 3 * options.interval, "--time-limit must be at least three times --interval");
    interrupt::guarded(|| {
        agents::allow_many();
        progress(format_args!("Looking at the processes on {}...", count(targets.len() as u64, "host")));
        let start = |target| {
            let mut agent = Agent::start(target, clock);
            let seen = watch(&mut agent, options, clock);
            (agent, seen)
        };
        let (mut agents, mut hosts): (Vec<_>, Vec<_>) = at_once(targets, start).into_iter().unzip();
        if let [Agent { name, connection: Err(error), .. }] = &agents[..] {
            // With no host named there is none to blame, and the check could not be made.
            ensure!(!name.is_empty(), "{error}");
        }

        let mut links = Links::default();
        if hosts.iter().flat_map(processes).any(is_suspect) {
            // A process that moved at first may have stopped since, while another host was watched for longer.
            at_once(agents.iter_mut().zip(&mut hosts), |(agent, host)| {
                if processes(host).iter().any(|process| process.still.is_none()) {
                    *host = watch(agent, options, clock).or(host.take());
                }
            });
        }
        let mut nics: Vec<_> = hosts.iter().map(|host| live_nics(processes(host))).collect();
        if hosts.len() > 1 && hosts.iter().flat_map(processes).any(is_suspect) {
            progress("Sending a message between every two hosts...");
            // A cut link may be what ended all the ranks of a host.
            let deserted = agents.iter_mut().zip(&mut nics).zip(&hosts).filter(|(_, host)| processes(host).is_empty());
            at_once(deserted, |((agent, nics), _)| {
                nics.extend(
                    agent.describe(&options.only, clock).into_iter().flat_map(|host| host.devices).map(|nic| nic.name),
                );
            });
            links = links::probe(&mut agents, &nics, clock);
        }

        let out_of_time = clock.remaining().is_zero().then_some(clock.time_limit);
        let host = |(((given, error), seen), nics): (((String, _), Option<HostWatch>), _)| {
            let HostWatch { name, instance_type, processes } = seen.unwrap_or_default();
            JobHost { name: if given.is_empty() { name } else { given }, error, instance_type, processes, nics }
        };
        let hosts = at_once(agents, Agent::end).into_iter().zip(hosts).zip(nics).map(host).collect();
        Ok(Job { hosts, links, out_of_time, is_selection: !options.only.is_empty() })
    })
}

fn watch(agent: &mut Agent, options: &Options, clock: Clock) -> Option<HostWatch> {
    // Half of the time is left for the answer and the probe.
    let limit = options.longest().min(clock.remaining() / 2);
    let request = Request::Watch { options: options.clone(), limit, time_limit: clock.remaining() };
    agent.ask(&request, (limit + options.interval + child::time_to_answer(options.timeout)).min(clock.remaining()))
}

fn processes(host: &Option<HostWatch>) -> &[Observation] {
    host.as_ref().map_or(&[], |host| &host.processes)
}

/// Whether a link that is cut could explain what was seen of a process.
fn is_suspect(process: &Observation) -> bool {
    let has_failed = |symptom| {
        matches!(symptom, Symptom::Sending { .. } | Symptom::Failing { .. } | Symptom::Failed { status: 13 | 15, .. })
    };
    process.is_held_up || process.signs.iter().any(|sign| has_failed(sign.symptom))
}

/// The NICs that the processes use. One that is silent is left alone, since the driver would wait long for it.
fn live_nics(processes: &[Observation]) -> Vec<String> {
    let signs = processes.iter().flat_map(|process| &process.signs);
    let silent: BTreeSet<_> =
        signs.filter(|sign| matches!(sign.symptom, Symptom::Silent)).flat_map(|sign| &sign.device).collect();
    let used: BTreeSet<_> = processes.iter().flat_map(|process| process.rises.keys()).collect();
    used.difference(&silent).map(|&name| name.clone()).collect()
}
