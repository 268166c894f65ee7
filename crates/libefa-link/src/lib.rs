// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! Links a library as rdma-core links its EFA provider, for the build scripts of ours and of `libefa-run`'s stand-in.

use std::error::Error;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// A build script's result.
pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Gives the package's library the SONAME `libefa.so.1`, and the versioned exports of the script `map`. It will depend
/// on each SONAME in `needed`, which need not be installed.
pub fn as_libefa(map: &str, needed: &[&str]) -> Result<()> {
    println!("cargo::rerun-if-changed={map}");

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let map = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join(map);
    let rustflags = env::var("CARGO_ENCODED_RUSTFLAGS")?;
    let configured = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".into());
    let driver = linker_in(&rustflags).unwrap_or(&configured);

    let needed = needed.iter().map(|soname| write_empty_library(driver, &out, soname)).collect::<Result<Vec<_>>>()?;
    write_linker_wrapper(driver, &out, &map, &needed)?;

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
    if !rustflags.contains("sanitizer") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,defs");
    }
    Ok(())
}

/// The last `-C linker=` in `rustflags`. rustc prefers it to Cargo's setting, which is all that `RUSTC_LINKER` shows.
fn linker_in(rustflags: &str) -> Option<&str> {
    let spellings = ["-Clinker=", "--codegen=linker=", "linker="];
    rustflags.rsplit('\x1f').find_map(|word| spellings.iter().find_map(|spelling| word.strip_prefix(spelling)))
}

/// rustc passes a version script of its own. With a second one GNU ld refuses to link, and lld silently leaves
/// the exports unversioned. So the compiler driver is given an `ld.bfd` that swaps rustc's script for ours.
/// Cargo links the unit tests with the same arguments, and they are left alone.
fn write_linker_wrapper(driver: &str, out: &Path, map: &Path, needed: &[PathBuf]) -> Result<()> {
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
exec {linker} "$@" --version-script={map} --no-as-needed {needed}
"#,
        linker = shell_quoted(&linker),
        map = shell_quoted(map),
        needed = needed.iter().map(|library| shell_quoted(library)).collect::<Vec<_>>().join(" "),
    );
    let wrapper = out.join("ld.bfd");
    fs::write(&wrapper, script)?;
    Ok(fs::set_permissions(wrapper, fs::Permissions::from_mode(0o755))?)
}

/// The provider looks up each import as it loads, so the link only has to record the dependency.
fn write_empty_library(driver: &str, out: &Path, soname: &str) -> Result<PathBuf> {
    let library = out.join(format!("empty-{soname}"));
    run(Command::new(driver)
        .args(["-shared", "-nostdlib", &format!("-Wl,-soname,{soname}")])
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

#[cfg(test)]
mod tests {
    use super::linker_in;

    #[test]
    fn a_linker_in_the_flags_is_found_however_it_is_spelt() {
        for flags in ["-Clinker=gcc", "-C\x1flinker=gcc", "--codegen=linker=gcc", "-Clinker=cc\x1f-Clinker=gcc\x1f-g"] {
            assert_eq!(linker_in(flags), Some("gcc"), "{flags:?}");
        }
        assert_eq!(linker_in("-Clinker-flavor=gcc\x1f-Clink-arg=-Wl,--dynamic-linker=ld.so"), None);
    }
}
