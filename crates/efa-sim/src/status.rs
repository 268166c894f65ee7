// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The exit statuses that `efa-sim` keeps for itself. Like `env` and `timeout`, it uses those that
//! commands seldom do.

/// Software broke a rule of the device, or loaded the wrong provider.
pub const RULE_BROKEN: u8 = 123;
/// An option was bad, or `efa-sim` failed otherwise.
pub const OWN_FAILURE: u8 = 125;
/// The command was found, but could not be executed.
pub const CANNOT_EXECUTE: u8 = 126;
/// The command was not found.
pub const NOT_FOUND: u8 = 127;
