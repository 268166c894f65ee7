// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Installing with CMake, and building a program against the result.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dist::{ABIS, entries, library_name, loaded_providers, tarball};
use object::{Object, ObjectSection};
use testbed::{CommandExt, Port, RdmaCore, artefacts, debian, describe, or_skip, root, time_limited};

use crate::stand_in::{StandIn, build_probes};

const EXAMPLE: &str = "examples/counter.c";

fn prerequisites(what: &str) -> Result<Option<RdmaCore>> {
    let programs = [("cmake", "cmake"), ("make", "make"), ("pkg-config", "pkgconf")];
    let installed = (programs.iter()).try_for_each(|(program, package)| debian::ensure_program(program, package));
    or_skip(what, installed.and_then(|()| RdmaCore::latest()))
}

/// A CMake build folder.
struct Build(PathBuf);

impl Build {
    fn new(source: &Path, folder: PathBuf, settings: &[(&str, &Path)]) -> Result<Self> {
        let build = Self(folder);
        let settings = (settings.iter()).map(|(name, value)| format!("-D{name}={}", value.display()));
        let mut configure = build.cmake("-B");
        configure.arg("-S").arg(source).args(settings);
        configure.stdout_text()?;
        build.cmake("--build").stdout_text()?;
        Ok(build)
    }

    /// The checkout, with what Cargo has already compiled.
    fn of_checkout(dir: &Path, prefix: &Path, libdir: &str) -> Result<Self> {
        let settings = [
            ("CMAKE_INSTALL_PREFIX", prefix),
            ("CMAKE_INSTALL_LIBDIR", libdir.as_ref()),
            ("LIBEFA_CARGO_TARGET_DIR", &artefacts::target_dir()),
        ];
        Self::new(root(), dir.join("build"), &settings)
    }

    fn cmake(&self, mode: &str) -> Command {
        let mut command = Command::new("cmake");
        command.arg(mode).arg(&self.0);
        command
    }

    fn install_in(&self, prefix: &Path) -> Result<()> {
        let mut install = self.cmake("--install");
        install.arg("--prefix").arg(prefix).stdout_text().map(drop)
    }

    fn uninstall(&self) -> Command {
        let mut command = self.cmake("--build");
        command.args(["--target", "uninstall"]);
        command
    }
}

/// Each file under `dir`, and where each link points.
fn listing(dir: &Path) -> Result<BTreeSet<String>> {
    let files = Command::new("find")
        .arg(dir)
        .args(["-type", "l", "-printf", "%P -> %l\n"])
        .args(["-o", "-type", "f", "-printf", "%P\n"])
        .stdout_text()?;
    Ok(files.lines().map(Into::into).collect())
}

/// Runs both ends of the example under the installed `efa-sim`, which is not told the provider.
fn run_example(program: &Path, prefix: &Path, provider: &Path) -> Result<()> {
    let port = Port::reserve()?;
    let both_ends = r#"export LD_DEBUG=files
        "$0" write 127.0.0.1 "$1" 2>"$0.writer" & "$0" wait 127.0.0.1 "$1" && wait $!"#;
    let output = time_limited(prefix.join("bin/efa-sim"), Duration::from_secs(60))
        .args(["run", "--", "sh", "-c", both_ends])
        .arg(program)
        .arg(port.to_string())
        .env_remove("LD_LIBRARY_PATH")
        .output()?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    ensure!(output.status.success() && stdout.contains("message 7"), "{}", describe(&output));
    let loaded = loaded_providers(&stderr).into_iter().map(fs::canonicalize);
    assert_eq!(loaded.collect::<Result<Vec<_>, _>>()?, [provider.canonicalize()?]);
    Ok(())
}

fn cmake_consumer(folder: PathBuf, settings: &[(&str, &Path)]) -> Result<Build> {
    let (source, example) = (root().join("crates/tests/packaging/consumer"), root().join(EXAMPLE));
    let settings = [settings, &[("EXAMPLE", &example)]].concat();
    Build::new(&source, folder, &settings)
}

/// Requires that the compiler's list of `dependencies` has the header in `prefix`, and not rdma-core's.
fn assert_our_header(prefix: &Path, dependencies: &Path) -> Result<()> {
    let used = fs::read_to_string(dependencies)?;
    let header = used.split_whitespace().find(|file| file.ends_with("/efadv.h")).context("efadv.h was not used")?;
    assert_eq!(fs::canonicalize(header)?, prefix.join("include/infiniband/efadv.h").canonicalize()?);
    Ok(())
}

/// Builds the example with the flags that pkg-config gives, and runs it.
pub fn use_with_pkg_config(prefix: &Path, libdir: &str, rdma: &RdmaCore) -> Result<()> {
    debian::ensure_program("pkg-config", "pkgconf")?;
    let (dir, libdir) = (tempfile::tempdir()?, prefix.join(libdir));
    let libdirs = [&libdir, &rdma.lib_dir];
    Command::new("sh")
        .arg("-euc")
        .arg(r#"cc -MD "$0" -o example $(pkg-config --cflags --libs 'libefa >= 1.7' libibverbs)"#)
        .arg(root().join(EXAMPLE))
        .current_dir(dir.path())
        .env("LD_RUN_PATH", std::env::join_paths(libdirs)?)
        .env("PKG_CONFIG_PATH", std::env::join_paths(libdirs.map(|dir| dir.join("pkgconfig")))?)
        .stdout_text()?;
    assert_our_header(prefix, &dir.path().join("example.d"))?;
    run_example(&dir.path().join("example"), prefix, &libdir.join(library_name()))
}

/// Builds the example through pkg-config and through `find_package`, and runs both.
fn use_installation(prefix: &Path, libdir: &str, rdma: &RdmaCore) -> Result<()> {
    use_with_pkg_config(prefix, libdir, rdma)?;

    let (dir, provider) = (tempfile::tempdir()?, prefix.join(libdir).join(library_name()));
    let prefixes = format!("{};{}", prefix.display(), rdma.prefix.display());
    let settings = [("CMAKE_PREFIX_PATH", prefixes.as_ref())];
    let consumer = cmake_consumer(dir.path().join("cmake"), &settings)?;
    let objects = listing(&consumer.0)?;
    let dependencies = objects.iter().find(|name| name.ends_with("counter.c.o.d"));
    assert_our_header(prefix, &consumer.0.join(dependencies.context("no .d file")?))?;
    run_example(&consumer.0.join("example"), prefix, &provider)?;

    let mut sim = Command::new(prefix.join("bin/efa-sim"));
    sim.args(["run", "--provider", "bundled", "--"]).arg(prefix.join("bin/efa-doctor")).args(["explain", "14"]);
    sim.stdout_text().map(drop)
}

#[test]
fn destdir_gets_exactly_these_files() -> Result<()> {
    if prerequisites("the DESTDIR install")?.is_none() {
        return Ok(());
    }
    let dir = tempfile::tempdir()?;
    let stage = dir.path().join("a stage");
    let build = Build::of_checkout(dir.path(), "/usr".as_ref(), "lib64")?;
    build.cmake("--install").env("DESTDIR", &stage).stdout_text()?;

    let library = library_name();
    let mut expected = BTreeSet::from(
        [
            "etc/libibverbs.d/efa.driver",
            "usr/bin/efa-doctor",
            "usr/bin/efa-sim -> ../lib64/efa-sim/efa-sim",
            "usr/bin/libefa-run -> ../lib64/efa-sim/libefa-run",
            "usr/include/infiniband/efadv.h",
            "usr/lib64/cmake/libefa/libefa-config-version.cmake",
            "usr/lib64/cmake/libefa/libefa-config.cmake",
            "usr/lib64/cmake/libefa/libefa-target.cmake",
            "usr/lib64/efa-sim/efa-sim",
            "usr/lib64/efa-sim/libefa-run",
            "usr/lib64/efa-sim/libefa.so",
            "usr/lib64/efa-sim/libefa_require.so",
            "usr/lib64/efa-sim/libefa_run.so",
            "usr/lib64/efa-sim/libefa_sim.so",
            "usr/lib64/efa-sim/libefa_sim_audit.so",
            "usr/lib64/libefa.so -> libefa.so.1",
            &format!("usr/lib64/libefa.so.1 -> {library}"),
            &format!("usr/lib64/{library}"),
            "usr/lib64/pkgconfig/libefa.pc",
        ]
        .map(String::from),
    );
    expected.extend(ABIS.map(|n| format!("usr/lib64/libibverbs/libefa-rdmav{n}.so -> ../{library}")));
    for page in entries(&root().join("man"))? {
        let [name, section] =
            [page.file_name(), page.extension()].map(|part| part.unwrap_or_default().to_string_lossy());
        expected.insert(format!("usr/share/man/man{section}/{name}"));
    }
    assert_eq!(listing(&stage)?, expected);
    let pc = fs::read_to_string(stage.join("usr/lib64/pkgconfig/libefa.pc"))?;
    assert!(pc.starts_with("prefix=/usr\nlibdir=${prefix}/lib64\n"), "{pc}");

    build.uninstall().env("DESTDIR", &stage).stdout_text()?;
    assert_eq!(listing(&stage)?, BTreeSet::new());
    Ok(())
}

#[test]
fn programs_build_against_a_prefix_chosen_at_install_time() -> Result<()> {
    let Some(rdma) = prerequisites("the programs that use an install")? else {
        return Ok(());
    };
    let dir = tempfile::tempdir()?;
    let prefix = dir.path().join("prefix");
    Build::of_checkout(dir.path(), &dir.path().join("unused"), "lib")?.install_in(&prefix)?;
    use_installation(&prefix, "lib", &rdma)
}

#[test]
fn uninstall_gives_rdma_core_its_prefix_back() -> Result<()> {
    let Some(rdma) = prerequisites("the install over rdma-core")? else {
        return Ok(());
    };
    let dir = tempfile::tempdir()?;
    let (before, prefix) = (dir.path().join("before"), dir.path().join("prefix"));
    // The hard links are as in a conda environment, where writing in place would harm the cache.
    let copy = r#"mkdir "$0"
        find . \( -name 'efa*' -o -name 'libefa*' \) ! -type d -exec cp -a --parents -t "$0" {} +
        cp -al "$0" "$1""#;
    Command::new("sh").args(["-euc", copy]).args([&before, &prefix]).current_dir(&rdma.prefix).run()?;
    let header = "include/infiniband/efadv.h";
    let libdir = rdma.lib_dir.strip_prefix(&rdma.prefix)?;

    let build = Build::of_checkout(dir.path(), &prefix, &libdir.to_string_lossy())?;
    // The second must not take the first for stock.
    build.install_in(&prefix)?;
    build.install_in(&prefix)?;
    for link in ["libefa.so.1", "libibverbs/libefa-rdmav65.so"] {
        let target = prefix.join(libdir).join(link).canonicalize()?;
        assert!(target.ends_with(library_name()), "{}", target.display());
    }
    assert!(fs::read(prefix.join(header))? == fs::read(root().join(header))?);

    build.uninstall().stdout_text()?;
    assert_eq!(listing(&prefix)?, listing(&before)?);
    assert!(fs::read(prefix.join(header))? == fs::read(rdma.prefix.join(header))?);
    Ok(())
}

/// A prefix in which one stand-in for rdma-core follows another, and the programs that use it.
struct SharedPrefix {
    prefix: PathBuf,
    probes: PathBuf,
    rdma: RdmaCore,
}

impl SharedPrefix {
    /// Does what a package manager does: removes the old release's files, and writes the new one's over ours.
    fn upgrade(&self, old: Option<StandIn>, new: StandIn) -> Result<()> {
        let [libdir, etc] = ["lib", "etc"].map(|name| self.prefix.join(name).to_string_lossy().into_owned());
        if let Some(old) = old {
            fs::remove_file(Path::new(&libdir).join(old.stock_library()))?;
            fs::remove_file(Path::new(&libdir).join("libibverbs").join(old.plugin()))?;
        }
        new.write_libibverbs("/".as_ref(), &libdir, &etc)?;
        new.write_provider("/".as_ref(), &libdir, &etc)?;
        Command::new("ln").args(["-sf", "libefa.so.1", "libefa.so"]).current_dir(&libdir).run()?;
        fs::create_dir_all(self.prefix.join("include/infiniband"))?;
        Ok(fs::write(self.header(), new.package_version())?)
    }

    fn header(&self) -> PathBuf {
        self.prefix.join("include/infiniband/efadv.h")
    }

    fn assert_provider(&self, name: &str) -> Result<()> {
        for probe in ["plain", "linked"] {
            let served = time_limited(artefacts::efa_sim()?, Duration::from_secs(60))
                .args(["run", "--"])
                .arg(self.probes.join(probe))
                // The second folder is for libnl.
                .env("LD_LIBRARY_PATH", std::env::join_paths([&self.prefix.join("lib"), &self.rdma.lib_dir])?)
                .stdout_text()?;
            assert_eq!(Path::new(served.trim_end()), self.prefix.join("lib").join(name).canonicalize()?, "{probe}");
        }
        Ok(())
    }

    /// Requires that the prefix is as if only `stand_in` had ever been installed.
    fn assert_only(&self, stand_in: StandIn) -> Result<()> {
        let stock = stand_in.stock_library();
        let mut files = listing(&self.prefix)?;
        files.retain(|file| !file.contains("libibverbs.so"));
        let expected = [
            "etc/libibverbs.d/efa.driver".into(),
            "include/infiniband/efadv.h".into(),
            "lib/libefa.so -> libefa.so.1".into(),
            format!("lib/{stock}"),
            format!("lib/libefa.so.1 -> {stock}"),
            format!("lib/libibverbs/{} -> ../{stock}", stand_in.plugin()),
        ];
        assert_eq!(files, expected.into());
        assert_eq!(fs::read_to_string(self.header())?, stand_in.package_version());
        self.assert_provider(stock)
    }
}

#[test]
fn an_install_in_rdma_cores_prefix_follows_its_upgrades() -> Result<()> {
    let Some(rdma) = prerequisites("the upgrades under a CMake install")? else {
        return Ok(());
    };
    let dir = tempfile::tempdir()?;
    let shared = SharedPrefix { prefix: dir.path().join("prefix"), probes: dir.path().join("probes"), rdma };
    build_probes(&shared.probes)?;
    let build = Build::of_checkout(dir.path(), &shared.prefix, "lib")?;

    // The plugin's name is read at install time, which is after this build was configured.
    shared.upgrade(None, StandIn::Distribution)?;
    build.install_in(&shared.prefix)?;
    shared.assert_provider(&library_name())?;
    shared.upgrade(Some(StandIn::Distribution), StandIn::Vendor)?;
    shared.assert_provider(StandIn::Vendor.stock_library())?;
    build.install_in(&shared.prefix)?;
    shared.assert_provider(&library_name())?;

    // ldconfig gives programs our library again, which stands aside. Uninstalling must keep the upgrade's files.
    shared.upgrade(Some(StandIn::Vendor), StandIn::UnknownAbi)?;
    Command::new("/sbin/ldconfig").arg("-n").arg(shared.prefix.join("lib")).stdout_text()?;
    shared.assert_provider(StandIn::UnknownAbi.stock_library())?;
    build.uninstall().stdout_text()?;
    shared.assert_only(StandIn::UnknownAbi)?;

    build.install_in(&shared.prefix)?;
    shared.assert_provider(StandIn::UnknownAbi.stock_library())?;
    build.uninstall().stdout_text()?;
    shared.assert_only(StandIn::UnknownAbi)?;

    shared.upgrade(Some(StandIn::UnknownAbi), StandIn::LaterSymbols)?;
    let refusal = build.install_in(&shared.prefix).err().context("it replaced a libefa with later symbols")?;
    assert!(refusal.to_string().contains("EFA_1.8"), "{refusal}");
    shared.assert_only(StandIn::LaterSymbols)
}

#[test]
#[ignore = "a release build of its own: cargo xtask test-packages"]
fn the_tarball_builds_without_a_registry() -> Result<()> {
    let Some(rdma) = prerequisites("the tarball's build")? else {
        return Ok(());
    };
    let dir = tempfile::tempdir()?;
    Command::new("tar").arg("xf").arg(tarball::make(dir.path())?).current_dir(dir.path()).run()?;
    let script = r#"cmake -S "$0" -B build -DCMAKE_INSTALL_PREFIX="$PWD/prefix" -DCMAKE_INSTALL_LIBDIR=lib
        cmake --build build
        cmake --install build"#;
    Command::new("sh")
        .args(["-euc", script, &tarball::top_folder()])
        .current_dir(dir.path())
        .env("CARGO_HOME", dir.path().join("empty"))
        .env("CARGO_NET_OFFLINE", "true")
        .stdout_text()?;
    use_installation(&dir.path().join("prefix"), "lib", &rdma)
}

#[test]
#[ignore = "a release build of its own: cargo xtask test-packages"]
fn a_git_url_builds_with_tracepoints() -> Result<()> {
    let Some(rdma) = prerequisites("the git URL's build")? else {
        return Ok(());
    };
    let dir = tempfile::tempdir()?;
    let url = format!("file://{}", root().display());
    let commit = Command::new("git").args(["rev-parse", "HEAD"]).current_dir(root()).stdout_text()?;
    let settings = [
        ("GIT_URL", url.as_ref()),
        ("GIT_COMMIT", commit.trim().as_ref()),
        ("CMAKE_PREFIX_PATH", &*rdma.prefix),
        ("CMAKE_INSTALL_LIBDIR", "lib".as_ref()),
        ("LIBEFA_USDT", "ON".as_ref()),
    ];
    let consumer = cmake_consumer(dir.path().join("build"), &settings)?;
    let prefix = dir.path().join("prefix");
    consumer.install_in(&prefix)?;

    let built = consumer.0.join("_deps/libefa-build/lib/libefa.so.1");
    run_example(&consumer.0.join("example"), &prefix, &built)?;
    use_installation(&prefix, "lib", &rdma)?;

    let library = fs::read(built)?;
    let library = object::File::parse(&*library)?;
    let probes = library.section_by_name(".note.stapsdt").context("no tracepoints")?.data()?;
    assert!(probes.windows(14).any(|name| name == b"rdma_core_efa\0"));
    Ok(())
}
