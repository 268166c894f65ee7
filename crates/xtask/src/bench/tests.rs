// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Runs a case or two of each section, so that the programs' own checks see both providers.

use anyhow::Result;
use testbed::{Provider, or_skip};

use crate::bench::{Bench, ON_REQUEST, SECTIONS};

/// A section, and a filter that picks a case or two of it.
const SAMPLES: &[(&str, &str)] = &[
    ("time", "wr_inline80/1/td/id64"),
    ("time", "message_cq/locked/id16"),
    ("time", "message_ex/td/id64"),
    ("efa-rs", "poll_ex_mixed/16/td/id64"),
    ("efa-rs", "wr_write_imm_list/16/locked/id16"),
    ("cold", "poll_cq_lone/td/id16"),
    ("first", "64/poll_ex_recv/1/td/id16"),
    ("evicted", "post_recv/1/locked/id16"),
    ("shared-cq", "2-qps/poll_cq_send/16/td/id16"),
    ("threads", "wr_send/16/locked/id16"),
    ("libfabric", "efa-direct/window-01"),
    ("libfabric-instructions", "efa-direct/window-01"),
];

fn text_of(section: &str, bench: &Bench) -> Result<Option<String>> {
    let found = SECTIONS.iter().chain(ON_REQUEST).find(|known| known.name == section).unwrap();
    Ok(or_skip(section, (found.measure)(bench))?.map(|report| report.text))
}

/// The number that starts each cell after the first, in the row of `text` that names `case`.
fn figures(text: &str, case: &str) -> Vec<f64> {
    let row = text.lines().find(|row| row.contains(case)).unwrap_or_else(|| panic!("no {case} in:\n{text}"));
    let figure = |cell: &str| cell.split('×').next()?.trim().parse().ok();
    row.split_terminator('|').skip(2).map(|cell| figure(cell).unwrap_or_else(|| panic!("no figure in {row}"))).collect()
}

fn quick(filter: &str) -> Result<Bench> {
    Bench::new(true, &[filter.to_owned()])
}

#[test]
fn each_section_gives_a_figure_for_each_contender() -> Result<()> {
    for &(section, case) in SAMPLES {
        if let Some(text) = text_of(section, &quick(case)?)? {
            let figures = figures(&text, case);
            assert!(figures.len() >= 3 && figures.iter().all(|figure| figure.is_normal()), "{section}:\n{text}");
        }
    }
    Ok(())
}

#[test]
fn the_other_build_is_the_file_that_was_named() -> Result<()> {
    let case = "post_recv/16/td/id16";
    let mut bench = quick(case)?;
    bench.other_library = Some(Provider::Stock.path(&bench.rdma)?);
    if let Some(text) = text_of("instructions", &bench)? {
        assert!(matches!(figures(&text, case)[..], [stock, ours, other] if other == stock && other != ours), "{text}");
    }
    Ok(())
}

#[test]
fn two_instances_start() -> Result<()> {
    if let Some(text) = text_of("start-up", &quick("start-up")?)? {
        assert!(figures(&text, "p5.48xlarge")[0].is_normal(), "{text}");
    }
    Ok(())
}

#[test]
fn the_doctor_s_reports_fit_a_screen() -> Result<()> {
    if let Some(text) = text_of("doctor", &quick("doctor")?)? {
        assert!(matches!(figures(&text, "job, a hung NIC")[..], [_, lines] if lines <= 24.0), "{text}");
    }
    Ok(())
}

#[test]
fn a_listing_counts_each_instruction() -> Result<()> {
    if let Some(text) = text_of("listing", &quick("wr_read_list/1/td/id64")?)? {
        assert!(text.lines().any(|line| line.starts_with("  1.000  ")), "{text}");
    }
    Ok(())
}
