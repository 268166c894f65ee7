//! `efa-sim run`: its options, the command's environment, and the outcome.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use efa_sim_model::fault::Fault;
use efa_sim_model::identity::MAX_DEVICES;
use efa_sim_model::protocol::{FOLDER_VARIABLE, IN_PROCESS_VARIABLE, PROVIDER_VARIABLE};
use efa_sim_model::{Config, Machine};

use crate::child::{self, Child};
use crate::folder::Folder;
use crate::server::Server;
use crate::{load_profile, provider};

const LIBRARY: &str = "libefa_sim.so";
const AUDITOR: &str = "libefa_sim_audit.so";
const RULE_BROKEN: u8 = 123;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

const FAULT_HELP: &str = "\
Faults (without nth or share, a fault hits every time):
  status:code=CODE[,nth=N|share=P]        a work request fails with this status
  ud-loss[:nth=N|share=P]                 a datagram never arrives
  delay:time=T[,nth=N|share=P]            a work request is held back
  counter-lag:time=T                      completion counters reach memory late
  command[:nth=N|share=P][,errno=E][,name=COMMAND]
                                          a kernel command fails
  vanish:request=N|command=N|after=T[,device=INDEX]
                                          the device disappears

The exit status is the command's, or 123 if it broke a rule of the device, 125 if efa-sim
itself failed, 126 or 127 if the command could not be started.";

#[derive(clap::Args)]
#[command(after_help = FAULT_HELP)]
pub struct Options {
    /// The device's shape: efa0, efa1, full, or a TOML file
    #[arg(long, value_name = "NAME|FILE", default_value = "full")]
    profile: PathBuf,
    /// Use this libefa, and fail if another one gets loaded
    #[arg(long, value_name = "FILE")]
    provider: Option<PathBuf>,
    /// How many NICs the fabric has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=MAX_DEVICES as i64))]
    devices: u8,
    /// Deliver SRD requests out of order
    #[arg(long)]
    reorder: bool,
    /// Inject a fault; may be repeated
    #[arg(long = "fault", value_name = "KIND:KEY=VALUE,...")]
    faults: Vec<Fault>,
    /// Seed for --reorder and for faults with a share
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print each QP's traffic and each process's leaks at the end, or write them to FILE as JSON
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    stats: Option<Option<PathBuf>>,
    /// Print every command, WQE and CQE, or write them to FILE
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    trace: Option<Option<PathBuf>>,
    /// Catch every CQ overrun, in programs that poll only with ibv_poll_cq
    #[arg(long)]
    strict_cq: bool,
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
        let devices = self.devices.into();
        for fault in &self.faults {
            match fault {
                Fault::Vanish(device, _) if device.0 >= devices => {
                    bail!("there is no device {} to vanish: they count from 0", device.0)
                }
                Fault::Status(..) | Fault::UdLoss(_) | Fault::Delay(..) if self.passive => {
                    bail!("--passive runs no work requests for a fault to hit")
                }
                _ => {}
            }
        }
        Ok(Config {
            profile: load_profile(&self.profile)?,
            devices,
            passive: self.passive,
            reorder: self.reorder,
            strict_cq: self.strict_cq,
            seed: self.seed,
            faults: self.faults.clone(),
            stats: self.stats.is_some(),
        })
    }

    /// Whether nothing needs a view of all processes, so that each can run its own kernel.
    fn in_process(&self) -> bool {
        self.passive && self.faults.is_empty() && self.stats.is_none() && self.trace.is_none()
    }

    fn command(&self, folder: &Folder, provider: Option<&Path>) -> Result<Command> {
        let library = find_library(self.library.as_deref())?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env(FOLDER_VARIABLE, folder.path());
        command.env_remove("SYSFS_PATH").env_remove(IN_PROCESS_VARIABLE).env_remove(PROVIDER_VARIABLE);
        append(&mut command, "LD_PRELOAD", folder.loadable_name(&library)?.as_os_str());
        if self.in_process() {
            command.env(IN_PROCESS_VARIABLE, self.devices.to_string());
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

/// The file that an option names, or else standard error.
fn sink(path: Option<&PathBuf>) -> Result<Box<dyn Write>> {
    Ok(match path {
        Some(path) => Box::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?),
        None => Box::new(std::io::stderr()),
    })
}

pub fn run(options: Options) -> Result<ExitCode> {
    let config = options.config()?;
    let provider = options.provider.as_deref().map(provider::locate).transpose()?;
    let trace = options.trace.as_ref().map(|path| sink(path.as_ref())).transpose()?;
    let stats_sink = options.stats.as_ref().map(|path| sink(path.as_ref())).transpose()?;

    // From here on a signal must not end us before the folder is removed.
    let signals = child::catch_signals()?;
    let folder = Folder::create(&config)?;
    let command = options.command(&folder, provider.as_deref())?;
    let mut server = Server::new(Machine::new(config, trace), folder, provider, !options.in_process())?;
    let child = match Child::spawn(command, signals) {
        Ok(child) => child,
        Err(error) => {
            eprintln!("efa-sim: cannot run {}: {error}", options.command[0].to_string_lossy());
            return Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }.into());
        }
    };
    let status = server.run(&child, options.keep_going)?;
    let stats = server.finish();

    if let Some(mut sink) = stats_sink {
        let text = match options.stats {
            Some(Some(_)) => serde_json::to_string_pretty(&stats)? + "\n",
            _ => stats.to_string(),
        };
        sink.write_all(text.as_bytes()).context("cannot write the statistics")?;
    }
    if !stats.violations.is_empty() {
        eprintln!("efa-sim: the run failed, because of the violations above");
        return Ok(RULE_BROKEN.into());
    }
    Ok(match status.signal() {
        Some(signal) => child::die_of(signal),
        None => status.code().map_or(ExitCode::FAILURE, |code| (code as u8).into()),
    })
}
