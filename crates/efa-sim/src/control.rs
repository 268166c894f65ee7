// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The control socket of a cluster: what `ctl` and `run --join` ask there, and what they are told.
//! Each message is one line of JSON.

use std::ffi::CString;
use std::io::{self, BufRead, BufReader, ErrorKind, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use efa_sim_kernel::protocol::socket_address;
use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::provider::Forced;

/// The socket's name in a cluster's folder. Each host's folder has a link to it.
pub const CONTROL_FILE: &str = "control";

/// The most descriptors that can come with a notice.
pub const MAX_DESCRIPTORS: usize = 8;

/// A change to a running cluster, or a question about it.
#[derive(clap::Subcommand, Serialize, Deserialize)]
pub enum Action {
    /// Let nothing through between two places
    Partition {
        /// HOST, or HOST/NIC with the NIC's name or index
        one: String,
        /// The same
        other: String,
        /// Cut only the way from the first to the second, which also loses its acknowledgements
        #[arg(long)]
        one_way: bool,
    },
    /// Make each request between two places take longer; 0s undoes it
    Delay {
        /// HOST, or HOST/NIC with the NIC's name or index
        one: String,
        /// The same
        other: String,
        /// Such as 5ms
        time: String,
    },
    /// End every partition and delay, or those between two places
    Heal {
        /// HOST, or HOST/NIC with the NIC's name or index
        #[arg(requires = "other")]
        one: Option<String>,
        /// The same
        other: Option<String>,
    },
    /// Inject a fault, which counts its events and its time from now
    Fault {
        #[arg(value_name = "KIND:KEY=VALUE,...")]
        spec: String,
        /// Only on this host or NIC
        #[arg(long, value_name = "HOST[/NIC]")]
        on: Option<String>,
    },
    /// Remove every fault; a device that has hung stays so
    ClearFaults,
    /// Kill a host's commands and silence its NICs, until a command joins it again
    KillHost { host: String },
    /// Print the statistics as JSON
    Stats,
    /// Kill every command, and end the cluster
    Stop,
}

/// What a client sends.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// From `ctl`. The answer is `Done` or `Refused`.
    Act(Action),
    /// Starts a job on a host, which lasts as long as the connection, or for a login as long as
    /// the cluster. `caller` is the job that a login comes from. The answer is `Joined` or `Refused`.
    Join { host: String, provider: Option<Forced>, is_login: bool, caller: Option<u64> },
    /// The job's command has ended, and whether it failed. The answer is `Done`, with any hint for the user.
    Leave { failed: bool },
}

/// What the cluster sends.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// The order has taken effect. The text, which may be empty, is for the user.
    Done(String),
    /// Why the order was not carried out.
    Refused(String),
    /// The number of the new job, and its host's name. The host's namespaces, if it has any, come with it.
    Joined { number: u64, host: String },
    /// One of the job's processes has broken a rule.
    Violation(String),
    /// One of them has done something that is usually wrong.
    Hazard(String),
    /// Why the job must end now.
    Kill(String),
}

/// A message as it goes over the socket.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages hold only strings and numbers");
    line.push(b'\n');
    line
}

/// A socket, and the descriptors that have come with what was read from it.
struct Receiver {
    socket: UnixStream,
    descriptors: Vec<OwnedFd>,
}

impl Read for Receiver {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            net::recvmsg(&self.socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        if received.flags.contains(net::ReturnFlags::CTRUNC) {
            // A command must not run outside its host for want of a free descriptor.
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        Ok(received.bytes)
    }
}

/// A client's connection.
pub struct Client {
    reader: BufReader<Receiver>,
    /// The real path of the cluster's folder.
    pub root: PathBuf,
}

impl Client {
    /// Connects to the cluster in `folder`, which may also be the folder of one of its hosts.
    pub fn connect(folder: &Path) -> Result<Self> {
        let attempt = || -> io::Result<Self> {
            let mut root = folder.join(CONTROL_FILE).canonicalize()?;
            root.pop();
            let (address, _folder) = socket_address(&CString::new(root.as_os_str().as_bytes())?, CONTROL_FILE)?;
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            net::connect(&socket, &address)?;
            Ok(Self { reader: BufReader::new(Receiver { socket: socket.into(), descriptors: Vec::new() }), root })
        };
        match attempt() {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                bail!("no cluster is running in {}: start one with `efa-sim serve`", folder.display())
            }
            result => result.with_context(|| format!("cannot reach the cluster in {}", folder.display())),
        }
    }

    /// Sends an order. If the cluster has gone, the next `receive` says so.
    pub fn send(&mut self, order: &Order) {
        let _ = self.reader.get_mut().socket.write_all(&encode(order));
    }

    /// Waits for the next notice. A refusal is an error, and so is the end of the cluster.
    pub fn receive(&mut self) -> Result<Notice> {
        let mut line = String::new();
        if self.reader.read_line(&mut line).is_err() || !line.ends_with('\n') {
            bail!("the cluster has ended");
        }
        match serde_json::from_str(&line).context("the cluster runs another version of efa-sim")? {
            Notice::Refused(reason) => bail!(reason),
            notice => Ok(notice),
        }
    }

    /// The descriptors that have come with notices so far.
    pub fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.reader.get_mut().descriptors)
    }

    /// Whether a notice has already been read from the socket, so that polling would not show it.
    pub fn has_buffered(&self) -> bool {
        !self.reader.buffer().is_empty()
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.get_ref().socket.as_fd()
    }
}
