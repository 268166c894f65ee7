// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The exit statuses that `efa-sim` keeps for itself. Like `env` and `timeout`, it uses those that
//! commands seldom do.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use crate::output::say;
use crate::signals;

/// The exit statuses, for the end of `--help`.
pub const STATUS_HELP: &str = "\
The exit status is the command's, or 123 if it broke a rule of the device, 125 if efa-sim
itself failed, 126 or 127 if the command could not be started.";

/// Software broke a rule of the device, or loaded the wrong provider.
pub const RULE_BROKEN: u8 = 123;
/// An option was bad, or `efa-sim` failed otherwise.
pub const OWN_FAILURE: u8 = 125;

/// How a run has ended.
pub enum Ending {
    /// The command ended like this, and broke no rule.
    Command(ExitStatus),
    /// A rule was broken.
    RuleBroken,
    /// The command was found, but could not be executed.
    CannotExecute,
    /// The command was not found.
    NotFound,
}

impl Ending {
    /// The status to exit with. If a signal ended the command, the same signal ends this process here.
    pub fn exit(self) -> ExitCode {
        match self {
            Self::Command(status) => match status.signal() {
                Some(signal) => signals::die_of(signal),
                None => status.code().map_or(ExitCode::FAILURE, |code| (code as u8).into()),
            },
            Self::RuleBroken => rule_broken(),
            Self::CannotExecute => 126.into(),
            Self::NotFound => 127.into(),
        }
    }
}

/// Says that the run has failed for its violations, and gives the status for that.
pub fn rule_broken() -> ExitCode {
    say(format_args!("the run failed, because of the violations above"));
    RULE_BROKEN.into()
}
