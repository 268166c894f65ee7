// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Findings, and the report that carries them.

use std::collections::HashSet;

use serde::Serialize;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    /// EFA does not work, or not for every program.
    Problem,
    /// EFA works, but something is worth knowing. A warning leaves the exit status alone.
    Warning,
}

/// The kinds of finding. Scripts match their names, which efa-doctor(1) lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Id {
    LibibverbsMissing,
    LibibverbsBroken,
    ProviderMissing,
    ProviderMismatch,
    ProviderBroken,
    ProviderNotConfigured,
    ProviderStoodAside,
    SecondProvider,
    NoDevice,
    DriverNotBound,
    UverbsMissing,
    NodeMissing,
    NodeDenied,
    NodeWrong,
    NodesWithheld,
    DeviceUnclaimed,
    DeviceGone,
    MemlockLow,
    MemlockLimited,
    PacketsDropped,
    PeerTimeouts,
    CallFailed,
    CompletionFailed,
    CompletionMissing,
    CompletionWrong,
    DataCorrupt,
    EventMissing,
    CounterWrong,
    Crash,
    Hang,
    ForkUnsafe,
    DeviceCount,
    ProviderUnexpected,
    /// The evidence does not show whether all is well. It is a warning that makes `healthy` unknown.
    CannotTell,
    // Those of `efa-doctor peer`.
    NicUnusable,
    SameHost,
    PeerUnreachable,
    OtherZone,
    InstanceMismatch,
    FeatureMismatch,
    SlowNic,
    OutOfTime,
    AgentLost,
    // Those of `efa-doctor compare`.
    ProviderWorse,
    ProviderSlower,
    StockFailed,
    // Those of `efa-doctor inspect`.
    LibraryConflict,
    ProcessStopped,
    CqNotPolled,
    SendsStuck,
    NoReceives,
    PeerNoReceives,
    PeerSilent,
    QpInError,
    FirmwareSilent,
    CqOverrun,
    SessionOpen,
    // Those of `efa-doctor job`.
    RankGone,
}

/// One thing that is wrong, with its fix.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub id: Id,
    pub severity: Severity,
    /// A host's name, or `local` or `remote` in a test of two hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    pub summary: String,
    pub fix: String,
    /// What libibverbs and the provider printed or logged meanwhile.
    pub log: Vec<String>,
}

impl Finding {
    /// A finding that makes the report unhealthy.
    pub fn problem(id: Id, summary: impl Into<String>, fix: impl Into<String>) -> Self {
        let (summary, fix) = (summary.into(), fix.into());
        Self {
            id,
            severity: Severity::Problem,
            host: None,
            device: None,
            pid: None,
            rank: None,
            summary,
            fix,
            log: Vec::new(),
        }
    }

    /// A finding that leaves the report healthy.
    pub fn warning(id: Id, summary: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { severity: Severity::Warning, ..Self::problem(id, summary, fix) }
    }

    /// A problem if the evidence `is_conclusive`, and otherwise a warning.
    pub fn problem_if(is_conclusive: bool, id: Id, summary: impl Into<String>, fix: impl Into<String>) -> Self {
        if is_conclusive { Self::problem(id, summary, fix) } else { Self::warning(id, summary, fix) }
    }

    /// Whether it makes the report unhealthy.
    pub fn is_problem(&self) -> bool {
        self.severity == Severity::Problem
    }

    /// Names the device that the finding is about.
    pub fn on(self, device: &str) -> Self {
        Self { device: Some(device.to_owned()), ..self }
    }

    /// Names the host that the finding is about.
    pub fn at(self, host: &str) -> Self {
        Self { host: Some(host.to_owned()), ..self }
    }

    /// Adds what the libraries said.
    pub fn with_log(self, log: &[String]) -> Self {
        Self { log: log.to_vec(), ..self }
    }
}

/// The facts that a command gathered, and the judgement on them.
#[derive(Serialize)]
pub struct Report<Facts> {
    /// False if a finding is a problem, and otherwise unknown if one is [`Id::CannotTell`].
    pub healthy: Option<bool>,
    #[serde(flatten)]
    pub facts: Facts,
    pub findings: Vec<Finding>,
}

impl<Facts> Report<Facts> {
    /// Several checks often fail for one reason, so findings that say the same are given once.
    pub fn new(facts: Facts, all_findings: Vec<Finding>) -> Self {
        let mut said = HashSet::new();
        let mut findings = all_findings;
        findings.retain(|finding| said.insert((finding.host.clone(), finding.device.clone(), finding.summary.clone())));
        Self { healthy: health(&findings), facts, findings }
    }
}

/// The [`Report::healthy`] that these findings give.
pub fn health(findings: &[Finding]) -> Option<bool> {
    match findings.iter().any(Finding::is_problem) {
        true => Some(false),
        false => findings.iter().all(|finding| finding.id != Id::CannotTell).then_some(true),
    }
}
