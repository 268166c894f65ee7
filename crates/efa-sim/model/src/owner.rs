// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Who is named in traces and reports.

use std::fmt;

/// A front end's label for whoever made a queue, such as `pid 812`. The device only repeats it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// What the number counts.
    pub kind: &'static str,
    /// The number, which the statistics give as `pid`.
    pub id: i32,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.id)
    }
}
