// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The QEMU process: its command line, and its monitor.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdout, Stdio};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::child::OwnedChild;
use super::tools::Tools;

/// The files that QEMU expects in its working folder when it starts.
pub(super) const INITRAMFS: &str = "initramfs";
pub(super) const FILE_SERVER_SOCKET: &str = "files";
pub(super) const AGENT_SOCKET: &str = "agent";

/// Besides quietening the kernel, these leave out what is slow under emulation and of no use here.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 mitigations=off nokaslr no_timer_check tsc=reliable \
     cryptomgr.notests rcupdate.rcu_expedited=1 initcall_blacklist=load_system_certificate_list,btf_module_init";

/// How the guest's instructions are run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accelerator {
    /// By the processor, through `/dev/kvm`.
    Kvm,
    /// By QEMU's emulator.
    Software,
}

impl Accelerator {
    /// KVM if this user can have it.
    ///
    /// Some sandboxes offer `/dev/kvm` without the processor's help, and it cannot run an ordinary kernel.
    pub fn best() -> Self {
        let processor = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let assisted = processor.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
        let allowed = || File::options().read(true).write(true).open("/dev/kvm").is_ok();
        if assisted && allowed() { Self::Kvm } else { Self::Software }
    }
}

/// A running QEMU, whose standard input and output are its monitor.
pub(super) struct Qemu {
    process: OwnedChild,
    replies: BufReader<ChildStdout>,
}

impl Qemu {
    /// Starts a machine with no network and no disk. The console and QEMU's own messages go to `log`.
    ///
    /// The machine is paused until it is told to `resume`. By then, `folder` is no longer needed.
    pub fn start(
        tools: &Tools,
        folder: &Path,
        kernel: &Path,
        (accelerator, memory_mib): (Accelerator, u32),
        log: &File,
    ) -> Result<Self> {
        let mut command = tools.qemu();
        command
            .args(match accelerator {
                Accelerator::Kvm => ["-accel", "kvm", "-cpu", "host"],
                Accelerator::Software => ["-accel", "tcg", "-cpu", "max"],
            })
            // This board takes devices at any time, with no bridges to plug them into.
            .args(["-machine", "pc,memory-backend=ram", "-smp", "2", "-m", &memory_mib.to_string()])
            .args(["-global", "i440FX-pcihost.pci-hole64-size=32G"])
            // The device and the file server reach the guest's memory through its descriptor.
            .args(["-object", &format!("memory-backend-memfd,id=ram,size={memory_mib}M,share=on")])
            .args(["-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot", "-S"])
            .args(["-qmp", "stdio", "-chardev", "file,id=log,path=/dev/stderr,append=on", "-serial", "chardev:log"])
            .args(["-chardev", &format!("socket,id=files,path={FILE_SERVER_SOCKET}")])
            .args(["-device", "vhost-user-fs-pci,chardev=files,tag=host"])
            .args(["-chardev", &format!("socket,id=agent,path={AGENT_SOCKET}")])
            .args(["-device", "virtio-serial,max_ports=2", "-device", "virtserialport,chardev=agent"])
            .args(["-append", KERNEL_ARGUMENTS, "-initrd", INITRAMFS, "-kernel"])
            .arg(kernel)
            .current_dir(folder);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?).spawn();
        let mut process = OwnedChild(child.context("cannot start QEMU")?);
        let replies = BufReader::new(process.0.stdout.take().context("no pipe from QEMU")?);
        let mut qemu = Self { process, replies };
        qemu.execute("qmp_capabilities", json!({}))?;
        Ok(qemu)
    }

    /// Lets the stopped machine run.
    pub fn resume(&mut self) -> Result<()> {
        self.execute("cont", json!({}))
    }

    /// Adds the device that is served at `socket`.
    pub fn plug(&mut self, socket: &Path) -> Result<()> {
        let socket = json!({ "type": "unix", "path": socket.to_str().context("the socket's path is not UTF-8")? });
        // By default QEMU gives up on a reply after 5 seconds, which a loaded machine can exceed.
        let device = json!({ "driver": "vfio-user-pci", "socket": socket, "x-msg-timeout": 60_000 });
        self.execute("device_add", device)
    }

    fn execute(&mut self, name: &str, arguments: Value) -> Result<()> {
        let requests = self.process.0.stdin.as_mut().context("no pipe to QEMU")?;
        writeln!(requests, "{}", json!({ "execute": name, "arguments": arguments })).context("QEMU has ended")?;
        // A greeting and events come on the same stream.
        for line in (&mut self.replies).lines() {
            let reply: Value = serde_json::from_str(&line?)?;
            if let Some(error) = reply.get("error") {
                bail!("QEMU refused {name}: {}", error["desc"]);
            }
            if reply.get("return").is_some() {
                return Ok(());
            }
        }
        bail!("QEMU has ended")
    }
}
