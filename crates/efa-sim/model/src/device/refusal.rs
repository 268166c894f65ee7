// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! How an admin command fails.

/// Why the device refused an admin command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// An argument is out of range, or names no object.
    IllegalParameter,
    /// A limit of the profile has been reached.
    OutOfResources,
    /// The profile lacks the feature.
    Unsupported,
    /// Another object depends on this one, or has its place.
    Busy,
    /// The NIC does not work, so the command never completes.
    NoAnswer,
}

/// The outcome of an admin command.
pub type Result<T = ()> = std::result::Result<T, Refusal>;

/// Refuses the command unless `condition` holds.
pub fn require(condition: bool, otherwise: Refusal) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}
