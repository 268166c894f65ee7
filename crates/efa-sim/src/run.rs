// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! `efa-sim run`: its options, the command's environment, and the outcome.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use efa_sim_kernel::protocol::{FOLDER_VARIABLE, IN_PROCESS_VARIABLE, PROVIDER_VARIABLE};
use efa_sim_kernel::{Kernel, command_names};
use efa_sim_model::{Cluster, Config};

use crate::child::Child;
use crate::folder::Folder;
use crate::options::{DeviceOptions, FAULT_HELP};
use crate::provider;
use crate::server::Server;
use crate::signals::{self, Signals};
use crate::status::{CANNOT_EXECUTE, NOT_FOUND, RULE_BROKEN};

const LIBRARY: &str = "libefa_sim.so";
const AUDITOR: &str = "libefa_sim_audit.so";

#[derive(clap::Args)]
#[command(after_help = FAULT_HELP)]
pub struct Options {
    #[command(flatten)]
    device: DeviceOptions,
    /// Use this libefa, and fail if another one gets loaded
    #[arg(long, value_name = "FILE")]
    provider: Option<PathBuf>,
    /// Let the command run on after it has broken a rule
    #[arg(long)]
    keep_going: bool,
    /// Run the kernel side alone: nothing reads a doorbell or writes a ring
    #[arg(long, conflicts_with_all = ["reorder", "strict_cq"])]
    passive: bool,
    /// The library to preload, such as one built for an emulated architecture
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    fn config(&self) -> Result<Config> {
        let config = Config { passive: self.passive, ..self.device.config(&command_names())? };
        crate::options::check_faults(&config, &command_names())?;
        Ok(config)
    }

    /// Whether nothing needs a view of all processes, so that each can run its own kernel.
    fn in_process(&self) -> bool {
        self.passive && !self.device.observes()
    }

    fn command(&self, folder: &Folder, provider: Option<&Path>) -> Result<Command> {
        let library = find_library(self.library.as_deref())?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env(FOLDER_VARIABLE, folder.path());
        command.env_remove("SYSFS_PATH").env_remove(IN_PROCESS_VARIABLE).env_remove(PROVIDER_VARIABLE);
        append(&mut command, "LD_PRELOAD", folder.loadable_name(&library)?.as_os_str());
        if self.in_process() {
            command.env(IN_PROCESS_VARIABLE, self.device.devices.to_string());
        }
        if let Some(provider) = provider {
            command.env(PROVIDER_VARIABLE, provider);
            let auditor = library.with_file_name(AUDITOR);
            ensure!(auditor.is_file(), "--provider needs {}", auditor.display());
            append(&mut command, "LD_AUDIT", folder.loadable_name(&auditor)?.as_os_str());
            make_room_for_auditor(&mut command, &self.command);
            // libibverbs asks for a provider only if it is named here or in an efa.driver file.
            append(&mut command, "RDMAV_DRIVERS", "efa".as_ref());
        }
        Ok(command)
    }
}

/// Works around two things that glibc does only in a process with an auditor.
fn make_room_for_auditor(command: &mut Command, words: &[OsString]) {
    // Its clean-up for leak checkers frees memory that did not come from `malloc`.
    let mut valgrind = OsString::from("--run-libc-freeres=no ");
    valgrind.push(std::env::var_os("VALGRIND_OPTS").unwrap_or_default());
    command.env("VALGRIND_OPTS", valgrind);
    // It sizes thread-local storage before it has seen the libraries. Every thread's stack pays for
    // the reserve, so only programs that need it get it.
    if words.iter().any(|word| needs_large_tls(word.as_ref())) {
        append(command, "GLIBC_TUNABLES", "glibc.rtld.optional_static_tls=1048576".as_ref());
    }
}

fn needs_large_tls(path: &Path) -> bool {
    let mut start = Vec::new();
    let is_read =
        path.is_file() && File::open(path).and_then(|file| file.take(1 << 20).read_to_end(&mut start)).is_ok();
    let names = |library: &[u8]| start.split(|&byte| byte == 0).any(|string| string.starts_with(library));
    is_read && (names(b"libtsan.so") || names(b"liblsan.so"))
}

/// Adds to a colon-separated list in the command's environment.
fn append(command: &mut Command, variable: &str, item: &OsStr) {
    let mut list = std::env::var_os(variable).unwrap_or_default();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(item);
    command.env(variable, list);
}

fn find_library(named: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = named {
        ensure!(path.is_file(), "the library {} is not a file", path.display());
        return Ok(path.canonicalize()?);
    }
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    let beside = program.parent().unwrap_or(&program);
    let multiarch = format!("../lib/{}-linux-gnu/efa-sim", std::env::consts::ARCH);
    let places = [".", "../lib/efa-sim", "../lib64/efa-sim", &multiarch];
    let found = places.iter().find_map(|place| beside.join(place).join(LIBRARY).canonicalize().ok());
    found.with_context(|| {
        format!("{LIBRARY} is neither in {} nor in ../lib/efa-sim; name it with --library", beside.display())
    })
}

pub fn run(options: Options) -> Result<ExitCode> {
    let config = options.config()?;
    let provider = options.provider.as_deref().map(provider::locate).transpose()?;
    let (reports, trace) = options.device.open_reports()?;
    let cluster = Cluster::new(config, trace);

    // From here on a signal must not end us before the folder is removed.
    let signals = Signals::catch()?;
    let folder = Folder::create(&cluster)?;
    let command = options.command(&folder, provider.as_deref())?;
    let mut server = Server::new(Kernel::new(cluster), folder, provider, !options.in_process(), reports)?;
    let child = match Child::spawn(command, signals) {
        Ok(child) => child,
        Err(error) => {
            eprintln!("efa-sim: cannot run {}: {error}", options.command[0].to_string_lossy());
            return Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }.into());
        }
    };
    let status = server.run(&child, options.keep_going)?;
    let (stats, reports) = server.finish();
    reports.finish(&stats)?;
    if !stats.violations.is_empty() {
        eprintln!("efa-sim: the run failed, because of the violations above");
        return Ok(RULE_BROKEN.into());
    }
    Ok(match status.signal() {
        Some(signal) => signals::die_of(signal),
        None => status.code().map_or(ExitCode::FAILURE, |code| (code as u8).into()),
    })
}
