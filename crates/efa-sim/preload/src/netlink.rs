// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
//! RDMA netlink, which is how libibverbs lists devices and learns that `fork` is safe.
//!
//! The program gets a real netlink socket of the protocol that is left to user space. What it sends
//! to the kernel is answered by a message to the socket itself, so receiving needs no help.

use std::ffi::{c_int, c_void};

use efa_sim_kernel::protocol::Call;
use efa_sim_kernel::{Errno, Result, maps};
use libc::{sockaddr, sockaddr_nl, socklen_t};
use zerocopy::FromBytes;

use crate::client::{ask, ask_with};
use crate::real::{fail, next};
use crate::settings::settings;

/// The family of RDMA netlink that describes devices, in the high bits of a message's type.
const NLDEV: u16 = 5;
/// No request is longer than this.
const LONGEST_REQUEST: usize = 1024;

/// libc's `socket`, but one for RDMA netlink gets the protocol that is left to user space.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn socket(family: c_int, kind: c_int, mut protocol: c_int) -> c_int {
    if (family, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA) && settings().folder.is_some() {
        if ask(Call::Netlink, 0, [0; 2]).is_err() {
            return fail(Errno::PROTONOSUPPORT, -1);
        }
        protocol = libc::NETLINK_USERSOCK;
    }
    // SAFETY: the arguments go to the function that the caller meant them for.
    unsafe { next!(socket: fn(c_int, c_int, c_int) -> c_int)(family, kind, protocol) }
}

/// libc's `sendmsg`, but the stand-in kernel answers a request of RDMA netlink.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sendmsg(socket: c_int, message: *const libc::msghdr, flags: c_int) -> isize {
    // SAFETY: the arguments go to the function that the caller meant them for. If that found
    // nobody to deliver to, it has shown the message to be readable.
    unsafe {
        let result = next!(sendmsg: fn(c_int, *const libc::msghdr, c_int) -> isize)(socket, message, flags);
        if was_for_the_kernel(socket, result) && (*message).msg_iovlen != 0 {
            let parts = std::slice::from_raw_parts((*message).msg_iov, (*message).msg_iovlen);
            let bytes = |part: &libc::iovec| std::slice::from_raw_parts(part.iov_base.cast::<u8>(), part.iov_len);
            return answer(
                socket,
                &parts.iter().filter(|part| part.iov_len != 0).flat_map(bytes).copied().collect::<Vec<_>>(),
            );
        }
        result
    }
}

/// libc's `sendto`, but the stand-in kernel answers a request of RDMA netlink.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sendto(
    socket: c_int,
    bytes: *const c_void,
    length: usize,
    flags: c_int,
    to: *const sockaddr,
    size: socklen_t,
) -> isize {
    // SAFETY: as for `sendmsg`.
    unsafe {
        let real = next!(sendto: fn(c_int, *const c_void, usize, c_int, *const sockaddr, socklen_t) -> isize);
        let result = real(socket, bytes, length, flags, to, size);
        if was_for_the_kernel(socket, result) && length != 0 {
            return answer(socket, std::slice::from_raw_parts(bytes.cast(), length));
        }
        result
    }
}

/// libc's `send`, but the stand-in kernel answers a request of RDMA netlink.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn send(socket: c_int, bytes: *const c_void, length: usize, flags: c_int) -> isize {
    // SAFETY: as for `sendmsg`.
    unsafe {
        let result = next!(send: fn(c_int, *const c_void, usize, c_int) -> isize)(socket, bytes, length, flags);
        if was_for_the_kernel(socket, result) && length != 0 {
            return answer(socket, std::slice::from_raw_parts(bytes.cast(), length));
        }
        result
    }
}

/// The kernel does not listen on our protocol, so a request to it is refused.
fn was_for_the_kernel(socket: c_int, result: isize) -> bool {
    let option = |name| {
        let (mut value, mut size): (c_int, socklen_t) = (-1, 4);
        // SAFETY: the value has the size given.
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut size) };
        value
    };
    result < 0
        && std::io::Error::last_os_error().raw_os_error() == Some(libc::ECONNREFUSED)
        && (option(libc::SO_DOMAIN), option(libc::SO_PROTOCOL)) == (libc::AF_NETLINK, libc::NETLINK_USERSOCK)
}

/// Queues the replies to a request on its own socket. Returns what the sending call is to.
fn answer(socket: c_int, request: &[u8]) -> isize {
    let is_ours = <[u16; 8]>::read_from_prefix(request).is_ok_and(|([_, _, kind, ..], _)| kind >> 10 == NLDEV);
    if !is_ours || request.len() > LONGEST_REQUEST {
        return fail(Errno::CONNREFUSED, -1);
    }
    queue_replies(socket, request).map_or_else(|errno| fail(errno, -1), |()| request.len() as isize)
}

fn queue_replies(socket: c_int, request: &[u8]) -> Result<()> {
    // SAFETY: all zeros are a valid address, and each size given is that of its value.
    let (address, size) = unsafe {
        // The whole of a long list must wait in the socket. Linux cuts this to what it allows.
        libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, std::ptr::from_ref(&(64_i32 << 20)).cast(), 4);
        let (mut address, mut size) = (std::mem::zeroed::<sockaddr_nl>(), size_of::<sockaddr_nl>() as socklen_t);
        libc::getsockname(socket, (&raw mut address).cast(), &mut size);
        address.nl_groups = 0;
        (address, size)
    };
    let file = ask_with(Call::Netlink, 0, [address.nl_pid.into(), 0], request)?.descriptor.ok_or(Errno::MFILE)?;
    let replies = maps::read_all(&file)?;
    let mut rest = &replies[..];
    while let Some((message, tail)) =
        u32::read_from_prefix(rest).ok().and_then(|(length, _)| rest.split_at_checked(length as usize))
    {
        let (bytes, to) = (message.as_ptr().cast(), (&raw const address).cast());
        // SAFETY: the message and the address have the sizes given.
        if unsafe { libc::sendto(socket, bytes, message.len(), libc::MSG_DONTWAIT, to, size) } < 0 {
            return Err(Errno::NOBUFS);
        }
        rest = tail;
    }
    Ok(())
}
