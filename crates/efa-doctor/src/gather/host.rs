// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The examination of a host, from its libraries to the self-tests.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::{Serialize, Serializer};

use super::device::Description;
use super::libraries::{Libraries, Style, Survey, Surveys};
use super::memlock::Memlock;
use super::selftest::Test;
use super::sysfs::{self, Adapter, HwCounters, IdleFunction, NodeAccess, Sysfs};
use super::worker::{Job, Outcome, Supervisor};
use crate::failure::{Failure, Incident};

/// A device may lose a datagram, so `send-ud` gets this many more attempts. All but the last wait only briefly.
const DATAGRAM_RETRIES: usize = 3;
const BRIEF_TIMEOUT: Duration = Duration::from_secs(1);

/// All that the examination found out.
#[derive(Serialize)]
pub struct Host {
    #[serde(flatten)]
    pub libraries: Libraries,
    pub memlock: Memlock,
    pub devices: Vec<DeviceReport>,
    /// Whether the devices are those that the user named, rather than all of them.
    #[serde(skip)]
    pub is_selection: bool,
    #[serde(skip)]
    pub idle_functions: Vec<IdleFunction>,
    #[serde(skip)]
    pub sysfs: PathBuf,
}

/// All that was found out about one device.
#[derive(Serialize)]
pub struct DeviceReport {
    #[serde(flatten)]
    pub adapter: Adapter,
    #[serde(rename = "accessible", serialize_with = "as_flag")]
    pub access: NodeAccess,
    /// As they were before any self-test.
    pub hw_counters: HwCounters,
    /// `None` if the device could not be queried. There are then no tests either.
    pub attributes: Option<Description>,
    pub tests: Vec<TestReport>,
    /// What went wrong in the query or in the tests.
    #[serde(skip)]
    pub incidents: Vec<Incident>,
}

fn as_flag<S: Serializer>(access: &NodeAccess, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(access.is_usable())
}

/// How one test went.
#[derive(PartialEq, Serialize)]
pub struct TestReport {
    pub name: Test,
    pub result: Verdict,
    /// What was checked, what went wrong, or why the test was skipped.
    pub detail: String,
}

/// The result of a test.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
}

/// Examines the devices named in `only`, or all if it is empty. `timeout` is how long to wait for each completion.
/// A `passive` examination runs no self-test, and so creates no QP.
pub fn examine(only: &[String], timeout: Duration, passive: bool) -> Result<Host> {
    let sysfs = Sysfs::locate();
    let adapters = sysfs.adapters();
    let idle_functions = sysfs.idle_functions(&adapters);
    let mut devices: Vec<_> = (sysfs::choose(adapters, only)?.into_iter())
        .map(|adapter| DeviceReport {
            access: adapter.try_node(),
            hw_counters: sysfs.hw_counters(&adapter),
            adapter,
            attributes: None,
            tests: Vec::new(),
            incidents: Vec::new(),
        })
        .collect();

    let workers = Supervisor::new(timeout);
    let libraries = survey_libraries(&workers, &devices)?;
    let listed = libraries.surveys.as_ref().map_or(&[][..], |surveys| &surveys.linked.devices);
    for device in devices.iter_mut().filter(|device| device.access.is_usable()) {
        if listed.contains(&device.adapter.name) {
            examine_device(&workers, device, timeout, passive)?;
        }
    }
    let is_selection = !only.is_empty();
    Ok(Host { libraries, memlock: Memlock::read(), devices, is_selection, idle_functions, sysfs: sysfs.0 })
}

fn survey_libraries(workers: &Supervisor, devices: &[DeviceReport]) -> Result<Libraries> {
    let survey = |style| -> Result<_> {
        let devices = devices.iter().map(|device| device.adapter.name.clone()).collect();
        Ok(workers.run(&Job::Survey { style, devices })?.map(|(survey, log)| Survey { log, ..survey }))
    };
    let failed = |libibverbs, incident| Libraries { libibverbs, providers: Vec::new(), surveys: Err(incident) };
    Ok(match survey(Style::Plugin)? {
        Err(incident) => failed(None, incident),
        Ok(plugin) => match survey(Style::Linked)? {
            Err(incident) => failed(plugin.libibverbs, incident),
            Ok(linked) => Surveys { linked, plugin }.into(),
        },
    })
}

fn examine_device(workers: &Supervisor, report: &mut DeviceReport, timeout: Duration, passive: bool) -> Result<()> {
    let device = &report.adapter.name;
    // With many devices that time out, the report is minutes away.
    if io::stderr().is_terminal() {
        eprintln!("Examining {device}...");
    }
    let description = match workers.run(&Job::Describe { device: device.clone() })? {
        Ok((description, _)) => report.attributes.insert(description),
        Err(incident) => {
            report.incidents.push(incident);
            return Ok(());
        }
    };
    let mut reason_to_stop = passive.then_some("--passive creates no QP");
    for test in Test::ALL {
        let (result, detail) = match test.obstacle(description).or(reason_to_stop) {
            Some(reason) => (Verdict::Skipped, reason.to_owned()),
            None => match run_test(workers, device, test, timeout)? {
                Ok((checked, _)) => (Verdict::Passed, checked),
                Err(incident) => {
                    reason_to_stop = why_later_tests_would_fail(test, &incident.failure);
                    let detail = incident.failure.to_string();
                    report.incidents.push(incident);
                    (Verdict::Failed, detail)
                }
            },
        };
        report.tests.push(TestReport { name: test, result, detail });
    }
    Ok(())
}

fn run_test(workers: &Supervisor, device: &str, test: Test, timeout: Duration) -> Result<Outcome<String>> {
    let attempt = |timeout| workers.run(&Job::Test { device: device.to_owned(), test, timeout });
    for _ in 0..if test == Test::SendUd { DATAGRAM_RETRIES } else { 0 } {
        match attempt(timeout.min(BRIEF_TIMEOUT))? {
            Err(Incident { failure: Failure::NoCompletion { .. }, .. }) => {}
            outcome => return Ok(outcome),
        }
    }
    attempt(timeout)
}

fn why_later_tests_would_fail(test: Test, failure: &Failure) -> Option<&'static str> {
    match failure {
        _ if failure.is_device_gone() => Some("the device is gone"),
        Failure::Hang { .. } => Some("an earlier test hung"),
        // The later tests all use SRD, and would each wait as long.
        Failure::NoCompletion { .. } if test == Test::SendSrd => Some("SRD does not work"),
        _ => None,
    }
}
