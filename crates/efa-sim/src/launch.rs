// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The command of `efa-sim run`: the libraries that it gets, and the environment that leads them to its host.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use efa_sim_kernel::protocol::{FOLDER_VARIABLE, IN_PROCESS_VARIABLE, JOB_VARIABLE, PROVIDER_VARIABLE};
use tempfile::TempDir;

use crate::child::Child;
use crate::output::say;
use crate::provider::Forced;
use crate::signals::Signals;
use crate::status::Ending;

const LIBRARY: &str = "libefa_sim.so";
const AUDITOR: &str = "libefa_sim_audit.so";
/// The provider that is installed beside the two libraries.
const BUNDLED_PROVIDER: &str = "libefa.so";
/// Tells the command which host it runs on.
pub const HOST_VARIABLE: &str = "EFA_SIM_HOST";
/// The most heaps that glibc's allocator makes.
const ARENAS_VARIABLE: &str = "MALLOC_ARENA_MAX";

/// Where in a cluster a command runs.
pub struct Placement<'a> {
    /// The host's folder.
    pub folder: &'a Path,
    /// The host's name.
    pub host: &'a str,
    /// The job's number.
    pub job: u64,
    /// The number of devices, if each process is to run a kernel of its own.
    pub in_process: Option<usize>,
}

/// A command that is ready to start. It must outlive the command.
pub struct Launch {
    words: Vec<OsString>,
    library: PathBuf,
    /// The provider that the command must use.
    pub provider: Option<Forced>,
    /// Its standard input, if that is not ours.
    pub input: Option<Stdio>,
    /// A folder to put at the front of its `PATH`.
    pub programs: Option<PathBuf>,
    /// Whether its devices move no data.
    pub is_passive: bool,
    /// Holds other names for libraries whose own the dynamic linker would misread.
    links: Option<TempDir>,
}

impl Launch {
    /// Finds the files that `--library` and `--provider` name, or the installed ones.
    pub fn new(words: Vec<OsString>, library: Option<&Path>, provider: Option<&Path>) -> Result<Self> {
        let library = match library {
            Some(path) => {
                ensure!(path.is_file(), "the library {} is not a file", path.display());
                path.canonicalize()?
            }
            None => installed_library()?,
        };
        let provider = match provider {
            Some(word) if word.as_os_str() == "bundled" => {
                let path = installed_library()?.with_file_name(BUNDLED_PROVIDER);
                Some(Forced::locate(&path).context("no provider was installed with this efa-sim")?)
            }
            path => path.map(Forced::locate).transpose()?,
        };
        let auditor = library.with_file_name(AUDITOR);
        ensure!(provider.is_none() || auditor.is_file(), "--provider needs {}", auditor.display());
        Ok(Self { words, library, provider, input: None, programs: None, is_passive: false, links: None })
    }

    /// Starts the command. If it cannot be run, says why, and tells how `efa-sim` is to end.
    pub fn spawn(&mut self, placement: &Placement<'_>, signals: Signals) -> Result<Result<Child, Ending>> {
        let command = self.command(placement)?;
        Ok(Child::spawn(command, signals).map_err(|mut error| {
            // A search that passes an unreadable folder fails with EACCES, even if it finds nothing.
            if error.kind() == ErrorKind::PermissionDenied && !is_on_path(&self.words[0]) {
                error = io::Error::from_raw_os_error(libc::ENOENT);
            }
            say(format_args!("cannot run {}: {error}", self.words[0].to_string_lossy()));
            if error.kind() == ErrorKind::NotFound { Ending::NotFound } else { Ending::CannotExecute }
        }))
    }

    fn command(&mut self, placement: &Placement<'_>) -> Result<Command> {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).env(FOLDER_VARIABLE, placement.folder).env(HOST_VARIABLE, placement.host);
        command.env(JOB_VARIABLE, placement.job.to_string());
        command.env_remove("SYSFS_PATH").env_remove(IN_PROCESS_VARIABLE).env_remove(PROVIDER_VARIABLE);
        append(&mut command, "LD_PRELOAD", self.loadable_name(self.library.clone())?.as_os_str());
        command.stdin(self.input.take().unwrap_or_else(Stdio::inherit));
        if let Some(programs) = self.programs.take() {
            let (first, path) =
                (self.loadable_name(programs)?, std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into()));
            let others = std::env::split_paths(&path).filter(|folder| *folder != first);
            command.env("PATH", std::env::join_paths([first.clone()].into_iter().chain(others))?);
        }
        if !self.is_passive && std::env::var_os(ARENAS_VARIABLE).is_none() {
            // The library sees glibc's main heap shrink, but not a thread's own, whose pages may be registered too.
            command.env(ARENAS_VARIABLE, "1");
        }
        if let Some(devices) = placement.in_process {
            command.env(IN_PROCESS_VARIABLE, devices.to_string());
        }
        if let Some(provider) = &self.provider {
            command.env(PROVIDER_VARIABLE, provider.path());
            append(&mut command, "LD_AUDIT", self.loadable_name(self.library.with_file_name(AUDITOR))?.as_os_str());
            make_room_for_auditor(&mut command, &self.words);
            // libibverbs asks for a provider only if it is named here or in an efa.driver file.
            append(&mut command, "RDMAV_DRIVERS", "efa".as_ref());
        }
        Ok(command)
    }

    /// A name for a library or a folder that can go in one of the dynamic linker's lists, or in `PATH`.
    fn loadable_name(&mut self, library: PathBuf) -> Result<PathBuf> {
        if is_loadable(&library) {
            return Ok(library);
        }
        let parent = std::env::temp_dir().canonicalize().ok().filter(|path| is_loadable(path));
        let make = || tempfile::Builder::new().prefix("efa-sim-links-").tempdir_in(parent.unwrap_or("/tmp".into()));
        let links = self.links.take().map_or_else(make, Ok).context("cannot make a temporary folder")?;
        let link = self.links.insert(links).path().join(library.file_name().unwrap_or_default());
        std::os::unix::fs::symlink(library, &link)?;
        Ok(link)
    }
}

/// The dynamic linker splits its lists at spaces and colons, and expands dollars.
fn is_loadable(path: &Path) -> bool {
    !path.to_string_lossy().contains([' ', ':', '$'])
}

/// Whether a command is a path, or names a file in a folder of `PATH`.
fn is_on_path(name: &OsStr) -> bool {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    name.as_bytes().contains(&b'/') || std::env::split_paths(&folders).any(|folder| folder.join(name).exists())
}

fn installed_library() -> Result<PathBuf> {
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    let beside = program.parent().unwrap_or(&program);
    let multiarch = format!("../lib/{}-linux-gnu/efa-sim", std::env::consts::ARCH);
    let places = [".", "../lib/efa-sim", "../lib64/efa-sim", &multiarch];
    let found = places.iter().find_map(|place| beside.join(place).join(LIBRARY).canonicalize().ok());
    found.with_context(|| {
        format!("{LIBRARY} is neither in {} nor in ../lib/efa-sim; name it with --library", beside.display())
    })
}

/// Works around two things that glibc does only in a process with an auditor.
fn make_room_for_auditor(command: &mut Command, words: &[OsString]) {
    // Its clean-up for leak checkers frees memory that did not come from `malloc`.
    let mut valgrind = OsString::from("--run-libc-freeres=no ");
    valgrind.push(std::env::var_os("VALGRIND_OPTS").unwrap_or_default());
    command.env("VALGRIND_OPTS", valgrind);
    // It sizes thread-local storage before it has seen the libraries. Every thread's stack pays for
    // the reserve, so most programs get only what an allocator such as jemalloc needs.
    const TUNABLE: &str = "glibc.rtld.optional_static_tls=";
    let reserve = if words.iter().any(|word| needs_large_tls(word.as_ref())) { 1 << 20 } else { 3072 };
    let given = std::env::var("GLIBC_TUNABLES").unwrap_or_default();
    let mut sizes = given.split(':').filter_map(|setting| setting.strip_prefix(TUNABLE));
    if sizes.next_back().is_none_or(|size| size.parse().is_ok_and(|size: u32| size < reserve)) {
        append(command, "GLIBC_TUNABLES", format!("{TUNABLE}{reserve}").as_ref());
    }
}

fn needs_large_tls(path: &Path) -> bool {
    let mut start = Vec::new();
    let is_read =
        path.is_file() && File::open(path).and_then(|file| file.take(1 << 20).read_to_end(&mut start)).is_ok();
    let names = |library: &[u8]| start.split(|&byte| byte == 0).any(|string| string.starts_with(library));
    is_read && (names(b"libtsan.so") || names(b"liblsan.so"))
}

/// Adds to a colon-separated list in the command's environment, unless an outer run already has.
fn append(command: &mut Command, variable: &str, item: &OsStr) {
    let mut list = std::env::var_os(variable).unwrap_or_default();
    if list.as_bytes().split(|&byte| byte == b':').any(|present| present == item.as_bytes()) {
        return;
    }
    if !list.is_empty() {
        list.push(":");
    }
    list.push(item);
    command.env(variable, list);
}
