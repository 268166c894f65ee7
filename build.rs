// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Links the library as rdma-core links its own: SONAME, versioned symbols, and libibverbs as a dependency.

use std::error::Error;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed=libefa.map");

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let map = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("libefa.map");
    let driver = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());

    let libibverbs = write_libibverbs_stand_in(&driver, &out)?;
    write_linker_wrapper(&driver, &out, &map, &libibverbs)?;

    for argument in [
        &format!("-B{}", out.display()),
        "-fuse-ld=bfd",
        "-Wl,-soname,libefa.so.1",
        // libibverbs has no way to unregister a provider, so unloading would leave it with dangling pointers.
        "-Wl,-z,nodelete",
    ] {
        println!("cargo::rustc-link-arg-cdylib={argument}");
    }
    // A sanitizer's runtime lives in the program, so its symbols are undefined here.
    if !env::var("CARGO_ENCODED_RUSTFLAGS")?.contains("sanitizer") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,defs");
    }
    Ok(())
}

/// rustc passes a version script of its own. With a second one GNU ld refuses to link, and lld silently leaves
/// the exports unversioned. So the compiler driver is given an `ld.bfd` that swaps rustc's script for ours.
/// Cargo links the unit tests with the same arguments, and they are left alone.
fn write_linker_wrapper(driver: &str, out: &Path, map: &Path, libibverbs: &Path) -> Result<()> {
    let linker = find_program(run(Command::new(driver).arg("-print-prog-name=ld.bfd"))?.trim())?;
    let script = format!(
        r#"#!/bin/sh
case " $* " in
*" -shared "*) ;;
*) exec {linker} "$@" ;;
esac
for argument; do
    shift
    case $argument in
    --version-script=*) ;;
    *) set -- "$@" "$argument" ;;
    esac
done
exec {linker} "$@" --version-script={map} --no-as-needed {libibverbs}
"#,
        linker = shell_quoted(&linker),
        map = shell_quoted(map),
        libibverbs = shell_quoted(libibverbs),
    );
    let wrapper = out.join("ld.bfd");
    fs::write(&wrapper, script)?;
    Ok(fs::set_permissions(wrapper, fs::Permissions::from_mode(0o755))?)
}

/// An empty library with libibverbs' SONAME. Every import is resolved at load time, so the link only has to
/// record the dependency, and libibverbs need not be installed.
fn write_libibverbs_stand_in(driver: &str, out: &Path) -> Result<PathBuf> {
    let library = out.join("libibverbs-stand-in.so");
    run(Command::new(driver)
        .args(["-shared", "-nostdlib", "-Wl,-soname,libibverbs.so.1"])
        .args(["-x", "assembler", "/dev/null", "-Wa,--noexecstack", "-o"])
        .arg(&library))?;
    Ok(library)
}

fn find_program(name: &str) -> Result<PathBuf> {
    // Joining an absolute name yields that name.
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .ok_or_else(|| format!("{name} not found: install GNU binutils").into())
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

fn shell_quoted(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
}
