// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! The manual pages are complete, render cleanly, and hold code that compiles.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::names::{Names, our_include_dir, tokens};
use anyhow::{Context, Result};
use dist::entries;
use testbed::{CProgram, CommandExt, Provider, RdmaCore, Sim, artefacts, debian, describe, or_skip, root};

fn pages(sections: &[&str]) -> Result<Vec<PathBuf>> {
    let mut pages = entries(&root().join("man"))?;
    pages.retain(|page| sections.iter().any(|&s| page.extension() == Some(s.as_ref())));
    Ok(pages)
}

fn page(name: &str) -> Result<String> {
    read(&root().join("man").join(name))
}

/// A page's source, with the escapes for plain characters undone.
fn read(page: &Path) -> Result<String> {
    let text = fs::read_to_string(page).with_context(|| format!("no {}", page.display()))?;
    let escapes = [
        (r"\-", "-"),
        (r"\(aq", "'"),
        (r"\&", ""),
        (r"\%", ""),
        (r"\fB", ""),
        (r"\fI", ""),
        (r"\fP", ""),
        (r"\fR", ""),
        (r"\e", r"\"),
    ];
    Ok((escapes.iter()).fold(text, |text, (escape, plain)| text.replace(escape, plain)))
}

fn section<'a>(page: &'a str, heading: &str) -> Option<&'a str> {
    let (_, rest) = page.split_once(&format!("\n.SH {heading}\n"))?;
    rest.split(".SH ").next()
}

/// The C code among the `.EX` blocks of a section.
fn code<'a>(page: &'a str, heading: &str) -> Option<&'a str> {
    let mut blocks = section(page, heading)?.split(".EX\n").skip(1);
    let block = blocks.find(|block| block.starts_with("#include"))?;
    block.split(".EE\n").next()
}

#[test]
fn they_render_without_warnings() -> Result<()> {
    let tools = debian::ensure_program("mandoc", "mandoc").and_then(|()| debian::ensure_program("groff", "groff-base"));
    if or_skip("rendering the manual pages", tools)?.is_none() {
        return Ok(());
    }
    for page in pages(&["1", "3", "7"])? {
        let renderers: [(_, &[_]); 2] =
            [("mandoc", &["-Tlint", "-Wwarning"]), ("groff", &["-mandoc", "-Tutf8", "-ww", "-z"])];
        for (program, flags) in renderers {
            let output = Command::new(program).args(flags).arg(&page).output()?;
            let silent = output.stdout.is_empty() && output.stderr.is_empty();
            assert!(output.status.success() && silent, "{}", describe(&output));
        }
    }
    Ok(())
}

#[test]
fn they_cover_the_header() -> Result<()> {
    let names = Names::read(&our_include_dir())?;
    assert_eq!(pages(&["3"])?.len(), names.functions.len());
    let overview = page("efadv.7")?;
    let mut text = String::new();
    for function in &names.functions {
        let page = page(&format!("{function}.3"))?;
        assert!(section(&page, "ERRORS").is_some(), "{function}: no ERRORS");
        for heading in ["SYNOPSIS", "EXAMPLES"] {
            let code = code(&page, heading).unwrap_or_default();
            assert!(code.contains(&format!("{function}(")), "{function}: {heading}");
        }
        assert!(overview.contains(function), "efadv(7) omits {function}");
        text += &page;
    }
    let words: BTreeSet<_> = tokens(&text).into_iter().collect();
    let members = names.members.iter().map(|(_, path)| path);
    for name in names.constants.iter().chain(members) {
        // The members of the two tables of functions go by the names of their inline helpers.
        let documented = words.contains(&**name) || words.contains(&*format!("efadv_{name}"));
        assert!(documented, "no page mentions {name}");
    }
    Ok(())
}

#[test]
fn the_tools_pages_have_every_option() -> Result<()> {
    let tools: [(_, &[&[_]]); 3] = [
        ("libefa-run", &[&[]]),
        ("efa-sim", &[&[], &["run"], &["serve"], &["ctl", "fault"], &["ssh"], &["pci"], &["profiles"]]),
        ("efa-doctor", &[&[], &["explain"], &["inspect"], &["job"], &["peer"], &["compare"]]),
    ];
    for (tool, subcommands) in tools {
        let page = page(&format!("{tool}.1"))?;
        for &subcommand in subcommands {
            let help = Command::new(artefacts::target_dir().join("release").join(tool))
                .args(subcommand)
                .arg("--help")
                .stdout_text()?;
            let words = help.split(|c: char| !c.is_alphanumeric() && c != '-');
            for option in words.filter(|word| word.starts_with("--")) {
                assert!(page.contains(option), "{tool}(1) omits {option}");
            }
        }
    }
    Ok(())
}

/// A synopsis that disagrees with the header is a conflicting declaration.
#[test]
fn synopses_and_examples_compile() -> Result<()> {
    let Some(rdma) = or_skip("compiling the examples", RdmaCore::latest())? else {
        return Ok(());
    };
    let dir = tempfile::tempdir()?;
    for path in pages(&["3"])? {
        let page = read(&path)?;
        let name = path.strip_prefix(root().join("man"))?.with_extension("c");
        let [synopsis, example] = ["SYNOPSIS", "EXAMPLES"].map(|heading| code(&page, heading).unwrap_or_default());
        fs::write(dir.path().join(&name), format!("{example}{synopsis}"))?;
        Command::new("gcc")
            .current_dir(dir.path())
            .args(["-c", "-O2", "-std=c99", "-Wall", "-Wextra", "-Werror", "-I"])
            .arg(our_include_dir())
            .arg("-isystem")
            .arg(rdma.prefix.join("include"))
            .arg(name)
            .stdout_text()?;
    }
    Ok(())
}

#[test]
fn the_overviews_example_runs() -> Result<()> {
    let Some(rdma) = or_skip("running efadv(7)'s example", RdmaCore::latest_or_system())? else {
        return Ok(());
    };
    let dir = tempfile::tempdir()?;
    let source = dir.path().join("hello.c");
    let page = page("efadv.7")?;
    fs::write(&source, code(&page, "EXAMPLES").context("no example")?)?;
    let program = CProgram::new("hello").our_efadv().source(source);
    let output = Sim::new(&rdma, Provider::Ours).command(program.build(&rdma)?)?.stdout_text()?;
    assert_eq!(output, "received hello\n");
    Ok(())
}
