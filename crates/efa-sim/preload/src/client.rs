// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! Asking the kernel. Each request has a connection of its own, so there is no lock or hidden
//! descriptor for a fork, a signal or a `closefrom` to upset, and nothing here allocates.

use std::ffi::{CStr, c_int};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use efa_sim_kernel::protocol::{self, Call, LARGEST_REPLY, Outcome, Request};
use efa_sim_kernel::{Errno, Result};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendFlags,
    SocketFlags, SocketType,
};
use rustix::process::PTracer;
use zerocopy::{FromBytes, IntoBytes};

use crate::explain::{self, Obstacle};
use crate::in_process;
use crate::settings::settings;

static EVER_ASKED: AtomicBool = AtomicBool::new(false);

/// A successful reply.
pub struct Answer {
    pub outcome: Outcome,
    pub descriptor: Option<OwnedFd>,
}

/// Makes a request that has no payload.
pub fn ask(call: Call, context: u64, arguments: [u64; 2]) -> Result<Answer> {
    ask_with(call, context, arguments, &[])
}

/// Makes a request, and waits for its reply.
pub fn ask_with(call: Call, context: u64, arguments: [u64; 2], payload: &[u8]) -> Result<Answer> {
    EVER_ASKED.store(true, Relaxed);
    let _not_cancellable = Uncancellable::new();
    let request = Request { call, job: settings().job, context, arguments };
    let on_a_device = matches!(call, Call::Open | Call::Ioctl | Call::Mmap | Call::Closed);
    let answer = match settings().in_process_devices {
        Some(devices) if on_a_device => {
            let reply = in_process::serve(devices, request)?;
            repeat_writes(&reply.echoes);
            Answer { outcome: reply.outcome, descriptor: reply.descriptor }
        }
        _ => exchange(&request, payload).map_err(|errno| match errno {
            Errno::MFILE => explain::once(Obstacle::NoDescriptor, errno),
            Errno::ACCESS if call != Call::Unreached => explain::once(Obstacle::OtherUser, Errno::IO),
            // Once the run is over, the device is gone.
            _ => Errno::IO,
        })?,
    };
    match answer.outcome.errno {
        0 => Ok(answer),
        libc::ENFILE => Err(explain::once(Obstacle::ServerFull, Errno::NFILE)),
        errno => Err(Errno::from_raw_os_error(errno)),
    }
}

/// Whether this process, or one that it was forked from, has made any request.
pub fn ever_asked() -> bool {
    EVER_ASKED.load(Relaxed)
}

/// Lets `efa-sim` reach this process's memory where Yama allows only ancestors to.
pub fn invite_server() -> Result<()> {
    let server = net::sockopt::socket_peercred(connect()?)?.pid;
    rustix::process::set_ptracer(PTracer::ProcessID(server))
}

/// Holds off `pthread_cancel` while it lives. `ioctl` and `mmap` are no cancellation points, but
/// the `close` of a connection is.
struct Uncancellable(c_int);

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, former: *mut c_int) -> c_int;
}

impl Uncancellable {
    fn new() -> Self {
        const DISABLE: c_int = 1;
        let mut former = 0;
        // SAFETY: the state is a valid one, and `former` is a local.
        unsafe { pthread_setcancelstate(DISABLE, &mut former) };
        Self(former)
    }
}

impl Drop for Uncancellable {
    fn drop(&mut self) {
        // SAFETY: the state is the one that libc returned, and the other pointer is to a temporary.
        unsafe { pthread_setcancelstate(self.0, &mut 0) };
    }
}

fn connect() -> Result<OwnedFd> {
    let folder: &CStr = settings().folder.ok_or(Errno::NODEV)?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let (address, _folder) = protocol::socket_address(folder, protocol::SOCKET_FILE)?;
    retry_on_intr(|| net::connect(&socket, &address))?;
    Ok(socket)
}

fn exchange(request: &Request, payload: &[u8]) -> Result<Answer> {
    let (socket, parts) = (connect()?, [IoSlice::new(request.as_bytes()), IoSlice::new(payload)]);
    retry_on_intr(|| net::sendmsg(&socket, &parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL))?;

    let mut bytes = [0; LARGEST_REPLY];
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
