// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The cases of `c/refusals.c`.

use anyhow::Result;
use testbed::{RdmaCore, or_skip};

use super::{Cases, ERRORS};

#[test]
fn the_rarer_refusals_are_explained() -> Result<()> {
    let Some(rdma) = or_skip("the kernel's rarer refusals", RdmaCore::latest())? else { return Ok(()) };
    assert_eq!(Cases::of_files(rdma, &["refusals"])?.run(ERRORS, false)?, 7);
    Ok(())
}
