// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Why a step of the comparison did not succeed.

use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// The result of a step.
pub type Result<T> = std::result::Result<T, Trouble>;

/// What went wrong at one end.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trouble {
    pub kind: Kind,
    /// It goes into the public report, so it names no host and no file.
    pub summary: String,
    /// What may name them.
    pub log: Vec<String>,
}

/// When both ends have trouble, the one of the later kind is the cause.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    /// The other end has given up, or does not answer.
    Deserted,
    /// A datagram did not arrive, which need not be anybody's fault.
    Loss,
    /// Any other completion did not come.
    Silence,
    /// A verb or a request failed, or its result was wrong.
    Fault,
    /// A worker crashed, hung or did not start.
    Death,
    /// The run cannot go on, through no fault of a provider.
    Halt,
}

impl Trouble {
    /// Trouble with nothing in its log.
    pub fn new(kind: Kind, summary: impl Into<String>) -> Self {
        Self { kind, summary: summary.into(), log: Vec::new() }
    }

    /// Adds a line that must stay out of the public report.
    pub fn with_log(mut self, line: impl Into<String>) -> Self {
        self.log.push(line.into());
        self
    }
}

impl From<Failure> for Trouble {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Libibverbs(why) => Self::new(Kind::Fault, "libibverbs.so.1 does not load").with_log(why),
            Failure::Libefa(why) => Self::new(Kind::Fault, "libefa.so.1 is unusable").with_log(why),
            Failure::NoCompletion { .. } => Self::new(Kind::Silence, failure.to_string()),
            _ => Self::new(Kind::Fault, failure.to_string()),
        }
    }
}

impl From<efa_rs::Error> for Trouble {
    fn from(error: efa_rs::Error) -> Self {
        match error {
            efa_rs::Error::TimedOut(_) => Self::new(Kind::Silence, error.to_string()),
            efa_rs::Error::Libibverbs(_) | efa_rs::Error::Libefa(_) => Failure::from(error).into(),
            _ => Self::new(Kind::Fault, error.to_string()),
        }
    }
}

impl From<efa_rs::Refused> for Trouble {
    fn from(refused: efa_rs::Refused) -> Self {
        refused.error.into()
    }
}
