// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Why a queue could not be set up.

use core::fmt;

/// The outcome of setting something up.
pub type Result<T> = core::result::Result<T, Error>;

/// Why a ring or a queue could not be set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// An allocation failed.
    OutOfMemory,
    /// The memory that was given cannot hold what it is meant to. The text says what that is.
    BadMemory(&'static str),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfMemory => "out of memory",
            Self::BadMemory(why) => why,
        })
    }
}

impl core::error::Error for Error {}
