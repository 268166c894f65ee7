// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Runs a few cases of each section, so that the programs' own checks see both providers.

use crate::bench::{Bench, ON_REQUEST, SECTIONS};
use anyhow::Result;
use testbed::or_skip;

/// A section, a filter that picks a case or two of it, and how a row of its table then starts.
const SAMPLES: &[(&str, &str, &str)] = &[
    ("time", "wr_inline80/1/td/id64", "| wr_inline80/1/td/id64 "),
    ("instructions", "post_recv/16/td/id16", "| post_recv/16 "),
    ("listing", "wr_read_list/1/td/id64", "  1.000  "),
    ("cold", "poll_cq_lone/td/id64", "| poll_cq_lone/td/id64 "),
    ("sub-cqs", "poll_cq_send/16/td/id16", "| poll_cq_send/16/td/id16 "),
    ("threads", "wr_send/16/locked/id16", "| wr_send/16/locked/id16 "),
    ("scaling", "poll_cq_recv/16/locked/id16", "| poll_cq_recv/16/locked/id16 "),
    ("libfabric", "efa-direct", "| efa-direct "),
];

#[test]
fn each_section_measures_the_case_asked_for() -> Result<()> {
    for &(name, filter, row) in SAMPLES {
        let section = SECTIONS.iter().chain(ON_REQUEST).find(|section| section.name == name).unwrap();
        let report = Bench::new(true, &[filter.to_owned()]).and_then(|bench| (section.measure)(&bench));
        if let Some(report) = or_skip(name, report)? {
            let text = report.text;
            assert!(text.lines().any(|line| line.starts_with(row)), "{name}:\n{text}");
            assert!(!text.contains("NaN") && !text.contains("inf"), "{name}:\n{text}");
        }
    }
    Ok(())
}
