// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The private root: a folder in the cache that holds the packages which the host lacks.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use super::archive::{self, Archive};
use super::relocate::{self, library_dir};
use crate::{CommandExt, cache, files_in, progress};

/// Holds an empty file for each package that the root has.
const UNPACKED: &str = "var/unpacked";
/// Holds the scripts that start the programs of [`WRAPPED`].
const WRAPPERS: &str = "wrappers";

/// Programs that look for their own files at fixed paths, each with the shell command that starts it from `$root`.
const WRAPPED: [(&str, &str); 3] = [
    // The C++ compiler shares its headers and start-up files with the host's C compiler.
    ("g++", r#"exec "$root/usr/bin/g++" -B"$(dirname "$(gcc -print-libgcc-file-name)")/" "$@""#),
    (
        "groff",
        r#"GROFF_BIN_PATH="$root/usr/bin" GROFF_FONT_PATH="$root/usr/share/groff/current/font" \
GROFF_TMAC_PATH="$root/etc/groff:$root/usr/share/groff/current/tmac" exec "$root/usr/bin/groff" "$@""#,
    ),
    (
        "valgrind",
        r#"VALGRIND_LIB="$root/usr/libexec/valgrind" \
exec "$root/usr/bin/valgrind" --extra-debuginfo-path="$root/usr/lib/debug" "$@""#,
    ),
];

/// The root's folder, which may not exist yet.
pub fn root() -> Result<PathBuf> {
    Ok(cache::dir()?.join(format!("{}-{}", archive::host_release(), env::consts::ARCH)))
}

/// Adds `packages`, and those of their dependencies that the host lacks. Returns the root's folder.
pub fn add(packages: &[&str]) -> Result<PathBuf> {
    let root = root()?;
    add_to(&root, packages)?;
    Ok(root)
}

fn add_to(root: &Path, packages: &[&str]) -> Result<()> {
    let has = |package: &str| root.join(UNPACKED).join(package).exists();
    let is_complete = || packages.iter().all(|package| has(package));
    if is_complete() {
        return Ok(());
    }
    let _lock = cache::lock("private-root")?;
    if is_complete() {
        return Ok(());
    }

    progress(&format!("Unpacking Debian's {} into {}", packages.join(" "), root.display()));
    let patchelf = Archive::host().unpack_alone(&["patchelf"])?.join("usr/bin/patchelf");
    let apt = Archive::host().open()?;
    let mut wanted = apt.absent_dependencies(packages)?;
    wanted.retain(|package| !packages.contains(&package.as_str()));
    // The named ones are marked last, so that an interrupted call is repeated.
    wanted.extend(packages.iter().map(|&package| package.to_owned()));
    wanted.retain(|package| !has(package));

    let staging = cache::scratch_dir()?;
    let pinned: Vec<_> = wanted.iter().map(|package| matching_the_hosts_libc(package)).collect();
    let debs = apt.download(&pinned).or_else(|_| apt.download(&wanted))?;
    archive::extract_all(&debs, staging.path())?;
    relocate::move_into(staging.path(), root, &patchelf)?;
    link_debug_files(root)?;
    write_wrappers(root)?;
    fs::create_dir_all(root.join(UNPACKED))?;
    wanted.iter().try_for_each(|package| fs::write(root.join(UNPACKED).join(package), ""))?;
    Ok(())
}

/// The C library's debug files serve only their own version, which may not be the newest.
fn matching_the_hosts_libc(package: &str) -> String {
    let version =
        || Command::new("dpkg-query").args(["--show", "--showformat=${Version}\n", "libc6"]).stdout_text().ok();
    let versions = if package == "libc6-dbg" { version() } else { None };
    match versions.as_deref().and_then(|versions| versions.lines().next()) {
        Some(version) => format!("{package}={version}"),
        None => package.to_owned(),
    }
}

/// valgrind cannot start without the dynamic loader's debug file. Outside `/usr/lib/debug` it does not look for one by
/// build id, but only by name, under the path of the library's own folder.
fn link_debug_files(root: &Path) -> Result<()> {
    let debug = root.join("usr/lib/debug");
    let by_name = library_dir(&debug);
    for dir in fs::read_dir(debug.join(".build-id")).into_iter().flatten() {
        fs::create_dir_all(&by_name)?;
        for file in files_in(&dir?.path(), "debug")? {
            let link = by_name.join(file.file_name().unwrap_or_default());
            if !link.exists() {
                symlink(file, link)?;
            }
        }
    }
    Ok(())
}

fn write_wrappers(root: &Path) -> Result<()> {
    fs::create_dir_all(root.join(WRAPPERS))?;
    for (program, run) in WRAPPED {
        let wrapper = root.join(WRAPPERS).join(program);
        if root.join("usr/bin").join(program).exists() && !wrapper.exists() {
            fs::write(&wrapper, format!("#!/bin/sh\nroot=$(dirname \"$(readlink -f \"$0\")\")/..\n{run}\n"))?;
            fs::set_permissions(wrapper, fs::Permissions::from_mode(0o755))?;
        }
    }
    Ok(())
}

/// Runs before `main` in every program that uses this crate. A test has no `main` of its own, and once its threads
/// have started, the environment cannot be changed safely.
#[used]
#[unsafe(link_section = ".init_array")]
static EXTEND_PATH: extern "C" fn() = extend_path;

/// Appends the system's `sbin`, which Debian leaves out for ordinary users, and the private root's programs.
extern "C" fn extend_path() {
    let private = root().into_iter().flat_map(|root| [WRAPPERS, "usr/bin", "usr/sbin"].map(|dir| root.join(dir)));
    let mut dirs: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    for dir in ["/usr/sbin", "/sbin"].map(PathBuf::from).into_iter().chain(private) {
        if !dirs.contains(&dir) {
            dirs.push(dir);
        }
    }
    if let Ok(path) = env::join_paths(dirs) {
        // SAFETY: `main` has not begun, so no other thread can be reading the environment.
        unsafe { env::set_var("PATH", path) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::or_skip;

    #[test]
    fn programs_and_links_find_a_library_that_was_unpacked_before() -> Result<()> {
        let dir = cache::scratch_dir()?;
        let root = dir.path();
        if or_skip("unpacking Debian's packages", add_to(root, &["libibverbs1"]))?.is_none() {
            return Ok(());
        }
        add_to(root, &["ibverbs-utils", "libibverbs-dev"])?;
        let library = library_dir(root).join("libibverbs.so.1");
        let loaded = Command::new("ldd").arg(root.join("usr/bin/ibv_devinfo")).stdout_text()?;

        assert!(loaded.contains(&format!("=> {} ", library.display())), "{loaded}");
        assert!(!loaded.contains("not found"), "{loaded}");
        assert_eq!(library_dir(root).join("libibverbs.so").canonicalize()?, library.canonicalize()?);
        Ok(())
    }
}
