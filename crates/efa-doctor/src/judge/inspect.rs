// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `efa-doctor inspect`: judges one process on its own.

use serde::Serialize;

use super::advice::ONE_INSTALLATION;
use super::finding::{Finding, Id, Report, health};
use super::hw_counters;
use super::process::{self, Others, State};
use crate::gather::library_file::{Implementation, Kind};
use crate::gather::process::activity::Activity;
use crate::gather::process::facts::{Library, Look};
use crate::gather::process::observation::Observation;
use crate::words::first_few;

/// The last look at a process, and the verdict on it.
#[derive(Serialize)]
pub struct Inspection {
    pub state: State,
    pub rank: Option<u32>,
    /// The time from the first look to the last.
    pub interval_seconds: f64,
    pub moving: bool,
    /// What it does, if nothing moves.
    pub activity: Option<Activity>,
    #[serde(flatten)]
    pub look: Look,
}

/// Adds the findings to the facts.
pub fn judge(look: Look, observation: &Observation) -> Report<Inspection> {
    let mut findings = process::findings(observation, Others::Unknown);
    if health(&findings) != Some(false) {
        findings.extend(process::stillness(observation));
    }
    findings.extend(library_conflicts(&look));
    let rises: Vec<_> = observation.rises.iter().map(|(name, rises)| (name.as_str(), rises)).collect();
    findings.extend(hw_counters::judge(&rises, "between the looks"));
    let (rank, moving) = (observation.rank.as_ref().map(|rank| rank.number), process::is_moving(observation));
    findings.iter_mut().for_each(|finding| (finding.pid, finding.rank) = (Some(look.pid), rank));
    let (state, activity) = (State::of(observation, &findings), (!moving).then_some(observation.activity));
    let interval_seconds = observation.span.as_secs_f64();
    Report::new(Inspection { state, rank, interval_seconds, moving, activity, look }, findings)
}

fn library_conflicts(look: &Look) -> Vec<Finding> {
    let conflict = |(kind, name, harm): (Kind, &str, &str)| {
        let copies: Vec<_> = look.libraries.iter().filter(|library| library.kind == kind).collect();
        // libefa-rs loads the stock provider when it stands aside, and libibverbs may load it as an idle plugin.
        let is_ours = |library: &Library| library.implementation == Some(Implementation::LibefaRs);
        let is_fallback =
            |library: &Library| library.implementation == Some(Implementation::RdmaCore) && !library.bundled;
        let is_expected = matches!(copies[..], [a, b] if is_ours(a) && is_fallback(b) || is_fallback(a) && is_ours(b));
        // libefa-rs can serve several copies of libibverbs, such as a wheel's beside the host's.
        let is_harmless = is_expected || copies.iter().all(|library| library.is_served_by_ours);
        (copies.len() > 1 && !is_harmless).then(|| {
            let paths = first_few(copies.iter().map(|library| &library.path));
            let summary = format!("the process has {} copies of {name}: {paths}. {harm}", copies.len());
            let fix = match copies.iter().any(|library| library.bundled) {
                true => {
                    "A Python wheel brought its own copy. If EFA is not found or not used, install a build of that \
                    package that uses the system's libraries."
                }
                false if kind == Kind::Libfabric => {
                    "Point every plug-in and MPI at one libfabric, with LD_LIBRARY_PATH."
                }
                false => ONE_INSTALLATION,
            };
            Finding::warning(Id::LibraryConflict, summary, fix)
        })
    };
    let kinds = [
        (
            Kind::Libibverbs,
            "libibverbs",
            "One may see no EFA device, if it was loaded after the provider or that is not libefa-rs",
        ),
        (Kind::Libefa, "libefa", "The efadv calls of one fail on a device that the other drives"),
        (Kind::Libfabric, "libfabric", "They may differ in whether they support EFA, and a call may reach either"),
    ];
    kinds.into_iter().filter_map(conflict).collect()
}
