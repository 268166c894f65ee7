// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only

//! `libefa-run`: runs a job on the libefa-rs provider, with nothing installed.
//!
//! A program asks for its provider by three names. `libefa.so.1` and `libefa.so` get a small preloaded library, which
//! passes each call on to the provider. The third is libibverbs' plugin, for which `RDMAV_DRIVERS` names the provider
//! itself. This program sets those variables and then becomes the command.

// Rust's own `main` would ignore SIGPIPE and reopen closed descriptors, and the command would inherit both.
#![no_main]

mod host;
mod links;

use std::ffi::{CString, OsStr, OsString, c_int};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::{env, fmt, iter, ptr};

use anyhow::{Context, Result, bail, ensure};

use host::Host;
use links::{PLUGIN, PRELOAD, PROVIDER, REQUIRE};

const HELP: &str = "\
Runs a job on the libefa-rs provider for EFA, with nothing installed.

Usage: libefa-run [--stock] [--require] [--] COMMAND...

Options:
      --stock    Run the job on rdma-core's own provider
      --require  End any process that would get an EFA from another provider than libefa-rs
  -h, --help     Print this help
  -V, --version  Print the version
";

/// The exit status of a failure of this program's own, as `env` and `efa-sim` have it.
const FAILED: c_int = 125;

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    run().unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        FAILED
    })
}

fn run() -> Result<c_int> {
    let (mut stock, mut require) = (false, false);
    let mut words = env::args_os().skip(1).peekable();
    while let Some(option) = words.next_if(|word| word.as_bytes().starts_with(b"-")) {
        match option.as_bytes() {
            b"--" => break,
            b"--stock" => stock = true,
            b"--require" => require = true,
            b"-h" | b"--help" => return print(HELP),
            b"-V" | b"--version" => return print(concat!("libefa-run ", env!("CARGO_PKG_VERSION"), "\n")),
            _ => bail!("unknown option {option:?}; try --help"),
        }
    }
    let command: Vec<_> = words.collect();
    let program = command.first().context("no command to run; try --help")?;
    ensure!(!(stock && require), "--stock asks for the stock provider, and --require forbids it");

    // An outer libefa-run may have been another installation's. Its --require holds unless this one says --stock.
    edit_list("LD_PRELOAD", None, |item| !(is_named(item, PRELOAD) || stock && is_named(item, REQUIRE)));
    edit_list("RDMAV_DRIVERS", None, |item| !is_named(item, PLUGIN));
    let is_disabled = env::var_os("LIBEFA_DISABLE").is_some_and(|value| !value.is_empty() && value != "0");
    if stock {
        // The host's own provider may be libefa-rs.
        set("LIBEFA_DISABLE", "1".as_ref());
    } else if require || !is_disabled {
        use_ours(program, require)?;
    }

    let error = execute(&command)?;
    say(format_args!("cannot run {program:?}: {error}"));
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

/// Sets the variables that give `program` our provider, unless that could keep it from starting.
fn use_ours(program: &OsStr, require: bool) -> Result<()> {
    let home = env::current_exe().context("cannot find this program's own file")?.with_file_name("");
    for name in [PROVIDER, PRELOAD, REQUIRE] {
        ensure!(home.join(name).is_file(), "{:?} is missing", home.join(name));
    }
    let host = Host::of(program);
    if let Some((library, version)) = host.libefa_newer_than(&home.join(PROVIDER))? {
        let why = format!("{library:?} has {}, and this version of libefa-rs has not", version.escape_debug());
        ensure!(!require, "--require cannot be met: {why}");
        say(format_args!("running on the stock provider, because {why}"));
        return Ok(());
    }

    let folder = links::make(&home, &host.abis())?;
    for name in iter::once(PRELOAD).chain(require.then_some(REQUIRE)) {
        edit_list("LD_PRELOAD", Some(folder.join(name).as_ref()), |item| !is_named(item, name));
    }
    // libibverbs reads the older name only if the newer is not set.
    if let (None, Some(drivers)) = (env::var_os("RDMAV_DRIVERS"), env::var_os("IBV_DRIVERS")) {
        set("RDMAV_DRIVERS", &drivers);
    }
    edit_list("RDMAV_DRIVERS", Some(folder.join(PLUGIN).as_ref()), |_| true);
    // AddressSanitizer refuses to start behind any preloaded library, though ours replace none of its functions.
    let option = "verify_asan_link_order=0".as_ref();
    edit_list("ASAN_OPTIONS", Some(option), |item| item != option);
    Ok(())
}

fn is_named(path: &OsStr, name: &str) -> bool {
    Path::new(path).file_name() == Some(name.as_ref())
}

/// Puts `first` at the head of a variable's colon-separated list, and drops each item that `keep` refuses.
fn edit_list(variable: &str, first: Option<&OsStr>, keep: impl Fn(&OsStr) -> bool) {
    let old = env::var_os(variable).unwrap_or_default();
    // The dynamic loader also splits its list at spaces.
    let items = old.as_bytes().split(|&byte| byte == b':' || byte == b' ' && variable == "LD_PRELOAD");
    let (kept, dropped): (Vec<_>, Vec<_>) = items.map(OsStr::from_bytes).partition(|item| keep(item));
    if first.is_some() || !dropped.is_empty() {
        let items: Vec<_> = first.into_iter().chain(kept).filter(|item| !item.is_empty()).collect();
        set(variable, &items.join(OsStr::new(":")));
    }
}

/// An empty value removes the variable. libibverbs would take an empty `RDMAV_DRIVERS` for the name of a driver.
fn set(variable: &str, value: &OsStr) {
    // SAFETY: this program has one thread.
    unsafe { if value.is_empty() { env::remove_var(variable) } else { env::set_var(variable, value) } }
}

/// Becomes the command, or returns why not. `Command::exec` would reset SIGPIPE, even if our caller ignores it.
fn execute(command: &[OsString]) -> Result<io::Error> {
    let words = command.iter().map(|word| CString::new(word.clone().into_vec())).collect::<Result<Vec<_>, _>>()?;
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    // SAFETY: these are C strings that outlive the call, and a null pointer ends the list.
    unsafe { libc::execvp(pointers[0], pointers.as_ptr()) };
    Ok(io::Error::last_os_error())
}

fn print(text: &str) -> Result<c_int> {
    io::stdout().write_all(text.as_bytes())?;
    Ok(0)
}

/// One `write` keeps the line whole among those of other ranks.
fn say(text: fmt::Arguments) {
    let _nobody_to_tell = io::stderr().write_all(format!("libefa-run: {text}\n").as_bytes());
}
