// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Compiling C programs against an installation of rdma-core.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::{CommandExt, RdmaCore, aarch64, artefacts, cache, debian, files_in, root};

const FLAGS: [&str; 8] = ["-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-O2", "-g", "-pthread"];
const HARNESS_DIR: &str = "crates/testbed/c";

/// A C program that links libibverbs and libefa. Relative paths start at the top of the checkout.
///
/// The sources see the macro `RDMA_CORE_RELEASE`. Objects and programs are cached under `target/c`
/// by the contents of the sources, of the headers beside them and of those in included folders.
#[derive(Clone, Debug, Default)]
pub struct CProgram {
    name: String,
    sources: Vec<PathBuf>,
    include_dirs: Vec<PathBuf>,
    flags: Vec<OsString>,
    libraries: Vec<OsString>,
    our_efadv: bool,
    standalone: bool,
}

impl CProgram {
    /// Starts to describe a program whose file is called `name`.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    /// Adds a source file, unless the program has it already.
    pub fn source(mut self, path: impl AsRef<Path>) -> Self {
        let path = root().join(path);
        if !self.sources.contains(&path) {
            self.sources.push(path);
        }
        self
    }

    /// Adds every `.c` file in a folder.
    pub fn sources_in(mut self, dir: impl AsRef<Path>) -> Result<Self> {
        self.sources.extend(files_in(&root().join(dir), "c")?);
        Ok(self)
    }

    /// Adds a folder of headers.
    pub fn include(mut self, dir: impl AsRef<Path>) -> Self {
        let dir = root().join(dir);
        if !self.include_dirs.contains(&dir) {
            self.include_dirs.push(dir);
        }
        self
    }

    fn shared(self, name: &str) -> Self {
        self.include(HARNESS_DIR).source(format!("{HARNESS_DIR}/{name}.c"))
    }

    /// Adds the checks and helpers of `harness.h`. The program has its own `main`.
    pub fn harness(self) -> Self {
        self.shared("harness")
    }

    /// Adds the harness and `puppet.h`, with which a program plays the NIC.
    pub fn puppet(self) -> Self {
        self.harness().shared("puppet")
    }

    /// Adds the harness, the puppet and the fixture of `rig.h`.
    pub fn rig(self) -> Self {
        self.puppet().shared("rig").shared("rig_io")
    }

    /// Adds the harness, and the `main` that runs the named cases of `cases.h`.
    pub fn cases(self) -> Self {
        self.harness().shared("cases")
    }

    /// Adds the seeded random numbers of `random.h`.
    pub fn random(self) -> Self {
        self.shared("random")
    }

    /// Adds `heap.h`, which replaces `malloc`.
    pub fn heap(self) -> Self {
        self.shared("heap")
    }

    /// Adds the harness and `tap.h`, which replaces `ioctl`.
    pub fn tap(self) -> Self {
        self.harness().shared("tap").library("-ldl")
    }

    /// Adds the tap and `mappings.h`, which replaces `mmap`.
    pub fn mappings(self) -> Self {
        self.tap().shared("mappings")
    }

    /// Adds the harness and `doorbell.h`, which traps each store to a doorbell.
    pub fn doorbell(self) -> Self {
        self.harness().shared("doorbell")
    }

    /// Adds the harness and `stepper.h`, which single-steps on x86-64.
    pub fn stepper(self) -> Self {
        self.harness().shared("stepper")
    }

    /// Adds the stepper and `scheduler.h`, which switches between two functions at chosen instructions.
    pub fn scheduler(self) -> Self {
        self.stepper().shared("scheduler").library("-ldl")
    }

    /// Adds the puppet and `life.h`, the steps that create, use and destroy every kind of object.
    pub fn life(self) -> Self {
        self.puppet().shared("life")
    }

    /// Adds a flag for both compiling and linking. It overrides the defaults, such as `-O2`.
    pub fn flag(mut self, flag: impl AsRef<OsStr>) -> Self {
        self.flags.push(flag.as_ref().to_owned());
        self
    }

    /// Adds a linker argument after the objects, such as `-lm`.
    pub fn library(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.libraries.push(argument.as_ref().to_owned());
        self
    }

    /// Builds a program of its own with the MPI that is installed under `prefix`.
    pub fn mpi(self, prefix: &Path) -> Self {
        self.standalone()
            .flag(format!("-isystem{}", prefix.join("include").display()))
            .library(prefix.join("lib/libmpi.so"))
            // The linker may find another libfabric than the one that a wheel bundles, and will load.
            .library("-Wl,--allow-shlib-undefined")
            .library(format!("-Wl,-rpath,{}", prefix.join("lib").display()))
    }

    /// Uses our `efadv.h` and links our library, for calls that the release's own lacks.
    pub fn our_efadv(mut self) -> Self {
        self.our_efadv = true;
        self
    }

    /// Links neither libibverbs nor libefa.
    pub fn standalone(mut self) -> Self {
        self.standalone = true;
        self
    }

    /// Builds what is out of date and returns the program's path.
    pub fn build(&self, rdma: &RdmaCore) -> Result<PathBuf> {
        let compiler = match env::var_os("CC") {
            _ if rdma.sysroot.is_some() => aarch64::CC.into(),
            Some(compiler) => compiler,
            None => debian::ensure_program("cc", "gcc").map(|()| "cc".into())?,
        };
        let cc = || {
            let mut command = Command::new(&compiler);
            command.args(FLAGS).args(&self.flags);
            command
        };
        let headers = self.headers(rdma)?;

        let mut link = cc();
        for source in &self.sources {
            let mut compile = cc();
            compile.args(self.preprocessor_flags(rdma)).arg("-c").arg(source);
            let text = fs::read(source).with_context(|| format!("no {}", source.display()))?;
            link.arg(produce(compile, (&headers, text), "object.o")?);
        }
        link.args(&self.libraries);
        if !self.standalone {
            // An RPATH, unlike a RUNPATH, also serves the libraries that the program loads.
            link.args(["-Wl,--no-as-needed,--disable-new-dtags", "-Xlinker", "-rpath", "-Xlinker"])
                .arg(&rdma.lib_dir)
                // The libraries that libibverbs needs may be in another root, where the linker does not look.
                .arg("-Wl,--allow-shlib-undefined")
                .arg(rdma.lib_dir.join("libibverbs.so.1"))
                .arg(match self.our_efadv {
                    true if rdma.sysroot.is_some() => aarch64::provider()?,
                    true => artefacts::target_dir().join("release/libefa.so"),
                    false => rdma.stock_provider()?,
                });
        }
        if let Some(root) = private_root(rdma) {
            let dir = debian::private_library_dir(&root);
            link.arg("-L").arg(&dir).args(["-Xlinker", "-rpath", "-Xlinker"]).arg(dir);
        }
        produce(link, (), &self.name)
    }

    fn preprocessor_flags(&self, rdma: &RdmaCore) -> Vec<OsString> {
        let mut flags = vec![format!("-DRDMA_CORE_RELEASE={}", rdma.release).into()];
        let ours = self.our_efadv.then(|| root().join("include"));
        for dir in self.include_dirs.iter().chain(&ours) {
            flags.extend(["-I".into(), dir.into()]);
        }
        // Naming the system's own folder would change the order in which it is searched.
        if rdma.sysroot.is_some() {
            flags.extend(["-idirafter".into(), rdma.prefix.join("include").into()]);
        } else if rdma.prefix != Path::new("/usr") {
            flags.extend(["-isystem".into(), rdma.prefix.join("include").into()]);
        }
        if let Some(root) = private_root(rdma) {
            flags.extend(["-idirafter".into(), root.join("usr/include").into()]);
        }
        flags
    }

    /// Reads the headers that the sources may include, so that a change to one makes them compile again.
    fn headers(&self, rdma: &RdmaCore) -> Result<Vec<Vec<u8>>> {
        let mut dirs: BTreeSet<PathBuf> = self.include_dirs.iter().cloned().collect();
        dirs.extend(self.sources.iter().filter_map(|s| s.parent().map(Path::to_owned)));
        dirs.extend(self.our_efadv.then(|| root().join("include/infiniband")));
        let mut files = vec![rdma.prefix.join("include/infiniband/verbs.h")];
        for dir in dirs {
            files.extend(files_in(&dir, "h")?);
        }
        files.iter().map(|file| fs::read(file).with_context(|| format!("no {}", file.display()))).collect()
    }
}

/// Returns the folder of the Debian packages that were unpacked in the cache, if there are any and the build is native.
fn private_root(rdma: &RdmaCore) -> Option<PathBuf> {
    debian::private_root().ok().filter(|root| rdma.sysroot.is_none() && root.exists())
}

/// Runs `command -o FILE`, unless the same command has already run on the same `inputs`.
fn produce(mut command: Command, inputs: impl Hash, name: &str) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (format!("{command:?}"), inputs).hash(&mut hasher);
    let key = hasher.finish();
    let dir = artefacts::target_dir().join(format!("c/{key:016x}"));
    let output = dir.join(name);
    if !output.exists() {
        // All outputs share a few locks, so that lock files do not pile up.
        let _lock = cache::lock(&format!("cc-{}", key % 32))?;
        if !output.exists() {
            fs::create_dir_all(&dir)?;
            let partial = dir.join("partial");
            command.arg("-o").arg(&partial).stdout_text()?;
            fs::rename(partial, &output)?;
        }
    }
    Ok(output)
}
