// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Virtual machines in which Linux's own EFA driver runs on `efa-sim pci`. docs/vm.md describes them.
//!
//! ```no_run
//! use testbed::vm::{self, Guest, Kernel, PciSim};
//! use testbed::{Provider, RdmaCore};
//!
//! let rdma = RdmaCore::latest()?;
//! let sim = PciSim::start(["--profile", "efa1"])?;
//! let mut guest = Guest::boot(Kernel::New, sim.sockets())?;
//! let text = guest.stdout_text(&vm::command(&rdma, Provider::Ours, "ibv_devinfo")?)?;
//! drop(guest);
//! sim.finish()?;
//! # anyhow::Ok(())
//! ```

mod agent;
mod child;
mod guest;
mod kernel;
mod pci_sim;
mod qemu;
mod tools;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::{env, iter};

use anyhow::{Result, ensure};
pub use guest::{Guest, Settings};
pub use kernel::Kernel;
pub use pci_sim::PciSim;
pub use qemu::Accelerator;

use crate::{Provider, RdmaCore, artefacts};

/// A command for a [`Guest`] that runs `program` on `rdma`'s libibverbs and on `provider`.
///
/// The C harness checks the mapped provider against `EFA_TEST_PROVIDER`, which is set here.
pub fn command(rdma: &RdmaCore, provider: Provider, program: impl AsRef<OsStr>) -> Result<Command> {
    let file = provider.path(rdma)?;
    let mut command = command_on_file(rdma, &file, program)?;
    command.env("EFA_TEST_PROVIDER", file).env("EFA_TEST_PROVIDER_KIND", provider.to_string());
    // This makes the fixture use real dmabufs.
    command.env("EFA_TEST_REAL_KERNEL", "true");
    Ok(command)
}

/// As [`command`], with the provider in the file whose absolute path is `provider`.
pub fn command_on_file(rdma: &RdmaCore, provider: &Path, program: impl AsRef<OsStr>) -> Result<Command> {
    // The dynamic linker's hook behind `efa-sim run --provider` works just as well without the rest.
    let auditor = artefacts::efa_sim()?.with_file_name("libefa_sim_audit.so");
    ensure!(auditor.is_file(), "no {}: run `cargo build --release`", auditor.display());
    let path = env::var_os("PATH").unwrap_or_default();
    let mut command = Command::new(program);
    command
        .env("PATH", env::join_paths(iter::once(rdma.prefix.join("bin")).chain(env::split_paths(&path)))?)
        .env("LD_LIBRARY_PATH", &rdma.lib_dir)
        .env("LD_AUDIT", auditor)
        .env("EFA_SIM_PROVIDER", provider)
        .env("RDMAV_DRIVERS", "efa");
    Ok(command)
}
