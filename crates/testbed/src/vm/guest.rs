// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! A booted guest: running commands in it, and changing its devices.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::agent::Agent;
use super::child::OwnedChild;
use super::kernel::Kernel;
use super::qemu::{AGENT_SOCKET, Accelerator, FILE_SERVER_SOCKET, INITRAMFS, Qemu};
use super::tools::Tools;
use crate::{CProgram, CommandExt, RdmaCore, describe, root};

/// For a boot or a test's command. Emulation on a loaded machine is very slow.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// The machine's one bus has 32, of which its own devices take four.
const SLOTS: usize = 28;

/// The virtual hardware of a guest, and its kernel.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Which Linux it runs.
    pub kernel: Kernel,
    /// How its instructions are run.
    pub accelerator: Accelerator,
    /// Its memory. The host provides only what is touched.
    pub memory_mib: u32,
}

impl From<Kernel> for Settings {
    fn from(kernel: Kernel) -> Self {
        Self { kernel, accelerator: Accelerator::best(), memory_mib: 1024 }
    }
}

/// A virtual machine that runs the host's programs as root, one command at a time.
///
/// It sees the host's files read-only and has no network but loopback. Dropping it switches it off.
pub struct Guest {
    agent: Agent,
    qemu: Qemu,
    _file_server: OwnedChild,
    log: File,
    busybox: PathBuf,
    /// How many devices the driver has, and how many slots are taken.
    devices: usize,
    slots_used: usize,
}

impl Guest {
    /// Boots a guest with the devices that are served at `sockets`, after getting what the cache lacks.
    pub fn boot(settings: impl Into<Settings>, sockets: &[PathBuf]) -> Result<Self> {
        let Settings { kernel, accelerator, memory_mib } = settings.into();
        ensure!(sockets.len() <= SLOTS, "a guest has room for only {SLOTS} devices");
        let tools = Tools::get()?;
        let kernel = kernel.folder(&tools)?;
        let temporary = tempfile::tempdir()?;
        let folder = temporary.path();
        write_initramfs(&tools, &kernel, folder)?;
        let log = File::options().create(true).read(true).append(true).open(folder.join("log"))?;
        let file_server = serve_files(&tools, UnixListener::bind(folder.join(FILE_SERVER_SOCKET))?, &log)?;
        let listener = UnixListener::bind(folder.join(AGENT_SOCKET))?;

        let start = || {
            let mut qemu = Qemu::start(&tools, folder, &kernel.join("vmlinuz"), (accelerator, memory_mib), &log)?;
            sockets.iter().try_for_each(|socket| qemu.plug(socket))?;
            qemu.resume()?;
            anyhow::Ok((qemu, listener.accept()?.0))
        };
        let (qemu, stream) = start().map_err(|error| with_log(error, &log))?;
        // Now nothing is left behind, however this process ends.
        drop(temporary);
        let agent = Agent::meet(stream, TIME_LIMIT).map_err(|error| with_log(error, &log))?;
        let (busybox, devices) = (tools.busybox_file(), sockets.len());
        let mut guest = Self { agent, qemu, _file_server: file_server, log, busybox, devices, slots_used: devices };
        guest.check_devices("true")?;
        Ok(guest)
    }

    /// Runs `command` with no input, and returns how it ended and what it printed.
    ///
    /// Whatever it leaves running is killed. After an error, the guest is of no further use.
    pub fn output(&mut self, command: &Command) -> Result<Output> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        self.agent.start(command)?;
        self.agent.close_input()?;
        let status = self.agent.wait(&mut stdout, &mut stderr, Some(TIME_LIMIT)).map_err(|error| {
            let printed = String::from_utf8_lossy(&[&stdout[..], &stderr].concat()).into_owned();
            with_log(anyhow!("{}: {error}\n{printed}", command.get_program().to_string_lossy()), &self.log)
        })?;
        Ok(Output { status, stdout, stderr })
    }

    /// Returns the standard output of a command that must succeed.
    pub fn stdout_text(&mut self, command: &Command) -> Result<String> {
        let output = self.output(command)?;
        ensure!(output.status.success(), "{}: {}", command.get_program().to_string_lossy(), describe(&output));
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Returns the standard output of a script for busybox's shell, which must succeed.
    pub fn shell(&mut self, script: &str) -> Result<String> {
        self.stdout_text(Command::new(&self.busybox).args(["sh", "-ec", script]))
    }

    /// Runs a last command, with our own standard streams and no time limit.
    pub fn run_attached(mut self, command: &Command) -> Result<ExitStatus> {
        self.agent.start(command)?;
        self.agent.forward_input()?;
        self.agent.wait(&mut io::stdout(), &mut io::stderr(), None).map_err(|error| match error.is::<io::Error>() {
            // Our own streams failed, which the guest's log would not explain.
            true => error,
            false => with_log(error, &self.log),
        })
    }

    /// Adds the devices that are served at `sockets`, and waits until the driver has taken them.
    pub fn plug(&mut self, sockets: &[PathBuf]) -> Result<()> {
        ensure!(sockets.len() <= self.free_slots(), "the guest has no more slots for devices");
        self.devices += sockets.len();
        self.slots_used += sockets.len();
        sockets.iter().try_for_each(|socket| self.qemu.plug(socket))?;
        // The scan waits for one that the kernel has begun by itself.
        self.check_devices("echo 1 > /sys/bus/pci/rescan")
    }

    /// Takes every device from the driver, after which their servers may end.
    ///
    /// They keep their slots, because QEMU 11.1 fails an assertion when a vfio-user device is removed.
    pub fn unplug(&mut self) -> Result<()> {
        self.devices = 0;
        self.check_devices(
            "cd /sys/bus/pci/drivers/efa; for slot in 0000:*; do [ ! -e $slot ] || echo $slot > unbind; done",
        )
    }

    /// How many more devices the guest can be given in its life.
    pub fn free_slots(&self) -> usize {
        SLOTS - self.slots_used
    }

    /// Runs `script`, after which the driver must have exactly our devices.
    fn check_devices(&mut self, script: &str) -> Result<()> {
        let found = self.shell(&format!("{script}; echo /sys/class/infiniband_verbs/*"))?.matches("/uverbs").count();
        let expected = self.devices;
        ensure!(found == expected, "the driver has {found} devices, not {expected}:\n{}", self.shell("dmesg | tail")?);
        Ok(())
    }
}

/// Adds what the guest's console, QEMU and the file server have printed.
fn with_log(error: anyhow::Error, mut log: &File) -> anyhow::Error {
    let mut bytes = Vec::new();
    let _ = log.rewind().and_then(|()| log.read_to_end(&mut bytes));
    anyhow!("{error:#}\nThe virtual machine's log:\n{}", String::from_utf8_lossy(&bytes))
}

/// Starts the server behind the guest's root file system, which takes `listener` as its standard input.
fn serve_files(tools: &Tools, listener: UnixListener, log: &File) -> Result<OwnedChild> {
    let mut command = tools.virtiofsd();
    command
        .args(["--fd=0", "--shared-dir=/", "--readonly", "--cache=always", "--log-level=error"])
        // Its sandbox needs privilege, and would have nothing to hide when the whole tree is shared.
        .args(["--sandbox=none", "--inode-file-handles=never"])
        .stdin(std::os::fd::OwnedFd::from(listener))
        .stdout(Stdio::null())
        .stderr(log.try_clone()?);
    Ok(OwnedChild(command.spawn().context("cannot start virtiofsd")?))
}

/// Packs busybox, the kernel's modules, the first program and a link to the agent into one file in `folder`.
fn write_initramfs(tools: &Tools, kernel: &Path, folder: &Path) -> Result<()> {
    let agent = CProgram::new("agent").standalone().source("crates/testbed/vm/agent.c").build(&RdmaCore::latest()?)?;
    let tree = folder.join("tree");
    fs::create_dir(&tree)?;
    tools.busybox("cp").arg("-r").args([&kernel.join("modules"), &tools.busybox_file(), &tree]).run()?;
    fs::copy(root().join("crates/testbed/vm/init.sh"), tree.join("init"))?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
    symlink(agent.canonicalize()?, tree.join("agent"))?;
    let script = format!("find . | cpio -o -H newc > ../{INITRAMFS}");
    tools.busybox("sh").args(["-c", &script]).current_dir(tree).stdout_text().map(drop)
}
