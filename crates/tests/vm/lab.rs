// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! One guest of each kernel, shared by the tests because booting takes longer than most of them.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;
use testbed::vm::{self, Guest, Kernel, PciSim};
use testbed::{CProgram, Provider, RdmaCore, describe};

/// What Linux 6.1 does not pass on from a device, or does not offer, as keys of a profile.
pub const OLD_KERNEL_LIMITS: &str = "counters=false request_id_64=false inline_size_ex=0 rdma_write=false \
     unsolicited_write_recv=false data_polling_128=false cq_external_memory=false port_speed=false dmabuf=false";

static MACHINES: [Mutex<Option<Machine>>; 2] = [const { Mutex::new(None) }; 2];

/// A running `efa-sim pci`, with its messages and statistics in files.
pub struct Devices {
    pub sim: PciSim,
    folder: TempDir,
}

/// What `efa-sim pci` had to say at its end.
pub struct Report {
    pub stats: Value,
    /// The broken rules.
    pub messages: String,
    pub exit_code: Option<i32>,
}

impl Devices {
    pub fn start(options: &[OsString]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let stats = format!("--stats={}", folder.path().join("stats").display()).into();
        let messages = fs::File::create(folder.path().join("messages"))?;
        let sim = PciSim::start_with_stderr(options.iter().chain([&stats]), messages.into());
        let sim = sim.with_context(|| fs::read_to_string(folder.path().join("messages")).unwrap_or_default())?;
        Ok(Self { sim, folder })
    }

    fn messages(&self) -> Result<String> {
        Ok(fs::read_to_string(self.folder.path().join("messages"))?)
    }

    pub fn stop(self) -> Result<Report> {
        let exit_code = self.sim.stop()?.code();
        let read = |name| fs::read_to_string(self.folder.path().join(name));
        let messages = read("messages")?;
        Ok(Report { stats: serde_json::from_str(&read("stats")?).context(messages.clone())?, messages, exit_code })
    }
}

impl Report {
    /// Fails if a rule was broken.
    pub fn clean(self) -> Result<Self> {
        ensure!(self.exit_code == Some(0), "efa-sim ended with {:?}: {}", self.exit_code, self.messages);
        Ok(self)
    }

    /// The bytes that all QPs moved in one kind of operation.
    pub fn bytes(&self, operation: &str) -> u64 {
        self.stats["qps"].as_array().into_iter().flatten().filter_map(|qp| qp[operation]["bytes"].as_u64()).sum()
    }
}

struct Machine {
    guest: Guest,
    /// The device that the last test left plugged in, and the options that it was started with.
    shared: Option<(Vec<OsString>, Devices)>,
}

/// A test's exclusive use of a guest.
pub struct Turn(MutexGuard<'static, Option<Machine>>);

impl Turn {
    /// Waits for the guest, and boots it if there is none or if the last one has no room for another device.
    pub fn take(kernel: Kernel) -> Result<Self> {
        let mut slot = MACHINES[kernel as usize].lock().unwrap_or_else(PoisonError::into_inner);
        if slot.as_ref().is_none_or(|machine| machine.guest.free_slots() == 0) {
            *slot = None;
            let mut guest = Guest::boot(kernel, &[])?;
            // A CQ's dmabuf must be contiguous, so the fixture makes its dmabufs of huge pages.
            guest.shell("echo 64 > /proc/sys/vm/nr_hugepages")?;
            *slot = Some(Machine { guest, shared: None });
        }
        Ok(Self(slot))
    }

    fn machine(&mut self) -> &mut Machine {
        self.0.as_mut().expect("a turn has a machine")
    }

    /// Leaves the guest with no device. If it cannot be done, the next test gets a new guest.
    fn unplug(&mut self) -> Result<()> {
        let unplugged = self.machine().guest.unplug();
        self.machine().shared = None;
        unplugged.inspect_err(|_| *self.0 = None)
    }

    /// Runs `test` with just the devices at `sockets`, and then removes them.
    pub fn with<T>(mut self, sockets: &[PathBuf], test: impl FnOnce(&mut Guest) -> Result<T>) -> Result<T> {
        if self.machine().shared.is_some() {
            self.unplug()?;
        }
        let guest = &mut self.machine().guest;
        let outcome = guest.plug(sockets).and_then(|()| test(guest));
        let unplugged = self.unplug();
        outcome.and_then(|value| unplugged.map(|()| value))
    }
}

/// Runs `test` on new devices, which `efa-sim pci` serves with `options`.
pub fn on_new_device<T>(
    kernel: Kernel,
    options: &[impl AsRef<str>],
    test: impl FnOnce(&mut Guest) -> Result<T>,
) -> Result<(T, Report)> {
    let turn = Turn::take(kernel)?;
    let devices = Devices::start(&Vec::from_iter(options.iter().map(|option| option.as_ref().into())))?;
    let value = turn.with(devices.sim.sockets(), test)?;
    Ok((value, devices.stop()?))
}

/// Runs `test` on a device that the test before it may have used. No rule may be broken.
pub fn on_shared_device(
    kernel: Kernel,
    options: Vec<OsString>,
    test: impl FnOnce(&mut Guest) -> Result<()>,
) -> Result<()> {
    let mut turn = Turn::take(kernel)?;
    if turn.machine().shared.as_ref().is_some_and(|(current, _)| *current != options) {
        turn.unplug()?;
    }
    let Machine { guest, shared } = turn.machine();
    let outcome = (|| {
        let (_, devices) = match shared {
            Some(current) => current,
            None => {
                let devices = Devices::start(&options)?;
                guest.plug(devices.sim.sockets())?;
                shared.insert((options, devices))
            }
        };
        let (outcome, messages) = (test(guest), devices.messages()?);
        ensure!(messages.is_empty(), "{messages}");
        outcome
    })();
    if outcome.is_err() {
        let _ = turn.unplug();
    }
    outcome
}

/// Switches the guests off.
pub fn close() {
    MACHINES.iter().for_each(|machine| *machine.lock().unwrap_or_else(PoisonError::into_inner) = None);
}

/// The program that holds this folder's C cases.
pub fn cases_program(rdma: &RdmaCore) -> Result<PathBuf> {
    let program = CProgram::new("vm-cases").cases().rig().tap();
    ["guest", "mutate", "probe"]
        .iter()
        .fold(program, |all, file| all.source(format!("crates/tests/vm/c/{file}.c")))
        .build(rdma)
}

/// The command that runs one of those cases in a guest.
pub fn case(name: &str, provider: Provider) -> Result<Command> {
    let rdma = RdmaCore::latest()?;
    let mut command = vm::command(&rdma, provider, cases_program(&rdma)?)?;
    command.arg(name);
    Ok(command)
}

/// Runs a command from [`vm::command`] whose programs know nothing of the harness. It must succeed,
/// and the dynamic linker must have started the intended provider and no other. Returns its output.
pub fn run_checking_provider(guest: &mut Guest, command: &mut Command) -> Result<String> {
    let intended = command.get_envs().find_map(|(name, value)| value.filter(|_| name == "EFA_TEST_PROVIDER"));
    let intended = intended.context("the command names no provider")?.to_string_lossy().into_owned();
    let output = guest.output(command.env("LD_DEBUG", "libs").env("LD_DEBUG_OUTPUT", "/run/tmp/linker"))?;
    let started = guest.shell("cd /run/tmp; sed -n 's/.*calling init: //p' linker.*; rm linker.*")?;
    ensure!(output.status.success(), "{}", describe(&output));
    let is_provider = |path: &&str| *path == intended || path.contains("/libefa.so") || path.contains("/libefa-rdmav");
    let providers: Vec<_> = started.lines().filter(is_provider).collect();
    ensure!(
        !providers.is_empty() && providers.iter().all(|path| *path == intended),
        "the providers were {providers:?}"
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
