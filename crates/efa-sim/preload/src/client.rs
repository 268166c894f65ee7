// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Asking the machine. Each request has a connection of its own, so there is no lock or hidden
//! descriptor for a fork, a signal or a `closefrom` to upset, and nothing here allocates.

use std::ffi::CStr;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use efa_sim_kernel::protocol::{self, Call, MAX_REPLY, Outcome, Request};
use efa_sim_kernel::{Errno, Result};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags,
    SocketType,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::paths::PathBuffer;
use crate::{in_process, variable};

pub struct Settings {
    /// Absent outside a run, where this library changes nothing.
    pub folder: Option<&'static CStr>,
    pub in_process_devices: Option<usize>,
}

pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| Settings {
        folder: variable(protocol::FOLDER_VARIABLE),
        in_process_devices: variable(protocol::IN_PROCESS_VARIABLE).and_then(|count| count.to_str().ok()?.parse().ok()),
    })
}

/// The path of a file in the run's folder.
pub fn run_file<'a>(buffer: &'a mut PathBuffer, name: &str) -> Result<&'a CStr> {
    settings().folder.and_then(|folder| buffer.join(&[folder.to_bytes(), b"/", name.as_bytes()])).ok_or(Errno::NODEV)
}

pub struct Answer {
    pub outcome: Outcome,
    pub descriptor: Option<OwnedFd>,
}

pub fn ask(call: Call, context: u64, arguments: [u64; 2]) -> Result<Answer> {
    let request = Request { call, context, arguments };
    let answer = match settings().in_process_devices {
        Some(devices) if !matches!(call, Call::Introduce | Call::ListDevices) => {
            let reply = in_process::serve(devices, request)?;
            repeat_writes(&reply.echoes);
            Answer { outcome: reply.outcome, descriptor: reply.descriptor }
        }
        // Once the run is over, the device is gone.
        _ => exchange(&request).map_err(|errno| if errno == Errno::MFILE { errno } else { Errno::IO })?,
    };
    match answer.outcome.errno {
        0 => Ok(answer),
        errno => Err(Errno::from_raw_os_error(errno)),
    }
}

fn exchange(request: &Request) -> Result<Answer> {
    let address = SocketAddrUnix::new(run_file(&mut PathBuffer::new(), protocol::SOCKET_FILE)?)?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    retry_on_intr(|| net::connect(&socket, &address))?;
    retry_on_intr(|| net::send(&socket, request.as_bytes(), SendFlags::NOSIGNAL))?;

    let mut bytes = [0; MAX_REPLY];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        net::recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let (outcome, echoes) = Outcome::read_from_prefix(&bytes[..received.bytes]).map_err(|_| Errno::IO)?;
    repeat_writes(echoes);
    // Frees the lower number first, which is the one that a real `open` would have returned.
    drop(socket);
    let descriptor = descriptor.map(|file| rustix::io::fcntl_dupfd_cloexec(&file, 0).unwrap_or(file));
    Ok(Answer { outcome, descriptor })
}

fn repeat_writes(echoes: &[u8]) {
    for (address, bytes) in protocol::echoes(echoes).filter(|(_, bytes)| !bytes.is_empty()) {
        // SAFETY: the program named this buffer as an output, and the kernel has just written it.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), address as *mut u8, bytes.len()) };
    }
}
