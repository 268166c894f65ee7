// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The explanations of completion statuses.

use std::fmt::{self, Display, Formatter};

use crate::judge::status::{Glossary, Status};

impl Display for Glossary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for Status { status, name, cause, fix } in &self.statuses {
            writeln!(f, "{status} {name}\n  Cause: {cause}.\n  Fix: {fix}")?;
        }
        Ok(())
    }
}
