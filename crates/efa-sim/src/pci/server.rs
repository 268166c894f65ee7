// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! The options of `efa-sim pci`, and the one thread that serves its sockets and runs the model.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use efa_sim_model::fault::Fault;
use efa_sim_model::{Activity, Cluster, Config, Errno, Event};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::admin_queue::AdminApi;
use super::commands::Opcode;
use super::function::Function;
use super::vfio_user;
use crate::options::{DeviceOptions, FAULT_HELP};
use crate::output;
use crate::reports::{Reports, how_to_repeat};
use crate::signals::Signals;
use crate::status::RULE_BROKEN;

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
/// How soon the model runs again while it waits for a timer.
const TICK: Duration = Duration::from_micros(500);
/// How long a client may stall in the middle of a message, which holds up every device.
const PATIENCE: Duration = Duration::from_secs(60);

/// The command line of `efa-sim pci`.
#[derive(clap::Args)]
#[command(after_help = format!("{FAULT_HELP}

Once it listens, it prints each socket's path and then an empty line. A socket serves one guest.
It ends when all its guests have come and gone, or on a signal. The exit status is then 0, or 123
if a guest broke a rule of the device."))]
pub struct Options {
    /// Where to listen. Several devices are at PATH.0, PATH.1 and so on
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    #[command(flatten)]
    device: DeviceOptions,
    /// Take every store to a send ring as a message, and check their order and width
    #[arg(long)]
    trap_send_rings: bool,
    /// The version of the admin queue's protocol that the device offers
    #[arg(long, value_name = "VERSION", default_value = "0.3")]
    admin_api: AdminApi,
}

/// A socket in the file system, which is removed with this value.
struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    fn bind(path: PathBuf) -> Result<Self> {
        let socket = UnixListener::bind(&path).with_context(|| format!("cannot listen at {}", path.display()))?;
        Ok(Self { socket, path })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// The life of one device's socket.
enum Link {
    Waiting(Listener),
    Connected(UnixStream),
    Ended,
}

impl Link {
    fn file(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Waiting(listener) => Some(listener.socket.as_fd()),
            Self::Connected(stream) => Some(stream.as_fd()),
            Self::Ended => None,
        }
    }
}

struct Server {
    cluster: Cluster,
    /// In the order of their NICs' ids.
    devices: Vec<(Link, Function)>,
    reports: Reports,
}

/// Serves the devices until their guests have gone, or until a signal comes.
pub fn run(options: Options) -> Result<ExitCode> {
    let faultable = Opcode::ALL.iter().filter(|opcode| opcode.is_for_a_program());
    let config = options.device.config(None, &faultable.map(|opcode| opcode.name()).collect::<Vec<_>>())?;
    for fault in &config.faults {
        let is_possible = |errno| [Errno::NOMEM, Errno::OPNOTSUPP, Errno::INVAL].contains(errno);
        ensure!(
            !matches!(fault, Fault::Command(errno, ..) if !is_possible(errno)),
            "--fault: a device can fail a command only with ENOMEM, EOPNOTSUPP or EINVAL"
        );
    }
    let (reports, trace) = options.device.open_reports()?;
    let cluster = Cluster::new(Config { fabric_id: fastrand::u32(..), ..config }, trace);

    // From here on, a signal must not end us before the sockets are removed.
    let signals = Signals::catch()?;
    let (mut devices, mut announcement) = (Vec::new(), String::new());
    for nic in cluster.fabric().nics() {
        let path = if options.device.devices.unwrap_or(1) == 1 {
            options.socket.clone()
        } else {
            numbered(&options.socket, nic.0)
        };
        announcement += &format!("{}\n", path.display());
        let function = Function::new(&cluster, nic, options.admin_api, options.trap_send_rings)?;
        devices.push((Link::Waiting(Listener::bind(path)?), function));
    }
    output::print(&(announcement + "\n"))?;

    let mut server = Server { cluster, devices, reports };
    server.serve(&signals)?;
    let status = if server.reports.findings.has_violations() { RULE_BROKEN } else { 0 };
    // How the guests' programs fared is unknown here.
    how_to_repeat(&server.cluster).into_iter().for_each(|hint| output::say(format_args!("{hint}")));
    server.reports.finish(&server.cluster.stats())?;
    Ok(status.into())
}

fn numbered(path: &Path, number: usize) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(format!(".{number}"));
    path.into()
}

impl Server {
    fn serve(&mut self, signals: &Signals) -> Result<()> {
        let mut next_keep_alive = Instant::now();
        loop {
            let activity = self.cluster.poll();
            self.pass_on_events();
            let now = Instant::now();
            if now >= next_keep_alive {
                next_keep_alive = now + KEEP_ALIVE_INTERVAL;
                self.devices.iter_mut().for_each(|(_, function)| function.post_keep_alive(&self.cluster));
            }
            let timeout = match activity {
                Activity::Backlog => Duration::ZERO,
                Activity::Idle | Activity::Worked => TICK,
                Activity::Off => next_keep_alive - now,
            };

            let open = self.devices.iter().enumerate().filter_map(|(index, (link, _))| Some((index, link.file()?)));
            let (indices, files): (Vec<_>, Vec<_>) = open.unzip();
            if files.is_empty() {
                return Ok(());
            }
            let files = files.into_iter().chain([signals.as_fd()]);
            let mut watched: Vec<_> = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)).collect();
            let timeout = Timespec::try_from(timeout)?;
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&timeout)))?;
            let ready: Vec<_> = watched.iter().map(|file| !file.revents().is_empty()).collect();

            if ready.last() == Some(&true) && signals.next().is_some_and(|caught| caught.is_ending) {
                return Ok(());
            }
            for (index, _) in indices.into_iter().zip(ready).filter(|&(_, ready)| ready) {
                self.attend(index)?;
            }
        }
    }

    fn pass_on_events(&mut self) {
        while let Some(event) = self.cluster.next_event() {
            match event {
                Event::Completion { nic, cq } => self.devices[nic.0].1.post_completion_event(cq),
                Event::Violation { message, .. } => self.reports.findings.violation(&message),
                Event::Hazard { message, .. } => self.reports.findings.hazard(&message),
            }
        }
    }

    /// Takes the connection or the message that waits at a device's socket.
    fn attend(&mut self, index: usize) -> Result<()> {
        let (link, function) = &mut self.devices[index];
        match link {
            Link::Waiting(listener) => {
                let (stream, _) = listener.socket.accept().context("cannot accept a connection")?;
                stream.set_read_timeout(Some(PATIENCE))?;
                stream.set_write_timeout(Some(PATIENCE))?;
                *link = Link::Connected(stream);
            }
            Link::Connected(stream) => {
                let goes_on = vfio_user::serve_one(stream, function, &mut self.cluster).unwrap_or_else(|error| {
                    output::say(format_args!("dropping the client of device {index}: {error}"));
                    false
                });
                if !goes_on {
                    function.switch_off(&mut self.cluster);
                    *link = Link::Ended;
                }
            }
            Link::Ended => {}
        }
        Ok(())
    }
}
