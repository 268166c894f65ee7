//! Something that is wrong, with its fix.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    /// EFA does not work, or not for every program.
    Problem,
    /// EFA works, but may not under load. It leaves the exit status alone.
    Warning,
}

/// The kinds of finding. Scripts match their names, which `docs/troubleshooting.md` lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Id {
    LibibverbsMissing,
    LibibverbsBroken,
    ProviderMissing,
    ProviderMismatch,
    ProviderBroken,
    ProviderNotConfigured,
    SecondProvider,
    NoDevice,
    DriverNotBound,
    UverbsMissing,
    NodeMissing,
    NodeDenied,
    NodeWrong,
    DeviceUnclaimed,
    DeviceGone,
    MemlockLow,
    MemlockLimited,
    CallFailed,
    CompletionFailed,
    CompletionMissing,
    CompletionWrong,
    DataCorrupt,
    EventMissing,
    CounterWrong,
    Crash,
    Hang,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub id: Id,
    pub severity: Severity,
    pub device: Option<String>,
    pub summary: String,
    pub fix: String,
    /// What libibverbs and the provider printed or logged meanwhile.
    pub log: Vec<String>,
}

/// The fix for a fault that no setting explains.
pub const REPORT_IT: &str = "Run efa-doctor with the other provider (libefa-rs or rdma-core's). If \
    only one fails, report it to that project with the output of `efa-doctor --json`. If both do, \
    look for messages from efa in dmesg.";

impl Finding {
    pub fn new(id: Id, summary: impl Into<String>, fix: impl Into<String>) -> Self {
        let severity = match id {
            Id::MemlockLimited => Severity::Warning,
            _ => Severity::Problem,
        };
        Self { id, severity, device: None, summary: summary.into(), fix: fix.into(), log: Vec::new() }
    }

    pub fn on(self, device: &str) -> Self {
        Self { device: Some(device.to_owned()), ..self }
    }

    pub fn with_log(self, log: &[String]) -> Self {
        Self { log: log.to_vec(), ..self }
    }
}
