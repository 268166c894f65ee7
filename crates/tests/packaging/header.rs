// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Our `efadv.h` can stand in for that of rdma-core.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::names::{Names, our_include_dir};
use anyhow::Result;
use dist::entries;
use testbed::{CommandExt, RdmaCore, artefacts, debian, or_skip, root};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Language {
    C99,
    Cpp,
}

fn prerequisites(what: &str, rdma: fn() -> Result<RdmaCore>) -> Result<Option<RdmaCore>> {
    or_skip(what, debian::ensure_program("g++", "g++").and_then(|()| rdma()))
}

/// A compiler that finds `efadv.h` in `include_dir`, and the rest of rdma-core in `rdma`.
fn compiler(language: Language, include_dir: &Path, rdma: &RdmaCore) -> Command {
    let (program, flags) = match language {
        Language::C99 => ("gcc", ["-xc", "-std=c99"]),
        Language::Cpp => ("g++", ["-xc++", "-std=c++11"]),
    };
    let mut command = Command::new(program);
    command.args(flags).args(["-pedantic", "-Wall", "-Wextra", "-Werror"]);
    search(&mut command, include_dir, rdma);
    command
}

fn search(compiler: &mut Command, include_dir: &Path, rdma: &RdmaCore) {
    compiler.arg("-I").arg(include_dir);
    if rdma.prefix != Path::new("/usr") {
        compiler.arg("-isystem").arg(stock_include_dir(rdma));
    }
}

fn stock_include_dir(rdma: &RdmaCore) -> PathBuf {
    rdma.prefix.join("include")
}

/// A program that prints every size, offset and constant, and in C++ every type.
fn describer(names: &Names) -> Result<String> {
    let mut code = String::from(
        r#"#include <infiniband/efadv.h>
        #include <stddef.h>
        #define SHOW(number) printf("%s = %lld\n", #number, (long long)(number));
        #ifdef __cplusplus
        #include <typeinfo>
        #define TYPE(value) printf("%s is %s\n", #value, typeid(value).name());
        #else
        #define TYPE(value)
        #endif
        int main(void) {
        "#,
    );
    for constant in &names.constants {
        writeln!(code, "SHOW({constant}) SHOW(sizeof({constant}))")?;
    }
    for function in &names.functions {
        writeln!(code, "TYPE({function})")?;
    }
    writeln!(code, "SHOW(sizeof(enum efadv_wr_processing_hint))")?;
    for (tag, path) in &names.members {
        let member = format!("((struct {tag} *)0)->{path}");
        writeln!(
            code,
            "SHOW(sizeof(struct {tag})) SHOW(__alignof__(struct {tag}))
            SHOW(offsetof(struct {tag}, {path})) SHOW(sizeof({member}))"
        )?;
        // A nested struct has a tag in our header only. Its members are compared.
        let is_nested_struct =
            (names.members.iter()).any(|(other, inner)| other == tag && inner.starts_with(&format!("{path}.")));
        if !is_nested_struct {
            writeln!(code, "TYPE({member})")?;
        }
    }
    Ok(code + "return 0; }\n")
}

fn describe(names: &Names, language: Language, include_dir: &Path, rdma: &RdmaCore) -> Result<String> {
    let dir = tempfile::tempdir()?;
    let (source, program) = (dir.path().join("source"), dir.path().join("program"));
    fs::write(&source, describer(names)?)?;
    compiler(language, include_dir, rdma).arg(source).arg("-o").arg(&program).stdout_text()?;
    Command::new(program).stdout_text()
}

fn assert_same_description(names: &Names, rdma: &RdmaCore) -> Result<()> {
    for language in [Language::C99, Language::Cpp] {
        let stock = describe(names, language, &stock_include_dir(rdma), rdma)?;
        let ours = describe(names, language, &our_include_dir(), rdma)?;
        assert_eq!(ours.lines().count(), stock.lines().count());
        for (ours, stock) in ours.lines().zip(stock.lines()) {
            assert_eq!(ours, stock, "as {language:?}");
        }
    }
    Ok(())
}

#[test]
fn every_size_offset_constant_and_prototype_is_stock() -> Result<()> {
    let Some(rdma) = prerequisites("the header comparison", RdmaCore::latest)? else {
        return Ok(());
    };
    let stock = Names::read(&stock_include_dir(&rdma))?;
    // The parser missed nothing: these are the counts in release 65.
    let counts = (stock.functions.len(), stock.constants.len(), stock.members.len());
    assert_eq!(counts, (16, 24, 69));

    let ours = Names::read(&our_include_dir())?;
    assert_eq!(ours.functions, stock.functions);
    assert_eq!(ours.constants, stock.constants);
    assert_same_description(&stock, &rdma)
}

/// Also shows that C++ sees the functions with C linkage.
#[test]
fn it_serves_the_systems_verbs_h_as_well() -> Result<()> {
    let Some(rdma) = prerequisites("the header on the system's verbs.h", RdmaCore::system)? else {
        return Ok(());
    };
    let dir = tempfile::tempdir()?;
    let source = dir.path().join("source");
    let mut code = String::from("#include <infiniband/efadv.h>\nvoid (*functions[])(void) = {\n");
    for function in Names::read(&our_include_dir())?.functions {
        writeln!(code, "(void (*)(void)){function},")?;
    }
    fs::write(&source, code + "};\nint main(void) { return 0; }\n")?;
    for language in [Language::C99, Language::Cpp] {
        compiler(language, &our_include_dir(), &rdma)
            .arg(&source)
            .arg("-xnone")
            .arg(artefacts::provider()?)
            .arg("-o")
            .arg(dir.path().join("program"))
            .stdout_text()?;
    }
    Ok(())
}

#[test]
fn the_conformance_programs_compile_against_either() -> Result<()> {
    let Some(rdma) = prerequisites("the programs on both headers", RdmaCore::latest)? else {
        return Ok(());
    };
    let harness = root().join("crates/testbed/c");
    let mut sources = entries(&root().join("crates/tests/conformance/c"))?;
    sources.extend(entries(&root().join("examples"))?);
    sources.extend(["harness.c", "puppet.c", "rig.c", "rig_io.c"].map(|name| harness.join(name)));
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "c"));

    for include_dir in [stock_include_dir(&rdma), our_include_dir()] {
        let mut gcc = Command::new("gcc");
        search(&mut gcc, &include_dir, &rdma);
        gcc.args(["-fsyntax-only", "-std=gnu11", "-D_GNU_SOURCE"])
            .args(["-Wall", "-Wextra", "-Werror"])
            .arg(format!("-DRDMA_CORE_RELEASE={}", rdma.release))
            .arg("-I")
            .arg(&harness)
            .args(&sources)
            .stdout_text()?;
    }
    Ok(())
}
