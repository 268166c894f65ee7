//! The examination, from the libraries to the self-tests, and the report that it fills.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, bail};
use serde::Serialize;

use crate::device::Description;
use crate::finding::{Finding, Id, Severity};
use crate::host::{Adapter, Sysfs};
use crate::libraries::{self, Libibverbs, Provider, Style, Survey};
use crate::memlock::Memlock;
use crate::selftest::Test;
use crate::worker::{Job, Supervisor};

#[derive(Serialize)]
pub struct Report {
    version: u32,
    /// No finding is a problem.
    pub healthy: bool,
    pub libibverbs: Option<Libibverbs>,
    pub providers: Vec<Provider>,
    pub memlock: Memlock,
    pub devices: Vec<DeviceReport>,
    pub findings: Vec<Finding>,
}

#[derive(Serialize)]
pub struct DeviceReport {
    #[serde(flatten)]
    pub adapter: Adapter,
    pub accessible: bool,
    /// `None` if the device could not be queried; there are then no tests either.
    pub attributes: Option<Description>,
    pub tests: Vec<TestReport>,
}

#[derive(Serialize)]
pub struct TestReport {
    pub name: Test,
    pub result: Verdict,
    /// What was checked, what went wrong, or why the test was skipped.
    pub detail: String,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
}

/// Examines the devices named in `only`, or all if it is empty.
pub fn run(only: &[String], patience: Duration) -> Result<Report> {
    let sysfs = Sysfs::locate();
    let mut adapters = sysfs.adapters();
    let absentees = sysfs.absentees(&adapters);
    let names: Vec<_> = adapters.iter().map(|adapter| adapter.name.as_str()).collect();
    if let Some(unknown) = only.iter().find(|name| !names.contains(&name.as_str())) {
        let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        bail!("no EFA device is named {unknown} (found: {known})");
    }
    adapters.retain(|adapter| only.is_empty() || only.contains(&adapter.name));

    let mut examiner = Examiner { workers: Supervisor::new(patience), patience, findings: Vec::new() };
    let libraries = examiner.libraries()?;
    let memlock = Memlock::read();
    examiner.findings.extend(memlock.finding());
    if only.is_empty() {
        examiner.findings.extend(absentees);
    }
    let devices = adapters.into_iter().map(|adapter| examiner.device(adapter, &libraries));
    let devices = devices.collect::<Result<_>>()?;

    let findings = examiner.findings;
    Ok(Report {
        version: crate::JSON_VERSION,
        healthy: findings.iter().all(|finding| finding.severity != Severity::Problem),
        libibverbs: libraries.libibverbs,
        providers: libraries.providers,
        memlock,
        devices,
        findings,
    })
}

#[derive(Default)]
struct Libraries {
    libibverbs: Option<Libibverbs>,
    providers: Vec<Provider>,
    /// The devices that libibverbs lists, and what was said as it made the list.
    listed: Vec<String>,
    log: Vec<String>,
}

struct Examiner {
    workers: Supervisor,
    patience: Duration,
    findings: Vec<Finding>,
}

impl Examiner {
    /// Several tests often fail for one reason, which is given once.
    fn note(&mut self, finding: Finding) {
        let is_same = |known: &Finding| (&known.device, &known.summary) == (&finding.device, &finding.summary);
        if !self.findings.iter().any(is_same) {
            self.findings.push(finding);
        }
    }

    fn survey(&mut self, style: Style) -> Result<Option<(Survey, Vec<String>)>> {
        let outcome = self.workers.run(&Job::Survey(style))?;
        Ok(outcome.map_err(|finding| self.note(finding)).ok())
    }

    fn libraries(&mut self) -> Result<Libraries> {
        let Some((plugin, plugin_log)) = self.survey(Style::Plugin)? else {
            return Ok(Libraries::default());
        };
        let Some((linked, log)) = self.survey(Style::Linked)? else {
            return Ok(Libraries { libibverbs: plugin.libibverbs, ..Libraries::default() });
        };
        self.findings.extend(libraries::diagnose(&linked, &plugin, &plugin_log));
        Ok(Libraries {
            providers: libraries::providers(&linked, &plugin),
            libibverbs: linked.libibverbs,
            listed: linked.devices,
            log,
        })
    }

    fn device(&mut self, adapter: Adapter, libraries: &Libraries) -> Result<DeviceReport> {
        let name = adapter.name.clone();
        // With many devices that time out, the report is minutes away.
        if io::stderr().is_terminal() {
            eprintln!("Examining {name}...");
        }
        let accessible = adapter.check_node().map_err(|finding| self.note(finding.on(&name))).is_ok();
        let mut report = DeviceReport { adapter, accessible, attributes: None, tests: Vec::new() };
        // Without a provider, an earlier finding says why.
        if !accessible || libraries.providers.is_empty() {
            return Ok(report);
        }
        if !libraries.listed.contains(&name) {
            self.note(unclaimed().on(&name).with_log(&libraries.log));
            return Ok(report);
        }
        match self.workers.run(&Job::Describe { device: name.clone() })? {
            Ok((description, _)) => {
                report.tests = self.self_tests(&name, &description)?;
                report.attributes = Some(description);
            }
            Err(finding) => self.note(finding.on(&name)),
        }
        Ok(report)
    }

    fn self_tests(&mut self, device: &str, description: &Description) -> Result<Vec<TestReport>> {
        let mut reports = Vec::new();
        let mut hopeless = None;
        for test in Test::ALL {
            let job = Job::Test { device: device.to_owned(), test, patience: self.patience };
            let (result, detail) = match test.obstacle(description).or(hopeless) {
                Some(reason) => (Verdict::Skipped, reason.to_owned()),
                None => match self.workers.run(&job)? {
                    Ok((checked, _)) => (Verdict::Passed, checked),
                    Err(finding) => {
                        hopeless = match finding.id {
                            Id::DeviceGone => Some("the device is gone"),
                            Id::Hang => Some("an earlier test hung"),
                            // The later tests all use SRD, and would each wait as long.
                            Id::CompletionMissing if test == Test::SendSrd => Some("SRD does not work"),
                            _ => None,
                        };
                        let summary = finding.summary.clone();
                        self.note(finding.on(device));
                        (Verdict::Failed, summary)
                    }
                },
            };
            reports.push(TestReport { name: test, result, detail });
        }
        Ok(reports)
    }
}

fn unclaimed() -> Finding {
    Finding::new(
        Id::DeviceUnclaimed,
        "the kernel has the device and a provider is loaded, but libibverbs does not list it",
        "The provider is older than the part, or does not support this libibverbs: update it. In a \
         container, also check that `rdma link` shows the device.",
    )
}
