// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The footprint of loading, for each way to install the provider and each way in which a program gets it.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use testbed::{CProgram, RdmaCore, artefacts, cache, time_limited};

use crate::footprint::{Footprint, check_listed};
use crate::programs::{source, trial};

/// How a job comes to have our provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Install {
    /// It stands where the stock one stood, as after installing a package.
    Replaced,
    /// `LD_PRELOAD` names it.
    Preloaded,
    /// The job runs under `libefa-run`.
    Launched,
}

/// Each way's name, whether the program is linked with the libraries, and the arguments of `c/load.c`.
const WAYS: [(&str, bool, [&str; 2]); 4] = [
    ("linked", true, ["-", "local"]),
    ("local", false, ["libefa.so.1", "local"]),
    ("global", false, ["libefa.so.1", "global"]),
    ("plugin", false, ["libibverbs.so.1", "local"]),
];

/// The system calls with which libibverbs and the various releases of glibc find and map a library.
const LOADING_CALLS: &str =
    "access close fstat getdents64 geteuid getuid mmap mprotect munmap newfstatat openat read stat";

/// Returns the tests of this file.
pub fn trials(rdma: &RdmaCore) -> Vec<Trial> {
    let test = |install| trial(&format!("footprint::loading[{install:?}]"), rdma, move |rdma| compare(rdma, install));
    [Install::Replaced, Install::Preloaded, Install::Launched].map(test).into()
}

fn compare(rdma: &RdmaCore, install: Install) -> Result<()> {
    let (original, folder) = (rdma.with_abi(&rdma.abi()?)?, cache::scratch_dir()?);
    let copy = |name: &str| original.copy_to(&folder.path().canonicalize()?.join(name));
    let (reference, host, mut ours) = (copy("c")?, copy("r")?, artefacts::provider()?);
    let launcher: Vec<OsString> = match install {
        Install::Replaced => {
            let place = host.stock_provider()?;
            fs::copy(&ours, &place)?;
            ours = place;
            Vec::new()
        }
        Install::Preloaded => {
            let script = r#"LD_PRELOAD="$LD_PRELOAD $0" exec "$@""#;
            vec!["sh".into(), "-c".into(), script.into(), ours.clone().into()]
        }
        Install::Launched => {
            ours = artefacts::libefa_run()?.with_file_name("libefa.so");
            vec![artefacts::libefa_run()?.into()]
        }
    };
    let mut excesses = Vec::new();
    for (way, is_linked, arguments) in WAYS {
        let program = program(rdma, is_linked)?;
        let stock = trace(&reference, &[], &program, arguments, &reference.stock_provider()?)?;
        excesses.extend(trace(&host, &launcher, &program, arguments, &ours).context(way)?.beyond(&stock));
    }
    // Whether the heap must grow is a matter of luck, and the note of `memory` shows what was used of it.
    excesses.retain(|excess| excess.thing != "brk");
    for excess in excesses.iter_mut().filter(|excess| LOADING_CALLS.split(' ').any(|call| call == excess.thing)) {
        excess.thing = "file access".into();
    }
    // What one way to install takes is not thereby allowed to the others.
    for excess in excesses.iter_mut().filter(|excess| excess.step == "loading") {
        excess.step = format!("{install:?}").to_lowercase();
    }
    check_listed(&excesses)
}

/// The program has no RPATH, so that it takes the libraries of whichever host it runs on.
fn program(rdma: &RdmaCore, is_linked: bool) -> Result<PathBuf> {
    let mut program = CProgram::new("load").standalone().source(source("load")).source(source("note"));
    if is_linked {
        program = program.library("-Wl,--no-as-needed,--allow-shlib-undefined");
        program = program.library(rdma.libibverbs()?).library(rdma.stock_provider()?);
    }
    program.library("-rdynamic").library("-ldl").build(rdma)
}

fn trace(
    host: &RdmaCore,
    launcher: &[OsString],
    program: &Path,
    arguments: [&str; 2],
    provider: &Path,
) -> Result<Footprint> {
    let (footprint, served_by) = Footprint::trace("loading", |strace| {
        let mut command = time_limited(artefacts::efa_sim()?, Duration::from_secs(60));
        command.args(["run", "--passive", "--"]).args(launcher).args(strace).arg(program).args(arguments);
        command.env("LD_LIBRARY_PATH", &host.lib_dir).env("XDG_CACHE_HOME", &host.prefix);
        Ok(command)
    })?;
    ensure!(Path::new(served_by.trim()).canonicalize()? == provider, "{served_by} served the device");
    Ok(footprint)
}
