// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! What is in the portable packages, and the tarball at work.
//!
//! The quick tests use packages for this machine whose tools are not optimised. The long ones use both architectures'
//! packages as users get them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::{Context, Result, anyhow};
use dist::portable::{Architecture, Binaries, CHECKSUMS, OLDEST_GLIBC, Packages, Tools};
use dist::{entries, library_name};
use tempfile::TempDir;
use testbed::{CommandExt, RdmaCore, artefacts, cargo, debian, or_skip, root};
use tests::elf::Elf;

use crate::cmake::use_with_pkg_config;
use crate::stand_in::build_probes;

/// Names a folder that `cargo xtask dist --portable` has filled, to test in place of building the packages.
const PACKAGES_VARIABLE: &str = "LIBEFA_PORTABLE";

/// Gives a scratch system an `efa-sim` that stays while the package under test comes and goes.
pub const UNPACK_TARBALL: &str = "mkdir /opt/tarball; tar xf /packages/*.tar.gz -C /opt/tarball --strip-components=1";
pub const TARBALL_SIM: &str = "/opt/tarball/bin/efa-sim";

/// Fills a folder once for all the tests, unless the user has named one.
fn once(cell: &'static OnceLock<Result<PathBuf>>, fill: impl FnOnce() -> Result<PathBuf>) -> Result<&'static Path> {
    let named = env::var_os(PACKAGES_VARIABLE).map(|folder| root().join(folder));
    let folder = cell.get_or_init(|| named.map_or_else(fill, Ok));
    folder.as_deref().map_err(|error| match error.downcast_ref::<testbed::Missing>() {
        Some(missing) => testbed::Missing(missing.0.clone()).into(),
        None => anyhow!("{error:#}"),
    })
}

/// This machine's packages, with unoptimised tools.
pub fn quick() -> Result<Packages> {
    static FOLDER: OnceLock<Result<PathBuf>> = OnceLock::new();
    let folder = once(&FOLDER, || {
        let out = artefacts::target_dir().join("portable/quick");
        fs::create_dir_all(&out)?;
        Packages::make(&Binaries::build(Architecture::HOST, Tools::Unoptimised)?, &out)?;
        Ok(out)
    })?;
    Ok(Packages::at(folder, Architecture::HOST))
}

/// The packages that `cargo xtask dist --portable` makes.
pub fn released(architecture: Architecture) -> Result<Packages> {
    static FOLDER: OnceLock<Result<PathBuf>> = OnceLock::new();
    let folder = once(&FOLDER, || {
        cargo().args(["xtask", "dist", "--portable"]).run()?;
        Ok(artefacts::target_dir().join("dist"))
    })?;
    Ok(Packages::at(folder, architecture))
}

/// Unpacks a package of any of the four kinds into a folder whose name has a space.
pub fn unpack(package: &Path) -> Result<TempDir> {
    let script = match package.extension().and_then(|extension| extension.to_str()) {
        Some("gz") => r#"tar xf "$0" --strip-components=1"#,
        Some("deb") => r#"ar p "$0" data.tar.gz | tar xz"#,
        _ => debian::ensure_program("bsdtar", "libarchive-tools").map(|()| r#"bsdtar xf "$0""#)?,
    };
    let folder = tempfile::Builder::new().prefix("unpacked here").tempdir()?;
    Command::new("sh").args(["-euc", script]).arg(package).current_dir(&folder).stdout_text()?;
    Ok(folder)
}

fn elf_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let files = Command::new("find").arg(folder).args(["-type", "f"]).stdout_text()?;
    let is_elf = |file: &PathBuf| fs::read(file).is_ok_and(|bytes| bytes.starts_with(b"\x7fELF"));
    Ok(files.lines().map(PathBuf::from).filter(is_elf).collect())
}

/// Lists what `file` needs that the oldest glibc lacks. A version without a number, such as that of packed
/// relocations, is later than all of that glibc's.
fn needs_beyond_oldest_glibc(file: &Path) -> Result<BTreeSet<String>> {
    let numbers = |version: &str| version.split('.').map(|part| part.parse().ok()).collect::<Option<Vec<u32>>>();
    let versions = Elf::read(file)?.needed_versions;
    let needed = versions.iter().filter_map(|word| word.strip_prefix("GLIBC_"));
    let is_later = |version: &&str| numbers(version).is_none() || numbers(version) > numbers(OLDEST_GLIBC);
    Ok(needed.filter(is_later).map(Into::into).collect())
}

fn assert_portable(packages: Packages, architecture: Architecture) -> Result<()> {
    let machine =
        if architecture == Architecture::X86_64 { object::Architecture::X86_64 } else { object::Architecture::Aarch64 };
    let everywhere = ["libc.so", "libdl.so", "libm.so", "libpthread.so", "librt.so", "libgcc_s.so", "ld-linux-"];
    let mut providers = BTreeSet::new();
    for package in packages.into_files() {
        let folder = unpack(&package)?;
        let mut names = BTreeSet::new();
        for file in elf_files(folder.path())? {
            let place = format!("{} of {}", file.display(), package.display());
            assert_eq!(needs_beyond_oldest_glibc(&file)?, BTreeSet::new(), "{place}");

            let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let is_provider = name.starts_with("libefa.so");
            let elf = Elf::read(&file)?;
            assert_eq!(elf.architecture, machine, "{place}");
            assert_eq!(elf.search_paths, Vec::from_iter((name == "libefa_run.so").then_some("$ORIGIN")), "{place}");
            for library in &elf.needed {
                let is_allowed = everywhere.iter().any(|start| library.starts_with(start));
                assert!(is_allowed || is_provider && library == "libibverbs.so.1", "{place} needs {library}");
            }
            if is_provider {
                providers.insert(fs::read(&file)?);
            }
            names.insert(name);
        }
        let is_complete = Binaries::LAUNCHERS
            .iter()
            .chain(&Binaries::LIBRARIES)
            .chain(&["efa-doctor", "libefa.so"])
            .all(|&name| names.contains(name));
        assert!(is_complete, "{} has only {names:?}", package.display());
    }
    // So a test of one of them is a test of all.
    assert_eq!(providers.len(), 1, "the packages' providers differ");
    Ok(())
}

/// Starts each program, and loads each library, with the oldest glibc in place of the host's.
fn run_on_oldest_glibc(prefix: &Path, rdma: &RdmaCore) -> Result<()> {
    let glibc = Architecture::HOST.sysroot()?.join("lib64");
    let loader = glibc.join(format!("ld-{OLDEST_GLIBC}.so"));
    // conda's libgcc_s, which is beside its libibverbs, runs on that glibc.
    let libraries = env::join_paths([&glibc, &rdma.lib_dir])?;
    let on_oldest =
        |program: &str| [loader.clone(), "--library-path".into(), (&libraries).into(), prefix.join(program)];

    let [loader, arguments @ ..] = on_oldest("bin/efa-sim");
    let mut sim = Command::new(loader);
    sim.args(arguments).arg("run").arg("--library").arg(prefix.join("lib/efa-sim/libefa_sim.so"));
    sim.arg("--provider").arg(prefix.join("lib/libefa.so.1")).arg("--");
    let report = sim.args(on_oldest("bin/efa-doctor")).args(["explain", "14"]).stdout_text()?;
    assert!(report.contains("14"), "{report}");

    let ([loader, arguments @ .., _], cache) = (on_oldest(""), tempfile::tempdir()?);
    let devices = Command::new(prefix.join("bin/efa-sim"))
        .arg("run")
        .arg(prefix.join("bin/libefa-run"))
        .args(["--require".as_ref(), loader.as_os_str()])
        .env("XDG_CACHE_HOME", cache.path())
        .args(arguments)
        .arg(rdma.program("ibv_devinfo"))
        .stdout_text()?;
    assert!(devices.contains("PORT_ACTIVE"), "{devices}");
    Ok(())
}

fn use_tarball(tarball: &Path) -> Result<()> {
    let (rdma, unpacked) = (RdmaCore::latest()?, unpack(tarball)?);
    let prefix = unpacked.path();
    let probes = tempfile::tempdir()?;
    build_probes(probes.path())?;
    for way in [PathBuf::from("--provider=bundled"), prefix.join("bin/libefa-run")] {
        let mut sim = Command::new(prefix.join("bin/efa-sim"));
        sim.arg("run").arg(way).arg(probes.path().join("linked")).env("XDG_CACHE_HOME", probes.path());
        let served = sim.env("LD_LIBRARY_PATH", &rdma.lib_dir).stdout_text()?;
        assert_eq!(Path::new(served.trim_end()), prefix.canonicalize()?.join("lib/efa-sim/libefa.so"));
    }
    run_on_oldest_glibc(prefix, &rdma)?;

    for page in entries(&root().join("man"))? {
        let section = page.extension().context("a manual page has no section")?.to_string_lossy();
        let installed = prefix.join(format!("share/man/man{section}")).join(page.file_name().unwrap_or_default());
        assert!(fs::read(installed)? == fs::read(page)?);
    }
    let notices = fs::read_to_string(prefix.join("share/doc/libefa-rs/THIRD-PARTY-LICENSES"))?;
    assert!(notices.contains("==== clap-") && notices.contains("Permission is hereby granted"));

    // A shell would split pkg-config's flags at the space.
    let moved = probes.path().join("moved");
    fs::rename(prefix, &moved)?;
    use_with_pkg_config(&moved, "lib", &rdma)
}

#[test]
fn the_glibc_check_notices_a_later_glibc() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let build = r#"echo 'GLIBC_2.28 { a; }; GLIBC_2.30 { b; }; GLIBC_2.3.4 { c; }; GLIBC_ABI_DT_RELR { d; };' >map
        echo 'int a, b, c, d;' | cc -x c - -shared -nostdlib -Wl,--version-script=map -o libnew.so
        echo 'extern int a, b, c, d; int *all[] = { &a, &b, &c, &d };' | cc -x c - -shared -nostdlib -L. -lnew -o user"#;
    Command::new("sh").args(["-euc", build]).current_dir(&dir).stdout_text()?;
    assert_eq!(needs_beyond_oldest_glibc(&dir.path().join("user"))?, ["2.30".into(), "ABI_DT_RELR".into()].into());
    Ok(())
}

#[test]
fn no_packaged_file_needs_a_later_glibc() -> Result<()> {
    or_skip("the glibc check", quick().and_then(|packages| assert_portable(packages, Architecture::HOST))).map(drop)
}

#[test]
fn the_binary_archive_works_wherever_it_is_unpacked() -> Result<()> {
    or_skip("the portable tarball", quick().and_then(|packages| use_tarball(&packages.tarball))).map(drop)
}

#[test]
#[ignore = "needs the portable packages: cargo xtask test-packages"]
fn the_portable_packages_are_complete_and_need_no_later_glibc() -> Result<()> {
    for architecture in Architecture::ALL {
        let packages = released(architecture)?;
        let mut check = Command::new("sha256sum");
        let checked = check.args(["--check", CHECKSUMS]).current_dir(packages.rpm.with_file_name("")).stdout_text()?;
        for file in released(architecture)?.into_files() {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            assert!(checked.contains(&format!("{name}: OK")), "{checked}");
        }
        assert_portable(packages, architecture)?;
    }
    use_tarball(&released(Architecture::HOST)?.tarball)
}

#[test]
#[ignore = "needs the portable packages: cargo xtask test-packages"]
fn the_portable_providers_pass_the_conformance_suite_and_the_ordering_check() -> Result<()> {
    let [x86_64, aarch64] = Architecture::ALL.map(|architecture| unpack(&released(architecture)?.tarball));
    let (x86_64, aarch64) = (x86_64?, aarch64?);
    let library = Path::new("lib").join(library_name());
    cargo()
        .args(["xtask", "test", "conformance", "ordering", "aarch64", "ordering-aarch64"])
        .env("LIBEFA_PROVIDER", x86_64.path().join(&library))
        .env("LIBEFA_SIM", x86_64.path().join("bin/efa-sim"))
        .env("LIBEFA_PROVIDER_AARCH64", aarch64.path().join(&library))
        .run()
}
