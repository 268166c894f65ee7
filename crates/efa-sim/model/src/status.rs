// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The status in a completion.

use std::fmt;

/// The status code that the device writes into a completion entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u8);

macro_rules! statuses {
    ($($constant:ident = $code:literal $name:literal,)*) => {
        impl Status {
            $(#[doc = concat!("The status that users know as `", $name, "`.")]
            pub const $constant: Self = Self($code);)*
            const NAMES: &[(Self, &str)] = &[$((Self::$constant, $name),)*];
        }
    };
}

statuses! {
    OK = 0 "ok",
    FLUSHED = 1 "flushed",
    QP_ERROR = 2 "qp-error",
    UNSUPPORTED_OPERATION = 3 "unsupported-op",
    BAD_AH = 4 "bad-ah",
    BAD_LKEY = 5 "bad-lkey",
    TOO_LONG = 6 "too-long",
    BAD_RKEY = 7 "bad-rkey",
    ABORTED = 8 "aborted",
    BAD_DESTINATION = 9 "bad-dest-qp",
    RNR = 10 "rnr",
    RECEIVE_TOO_SHORT = 11 "recv-too-short",
    BAD_RESPONSE = 12 "bad-response",
    UNRESPONSIVE = 13 "unresponsive",
    UNKNOWN_PEER = 14 "unknown-peer",
    UNREACHABLE = 15 "unreachable",
    FEATURE_MISMATCH = 18 "feature-mismatch",
}

impl Status {
    /// Reads a status from its name or its number.
    pub fn parse(text: &str) -> Option<Self> {
        let named = Self::NAMES.iter().find(|(_, name)| *name == text).map(|&(status, _)| status);
        named.or_else(|| text.parse().ok().map(Self))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.iter().find(|(status, _)| status == self) {
            Some((_, name)) => f.write_str(name),
            None => self.0.fmt(f),
        }
    }
}
