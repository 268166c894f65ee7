// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Building the programs and libraries against an old glibc.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt};

use anyhow::Result;
use testbed::{CommandExt, artefacts, cargo, conda, debian, root};

/// The glibc of Rocky Linux 8, which is the oldest distribution that EFA runs on.
pub const OLDEST_GLIBC: &str = "2.28";

/// A processor that has EFA devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Architecture {
    /// Intel and AMD
    #[value(name = "x86_64")]
    X86_64,
    /// Graviton
    Aarch64,
}

impl Architecture {
    /// Every architecture.
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];
    /// The architecture of this machine.
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    /// What Debian calls it.
    pub fn debian_name(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }

    /// Rust's name for Linux with glibc on it.
    pub fn rust_target(self) -> String {
        format!("{self}-unknown-linux-gnu")
    }

    /// The root of a file system with conda-forge's build of the oldest glibc.
    pub fn sysroot(self) -> Result<PathBuf> {
        let platform = if self == Self::X86_64 { "64" } else { "aarch64" };
        let prefix = conda::environment(&[&format!("sysroot_linux-{platform}={OLDEST_GLIBC}")])?;
        Ok(prefix.join(format!("{self}-conda-linux-gnu/sysroot")))
    }

    /// The C compiler that links for it, which is fetched if it is a cross compiler that the host lacks.
    pub fn linker(self) -> Result<String> {
        if self == Self::HOST {
            return Ok("cc".into());
        }
        let compiler = format!("{self}-linux-gnu-gcc");
        debian::ensure_program(&compiler, &format!("gcc-{self}-linux-gnu").replace('_', "-"))?;
        Ok(compiler)
    }

    /// The user's own Cargo if it has this target's standard library, and otherwise conda-forge's.
    fn cargo(self) -> Result<Command> {
        let target = self.rust_target();
        let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or_else(|| "rustc".into()));
        let library = rustc.args(["--print=target-libdir", "--target", &target]).stdout_text()?;
        if Path::new(library.trim()).is_dir() {
            return Ok(cargo());
        }
        let rust = env!("CARGO_PKG_RUST_VERSION");
        conda::cargo(&conda::environment(&[&format!("rust={rust}"), &format!("rust-std-{target}={rust}")])?)
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        })
    }
}

/// How the tools are compiled. The provider is always a release build.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tools {
    /// As users get them.
    Optimised,
    /// In a fraction of the time, for tests of the packages around them. They are linked in the same way.
    Unoptimised,
}

/// The programs and libraries for one architecture.
pub struct Binaries {
    /// What they run on.
    pub architecture: Architecture,
    folder: tempfile::TempDir,
}

impl Binaries {
    /// The programs that find their libraries beside themselves. Packages keep them in `efa-sim`, and link to them.
    pub const LAUNCHERS: [&str; 2] = ["efa-sim", "libefa-run"];
    /// Those libraries, but for the provider.
    pub const LIBRARIES: [&str; 4] = ["libefa_require.so", "libefa_run.so", "libefa_sim.so", "libefa_sim_audit.so"];

    /// Builds them so that they need no glibc later than [`OLDEST_GLIBC`].
    pub fn build(architecture: Architecture, tools: Tools) -> Result<Self> {
        let target = architecture.rust_target();
        // An unoptimised build finds its procedural macros already compiled for the tests.
        let target_dir = |profile| artefacts::target_dir().join(if profile == "debug" { "" } else { "portable" });
        let build = |profile, arguments: &[&str]| {
            let mut flags = rustflags(&architecture.sysroot()?);
            flags.push(format!("-Clinker={}", architecture.linker()?));
            (architecture.cargo()?)
                .args(["build", "--locked", "--target", &target, "--target-dir"])
                .arg(target_dir(profile))
                .args(arguments)
                // This also overrides the user's own flags, which may tune the code for this machine's processor.
                .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
                .env("CARGO_PROFILE_DEV_DEBUG", "false")
                .env("CARGO_PROFILE_DEV_INCREMENTAL", "false")
                .run()
                .map(|()| profile)
        };
        let tools_profile = match tools {
            Tools::Optimised => build("release", &["--release"])?,
            Tools::Unoptimised => {
                build("release", &["--release", "--package=libefa"])?;
                build("debug", &[])?
            }
        };

        let binaries = Self { architecture, folder: tempfile::tempdir()? };
        let tools =
            Self::LAUNCHERS.into_iter().chain(Self::LIBRARIES).chain(["efa-doctor"]).map(|name| (tools_profile, name));
        for (profile, name) in tools.chain([("release", "libefa.so")]) {
            std::fs::copy(target_dir(profile).join(&target).join(profile).join(name), binaries.folder().join(name))?;
        }
        Ok(binaries)
    }

    /// The folder that holds them all.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }
}

fn rustflags(sysroot: &Path) -> Vec<String> {
    let sysroot = sysroot.display();
    let link_arguments = [
        format!("--sysroot={sysroot}"),
        // Debian's compilers look in their own glibc before the sysroot, for start files and for libraries.
        format!("-B{sysroot}/usr/lib64"),
        format!("-L{sysroot}/usr/lib64"),
        format!("-L{sysroot}/lib64"),
        // The compiler's libgcc_s needs a later glibc. The one that is loaded will be the distribution's own.
        "-Wl,--allow-shlib-undefined".into(),
    ];
    let mut flags = Vec::from(link_arguments.map(|argument| format!("-Clink-arg={argument}")));
    // Panic messages name source files, and should not name the builder's folders.
    let cargo_home =
        env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(Path::new(&env::var_os("HOME")?).join(".cargo")));
    flags.extend(cargo_home.map(|home| format!("--remap-path-prefix={}=cargo", home.display())));
    flags.push(format!("--remap-path-prefix={}=.", root().display()));
    flags
}
