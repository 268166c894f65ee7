// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Profiles and fault specifications: what is printed, and what is refused.

use anyhow::Result;
use testbed::CommandExt;

use crate::support::efa_sim;

const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sim/fixtures/version-1.toml");

/// The exit status and all the output of printing a profile with these bytes.
fn print(bytes: impl AsRef<[u8]>) -> Result<(Option<i32>, String)> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    let output = efa_sim(&["profiles"])?.arg(file.path()).output()?;
    Ok((output.status.code(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

#[test]
fn built_in_profiles_are_listed_and_print_as_profiles() -> Result<()> {
    let list = efa_sim(&["profiles"])?.stdout_text()?;
    let names: Vec<_> =
        list.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(names, ["efa0", "efa1", "full"]);
    assert!(list.contains("full  Synthetic"));
    for name in names {
        let text = efa_sim(&["profiles", name])?.stdout_text()?;
        assert_eq!(print(&text)?, (Some(0), text));
    }
    Ok(())
}

/// The fixture gives every key of version 1 a value other than its default. It must never change.
#[test]
fn a_version_1_profile_opens_whole() -> Result<()> {
    let printed = efa_sim(&["profiles", VERSION_1])?.stdout_text()?;
    for line in std::fs::read_to_string(VERSION_1)?.lines() {
        assert!(printed.lines().any(|kept| kept == line), "`{line}` was lost");
    }
    Ok(())
}

#[test]
fn a_file_overrides_its_base_however_it_was_saved() -> Result<()> {
    let plain = "version = 1\nbase = \"efa0\"\nmax_qp = 7\n";
    let (status, text) = print(plain)?;
    assert_eq!(status, Some(0));
    assert!(text.contains("\nmax_qp = 7\n") && text.contains("\npart_id = 0xefa0\n"));
    assert_eq!(print(format!("\u{feff}{}", plain.replace('\n', "\r\n")))?, (status, text));
    Ok(())
}

#[test]
fn mistakes_are_refused_with_their_line() -> Result<()> {
    for (text, expected) in [
        ("max_qp = 1", "line 1: a profile must start with `version = 1`"),
        ("\nversion = 2\nnew_key = 1", "line 2: this efa-sim reads profile version 1, not 2"),
        ("version = 1\n\nmax_qps = 1", "line 3: unknown key `max_qps`"),
        ("version = 1\nbase = \"efa9\"", "line 2: base must be"),
        ("version = 1\nmax_qp = 0", "line 2: max_qp must be from 1 to 65536"),
        ("version = 1\nmax_qp = -1", "line 2: invalid value"),
        ("version = 1\ncounters = 1", "line 2: invalid type"),
        ("version = 1\n#\nmax_sq_depth = 100", "line 3: max_sq_depth must be a power of two"),
        ("version = 1\n#\nmax_sq_depth = 8", "line 3: min_sq_wr must not exceed max_sq_depth"),
    ] {
        let (status, message) = print(text)?;
        assert!(status == Some(125) && message.contains(expected), "{text:?} gave {message}");
    }
    Ok(())
}

#[test]
fn bad_options_are_refused() -> Result<()> {
    for (option, expected) in [
        ("--fault=flood", "the kinds of fault are"),
        ("--fault=status", "`code` is missing"),
        ("--fault=status:code=0", "`code` must be from 1 to 255"),
        ("--fault=ud-loss:share=2", "`share` must be from 0 to 1"),
        ("--fault=ud-loss:nth=1,share=1", "not both"),
        ("--fault=delay:time=5", "`time` must be a time"),
        ("--fault=command:name=make-qp", "create-qp"),
        ("--fault=counter-lag:time=1s,nth=2", "has no setting `nth`"),
        ("--fault=firmware-hang:command=1,device=1", "there is no device 1"),
        ("--devices=0", "--devices"),
        ("--profile=efa9", "neither a file nor one of efa0, efa1, full"),
        ("--provider=Cargo.toml", "not a shared library"),
    ] {
        let output = efa_sim(&["run", option, "--", "true"])?.output()?;
        let message = String::from_utf8(output.stderr)?;
        assert!(output.status.code() == Some(125) && message.contains(expected), "{option} gave {message}");
    }
    Ok(())
}
