// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor job`: finds the cause of a hang among the findings on all its processes and links.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::blame::{self, Site, first_of_a_kind};
use super::finding::{Finding, Id, Report, Severity, health};
use super::process::{self, Others, State};
use super::{fleet, ranks};
use crate::gather::fleet::job::{Job, JobHost};
use crate::gather::fleet::links::Place;
use crate::gather::process::activity::Activity;
use crate::gather::process::observation::Observation;
use crate::gather::process::signs::{RNR, Symptom};
use crate::words::{Seconds, first_few, ranges};

/// Findings in the order in which they explain each other. Those that are not listed come after them.
const CAUSES: [Id; 12] = [
    Id::FirmwareSilent,
    Id::DeviceGone,
    Id::InstanceMismatch,
    Id::OtherZone,
    Id::PeerUnreachable,
    Id::RankGone,
    Id::ProcessStopped,
    Id::CqOverrun,
    Id::SessionOpen,
    Id::CqNotPolled,
    Id::NoReceives,
    Id::AgentLost,
];

/// The verdict on each process of a job.
#[derive(Serialize)]
pub struct Overview {
    pub hosts: Vec<HostLine>,
    pub processes: Vec<Member>,
    /// How many links were probed, and how many of those failed.
    pub links_tested: usize,
    pub links_failed: usize,
}

/// A host that was examined.
#[derive(Serialize)]
pub struct HostLine {
    pub host: String,
    /// How it was lost.
    pub error: Option<String>,
}

/// A process that has an EFA open.
#[derive(Serialize)]
pub struct Member {
    pub host: String,
    pub pid: i32,
    pub command: String,
    pub rank: Option<u32>,
    pub devices: Vec<String>,
    pub state: State,
    /// What it does, if nothing moves.
    pub activity: Option<Activity>,
}

/// Names some processes: by rank where they have one, and otherwise by id and host.
pub fn names<'a>(members: impl Iterator<Item = &'a Member> + Clone) -> String {
    let ranks: BTreeSet<_> = members.clone().filter_map(|member| member.rank).collect();
    let others = members.filter(|member| member.rank.is_none());
    let others = first_few(others.map(|member| format!("process {} on {}", member.pid, member.host)));
    let ranks = match ranks.len() {
        0 => return others,
        1 => format!("rank {}", ranges(ranks)),
        _ => format!("ranks {}", ranges(ranks)),
    };
    if others.is_empty() { ranks } else { format!("{ranks} and {others}") }
}

/// A process, with its host and the findings on it.
struct Case<'a> {
    host: &'a JobHost,
    process: &'a Observation,
    findings: Vec<Finding>,
}

/// Adds the findings to the facts.
pub fn judge(job: &Job) -> Report<Overview> {
    let mut jobs: BTreeMap<_, Vec<Case>> = BTreeMap::new();
    for (host, process) in job.hosts.iter().flat_map(|host| host.processes.iter().map(move |process| (host, process))) {
        let id = process.rank.as_ref().map(|rank| (&rank.job, rank.size));
        jobs.entry(id).or_default().push(Case { host, process, findings: Vec::new() });
    }
    let mut findings = of_hosts_and_links(job);
    let (is_explained, mut processes) = (health(&findings) == Some(false), Vec::new());
    for cases in jobs.values_mut() {
        let (members, found) = of_one_job(job, cases, is_explained);
        processes.extend(members);
        findings.extend(found);
    }
    if processes.is_empty() && job.hosts.iter().any(|host| host.error.is_none()) {
        let device = if job.is_selection { "a device that --device names" } else { "an EFA" };
        findings.push(Finding::warning(
            Id::CannotTell,
            format!("no process that can be seen has {device} open"),
            "Run efa-doctor as the job's user or as root, where the job's processes are visible. If the job runs, it \
             may have fallen back to sockets: run `efa-doctor` in its environment.",
        ));
    }
    let place = |finding: &Finding| CAUSES.iter().position(|&id| id == finding.id).unwrap_or(CAUSES.len());
    findings.sort_by_key(|finding| (!finding.is_problem(), place(finding)));

    let hosts = job.hosts.iter().map(|host| HostLine { host: host.name.clone(), error: host.error.clone() }).collect();
    let links = &job.links.tested;
    let links_failed = links.iter().filter(|link| link.failure.is_some()).count();
    Report::new(Overview { hosts, processes, links_tested: links.len(), links_failed }, findings)
}

fn of_hosts_and_links(job: &Job) -> Vec<Finding> {
    fn site(host: &JobHost) -> Site<'_> {
        Site {
            name: &host.name,
            instance_type: host.instance_type.as_deref(),
            nics: host.nics.iter().map(String::as_str).collect(),
        }
    }
    let mut findings = blame::judge(&job.hosts.iter().map(site).collect::<Vec<_>>(), &job.links.tested);
    let unopened = job.links.unopened.iter().map(|(Place { host, nic }, failure)| {
        let (host, nic) = (&job.hosts[*host].name, &job.hosts[*host].nics[*nic]);
        let fix = format!("Run `efa-doctor` on {host}, which says what is wrong and how to fix it.");
        let finding = match failure.is_device_gone() {
            true => Finding::problem(Id::DeviceGone, format!("NIC {nic} of {host} has stopped: {failure}"), fix),
            false => Finding::warning(
                Id::CannotTell,
                format!("the links of NIC {nic} of {host} were not tested: {failure}"),
                fix,
            ),
        };
        finding.at(host).on(nic)
    });
    findings.extend(first_of_a_kind(unopened.collect()));
    findings.extend(fleet::lost(job.hosts.iter().map(|host| (&*host.name, host.error.as_deref()))));
    findings.extend(job.out_of_time.map(fleet::out_of_time));
    findings
}

/// Whether a process is seen to wait for another.
fn is_waiting(process: &Observation) -> bool {
    (process.still.is_some() && process.activity == Activity::Polling) || is_refused(process)
}

/// Whether a process's sends find no receives, as far as can be seen.
fn is_refused(process: &Observation) -> bool {
    process
        .signs
        .iter()
        .any(|sign| matches!(sign.symptom, Symptom::Sending { .. } | Symptom::Failing { status: RNR, .. }))
}

/// Judges the ranks of one job, or all the processes that have no rank.
fn of_one_job(job: &Job, cases: &mut [Case], is_explained: bool) -> (Vec<Member>, Vec<Finding>) {
    let count = |is_it: fn(&Observation) -> bool| cases.iter().filter(|case| is_it(case.process)).count();
    let is_awake = |process: &Observation| process.activity != Activity::Sleeping;
    let (total, waiting, awake) = (cases.len(), count(is_waiting), count(is_awake));
    for Case { process, findings, .. } in cases.iter_mut() {
        let others = match process.rank {
            _ if waiting > usize::from(is_waiting(process)) => Others::Wait,
            Some(_) if total > 1 && awake == usize::from(is_awake(process)) => Others::Sleep,
            _ => Others::Unknown,
        };
        *findings = process::findings(process, others);
    }
    weigh_refusals(cases);

    let ranks_on =
        |host| cases.iter().filter(|case| std::ptr::eq(case.host, host)).flat_map(|case| &case.process.rank).collect();
    let answered = job.hosts.iter().filter(|host| host.error.is_none() || !host.processes.is_empty());
    let hosts: Vec<_> = answered.map(|host| (&*host.name, ranks_on(host))).collect();
    // A few ranks that outlive the rest, and wait for nothing, may only be writing the results.
    let is_remnant = waiting == 0 && cases[0].process.rank.as_ref().and_then(|rank| rank.size) > Some(2 * total as u32);
    // A rank that uses only other devices than the named ones is not seen, and is not gone.
    let is_held_up = !is_remnant && !job.is_selection && cases.iter().any(|case| case.process.is_held_up);
    // The ranks of a host that gave no answer are missing too, and that has its own finding.
    let missing = ranks::missing(&hosts, is_held_up).filter(|_| hosts.len() == job.hosts.len());

    let is_explained =
        is_explained || missing.iter().chain(cases.iter().flat_map(|case| &case.findings)).any(Finding::is_problem);
    let members: Vec<_> = cases.iter().map(|case| member(case, is_explained)).collect();
    let mut findings: Vec<_> = missing.into_iter().chain(merged(cases, &members)).collect();
    if !is_explained {
        findings.extend(standstill(cases, &members));
    }
    (members, findings)
}

/// Sends that wait in one process are the evidence that another's lack of receives matters. But a process that computes
/// posts no new receives for those that it has yet to poll, and then neither proves anything.
fn weigh_refusals(cases: &mut [Case]) {
    let is_behind = |Case { process, .. }: &Case| {
        let has_messages =
            process.signs.iter().any(|sign| matches!(sign.symptom, Symptom::Unpolled { is_needed: true, .. }));
        has_messages && process.is_held_up && process.activity == Activity::Computing
    };
    let severity = if cases.iter().any(is_behind) { Severity::Warning } else { Severity::Problem };
    let is_refusal =
        |finding: &Finding| finding.is_problem() && matches!(finding.id, Id::SendsStuck | Id::PeerNoReceives);
    if cases.iter().flat_map(|case| &case.findings).any(is_refusal) {
        let findings = cases.iter_mut().flat_map(|case| &mut case.findings);
        for finding in findings.filter(|finding| is_refusal(finding) || finding.id == Id::NoReceives) {
            finding.severity = severity;
        }
    }
}

fn member(Case { host, process, findings }: &Case, is_explained: bool) -> Member {
    let state = match State::of(process, findings) {
        State::Waiting | State::Working if process.is_held_up && !is_explained => State::CannotTell,
        state => state,
    };
    Member {
        host: host.name.clone(),
        pid: process.pid,
        command: process.command.clone(),
        rank: process.rank.as_ref().map(|rank| rank.number),
        devices: process.rises.keys().cloned().collect(),
        state,
        activity: (!process::is_moving(process)).then_some(process.activity),
    }
}

/// One finding of each kind, which tells of the first process that has it and names the others. A silent NIC gets one
/// of its own.
fn merged(cases: &[Case], members: &[Member]) -> Vec<Finding> {
    let mut kinds: Vec<(&Finding, Vec<&Member>)> = Vec::new();
    for (finding, member) in
        cases.iter().zip(members).flat_map(|(case, member)| case.findings.iter().map(move |found| (found, member)))
    {
        let is_same = |(known, owners): &&mut (&Finding, Vec<&Member>)| match finding.id {
            _ if (known.id, known.severity) != (finding.id, finding.severity) => false,
            Id::FirmwareSilent => (&owners[0].host, &known.device) == (&member.host, &finding.device),
            Id::CqNotPolled => owners[0].activity == member.activity,
            Id::CannotTell => known.fix == finding.fix,
            _ => true,
        };
        match kinds.iter_mut().find(is_same) {
            Some((_, owners)) => owners.push(member),
            None => kinds.push((finding, vec![member])),
        }
    }
    let waiters = || cases.iter().zip(members).filter(|(case, _)| is_waiting(case.process)).map(|(_, member)| member);
    let (silent, rest): (Vec<_>, Vec<_>) = (kinds.into_iter())
        .map(|(finding, owners)| {
            let is_other = |member: &&Member| !owners.iter().any(|owner| std::ptr::eq(*owner, *member));
            of_members(finding, &owners, || names(waiters().filter(is_other)))
        })
        .partition(|finding| finding.id == Id::FirmwareSilent);
    first_of_a_kind(silent).into_iter().chain(rest).collect()
}

/// Rewords a finding on a process as a sentence about its `owners`, for whom `waiters` wait.
fn of_members(finding: &Finding, owners: &[&Member], waiters: impl FnOnce() -> String) -> Finding {
    let (first, all) = (owners[0], names(owners.iter().copied()));
    let who = match first.rank {
        Some(rank) => format!("rank {rank} (process {} on {})", first.pid, first.host),
        None => format!("process {} on {}", first.pid, first.host),
    };
    let others = names(owners.iter().copied().filter(|owner| !std::ptr::eq(*owner, first)));
    let likewise = if others.is_empty() { others } else { format!(". The same holds for {others}") };
    let summary = match finding.id {
        Id::FirmwareSilent => {
            let summary = format!("on {}, {}. It is used by {all}", first.host, finding.summary);
            return Finding { summary, ..finding.clone().at(&first.host) };
        }
        Id::CqNotPolled if finding.is_problem() || first.activity == Some(Activity::Computing) => {
            let doing = if finding.is_problem() { "has stopped polling" } else { "computes and does not poll" };
            let waiters = waiters();
            let effect = if waiters.is_empty() { waiters } else { format!(", which holds up {waiters}") };
            format!("{who} {doing}{effect}: {}{likewise}", finding.summary)
        }
        _ => format!("{who}: {}{likewise}", finding.summary),
    };
    Finding { summary, pid: Some(first.pid), rank: first.rank, ..finding.clone().at(&first.host) }
}

/// The finding for processes that stand still for no reason that can be seen.
fn standstill(cases: &[Case], members: &[Member]) -> Option<Finding> {
    let held: Vec<_> = cases.iter().zip(members).filter(|(case, _)| case.process.is_held_up).collect();
    let still = Seconds(held.iter().filter_map(|(case, _)| case.process.still).min()?);
    let all = || held.iter().map(|&(_, member)| member);
    let polling = |wanted| all().filter(move |member| (member.activity == Some(Activity::Polling)) == wanted);
    let (suspect, detail) = match (polling(true).next(), polling(false).next()) {
        (Some(_), Some(first)) => (Some(first), format!("The others poll, and may wait for {}", names(polling(false)))),
        (Some(_), None) => (None, "All poll in vain: that is a deadlock, or they talk by shared memory".to_owned()),
        (None, _) => (None, "None is seen to poll, so this may be a long computation".to_owned()),
    };
    let finding = Finding::warning(
        Id::CannotTell,
        format!("nothing has moved for {still} in {}. {detail}", names(all())),
        "Look at the stacks with gdb or py-spy. If the job may pause for so long, raise --timeout.",
    );
    let (host, pid) = suspect.map(|member| (member.host.clone(), member.pid)).unzip();
    Some(Finding { host, pid, rank: suspect.and_then(|member| member.rank), ..finding })
}
