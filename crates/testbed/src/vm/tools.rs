// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! QEMU, virtiofsd and busybox, run from Debian's packages without being installed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail};

use crate::Missing;
use crate::debian::Archive;

/// The unpacked programs that make a virtual machine.
pub(super) struct Tools {
    root: PathBuf,
}

impl Tools {
    /// Gets the programs, unless they are in the cache.
    pub fn get() -> Result<Self> {
        if env::consts::ARCH != "x86_64" {
            bail!(Missing("the virtual machine needs an x86-64 host, since it runs the host's programs".into()));
        }
        // QEMU has had a vfio-user client since 10.1, which is newer than Debian 13's.
        let archive = Archive::suites(&["trixie", "trixie-backports"]);
        Ok(Self { root: archive.unpack(&["qemu-system-x86", "virtiofsd", "busybox-static"])? })
    }

    /// The command that starts QEMU, with its own libraries and firmware.
    pub fn qemu(&self) -> Command {
        let mut command = self.with_own_libraries("usr/bin/qemu-system-x86_64");
        command.env("QEMU_MODULE_DIR", self.libraries().join("qemu"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            command.arg("-L").arg(self.root.join(firmware));
        }
        command
    }

    /// The command that starts the server of the host's files.
    pub fn virtiofsd(&self) -> Command {
        self.with_own_libraries("usr/libexec/virtiofsd")
    }

    /// The statically linked busybox, which runs on the host and in a guest alike.
    pub fn busybox_file(&self) -> PathBuf {
        self.root.join("usr/bin/busybox")
    }

    /// One of busybox's commands, such as `tar`.
    pub fn busybox(&self, name: &str) -> Command {
        let mut command = Command::new(self.busybox_file());
        command.arg(name);
        command
    }

    fn libraries(&self) -> PathBuf {
        self.root.join("usr/lib/x86_64-linux-gnu")
    }

    /// The host's C library may be too old, so the program starts through its own dynamic linker.
    fn with_own_libraries(&self, program: &str) -> Command {
        let mut command = Command::new(self.libraries().join("ld-linux-x86-64.so.2"));
        command.arg("--library-path").arg(self.libraries()).arg(self.root.join(program));
        command
    }
}
